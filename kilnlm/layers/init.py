"""Initial weights.

Each weight is drawn on the CPU under a seed made from its name. It is therefore the same on any device and any
number of ranks, and adding a layer doesn't change the others.
"""

import math
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.roles import Linear, ResidualOutput, Role, parameter_roles
from kilnlm.messages import UserError
from kilnlm.settings.keys import Settings
from torch_utils import derive_seed, seeded

INIT_STD = 0.02


def build_layer(constructor: Callable[..., Any], name: str, cfg: Settings, layer_index: int) -> nn.Module:
    """Construct a mixer, an MLP or an addon under its own seed, and initialise its `kilnlm.Linear` matrices.

    Every other parameter keeps the value that the constructor gave it.
    """
    path = f"layers.{layer_index}.{name}"
    with seeded(derive_seed(cfg.seed, path)):
        try:
            layer = constructor(cfg, layer_index)
        except (RuntimeError, NotImplementedError, TypeError):
            if torch.get_default_device().type != "meta":
                raise
            with torch.device("cpu"):  # The constructor may read tensors' values, which the meta device doesn't have.
                return constructor(cfg, layer_index).to("meta")
    if not isinstance(layer, nn.Module):
        raise UserError(f"what is registered for {path} must be an nn.Module, not a {type(layer).__name__}")
    matrices = {module.weight for module in layer.modules() if isinstance(module, Linear) and module.untouched}
    init_weights(layer, cfg, matrices, prefix=f"{path}.")
    return layer


def init_weights(module: nn.Module, cfg: Settings, matrices: Collection[Tensor], prefix: str = "") -> None:
    """Fill some of a module's matrices with normal values. `prefix` is the module's path in the model."""
    roles = parameter_roles(module)

    @torch.no_grad()
    def draw(name: str, param: Tensor) -> None:
        std = INIT_STD
        if roles[name] is Role.HIDDEN:
            std /= math.sqrt(cfg.width_ratio)  # This is muP's rule; the ratio is 1 without it.
        if isinstance(module.get_submodule(name.rpartition(".")[0]), ResidualOutput):
            std /= math.sqrt(2 * cfg.n_layers)  # As in GPT-2, so that the residual stream doesn't grow with depth.
        generator = torch.Generator().manual_seed(derive_seed(cfg.seed, prefix + name))
        if param.is_cpu:
            param.normal_(std=std, generator=generator)
        else:
            param.copy_(torch.empty(param.shape).normal_(std=std, generator=generator))

    chosen = {name: param for name, param in module.named_parameters() if param in matrices and not param.is_meta}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # torch uses only one core to draw a tensor.
        list(pool.map(draw, chosen, chosen.values()))
