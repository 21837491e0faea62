# Entailment on SICK (Marelli et al., 2014; CC BY-NC-SA 3.0) from DistilBERT, sized for 2 CPU cores.
# First: manyheads import distilbert/distilbert-base-uncased --output distilbert
# Then: manyheads run sick train.init_from=distilbert
extends: fine-tune
task: pair_classification
optimizer: {lr: 0.0001, warmup_steps: 15}
train: {freeze: [embeddings], steps: 120, batch_tokens: 512, label_smoothing: 0, validate_every: 0, checkpoint_every: 120}
data:
  train:
    - path:
        url: https://raw.githubusercontent.com/brmson/dataset-sts/e1d3375f5b3bc24f21aa4e46f96eb379e9fc1081/data/sts/sick2014/SICK_train.txt
        sha256: 266cf8047149bd1d68138dd30439f3122bff30069740ac6705bb6197d9f1b48e
        name: sick/SICK_train.txt
  valid:
    path:
      url: https://raw.githubusercontent.com/brmson/dataset-sts/e1d3375f5b3bc24f21aa4e46f96eb379e9fc1081/data/sts/sick2014/SICK_trial.txt
      sha256: 5a88cfb62f8c6bd2a3cce0f2421ba2cb8c2be5ab4a800f6f01e2c64aafb7db56
      name: sick/SICK_trial.txt
  test:
    test:
      path:
        url: https://raw.githubusercontent.com/brmson/dataset-sts/e1d3375f5b3bc24f21aa4e46f96eb379e9fc1081/data/sts/sick2014/SICK_test_annotated.txt
        sha256: 2b8aa806658d6fc23c6824c83776c2d4fee7556000817b5ec0f982861413b7d0
        name: sick/SICK_test_annotated.txt
