# `smollm2` for the encoder-decoder that `adapt --decoder-layers 4` makes of it. As long a run takes more steps.
extends: smollm2
optimizer: {warmup_steps: 40}
train: {steps: 1000}
data: {prompt: null, chat: auto}
