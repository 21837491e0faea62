# What the shipped configs had in the release of format 2, where they now differ. A run that began then keeps these.
tiny:
  model: {d_ff: 256, positions: sinusoidal, activation: relu}
  optimizer: {name: adamw, lr: 0.003, warmup_steps: 500, schedule: inverse_sqrt, decay_fraction: 1, weight_decay: 0, groups: []}
  average: {last: 5}
  decode: {length_penalty: 0.6}
750m:
  data: {vocab_type: bpe, vocab_sample: 500000}
  model: {qk_norm: true}
  optimizer: {name: adamw, schedule: cosine, decay_fraction: 1, groups: []}
moe-1t:
  data: {vocab_sample: 500000}
