# For `alignment.py`: Japanese to English in words, with one head guided by eflomal's links, and with terms marked.
extends: tiny-base
data:
  source_lang: ja
  target_lang: en
  train: [{source: train.ja, target: train.en, alignments: train.links}]
  valid: {source: valid.ja, target: valid.en}
  test: {gold: {source: gold.ja, target: gold.en}}  # so that its sentences are left out of training
  augment: {terms: 0.25}
model: {encoder_layers: 3, decoder_layers: 3, d_ff: 224, positions: rotary, activation: swiglu, dropout: 0, guided_alignment: 0.5}
optimizer:
  name: muon
  lr: 0.008
  warmup_steps: 100
  schedule: linear
  decay_fraction: 0.9
  weight_decay: 0.1
  groups: [{parts: embeddings, lr_scale: 3, weight_decay: 0.05}]
train: {steps: 4000, batch_tokens: 2048, log_every: 100, validate_every: 4000, valid_beam: 0, checkpoint_every: 500}
