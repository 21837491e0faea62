# Tunes SmolLM2-135M to translate, in about 25 minutes on one CPU core. Add `train.init_from` and the corpora.
extends: fine-tune
optimizer: {lr: 0.0006, warmup_steps: 20}
train: {steps: 600, batch_tokens: 512, label_smoothing: 0, log_every: 50, validate_every: 0, checkpoint_every: 200}
decode: {beam: 4, length_penalty: 1.0}
# Its chat template would put 40 more tokens before each sentence, and a step would take twice as long.
data: {vocab_type: huggingface, prompt: "{source_language}: {source}\n{target_language}: ", chat: false}
