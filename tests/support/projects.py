"""The small translation project that most tests train."""

from manyheads.data.corpora.synthetic import synthetic_corpus
from support.harness import write_pairs

# An epoch is about 11 steps. The vocabulary is a prime, so that every tensor split pads it.
SMALL = """
data:
  source_lang: en
  target_lang: de
  train: [{source: train.en, target: train.de}]
  valid: {source: valid.en, target: valid.de}
  test:
    held-out: {source: test.en, target: test.de}
  vocab_size: 607
  dir: data
model: {encoder_layers: 2, decoder_layers: 2, d_model: 32, d_ff: 64, heads: 4, dropout: 0.1}
optimizer: {lr: 0.005, warmup_steps: 5, clip_norm: 0.9, weight_decay: 0.1}
train: {steps: 20, batch_tokens: 200, micro_batch_tokens: 110, log_every: 1, validate_every: 20, checkpoint_every: 5,
  samples: 0, precision: fp32}
parallel: {data: 1}
decode: {max_extra_tokens: 2}
"""


def write_project(folder):
    corpus = {split: [pair for pair in pairs if len(pair[0]) < 50] for split, pairs in synthetic_corpus().items()}
    for split, size in {"train": 200, "valid": 7, "test": 30}.items():
        write_pairs(folder / split, corpus[split][:size])
    (folder / "small.yaml").write_text(SMALL)
    return folder / "small.yaml"
