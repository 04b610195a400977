"""Initial weights.

Each weight is drawn on the CPU under a seed made from its name. It is therefore the same on any device and any
number of ranks, and adding a layer doesn't change the others.
"""

import inspect
import math
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.roles import Linear, ResidualOutput, Role, parameter_roles
from kilnlm.messages import UserError
from kilnlm.plugins import accepts
from kilnlm.settings import Settings
from torch_utils import derive_seed, seeded

INIT_STD = 0.02
# Every other kind takes x and context.
FORWARD_ARGUMENTS = {"norm": ("x",), "model": ("tokens", "context"), "objective": ("logits", "targets", "context")}


def build_layer(
    constructor: Callable[..., Any],
    label: str,
    path: str,
    cfg: Settings,
    layer_index: int | None = None,
    place: str = "",
) -> Any:
    """Call `constructor(cfg, layer_index)` under a seed made from the layer's `path` in the model, and check it.

    Its `kilnlm.Linear` matrices are initialised. Every other parameter keeps the value that the constructor gave it.
    `label` is its kind and name, such as "mixer attention", and `place` is an addon's.
    """
    kind = label.partition(" ")[0]
    arguments = {"cfg": cfg} if layer_index is None else {"cfg": cfg, "layer_index": layer_index}
    label = f"the {label}"
    origin = f"{label} of {_file_of(constructor)}"
    if isinstance(constructor, type) and not issubclass(constructor, nn.Module):
        raise UserError(f"{origin} must be an nn.Module")
    if not accepts(constructor, len(arguments)):
        raise UserError(f"{origin} must have __init__(self, {', '.join(arguments)})")
    with seeded(derive_seed(cfg.seed, path)):
        try:
            layer = constructor(*arguments.values())
        except (RuntimeError, NotImplementedError, TypeError):
            if torch.get_default_device().type != "meta":
                raise
            with torch.device("cpu"):  # The constructor may read tensors' values, which the meta device doesn't have.
                return constructor(*arguments.values()).to("meta")

    inputs = FORWARD_ARGUMENTS.get(kind, ("x", "context"))
    if not isinstance(layer, nn.Module):
        raise UserError(f"{origin} must be an nn.Module, not a {type(layer).__name__}")
    if kind == "block" and not hasattr(layer, "share"):
        raise UserError(f"{origin} must be a subclass of kilnlm.Block")
    if getattr(layer.forward, "__func__", None) is nn.Module.forward or not accepts(layer.forward, len(inputs)):
        raise UserError(f"{origin} must have forward(self, {', '.join(inputs)})")
    if place:
        label += f" at {place}"
    if layer_index is not None and place not in ("embedding", "head"):
        label += f" in layer {layer_index}"
    vars(layer).update(kilnlm_label=label, kilnlm_origin=origin)  # The probes watch these layers, and name them so.

    matrices = {module.weight for module in layer.modules() if isinstance(module, Linear) and module.untouched}
    init_weights(layer, cfg, matrices, prefix=f"{path}.")
    return layer


def _file_of(constructor: Any) -> str:
    module = inspect.getmodule(getattr(constructor, "func", constructor))
    return getattr(module, "__file__", None) or "this program"


def refuse_reused_parameters(model: nn.Module) -> None:
    """One process may build several models. If a plugin kept a module from one for the next, it would start trained."""
    for name, param in model.named_parameters():
        if param.requires_grad and hasattr(param, "kilnlm_has_model"):
            raise UserError(
                f"{name} belongs to a model that was built earlier, so a plugin must be keeping it in a global "
                "variable. To use one module in several blocks, override kilnlm.Block.share."
            )
        param.kilnlm_has_model = True  # type: ignore[attr-defined]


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
