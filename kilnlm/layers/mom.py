"""Mixture-of-Memories (Du et al., 2025): a DeltaNet whose tokens also write and read a few of n_memories more states.

Every memory is run on every token, and ignores those not routed to it. So keys and values are convolved
along the whole row, where the paper's code convolves each memory's own tokens.
"""

import torch.nn.functional as F
from torch import Tensor, nn

import kilnlm
from kilnlm.layers.context import Context
from kilnlm.layers.deltanet import DeltaNet, Writer
from kilnlm.layers.router import Router
from kilnlm.settings.keys import Settings
from kilnlm.settings.registry import mixer_of_each_layer

kilnlm.setting("n_memories", 4, "memories in each layer, besides the shared one", model=True, low=1, high=256)
kilnlm.setting("memories_per_token", 2, "how many memories each token writes and reads", model=True, low=1)


def check_settings(cfg: Settings) -> str | None:
    if cfg.memories_per_token > cfg.n_memories:
        return f"memories_per_token ({cfg.memories_per_token}) is above n_memories ({cfg.n_memories})"
    return None


@kilnlm.mixer("mom", reads="balance_weight", check=check_settings)
class MixtureOfMemories(DeltaNet):
    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__(cfg, layer_index)  # Its own state is the shared memory.
        self.memories = nn.ModuleList(Writer(cfg) for _ in range(cfg.n_memories))
        n_routers = max(mixer_of_each_layer(cfg).count("mom"), 1)
        self.router = Router(cfg, "memory", cfg.n_memories, cfg.memories_per_token, n_routers)
        self.idle_params = (cfg.n_memories - cfg.memories_per_token) * sum(p.numel() for p in self.writer.parameters())
        self.extra_flops *= 1 + cfg.memories_per_token

    def forward(self, x: Tensor, context: Context) -> Tensor:
        weights, chosen = self.router.choose(x, context)
        zeros = weights.new_zeros(*x.shape[:2], len(self.memories))
        # The padding is the shared memory, which every token uses in full.
        shares = F.pad(zeros.scatter(-1, chosen, weights), (1, 0), value=1)
        routed = F.pad(zeros.scatter(-1, chosen, 1), (1, 0), value=1)
        y = self.read(x, context, [self.writer, *self.memories], routed)
        return self.output((shares[..., None, None] * y).sum(2), x)
