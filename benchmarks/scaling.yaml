# The baseline of scaling.py: the layers of `750m`, two a side, under AdamW with a cosine schedule and BPE.
# No run sees a pair twice, so none has dropout or label smoothing.
extends: 750m
data: {source_lang: ja, target_lang: en, vocab_size: 8000, vocab_type: bpe, vocab_sample: 500000}
model: {encoder_layers: 2, decoder_layers: 2, dropout: 0}
optimizer: {name: adamw, warmup_steps: 150, schedule: cosine, decay_fraction: 1, weight_decay: 0.1, groups: []}
train:
  steps: 1500
  batch_tokens: 3072
  micro_batch_tokens: 3072
  label_smoothing: 0
  log_every: 100
  validate_every: 1500
  valid_beam: 0
  samples: 0
average: {last: 1}
decode: {beam: 1}
