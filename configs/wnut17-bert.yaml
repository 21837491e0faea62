# wnut17 from BERT, sized for 2 CPU cores. First: manyheads import google-bert/bert-base-cased --output bert-base-cased
# Then: manyheads run wnut17-bert train.init_from=bert-base-cased
extends: fine-tune
task: tagging
optimizer: {lr: 0.0001, warmup_steps: 40}
train:
  freeze: [embeddings]
  steps: 500
  batch_tokens: 512
  label_smoothing: 0
  log_every: 50
  validate_every: 0
  checkpoint_every: 250
data:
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
