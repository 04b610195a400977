# Does the best learning rate stay put as the model widens? With muP it should. See docs/sweeps.md.
trainset_path: tokens/train
validset_path: tokens/valid
seq_len: 64

mup_base_width: [null, 32]
variants:  # The head size stays 32.
  - {d_model: 32, n_heads: 1}
  - {d_model: 96, n_heads: 3}
  - {d_model: 288, n_heads: 9}
n_layers: 2
expand: 8
mlp_class: mlp_relu_sq

steps_budget: 150
micro_batch_size: 16

lr: [0.001, 0.002, 0.004, 0.008, 0.016, 0.032]
scheduler: wsd
warmup_steps: 0.1
cooldown_steps: 0.4

torch_compile: false
valid_tokens: 50000
save_last_checkpoint: false
