# Defaults for adapting a trained model to some thousands of pairs. Add `train.init_from` and a `data` section.
optimizer: {lr: 0.0001, warmup_steps: 50, schedule: linear, betas: [0.9, 0.999], eps: 1.0e-8, weight_decay: 0.01, clip_norm: 1.0}
train:
  steps: 1000
  batch_tokens: 2048
  micro_batch_tokens: 2048
  log_every: 10
  validate_every: 100
  checkpoint_every: 100
  keep_checkpoints: 1
average: {last: 1}
