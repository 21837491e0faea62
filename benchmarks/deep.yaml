# The large configs' settings on a narrow model of 48+48 layers, to see that depth does not make them diverge.
# The warm-up is 50 times shorter and the rate 5 times higher than 750m's, which makes that harder.
extends: 750m
data: {source_lang: en, target_lang: de, vocab_size: 4000}
model: {encoder_layers: 48, decoder_layers: 48, d_model: 64, d_ff: 176, heads: 4}
optimizer: {lr: 0.003, warmup_steps: 80}
train: {steps: 240, batch_tokens: 768, log_every: 20, validate_every: 120}
