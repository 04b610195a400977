# The recipe of Tack et al. for DistilGPT2, for a GPU. See docs/memory.md. The length is ours.
mode: amortize
trainset_path: squad_train.jsonl.gz
validset_path: squad_valid.jsonl.gz
base: distilbert/distilgpt2
encoder: google-t5/t5-small
seq_len: 64

memory_slots: 12
prefix_length: 2
bank_size: 16

epochs: 50
micro_batch_size: 1
batch_size: 4

lr: 1e-4
beta2: 0.999
weight_decay: 0
scheduler: warmup_constant
warmup_steps: 0.01

torch_compile: false
eval_every_steps: 0.05
save_every_steps: 0.05
keep_checkpoints: 2
