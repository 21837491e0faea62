# A small model on a synthetic English-German corpus that the package generates. Nothing is downloaded.
extends: tiny-base
data:
  source_lang: en
  target_lang: de
  train: [{synthetic: train}]
  valid: {synthetic: valid}
  test:
    synthetic: {synthetic: test}
  vocab_size: 700
model: {encoder_layers: 2, decoder_layers: 2, d_model: 96, d_ff: 192, dropout: 0.0}
optimizer: {lr: 0.005, warmup_steps: 100, schedule: linear, decay_fraction: 0.5}
train:
  steps: 600
  batch_tokens: 768
  validate_every: 200
  checkpoint_every: 50
average: {last: 2}
