# Japanese-English on NICT's Kyoto corpus (CC BY-SA 3.0): the speed run, of about five minutes on 2 CPU cores.
# Add its pairs as tables with the columns `ja` and `en`: data.train.0.path=train.tsv data.valid.path=valid.tsv
extends: tiny
data: {source_lang: ja, target_lang: en, vocab_size: 8000, vocab_type: unigram, short_first: 90000}
model:
  encoder_layers: 2
  decoder_layers: 2
  d_ff: 224
  heads: 2
  positions: rotary
  activation: swiglu
  tie_embeddings: false
  dropout: 0.0   # the run sees half of the corpus, once
optimizer:
  name: muon
  lr: 0.01
  warmup_steps: 100
  schedule: linear
  decay_fraction: 0.9
  weight_decay: 0.15
  groups: [{parts: embeddings, lr_scale: 3, weight_decay: 0.05}]
train:
  steps: 3000
  batch_tokens: 3072
  micro_batch_tokens: 3072
  label_smoothing: 0
  log_every: 100
  validate_every: 3000
average: {last: 1}
decode: {length_penalty: 1.0}
