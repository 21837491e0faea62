# A trillion parameters, of which a token uses 22B. Add a `data` section.
# `manyheads plan moe-1t --gpus N --gpu KIND` gives a layout.
extends: 750m
data: {vocab_size: 128000, vocab_sample: 1024000}
model:
  encoder_layers: 32
  decoder_layers: 32
  d_model: 4096
  d_ff: 10240
  heads: 32
  kv_heads: 8
  dropout: 0.0
  experts: 256
  experts_per_token: 2
  shared_experts: 1
optimizer: {lr: 0.0002}
train: {batch_tokens: 16777216, micro_batch_tokens: 4096, outlier_deviations: 6, rollbacks: 3}
