"""A gated short convolution in place of attention. It keeps packed documents apart, and decodes from a cache.

kilnlm train plugins=examples/gated_conv.py mixers=gated_conv,attention exp_name=conv
"""

import torch
import torch.nn.functional as F
from torch import nn

import kilnlm

kilnlm.setting("gated_conv_taps", 4, "tokens that gated_conv sees", model=True, low=1)


@kilnlm.mixer("gated_conv")
class GatedConv(nn.Module):
    def __init__(self, cfg, layer_index):
        super().__init__()
        self.in_proj = kilnlm.Linear(cfg.d_model, 2 * cfg.d_model)
        self.taps = nn.ParameterList(torch.full((cfg.d_model,), 0.5**back) for back in range(cfg.gated_conv_taps))
        self.out_proj = kilnlm.ResidualOutput(cfg.d_model, cfg.d_model)

    def forward(self, x, context):
        gate, values = self.in_proj(x).chunk(2, dim=-1)
        length, reach = x.size(1), len(self.taps)
        # While decoding, the values of the last few tokens come from the cache. Otherwise zeros precede the row.
        past = (context.cache or {}).get("past", values.new_zeros(len(x), reach, x.size(2)))
        values = torch.cat([past, values], dim=1)
        if context.cache is not None:
            context.cache["past"] = values[:, -reach:]
        y = 0
        for back, tap in enumerate(self.taps):
            earlier = values[:, reach - back :][:, :length]  # the value from `back` tokens ago
            same_document = (context.positions >= back)[..., None]
            y = y + tap * earlier * same_document
        return self.out_proj(F.silu(gate) * y)
