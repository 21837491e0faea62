# For quality.py: whether the best rate at width 128 is also the best at 512. The wider model's overrides are
# model.d_model=512 model.d_ff=512 model.heads=16
extends: multi30k
model: {encoder_layers: 1, decoder_layers: 1, d_ff: 128, activation: relu, dropout: 0.0}
optimizer: {base_width: 128, warmup_steps: 15}
train: {steps: 120, loss: cross_entropy, batch_tokens: 1024, log_every: 20, valid_beam: 0, checkpoint_every: 0}
average: {last: 1}
decode: {beam: 1, max_extra_tokens: 5}
