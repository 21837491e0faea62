# The paper's parser, trained on the WSJ alone (section 6.3). Add your copy of the treebank: see docs/guides/tasks.md.
# The paper gives the depth, d_model, vocabulary and decoding, and otherwise follows `base`. It chose dropout and the
# rate on section 22 and does not state them: the dropout, batch and steps here are untried.
extends: base
task: parsing
data: {vocab_size: 16000, max_length: 512}
model: {encoder_layers: 4, decoder_layers: 4, d_model: 1024, dropout: 0.3}
train: {steps: 50000, batch_tokens: 8192}
decode: {beam: 21, length_penalty: 0.3, max_extra_tokens: 300, batch_size: 16}
