"""Initial weights. Everything is drawn on the CPU under a seed from its name, so it is the same on any layout."""

import math
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.roles import Linear, ResidualOutput, Role, parameter_roles
from kilnlm.messages import UserError
from kilnlm.settings.keys import Settings
from kilnlm.settings.registry import find
from torch_utils import derive_seed, is_sharded, seeded, shard_like

INIT_STD = 0.02


def build_layer(kind: str, name: str, cfg: Settings, layer_index: int) -> nn.Module:
    path = f"layers.{layer_index}.{'attn' if kind == 'mixer' else 'mlp'}"
    return build_module(find(kind, name, cfg.plugins), path, cfg, layer_index)


def build_module(build: Callable[..., Any], path: str, cfg: Settings, layer_index: int) -> nn.Module:
    """Only its kilnlm.Linear matrices are drawn here; the rest is its constructor's."""
    with seeded(derive_seed(cfg.seed, path)):
        try:
            layer = build(cfg, layer_index)
        except (RuntimeError, NotImplementedError, TypeError):
            if torch.get_default_device().type != "meta":
                raise
            with torch.device("cpu"):  # Its constructor reads values, which tensors without memory don't have.
                return build(cfg, layer_index).to("meta")
    if not isinstance(layer, nn.Module):
        raise UserError(f"what is registered for {path} must be an nn.Module, not a {type(layer).__name__}")
    ours = {module.weight for module in layer.modules() if isinstance(module, Linear) and module.untouched}
    init_weights(layer, cfg, f"{path}.", only=ours)
    return layer


def init_weights(model: nn.Module, cfg: Settings, prefix: str = "", only: Collection[Tensor] | None = None) -> None:
    roles = parameter_roles(model)

    @torch.no_grad()
    def draw(name: str, param: Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        if roles[name] is Role.VECTOR:
            param.fill_(0.0 if leaf == "bias" else 1.0)
            return
        std = INIT_STD / math.sqrt(cfg.width_ratio) if roles[name] is Role.HIDDEN else INIT_STD
        if isinstance(model.get_submodule(owner), ResidualOutput):
            std /= math.sqrt(2 * cfg.n_layers)
        generator = torch.Generator().manual_seed(derive_seed(cfg.seed, prefix + name))
        if param.is_cpu and not is_sharded(param):
            param.normal_(std=std, generator=generator)
        else:
            param.copy_(shard_like(torch.empty(param.shape).normal_(std=std, generator=generator), param))

    chosen = {name: p for name, p in model.named_parameters() if not p.is_meta and (only is None or p in only)}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # torch draws a tensor on one core.
        list(pool.map(draw, chosen, chosen.values()))
