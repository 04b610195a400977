# A very small baseline for trying `kilnlm compare`. It needs no download, and two CPU cores will do.
trainset_path: demo:train
validset_path: demo:valid
seq_len: 32

d_model: 32
n_layers: 1
n_heads: 2
mlp_multiple: 8  # With the default of 256, every small model would have the same MLP.
qk_norm: true

tokens_per_param: 1.25  # Twice that is still less than one pass over the text at the third size.
micro_batch_size: 16

lr: 1e-2
scheduler: wsd
warmup_steps: 0.1
cooldown_steps: 0.5

torch_compile: false  # Compiling would take longer than a run.
log_every_steps: 0.05
