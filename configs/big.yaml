# The paper's big model, for English-German. For English-French it used dropout 0.1. Add a `data` section.
extends: base
model: {d_model: 1024, d_ff: 4096, heads: 16, dropout: 0.3}
train:
  steps: 300000
  checkpoint_every: 600           # the paper's 10 minutes, at its 1 s a step
  validate_every: 3000
average: {last: 20}
