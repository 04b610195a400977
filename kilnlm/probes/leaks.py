"""Whether a layer sees what it must not: later tokens, or the document before. And whether it runs at all."""

import copy
import functools
import math
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from kilnlm.layers.addons import Addons
from kilnlm.layers.roles import Linear
from kilnlm.layers.uses import elementwise_slots
from kilnlm.messages import UserError
from kilnlm.settings.registry import find, listed
from models import Block, Transformer
from torch_utils import World, seeded

M = TypeVar("M", bound=nn.Module)
T = TypeVar("T")
# Of a layer's largest output. Rounding moves a right layer by about 1e-6 in float32, if its shapes depend on the data.
TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 5e-2, torch.float16: 1e-2}
SHORTEST, LONGEST, CPU_FLOPS = 16, 2048, 3e9
OWN_LAYERS = ("at_embedding", "layers", "at_head")
KINDS = {"attn": "mixer", "mlp": "MLP"}


def refuse_leaks(model: Transformer, world: World) -> set[tuple[str, str]]:
    """Returns what the same look found of the parameters' uses."""
    model, length = without_zeros(model.to(world.device)), affordable_length(model, world, CPU_FLOPS)
    if problem := retry_at_full_size(functools.partial(looks_ahead, model), length, model.cfg.seq_len, world):
        raise UserError(f"{problem}, so its loss would mean nothing")
    if problem := retry_at_full_size(functools.partial(unused_layers, model), SHORTEST, model.cfg.seq_len, world):
        raise UserError(problem)
    if model.cfg.intra_doc_masking and (
        problem := retry_at_full_size(functools.partial(crosses_documents, model), length, model.cfg.seq_len, world)
    ):
        raise UserError(f"{problem}: make it obey context.positions, or set intra_doc_masking=false")

    def uses(length: int, dtype: torch.dtype) -> set[tuple[str, str]]:
        ids = torch.arange(length, device=world.device)[None] % model.cfg.vocab_size
        with torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32):
            return elementwise_slots(model, lambda: twin(model).train().hidden_states(ids))

    return retry_at_full_size(uses, min(length, SHORTEST), model.cfg.seq_len, world)


