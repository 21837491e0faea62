# 100B parameters. `manyheads plan 100b --gpus N --gpu KIND` gives a layout. Add a `data` section.
extends: 750m
model: {encoder_layers: 48, decoder_layers: 48, d_model: 8192, d_ff: 26624, heads: 64, dropout: 0.0, qk_norm: true}
optimizer: {lr: 0.0001}
train: {batch_tokens: 2097152, micro_batch_tokens: 4096}
