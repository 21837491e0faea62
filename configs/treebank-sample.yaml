# A parser from NLTK's 3,914 trees of the Penn Treebank (LDC; non-commercial use only), sized for 2 CPU cores.
extends: tiny-base
task: parsing
model:
  {encoder_layers: 2, decoder_layers: 2, d_model: 96, d_ff: 192, dropout: 0.15, positions: rotary, word_positions: true}
optimizer: {lr: 0.006, warmup_steps: 200, schedule: linear, decay_fraction: 0.7, weight_decay: 0.1}
train: {steps: 3000, batch_tokens: 1536, log_every: 100, validate_every: 1000, checkpoint_every: 100}
average: {last: 3}
data:
  vocab_size: 2000
  subword_dropout: 0.05
  train:
    - rows: [1, 3400]
      path: &file
        url: https://raw.githubusercontent.com/nltk/nltk_data/5db857e6f7df11eabb5e5665836db9ec8df07e28/packages/corpora/treebank.zip
        sha256: 9da92d76c3666cfb6cddeaed0f7e86b344cce0f0928a286d439e555f19c37399
        name: treebank/treebank.zip
        member: treebank/combined/*.mrg
  valid: {path: *file, rows: [3401, 3600]}
  test:
    last-trees: {path: *file, rows: [3601, 3914]}
