# English-German from tatoeba.org (CC BY 2.0), sized for 2 CPU cores. Its files change weekly, so none is pinned here.
# Unpack deu-eng.zip from manythings.org/anki, and add: 'data.train=[{path: deu.txt, columns: [1, 2]}]'
extends: tiny-base
data: {source_lang: en, target_lang: de, vocab_size: 4000, valid: 3000}
# A run this short sees too little text to overfit, and gains more from steps than from layers.
model: {encoder_layers: 2, decoder_layers: 2, d_ff: 224, positions: rotary, activation: swiglu, dropout: 0.0}
optimizer:
  name: muon
  lr: 0.008
  warmup_steps: 100
  schedule: linear
  decay_fraction: 0.9
  weight_decay: 0.15
  groups: [{parts: embeddings, lr_scale: 3, weight_decay: 0.05}]
train: {steps: 1400, batch_tokens: 2048, log_every: 100, validate_every: 1400, valid_beam: 0, checkpoint_every: 200}
average: {last: 1}
