# The baseline of modded-nanogpt's optimizer track, whose published loss is 3.2787. It has NOT been run at full size here.
# The data is the dataset kjj0/fineweb10B-gpt2 on the Hugging Face Hub: the validation shard and 18 training shards.
plugins: examples/optimizer_track.py
trainset_path: data/fineweb10B/fineweb_train_*.bin
validset_path: data/fineweb10B/fineweb_val_*.bin
sampler: sequential
valid_tokens: 10485760
vocab_size: 50304
seq_len: 1024

model: track
d_model: 768
n_layers: 12

steps_budget: 3250
batch_size: 512
micro_batch_size: 32

optim: track_muon  # Put your optimizer here.
lr: 0.025
weight_decay: 0.05
muon_momentum: 0.95
rest_optim: track_adamw
embedding_lr: 0.7
head_lr: 0.004
vector_lr: 0.015
grad_clip: null

scheduler: wsd
warmup_steps: 0
cooldown_steps: 0.7
lr_end: 0

eval_every_steps: 125
log_every_steps: 25
