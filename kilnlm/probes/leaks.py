"""The probes that run before step 1: does every layer run, and does any see later tokens or the previous document?

They change some tokens of a row and watch each layer's output at the other positions.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.layers.context import describe_value
from kilnlm.messages import UserError
from kilnlm.plugins import find, listed
from kilnlm.probes.runner import (
    Probe,
    ProbeSize,
    affordable_length,
    require,
    run_layers,
    scratch_copy,
    supported_size,
    without_zeros,
)
from kilnlm.settings import KEYS, LAYER_KEYS, is_whole_model
from torch_utils import World

# As a fraction of a layer's largest output. In float32, rounding moves the outputs of a correct layer by about 1e-6
# if its shapes depend on the data.
TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 5e-2, torch.float16: 1e-2}
CPU_FLOPS = 3e9  # for each forward pass before step 1


def refuse_leaks(model: Any, world: World) -> None:
    """Raise a UserError if the model's loss would be meaningless, or if one of its layers would never run."""
    model = without_zeros(model.to(world.device))
    require(leak_probes(model, affordable_length(model, world, CPU_FLOPS), world))


def leak_probes(model: Any, length: int, world: World) -> list[Probe]:
    """For kilnlm's transformer or a whole model. They use rows of `length` tokens, if the model can run on those."""

    def forward(size: ProbeSize) -> None:
        _layer_outputs(model.train(), torch.arange(size.length) % model.cfg.vocab_size, None, size)

    size = supported_size(forward, length, model.cfg.seq_len, world)
    return [
        Probe("layers used", lambda: unused_layers(model, size)),
        *causality_probes(model, lambda: looks_ahead(model, size), lambda: crosses_documents(model, size)),
    ]


def causality_probes(model: Any, ahead: Callable[[], str | None], across: Callable[[], str | None]) -> list[Probe]:
    causal = Probe("causal", ahead, advice=", so its loss would mean nothing")
    document_starts = Probe(
        "document starts",
        across,
        advice=": make it obey context.positions, or set intra_doc_masking=false",
        harmless_because="" if model.cfg.intra_doc_masking else "intra_doc_masking is off",
    )
    return [causal, document_starts] if model.causal else [document_starts]


def unused_layers(model: Any, size: ProbeSize) -> str | None:
    """Find a layer that the settings choose and the model doesn't have, or an addon's place that it never reaches."""
    cfg = model.cfg
    pattern = listed(cfg.mixers)
    for name in pattern:
        if name not in pattern[: cfg.n_layers]:
            return f"with n_layers={cfg.n_layers}, no layer gets the mixer {name}: raise n_layers, or change mixers"
    labels = [f"{layer.kilnlm_label} " for layer in _registered_layers(model)]
    for key, kind in LAYER_KEYS.items():
        for name in listed(getattr(cfg, key)):
            chosen = kind != "addon" and getattr(cfg, key) != KEYS[key].default
            if chosen and not any(label.startswith(f"the {kind} {name} ") for label in labels):
                return f"this model has no place for the {kind} {name}, so it would do nothing: take it out of {key}"
    if is_whole_model(cfg) and (cfg.activation_checkpointing or cfg.parallel == "fsdp"):
        ran_blocks, model = set(), scratch_copy(model)
        for index, block in enumerate(model.layers):
            block.register_forward_hook(lambda *_, index=index: ran_blocks.add(index))
        _layer_outputs(model.eval(), torch.zeros(size.length, dtype=torch.long), None, size)
        if len(ran_blocks) < len(model.layers):
            return (
                f"{model.lm.kilnlm_origin} must call each of its blocks, as in block(x), because parallel=fsdp and "
                "activation_checkpointing act on those calls"
            )
    if not cfg.addons:
        return None
    ran = _layer_outputs(model.train(), torch.zeros(size.length, dtype=torch.long), None, size)
    for name in listed(cfg.addons):
        for place in find("addon", name).places:
            if not any(label.startswith(f"the addon {name} at {place}") for label, _ in ran):
                return (
                    f"the addon {name} acts at {place}, which this model (mixers={cfg.mixers}) doesn't have, so it "
                    "would do nothing: take it out of addons, or add a layer that has that place"
                )
    return None


