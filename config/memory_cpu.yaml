# The same models as memory_distilgpt2, with smaller banks and shorter documents, for half an hour of one CPU core.
mode: amortize
trainset_path: squad_train.jsonl.gz
validset_path: squad_valid.jsonl.gz
base: distilbert/distilgpt2
encoder: google-t5/t5-small
seq_len: 64

bank_size: 8
document_tokens: 192

steps_budget: 310
micro_batch_size: 1

lr: 1e-4
beta2: 0.999
weight_decay: 0
scheduler: wsd
warmup_steps: 10
cooldown_steps: 0.2

torch_compile: false
