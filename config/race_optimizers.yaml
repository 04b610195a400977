# A small model with the addons of `race`, under five optimizers, each at its best learning rate: docs/benchmarks.md.
# Add yours as a variant, with a list of learning rates.
# They get the hidden matrices, and AdamW the rest. The last three need: pip install pytorch_optimizer
variants:
  - {optim: muon, lr: 0.04, muon_momentum: 0.9}
  - {optim: adamw, lr: 0.002}
  - optim: pytorch_optimizer.SOAP
    optim_args: {betas: [0.8, 0.95], precondition_frequency: 5}
    rest_optim: adamw
    lr: 0.006
  - optim: pytorch_optimizer.AdEMAMix
    optim_args: {betas: [0.8, 0.95, 0.99], alpha: 2, weight_decouple: true}
    rest_optim: adamw
    lr: 0.0005
  - optim: pytorch_optimizer.Lion
    optim_args: {betas: [0.8, 0.95]}
    rest_optim: adamw
    lr: 0.0005
seed: [0, 1, 2]

trainset_path: tokens/train
validset_path: tokens/valid
seq_len: 256

d_model: 128
n_layers: 1
n_heads: 2
expand: 2
qk_norm: true
rope_theta: 10000
addons: short_conv,bigrams,value_embeddings,ngram_copy
mup_input_mult: 50  # The embedding starts at the size of a normed vector.

steps_budget: 150
batch_size: 8

embedding_lr: 0.004
table_lr: 0.2
head_lr: 0.008
vector_lr: 0.03
beta1: 0.8
weight_decay: 0.02
grad_clip: null
scheduler: wsd
warmup_steps: 10
cooldown_steps: 0.65
lr_end_pct: 0.05
