# Each architecture on the race's data, with about as many active parameters: docs/benchmarks.md.
variants:
  - {mixers: attention}
  - {mixers: window, attention_window: 64}
  - {mixers: deltanet}
  - {mixers: "deltanet,attention"}
  - {mixers: mom, expand: 2}
  - {mixers: attention, mlp_class: moe, expert_width: 256}
seed: [0, 1, 2]

trainset_path: tokens/train
validset_path: tokens/valid
seq_len: 256

d_model: 128
n_layers: 2
n_heads: 2
expand: 4
qk_norm: true
rope_theta: 10000
mup_input_mult: 50  # The embedding starts at the size of a normed vector.

steps_budget: 150
batch_size: 8

optim: muon
lr: 0.02
muon_momentum: 0.9
embedding_lr: 0.004
head_lr: 0.008
vector_lr: 0.03
beta1: 0.8
weight_decay: 0.02
grad_clip: null
scheduler: wsd
warmup_steps: 10
cooldown_steps: 0.65
lr_end_pct: 0.05
