# `fine-tune` with LoRA on every projection. New adapters need a higher rate than trained weights do.
extends: fine-tune
optimizer: {lr: 0.001, weight_decay: 0}
train: {lora: {rank: 16}}
