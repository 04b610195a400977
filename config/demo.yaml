# A byte-level model of Python's language reference. Needs no download, and two CPU cores will do.
trainset_path: demo:train
validset_path: demo:valid
seq_len: 64

d_model: 128
n_layers: 2
n_heads: 4
expand: 2
qk_norm: true

steps_budget: 400
micro_batch_size: 16

lr: 6e-3
scheduler: wsd
warmup_steps: 0.05
cooldown_steps: 0.4

torch_compile: false  # Compiling would take as long as the run.
eval_every_steps: 0.2
sample_tokens: 400
exp_name: demo
