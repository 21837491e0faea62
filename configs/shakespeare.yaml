# A decoder alone on tiny Shakespeare (assembled by Andrej Karpathy), sized for 2 CPU cores.
extends: tiny-base
task: language_modeling
model: {d_ff: 320, positions: rotary, activation: swiglu, dropout: 0.15}
optimizer: {lr: 0.005, warmup_steps: 150, schedule: linear, decay_fraction: 0.8, weight_decay: 0.2}
train: {steps: 2000, batch_tokens: 2048, log_every: 100, validate_every: 500, checkpoint_every: 100}
average: {last: 3}
decode: {temperature: 0.8, max_extra_tokens: 200}
data:
  vocab_size: 1024
  max_length: 128
  train:
    - rows: [1, 36000]
      path: &file
        url: https://raw.githubusercontent.com/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare/input.txt
        sha256: 86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed
        name: tinyshakespeare/input.txt
  valid: {path: *file, rows: [36001, 38000]}
  test:
    last-lines: {path: *file, rows: [38001, 40000]}
