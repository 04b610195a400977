# Three optimizers over learning rates, seeds and budgets, on the demo's text: docs/reports.md. SOAP needs pytorch_optimizer.
variants:
  - {optim: adamw, lr: [0.00075, 0.0015, 0.003, 0.006]}
  - {optim: muon, lr: [0.01, 0.02, 0.04]}
  - {optim: pytorch_optimizer.SOAP, rest_optim: adamw, lr: [0.0025, 0.005, 0.01, 0.02]}
steps_budget: [60, 120, 240]
seed: [0, 1]

trainset_path: demo:train
validset_path: demo:valid
seq_len: 64
d_model: 64
n_layers: 2
n_heads: 2
expand: 4
qk_norm: true
micro_batch_size: 8

embedding_lr: 0.02  # What is no hidden matrix has AdamW at these rates, under all three.
head_lr: 0.006
vector_lr: 0.01
weight_decay: 0
scheduler: wsd
warmup_steps: 10
cooldown_steps: 0.5

eval_every_steps: 0.25
log_every_steps: 5
save_last_checkpoint: false
torch_compile: false  # Compiling would take longer than a job.
