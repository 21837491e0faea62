# A model for small corpora and CPUs, with the settings that won the speed run. Add a `data` section.
data: {vocab_size: 8000}
model:
  encoder_layers: 4
  decoder_layers: 4
  d_model: 128
  d_ff: 224
  heads: 4
  dropout: 0.1
  norm: pre
  positions: rotary
  activation: swiglu
optimizer:
  name: muon
  lr: 0.006
  warmup_steps: 250
  schedule: linear
  decay_fraction: 0.9
  weight_decay: 0.15
  clip_norm: 1.0
  groups: [{parts: embeddings, lr_scale: 3, weight_decay: 0.05}]
train:
  steps: 8000
  batch_tokens: 4096
  micro_batch_tokens: 2048
  validate_every: 500
  checkpoint_every: 500
average: {last: 1}   # the rate falls to zero, so earlier checkpoints are only worse
decode: {length_penalty: 1.0}
