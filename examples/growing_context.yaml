# Rows of 16 tokens at first, then 32, then 64. The batch shrinks as they grow, so every update has the same tokens.
#
#     python train.py --config examples/growing_context.yaml
#     kilnlm compare --config examples/growing_context.yaml stages=null --sizes 1 \
#         --idea 'growing: stages={0%: {seq_len: 16, batch_size: 32}, 30%: {seq_len: 32, batch_size: 16}, 60%: {}}'
seq_len: 64
batch_size: 8
stages:
  0%: {seq_len: 16, batch_size: 32}
  30%: {seq_len: 32, batch_size: 16}
  60%: {}

trainset_path: demo:train
validset_path: demo:valid
d_model: 32
n_layers: 1
n_heads: 2
mlp_multiple: 8
qk_norm: true
tokens_budget: 102_400
micro_batch_size: 32
lr: 1e-2
scheduler: wsd
warmup_steps: 0.1
cooldown_steps: 0.5
torch_compile: false
