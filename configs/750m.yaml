# The settings that all the large sizes share, at 750M parameters. Add a `data` section.
data: {vocab_size: 32000, vocab_type: unigram, vocab_sample: 256000}
model:
  encoder_layers: 24
  decoder_layers: 24
  d_model: 1024
  d_ff: 2432
  heads: 16
  dropout: 0.1
  norm: pre
  norm_type: rms
  qk_norm: self           # with cross-attention too, it could not be exported to CTranslate2
  activation: swiglu
  positions: rotary
  init: depth_scaled
  tie_embeddings: false   # tied, a depth-scaled model starts out sure that each token repeats: a loss of 28, not 11
optimizer:
  name: muon
  lr: 0.0006
  warmup_steps: 4000
  schedule: linear
  decay_fraction: 0.9
  betas: [0.9, 0.95]
  eps: 1.0e-8
  weight_decay: 0.1
  clip_norm: 1.0
  groups: [{parts: embeddings, lr_scale: 3, weight_decay: 0.05}]
train:
  steps: 100000
  batch_tokens: 131072
  micro_batch_tokens: 8192
  z_loss: 0.0001
  validate_every: 2000
  checkpoint_every: 1000
