# Mostly Python code, and during the cooldown mostly the prose that is validated on. Run it in the checkout.
#
#     python train.py --config examples/cooldown_mixture.yaml
#     kilnlm compare --config examples/cooldown_mixture.yaml stages=null --sizes 1 \
#         --idea 'annealed: stages={70%: {trainset_path: {tests/*/test_*.py: 0.2, demo:train: 0.8}}}'
trainset_path: {"tests/*/test_*.py": 0.8, "demo:train": 0.2}
stages:
  70%:
    trainset_path: {"tests/*/test_*.py": 0.2, "demo:train": 0.8}
scheduler: wsd
cooldown_steps: 0.3

tokenizer: bytes
validset_path: demo:valid
seq_len: 32
batch_size: 16
d_model: 32
n_layers: 1
n_heads: 2
mlp_multiple: 8
qk_norm: true
tokens_budget: 102_400
micro_batch_size: 16
lr: 1e-2
warmup_steps: 0.1
torch_compile: false
