# Pre-training for `banking77` on its queries alone. Then: manyheads run banking77 train.init_from=runs/banking77-masked
extends: banking77
task: masked_language_modeling
model: {dropout: 0.1}
data: {mask_rate: 0.25, subword_dropout: 0}
