# 3B parameters. `manyheads plan 3b --gpus N --gpu KIND` gives a layout. Add a `data` section.
extends: 750m
model: {d_model: 2048, d_ff: 5632, heads: 16}
optimizer: {lr: 0.0004}
train: {batch_tokens: 262144, micro_batch_tokens: 4096}
