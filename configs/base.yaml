# The paper's base model and its training. Add a `data` section.
data: {vocab_size: 37000}
model: {encoder_layers: 6, decoder_layers: 6, d_model: 512, d_ff: 2048, heads: 8, dropout: 0.1, norm: post}
optimizer: {warmup_steps: 4000}   # with no `lr`, the paper's formula
train:
  steps: 100000
  batch_tokens: 25000
  label_smoothing: 0.1
  checkpoint_every: 1500          # the paper's 10 minutes, at its 0.4 s a step
  validate_every: 1500
average: {last: 5}
decode: {beam: 4, length_penalty: 0.6, max_extra_tokens: 50}
