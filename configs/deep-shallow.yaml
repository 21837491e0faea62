# A deep encoder and a shallow decoder, which decodes faster than base. Add a `data` section.
extends: base
model: {encoder_layers: 12, decoder_layers: 1, norm: pre}
optimizer: {lr: 0.001, clip_norm: 1.0}
