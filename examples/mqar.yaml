# Recall against the number of pairs, for each mixer. Make the data with: python examples/mqar.py
variants:
  - {trainset_path: tokens/mqar/4/train, validset_path: tokens/mqar/4/valid}
  - {trainset_path: tokens/mqar/8/train, validset_path: tokens/mqar/8/valid}
  - {trainset_path: tokens/mqar/16/train, validset_path: tokens/mqar/16/valid}
mixers: [attention, window, deltanet, mom]
lr: [0.01, 0.02, 0.04]

vocab_size: 256
seq_len: 64
d_model: 64
n_layers: 1
n_heads: 1
expand: 1
addons: short_conv  # so that attention needs only one layer to join a value to its key
attention_window: 16
tie_embeddings: true

epochs: 1
batch_size: 32
micro_batch_size: 32
optim: muon
embedding_lr: 0.01
vector_lr: 0.02
weight_decay: 0
scheduler: wsd
warmup_steps: 10
cooldown_steps: 0.3
log_every_steps: 50
eval_every_steps: 0.1
