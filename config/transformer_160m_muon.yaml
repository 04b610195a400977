# transformer_160m with what paid on the CPU: Muon and QK-norm. It has not been run on a GPU, so sweep lr first.
# Make the data with: kilnlm prepare YOUR_TEXT --out tokens
trainset_path: tokens/train
validset_path: tokens/valid
vocab_size: 50304  # gpt2's 50,257, rounded up to a multiple of 128
seq_len: 2048

d_model: 768
n_layers: 12
n_heads: 12
bfloat16_residual: true  # It is estimated to be faster: docs/benchmarks.md.
qk_norm: true

tokens_budget: 3.2e9
batch_size: 256
micro_batch_size: 32

optim: muon
lr: 0.02
embedding_lr: 6e-3
head_lr: 3e-3
vector_lr: 3e-3
weight_decay: 0.02
scheduler: wsd
warmup_steps: 100
cooldown_steps: 0.4

cuda_matmul_allow_tf32: true
eval_every_steps: 0.05
valid_tokens: 1e7
log_every_steps: 10
save_every_steps: 0.1
