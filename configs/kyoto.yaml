# Japanese-English on NICT's Kyoto corpus (CC BY-SA 3.0): the speed run, of about five minutes on 2 CPU cores.
# Add its pairs as tables with the columns `ja` and `en`: data.train.0.path=train.tsv data.valid.path=valid.tsv
extends: tiny
data: {source_lang: ja, target_lang: en, vocab_type: unigram, vocab_sample: 64000, short_first: 90000}
model:
  encoder_layers: 2
  decoder_layers: 2
  heads: 2
  tie_embeddings: false
  dropout: 0.0   # the run sees half of the corpus, once
optimizer: {lr: 0.01, warmup_steps: 100}
train:
  steps: 3000
  batch_tokens: 3072
  micro_batch_tokens: 3072
  label_smoothing: 0
  log_every: 100
  validate_every: 3000
