# The layers and the optimizer of `base`, with pre-norm, at the size of `tiny`. Add a `data` section.
data: {vocab_size: 8000}
model: {encoder_layers: 4, decoder_layers: 4, d_model: 128, d_ff: 256, heads: 4, dropout: 0.1, norm: pre}
optimizer: {lr: 0.003, warmup_steps: 500, clip_norm: 1.0}
train:
  steps: 8000
  batch_tokens: 4096
  micro_batch_tokens: 2048
  validate_every: 500
  checkpoint_every: 500
