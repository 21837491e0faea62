# An encoder alone on the 77 intents of BANKING77 (PolyAI; CC BY 4.0), sized for 2 CPU cores.
extends: tiny-base
task: classification
model: {encoder_layers: 2, positions: rotary, dropout: 0.2}
optimizer: {lr: 0.003, warmup_steps: 150, schedule: linear, decay_fraction: 0.8, weight_decay: 0.1}
train: {steps: 2000, batch_tokens: 1536, log_every: 100, validate_every: 500, checkpoint_every: 100}
average: {last: 3}
data:
  vocab_size: 2000
  subword_dropout: 0.1
  valid: 500
  train:
    - path:
        url: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data/train.csv
        sha256: b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b
        name: banking77/train.csv
  test:
    test:
      path:
        url: https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b/banking_data/test.csv
        sha256: d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d
        name: banking77/test.csv