def looks_ahead(model: Transformer, length: int, dtype: torch.dtype) -> str | None:
    """The row is cut at primes, so that a cut can't hide on the edge of a layer's chunks."""
    positions = torch.arange(length) if model.cfg.intra_doc_masking else None
    for training, cut in ((True, _prime_up_to(length // 2)), (False, _prime_up_to(length - 1))):
        if found := _first_moved(model.train(training), length, positions, slice(cut, None), slice(cut), dtype):
            return f"{found[0]} looks ahead: changing later tokens moves its earlier outputs by {found[1]:.2g}"
    return None


def crosses_documents(model: Transformer, length: int, dtype: torch.dtype) -> str | None:
    cut = _prime_up_to(length // 2)
    positions = torch.cat([torch.arange(cut), torch.arange(length - cut)])
    if found := _first_moved(model.train(), length, positions, slice(cut), slice(cut, None), dtype):
        return (
            f"{found[0]} ignores document starts: changing one document moves the next one's outputs by {found[1]:.2g}"
        )
    return None


def unused_layers(model: Transformer, length: int, dtype: torch.dtype) -> str | None:
    """A mixer that no block gets, or a place of an addon that a forward pass never comes by."""
    cfg = model.cfg
    if cfg.began_in_format < 3:
        return None
    pattern = listed(cfg.mixers)
    if unused := [name for name in pattern if name not in pattern[: cfg.n_layers]]:
        return f"with n_layers={cfg.n_layers}, no layer gets the mixer {unused[0]}: raise n_layers, or change mixers"
    ids = torch.zeros(min(length, cfg.seq_len), dtype=torch.long)
    ran = _outputs(model.train(), ids, None, dtype) if cfg.addons else {}
    for name in listed(cfg.addons):
        for place in find("addon", name, cfg.plugins).places:
            if not any(label.startswith(f"the addon {name} at ") and label.endswith(f"at_{place}") for label in ran):
                return (
                    f"the addon {name} acts at {place}, which this model (mixers={cfg.mixers}) doesn't have, so it "
                    "would do nothing: take it out of addons, or add a layer that has that place"
                )
    return None


def retry_at_full_size(probe: Callable[[int, torch.dtype], T], length: int, seq_len: int, world: World) -> T:
    """A short row in float32 tells most for least, but a layer may insist on whole rows or on the run's dtype."""
    *cheaper, last = dict.fromkeys([(length, torch.float32), (seq_len, torch.float32), (seq_len, world.dtype)])
    for attempt in cheaper:
        try:
            return probe(*attempt)
        except UserError:
            raise
        except Exception:
            continue
    return probe(*last)


def affordable_length(model: Any, world: World, flops: float) -> int:
    """On a CPU, what a forward pass of so many FLOPs buys."""
    body = sum(param.numel() for param in model.layers.parameters())
    tokens = max(int(flops / max(2 * body, 1)), SHORTEST) if world.device.type == "cpu" else LONGEST
    return min(tokens, LONGEST, model.cfg.seq_len)


@torch.no_grad()
def without_zeros(model: M) -> M:
    """A twin in which no weight hides a path, as an output that starts at zero or a gate that starts shut would."""
    model, generator = twin(model), torch.Generator().manual_seed(0)
    for module in (module for name in OWN_LAYERS for module in model.get_submodule(name).modules()):
        for name, param in module.named_parameters(recurse=False):
            drawn = isinstance(module, Linear) and param.ndim == 2 and param[0].abs().median() > 1e-4
            if param.is_floating_point() and not drawn:
                size = 1 / math.sqrt(param[0].numel()) if param.ndim > 1 else 0.5
                noise = torch.randn(param.shape, generator=generator).to(param) * size
                noise = noise if param.ndim > 1 else noise.abs()  # A vector may be a rate or a variance.
                values = torch.where(param.abs() < 1e-3, noise, param.clamp(-3, 3))
                module._parameters[name] = nn.Parameter(values, param.requires_grad)
    return model


def twin(module: M) -> M:
    """It shares the parameters. Buffers and attributes that a forward pass changes stay its own."""
    other = object.__new__(type(module))
    for key, value in vars(module).items():
        if isinstance(value, dict | list | set | deque):
            value = copy.copy(value)
        vars(other)[key] = value.clone() if type(value) is Tensor else value
    other._buffers.update({name: buffer.clone() for name, buffer in module.named_buffers(recurse=False)})
    other._modules.update({name: twin(child) for name, child in module._modules.items() if child is not None})
    return other


def _first_moved(
    model: Transformer, length: int, positions: Tensor | None, changed: slice, watched: slice, dtype: torch.dtype
) -> tuple[str, float] | None:
    """Each layer is measured against its own output, so that a small one's leak isn't lost in the residual stream."""
    n_ids, generator = model.cfg.vocab_size, torch.Generator().manual_seed(0)
    ids = torch.randint(n_ids, (length,), generator=generator)
    other = ids.clone()
    other[changed] = (ids + torch.randint(1, max(n_ids, 2), (length,), generator=generator))[changed] % n_ids
    before, after = (_outputs(model, row, positions, dtype) for row in (ids, other))
    for name, output in before.items() if length > 1 else ():
        if (moved := (output - after[name])[:, watched].abs().max()) > TOLERANCE[dtype] * output.abs().max():
            return name, moved.item()
    return None


@torch.no_grad()
def _outputs(model: Transformer, ids: Tensor, positions: Tensor | None, dtype: torch.dtype) -> dict[str, Tensor]:
    model, outputs, device = twin(model), {}, model.head_weight.device

    def record(name: str, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if not isinstance(output, Tensor) or output.shape != arguments[0].shape:
            found = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise UserError(
                f"{name} returns {found}, not one tensor of its input's shape. "
                "A loss goes to context.add_loss, and a number to context.log."
            )
        outputs[name] = output.float().clone()

    for index, block in enumerate(cast(Iterable[Block], model.layers)):
        for part, name in block.names.items():
            label = f"the {KINDS[part]} {name} in layer {index}"
            block.get_submodule(part).register_forward_hook(functools.partial(record, label))
    for path, addons in model.named_modules():
        for name, addon in addons.items() if isinstance(addons, Addons) else ():
            addon.register_forward_hook(functools.partial(record, f"the addon {name} at {path}"))
    with seeded(0), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        model.hidden_states(ids[None].to(device), None if positions is None else positions[None].to(device))
    return outputs


def _prime_up_to(n: int) -> int:
    return next((k for k in range(n, 1, -1) if all(k % d for d in range(2, math.isqrt(k) + 1))), 1)
