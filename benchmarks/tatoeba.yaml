# For `large_layouts.py quality`: English-German from tatoeba.org (CC BY 2.0). Give its file as data.train.0.path.
extends: tiny-base
data: {source_lang: en, target_lang: de, vocab_size: 4000, valid: 3000}
model: {dropout: 0.0}
optimizer: {lr: 0.004, warmup_steps: 200, schedule: linear, decay_fraction: 0.7, weight_decay: 0.1}
train: {steps: 1200, batch_tokens: 2048, log_every: 100, validate_every: 1200, valid_beam: 0, checkpoint_every: 0}
