# Answers to XQuAD's English questions (Artetxe et al., 2020; CC BY-SA 4.0) from DistilBERT, sized for 2 CPU cores.
# XQuAD is a test set, so this splits it by article, and its scores are not comparable with published ones.
# First: manyheads import distilbert/distilbert-base-uncased --output distilbert
# Then: manyheads run xquad train.init_from=distilbert
extends: fine-tune
task: question_answering
optimizer: {lr: 0.0001, warmup_steps: 15}
train: {freeze: [embeddings], steps: 200, batch_tokens: 1024, validate_every: 0, checkpoint_every: 200}
data:
  max_length: 384
  train:
    - path: &file
        url: https://raw.githubusercontent.com/google-deepmind/xquad/7d30520c717524000f0d9d2f9c10a069acd9d285/xquad.en.json
        sha256: e4c57d1c9143aaa1c5d265ba5987a65f4e69528d2a98f29d6e75019b10344f29
        name: xquad/xquad.en.json
      rows: [1, 876]
  valid: {path: *file, rows: [877, 970]}
  test:
    test: {path: *file, rows: [971, 1190]}
