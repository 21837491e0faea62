# Table 3 of the paper, as changes to base. After each is the paper's BLEU on newstest2013.
#   manyheads submit my-base.yaml --sweep paper-ablations --cluster my-cluster.yaml
base: []                                   # 25.8
heads-1: [model.heads=1]                   # 24.9
heads-4: [model.heads=4]                   # 25.5
heads-16: [model.heads=16]                 # 25.8
heads-32: [model.heads=32]                 # 25.4
d_k-16: [model.d_k=16, model.d_v=64]       # 25.1
d_k-32: [model.d_k=32, model.d_v=64]       # 25.4
layers-2: [model.encoder_layers=2, model.decoder_layers=2]   # 23.7
layers-4: [model.encoder_layers=4, model.decoder_layers=4]   # 25.3
layers-8: [model.encoder_layers=8, model.decoder_layers=8]   # 25.5
d_model-256: [model.d_model=256]           # 24.5
d_model-1024: [model.d_model=1024]         # 26.0
d_ff-1024: [model.d_ff=1024]               # 25.4
d_ff-4096: [model.d_ff=4096]               # 26.2
dropout-0: [model.dropout=0]               # 24.6
dropout-0.2: [model.dropout=0.2]           # 25.5
smoothing-0: [train.label_smoothing=0]     # 25.3
smoothing-0.2: [train.label_smoothing=0.2] # 25.7
learned-positions: [model.positions=learned]   # 25.7
big: [model.d_model=1024, model.d_ff=4096, model.heads=16, model.dropout=0.3, train.steps=300000]   # 26.4
