# A recipe like that of `race` at 160M parameters, and 39M more in the table of value_embeddings. It has not been run
# on a GPU, so sweep lr first. Left out: bigrams, which nanochat found not to pay at scale, and short_conv and ngram_copy,
# which neither it nor modded-nanogpt has.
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
rope_theta: 10000
addons: value_embeddings
mup_input_mult: 50  # The embedding starts at the size of a normed vector.

tokens_budget: 3.2e9
batch_size: 256
micro_batch_size: 32

optim: muon
lr: 0.02
embedding_lr: 4e-3
table_lr: 0.1
head_lr: 4e-3
vector_lr: 0.01
beta1: 0.8
weight_decay: 0.02
scheduler: wsd
warmup_steps: 100
cooldown_steps: 0.65
lr_end_pct: 0.05

cuda_matmul_allow_tf32: true
eval_every_steps: 0.05
valid_tokens: 1e7
log_every_steps: 10
save_every_steps: 0.1
