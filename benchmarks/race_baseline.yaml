# What benchmarks/race.py measures against: a tuned recipe with Muon and the plain transformer.
seq_len: 256
d_model: 256
n_layers: 4
n_heads: 4
qk_norm: true
rope_theta: 10000

steps_budget: 300
batch_size: 8

optim: muon
lr: 0.02
muon_momentum: 0.9
embedding_lr: 0.03
head_lr: 0.004
vector_lr: 0.01
beta1: 0.8
weight_decay: 0
scheduler: wsd
warmup_steps: 10
cooldown_steps: 0.65
