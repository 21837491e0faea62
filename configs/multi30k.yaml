# English-German on Multi30k (Elliott et al., 2016; for research and education), sized for 2 CPU cores.
extends: tiny-base
model: {decoder_layers: 2, d_ff: 224, positions: rotary, activation: swiglu, dropout: 0.1}
optimizer:
  name: muon
  lr: 0.008
  warmup_steps: 100
  schedule: linear
  decay_fraction: 0.9
  weight_decay: 0.15
  groups: [{parts: embeddings, lr_scale: 3, weight_decay: 0.05}]
train:
  steps: 4000
  loss: {name: r_drop, alpha: 2}
  batch_tokens: 2048
  log_every: 100
  validate_every: 2000
  checkpoint_every: 100
decode: {beam: 6, length_penalty: 1.4}
score: {tokenised: lower-cased}
data:
  source_lang: en
  target_lang: de
  vocab_size: 4000
  train:
    - source:
        url: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/train.en.gz
        sha256: d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f
        name: multi30k/train.en.gz
      target:
        url: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/train.de.gz
        sha256: 726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6
        name: multi30k/train.de.gz
  valid:
    source:
      url: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/val.en.gz
      sha256: 14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28
      name: multi30k/val.en.gz
    target:
      url: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/val.de.gz
      sha256: f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a
      name: multi30k/val.de.gz
  test:
    flickr2016:
      source:
        url: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/test_2016_flickr.en.gz
        sha256: 611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9
        name: multi30k/test_2016_flickr.en.gz
      target:
        url: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw/test_2016_flickr.de.gz
        sha256: 9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8
        name: multi30k/test_2016_flickr.de.gz