def looks_ahead(model: Any, size: ProbeSize) -> str | None:
    """Change the second half of a row in training mode, and its last few tokens in evaluation mode."""
    cfg, model = model.cfg, scratch_copy(model)
    positions = torch.arange(size.length) if cfg.intra_doc_masking else None
    cases = [(True, size.length // 2, 0), (False, size.length - 1, cfg.steps_budget)]
    if cfg.plugins:  # A user's layer may read context.step, and open a gate only later in training.
        cases.append((True, size.length // 2, max(cfg.steps_budget - 1, 0)))
    for training, near, step in cases:
        model.step, cut = step, _prime_up_to(near)
        leak = _first_leak(model.train(training), size, positions, changed=slice(cut, None), watched=slice(cut))
        if leak:
            layer, moved = leak
            return f"{layer} looks ahead: changing later tokens moves its earlier outputs by {moved:.2g}"
    return None


def crosses_documents(model: Any, size: ProbeSize) -> str | None:
    """Pack two documents into a row, and change the first."""
    cut = _prime_up_to(size.length // 2)
    positions = torch.cat([torch.arange(cut), torch.arange(size.length - cut)])
    leak = _first_leak(model.train(), size, positions, changed=slice(cut), watched=slice(cut, None))
    if leak:
        layer, moved = leak
        return f"{layer} ignores document starts: changing one document moves the next one's outputs by {moved:.2g}"
    return None


def _first_leak(
    model: Any, size: ProbeSize, positions: Tensor | None, changed: slice, watched: slice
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
    for call, output in before.items():
        # A user's block may give a layer only some tokens. Then only the block's own output can be compared.
        if call not in after or output.shape != after[call].shape or output.shape[:2] != (1, size.length):
            continue
        moved = (output - after[call])[:, watched].abs().max()
        if moved > TOLERANCE[size.dtype] * output.abs().max():
            return call[0], moved.item()
    return None


@torch.no_grad()
def _layer_outputs(model: Any, ids: Tensor, positions: Tensor | None, size: ProbeSize) -> dict[tuple[str, int], Tensor]:
    """Run one row, and return each output under its layer's name and its number among that layer's calls."""
    model = scratch_copy(model)
    outputs: dict[tuple[str, int], Tensor] = {}
    calls: Counter[str] = Counter()

    def record(layer: Any, arguments: tuple[Any, ...], output: Any) -> None:
        if layer is getattr(model, "lm", None):
            model.check_logits(output, arguments[0])
        elif not isinstance(output, Tensor) or (arguments and output.shape != arguments[0].shape):
            raise UserError(
                f"{layer.kilnlm_origin} returns {describe_value(output)}, not one tensor of its input's shape. "
                "A loss goes to context.add_loss, and a number to context.log."
            )
        calls[layer.kilnlm_label] += 1
        # The -inf of a forbidden token's logit would make every difference look small.
        outputs[layer.kilnlm_label, calls[layer.kilnlm_label]] = output.float().nan_to_num(neginf=0)

    for layer in _registered_layers(model):
        layer.register_forward_hook(record)
    run_layers(model, ids, positions, size)
    return outputs


def _registered_layers(model: nn.Module) -> list[Any]:
    """Every mixer, MLP and addon, and a plugin's blocks, norms or whole model."""
    return [module for module in model.modules() if hasattr(module, "kilnlm_label")]


def _prime_up_to(n: int) -> int:
    """Rows are cut at a prime. A cut on the edge of a layer's chunks would miss a leak inside a chunk."""
    return next((k for k in range(n, 1, -1) if all(k % d for d in range(2, math.isqrt(k) + 1))), 1)
