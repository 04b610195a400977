# `race` with more width, a second layer and nine times the steps, for a few minutes on 2 cores: docs/benchmarks.md.
# Make the data with: kilnlm prepare YOUR_TEXT --out tokens --train_tokenizer 4096
trainset_path: tokens/train
validset_path: tokens/valid
seq_len: 256

d_model: 96
n_layers: 2
n_heads: 2
expand: 2
mlp_multiple: 32
qk_norm: true
rope_theta: 10000
addons: short_conv,bigrams,value_embeddings,ngram_copy
mup_input_mult: 50  # The embedding starts at the size of a normed vector.

steps_budget: 1480
batch_size: 8

optim: muon
lr: 0.025
muon_momentum: 0.9
embedding_lr: 0.005
table_lr: 0.2
head_lr: 0.016
vector_lr: 0.03
beta1: 0.6
beta2: 0.99
weight_decay: 0.02
grad_clip: null
scheduler: wsd
warmup_steps: 5
cooldown_steps: 0.6
lr_end_pct: 0.05
