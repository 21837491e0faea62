# An encoder alone on the emerging entities of WNUT 2017 (Derczynski et al.; CC BY 4.0), sized for 2 CPU cores.
extends: tiny-base
task: tagging
model: {encoder_layers: 2, positions: rotary, dropout: 0.3}
optimizer: {lr: 0.003, warmup_steps: 150, schedule: linear, decay_fraction: 0.8, weight_decay: 0.1}
train: {steps: 2000, batch_tokens: 1536, label_smoothing: 0, log_every: 100, validate_every: 500, checkpoint_every: 100}
average: {last: 3}
data:
  vocab_size: 1000
  subword_dropout: 0.2
  train:
    - path:
        url: https://raw.githubusercontent.com/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603/wnut17train.conll
        sha256: 731820e13f71af324c6b55a1575ec2ce59fbaa2a0806f8f0400b98d56cd6a7a5
        name: wnut17/train.conll
  valid:
    path:
      url: https://raw.githubusercontent.com/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603/emerging.dev.conll
      sha256: e053b752b8155113ca66e7db08af5f2f5f43ab993694e4774f1ec5bad42312d8
      name: wnut17/dev.conll
  test:
    test:
      path:
        url: https://raw.githubusercontent.com/leondz/emerging_entities_17/e52a2d2a71ac1a051ca2d532eef28653c5c02603/emerging.test.annotated
        sha256: 2aa79b764e56ec9264a1b30fdd9b70195bd00ff400b62edd8f399d5f13c178f0
        name: wnut17/test.conll
