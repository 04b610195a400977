"""A ReLU MLP with an L1 penalty on its activations. It shows an auxiliary loss and a logged metric.

kilnlm train plugins=examples/sparse_mlp.py mlp_class=sparse sparsity_weight=0.1 exp_name=sparse
"""

from torch import nn

import kilnlm

kilnlm.setting("sparsity_weight", 0.01, "weight of the L1 penalty on the MLP's activations", low=0)


@kilnlm.mlp("sparse")
class SparseMLP(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.weight = cfg.sparsity_weight
        self.up_proj = kilnlm.Linear(cfg.d_model, 4 * cfg.d_model)
        self.down_proj = kilnlm.ResidualOutput(4 * cfg.d_model, cfg.d_model)

    def forward(self, x, context):
        hidden = self.up_proj(x).relu()
        # Both take one value for each row, so that the micro-batch size can't change the result.
        context.add_loss("l1", hidden.mean((1, 2)), self.weight)
        context.log("active", (hidden > 0).float().mean((1, 2)))
        return self.down_proj(hidden)
