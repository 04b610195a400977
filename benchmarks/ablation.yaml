# The optimizers, each over a grid of rates, and then the fast_cpu preset with one choice undone.
trainset_path: tokens/train
validset_path: tokens/valid
seq_len: 64
d_model: 128
n_layers: 2
n_heads: 4
n_kv_heads: 1
expand: 2
qk_norm: true
rope_theta: 20
steps_budget: 160
micro_batch_size: 16
beta1: 0.8
muon_momentum: 0.75
weight_decay: 0
grad_clip: 0.3
scheduler: wsd
warmup_steps: 16
cooldown_steps: 0.65
torch_compile: false
save_last_checkpoint: false

variants:
  - {optim: adamw, lr: [0.001, 0.002, 0.004, 0.008]}
  - {optim: nadamw, lr: [0.001, 0.002, 0.004, 0.008]}
  - {optim: sgd, lr: [0.2, 0.4, 0.8]}
  - {optim: signSGD, lr: [0.00035, 0.0007, 0.0014, 0.0028]}
  - {optim: adafactor, lr: [0.03, 0.06, 0.12]}
  - {optim: sfo_adamw, lr: [0.002, 0.004, 0.008], scheduler: warmup_constant}
  - {optim: muon, lr: [0.02, 0.04, 0.08], embedding_lr: 0.03, head_lr: 0.004, vector_lr: 0.01}
  - {optim: muon, lr: 0.04}
  - {optim: muon, lr: 0.04, embedding_lr: 0.03, head_lr: 0.004, vector_lr: 0.01, qk_norm: false}
  - {optim: muon, lr: 0.04, embedding_lr: 0.03, head_lr: 0.004, vector_lr: 0.01, n_kv_heads: 4}
  - {optim: muon, lr: 0.04, embedding_lr: 0.03, head_lr: 0.004, vector_lr: 0.01, rope_theta: 500000}
  - {optim: muon, lr: 0.04, embedding_lr: 0.03, head_lr: 0.004, vector_lr: 0.01, mlp_class: mlp_relu_sq}
seed: [0, 1, 2]
