# The shape of NLLB-200's largest model: 128 experts in every fourth layer, two for each token. Add a `data` section.
# `manyheads plan moe-54b --gpus N --gpu KIND` gives a layout.
data: {vocab_size: 256206}
model:
  encoder_layers: 24
  decoder_layers: 24
  d_model: 2048
  d_ff: 8192
  heads: 16
  norm: pre
  dropout: 0.1
  experts: 128
  experts_per_token: 2
  expert_every: 4
  expert_dropout: 0.2
optimizer: {lr: 0.0005, warmup_steps: 8000, eps: 1.0e-6, clip_norm: 1.0}
train:
  steps: 200000
  batch_tokens: 1048576
  micro_batch_tokens: 4096
  validate_every: 2000
  outlier_deviations: 6
  rollbacks: 3
