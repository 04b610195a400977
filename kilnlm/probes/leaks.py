"""The probes that run before step 1: does every layer run, and does any see later tokens or the previous document?

They change some tokens of a row and watch each layer's output at the other positions.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.context import describe_value
from kilnlm.messages import UserError
from kilnlm.probes.runner import (
    Probe,
    ProbeSize,
    affordable_length,
    require,
    scratch_copy,
    supported_size,
    without_zeros,
)
from kilnlm.settings.registry import find, listed
from models import Addons, Transformer, mixer_name
from torch_utils import World, seeded

# As a fraction of a layer's largest output. In float32, rounding moves the outputs of a correct layer by about 1e-6
# if its shapes depend on the data.
TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 5e-2, torch.float16: 1e-2}
CPU_FLOPS = 3e9  # for each forward pass before step 1


def refuse_leaks(model: Transformer, world: World) -> None:
    """Raise a UserError if the model's loss would be meaningless, or if one of its layers would never run."""
    model = without_zeros(model.to(world.device))
    require(leak_probes(model, affordable_length(model, world, CPU_FLOPS), world))


def leak_probes(model: Transformer, length: int, world: World) -> list[Probe]:
    """They use rows of `length` tokens, if the model can run on those."""

    def forward(size: ProbeSize) -> None:
        _layer_outputs(model.train(), torch.arange(size.length) % model.cfg.vocab_size, None, size)

    size = supported_size(forward, length, model.cfg.seq_len, world)
    return [
        Probe("layers used", lambda: unused_layers(model, size)),
        Probe("causal", lambda: looks_ahead(model, size), advice=", so its loss would mean nothing"),
        Probe(
            "document starts",
            lambda: crosses_documents(model, size),
            advice=": make it obey context.positions, or set intra_doc_masking=false",
            harmless_because="" if model.cfg.intra_doc_masking else "intra_doc_masking is off",
        ),
    ]


def unused_layers(model: Transformer, size: ProbeSize) -> str | None:
    """Find a mixer that no block gets, or a place of an addon that the forward pass never reaches."""
    cfg = model.cfg
    if cfg.began_in_format < 3:  # Earlier releases accepted such runs, and they must still resume.
        return None
    pattern = listed(cfg.mixers)
    for name in pattern:
        if name not in pattern[: cfg.n_layers]:
            return f"with n_layers={cfg.n_layers}, no layer gets the mixer {name}: raise n_layers, or change mixers"
    if not cfg.addons:
        return None
    ran = _layer_outputs(model.train(), torch.zeros(size.length, dtype=torch.long), None, size)
    for name in listed(cfg.addons):
        for place in find("addon", name, cfg.plugins).places:
            if not any(label.startswith(f"the addon {name} at ") and label.endswith(f"at_{place}") for label in ran):
                return (
                    f"the addon {name} acts at {place}, which this model (mixers={cfg.mixers}) doesn't have, so it "
                    "would do nothing: take it out of addons, or add a layer that has that place"
                )
    return None


def looks_ahead(model: Transformer, size: ProbeSize) -> str | None:
    """Change the second half of a row in training mode, and its last few tokens in evaluation mode."""
    positions = torch.arange(size.length) if model.cfg.intra_doc_masking else None
    for training, near in ((True, size.length // 2), (False, size.length - 1)):
        cut = _prime_up_to(near)
        leak = _first_leak(model.train(training), size, positions, changed=slice(cut, None), watched=slice(cut))
        if leak:
            layer, moved = leak
            return f"{layer} looks ahead: changing later tokens moves its earlier outputs by {moved:.2g}"
    return None


def crosses_documents(model: Transformer, size: ProbeSize) -> str | None:
    """Pack two documents into a row, and change the first."""
    cut = _prime_up_to(size.length // 2)
    positions = torch.cat([torch.arange(cut), torch.arange(size.length - cut)])
    leak = _first_leak(model.train(), size, positions, changed=slice(cut), watched=slice(cut, None))
    if leak:
        layer, moved = leak
        return f"{layer} ignores document starts: changing one document moves the next one's outputs by {moved:.2g}"
    return None


def _first_leak(
    model: Transformer, size: ProbeSize, positions: Tensor | None, changed: slice, watched: slice
) -> tuple[str, float] | None:
    """The first layer whose `watched` outputs move when the `changed` tokens do, and how far they move.

    Each layer is compared with the size of its own output, so a small layer's leak isn't lost in the residual stream.
    """
    if size.length < 2:
        return None
    n_ids = model.cfg.vocab_size
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(n_ids, (size.length,), generator=generator)
    offsets = torch.randint(1, max(n_ids, 2), (size.length,), generator=generator)
    other_ids = ids.clone()
    other_ids[changed] = (ids + offsets)[changed] % n_ids

    before = _layer_outputs(model, ids, positions, size)
    after = _layer_outputs(model, other_ids, positions, size)
    for layer, output in before.items():
        moved = (output - after[layer])[:, watched].abs().max()
        if moved > TOLERANCE[size.dtype] * output.abs().max():
            return layer, moved.item()
    return None


@torch.no_grad()
def _layer_outputs(model: Transformer, ids: Tensor, positions: Tensor | None, size: ProbeSize) -> dict[str, Tensor]:
    """Run one row, and return each layer's output, in the order in which the layers ran."""
    model = scratch_copy(model)
    device = model.head_weight.device
    outputs = {}

    def record(label: str, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if not isinstance(output, Tensor) or output.shape != arguments[0].shape:
            raise UserError(
                f"{label} returns {describe_value(output)}, not one tensor of its input's shape. "
                "A loss goes to context.add_loss, and a number to context.log."
            )
        outputs[label] = output.float().clone()

    for label, layer in _labelled_layers(model):
        layer.register_forward_hook(functools.partial(record, label))
    with seeded(0), size.autocast(device):
        row_positions = None if positions is None else positions[None].to(device)
        model.hidden_states(model.new_context(ids[None].to(device), row_positions))
    return outputs


def _labelled_layers(model: Transformer) -> Iterator[tuple[str, nn.Module]]:
    """Every mixer, MLP and addon, with the words that name it in a message."""
    for index, block in enumerate(model.layers):
        yield f"the mixer {mixer_name(model.cfg, index)} in layer {index}", block.attn
        yield f"the MLP {model.cfg.mlp_class} in layer {index}", block.mlp
    for path, module in model.named_modules():
        if isinstance(module, Addons):
            for name, addon in module.items():
                yield f"the addon {name} at {path}", addon


def _prime_up_to(n: int) -> int:
    """Rows are cut at a prime. A cut on the edge of a layer's chunks would miss a leak inside a chunk."""
    return next((k for k in range(n, 1, -1) if all(k % d for d in range(2, math.isqrt(k) + 1))), 1)
