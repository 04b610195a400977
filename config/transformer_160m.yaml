# 162M parameters on 20 tokens each, for one or more 80 GB GPUs. The batch is the same on any number.
# Make the data with: kilnlm prepare YOUR_TEXT --out tokens
trainset_path: tokens/train
validset_path: tokens/valid
vocab_size: 50304  # gpt2's 50,257, rounded up to a multiple of 128
seq_len: 2048

d_model: 768
n_layers: 12
n_heads: 12
bfloat16_residual: true  # It is estimated to be faster: docs/benchmarks.md.

tokens_budget: 3.2e9
batch_size: 256
micro_batch_size: 32

lr: 3e-3
weight_decay: 0.1
scheduler: wsd
warmup_steps: 500
cooldown_steps: 0.2

eval_every_steps: 0.05
valid_tokens: 1e7
log_every_steps: 10
save_every_steps: 0.1
exp_name: transformer_160m
