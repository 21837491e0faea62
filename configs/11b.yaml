# 11B parameters. `manyheads plan 11b --gpus N --gpu KIND` gives a layout. Add a `data` section.
extends: 750m
model: {d_model: 4096, d_ff: 10240, heads: 32, qk_norm: true}
optimizer: {lr: 0.0002}
train: {batch_tokens: 524288, micro_batch_tokens: 4096}
