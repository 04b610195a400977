# One long run at a constant learning rate, to branch cooldowns from. See docs/sweeps.md.
trainset_path: tokens/train
validset_path: tokens/valid
seq_len: 64

d_model: 64
n_layers: 2
n_heads: 2
qk_norm: true
rope_theta: 100

steps_budget: 3200
micro_batch_size: 16

lr: 4e-3
scheduler: warmup_constant
warmup_steps: 40

torch_compile: false
eval_every_steps: 200
valid_tokens: 200000
save_every_steps: 400
