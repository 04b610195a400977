# The least time to a fair loss on two CPU cores. For byte tokens:
#   kilnlm prepare YOUR_TEXT --out tokens --tokenizer bytes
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

optim: muon
lr: 0.04
muon_momentum: 0.75
embedding_lr: 0.03
head_lr: 0.004
vector_lr: 0.01
beta1: 0.8
weight_decay: 0
grad_clip: 0.3
scheduler: wsd
warmup_steps: 5
cooldown_steps: 0.65

torch_compile: false  # Compiling would take longer than the run.
