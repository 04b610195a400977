# The least time to a fair loss on two CPU cores. For byte tokens:
#   kilnlm prepare YOUR_TEXT --out tokens --tokenizer bytes
trainset_path: tokens/train
validset_path: tokens/valid
seq_len: 64

d_model: 128
n_layers: 2
n_heads: 4
expand: 2
mlp_class: mlp_relu_sq
qk_norm: true
zero_init: true

steps_budget: 200
micro_batch_size: 16

optim: muon
lr: 0.03
embedding_lr: 0.05
head_lr: 0.004
vector_lr: 0.01
weight_decay: 0
scheduler: wsd
cooldown_steps: 0.6

torch_compile: false  # Compiling would take longer than the run.
