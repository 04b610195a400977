"""The probes that run before step 1: does every layer run, and does any see later tokens or the previous document?

A probe runs the real model on a row of tokens, inside a `trial` that leaves no trace in it. These ones change some of
the tokens, and watch each layer's output at the other positions. Each returns what is wrong, or None.
kilnlm/optim/probes.py tries a user's optimizer in the same way, and `kilnlm check` adds probes that train.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kilnlm.layers.context import describe_value
from kilnlm.layers.uses import elementwise_slots, roles_from_use
from kilnlm.messages import UserError, first_line, notice
from kilnlm.plugins import find, listed
from kilnlm.settings import KEYS, LAYER_KEYS, Settings, is_whole_model, optimizers_to_try
from kilnlm.state import trial
from models import Transformer
from torch_utils import World, autocast

# As a fraction of a layer's largest output. In float32, rounding moves the outputs of a correct layer by about 1e-6
# if its shapes depend on the data.
TOLERANCE = {torch.float32: 5e-5, torch.bfloat16: 5e-2, torch.float16: 1e-2}
CPU_FLOPS = 3e9  # for each forward pass before step 1
MIN_LENGTH, MAX_LENGTH = 16, 2048


class ProbeSize(NamedTuple):
    """The length of a probe's rows, and its device and precision."""

    length: int
    world: World


def probe_optimizers(given: Settings, world: World) -> Settings:
    """Refuse settings that a user's optimizer would ignore, and decide the default weight decay for it."""
    if not optimizers_to_try(given):
        return given
    from kilnlm.optim.probes import try_optimizers

    return try_optimizers(given, world.device)


def probe_model(model: Any, world: World) -> None:
    """Refuse a model whose loss would be meaningless, and find the roles of its parameters."""
    if hasattr(model, "looks_ahead"):  # A Hugging Face model has probed itself, since `eval` needs that too.
        if model.has_unbalanced_experts:
            notice("warning: nothing balances this model's experts: it has no balance loss, and no bias is moved")
        return
    cfg, probed = model.cfg, model
    if model.device.type == "meta":  # It is to be sharded, and may not fit on one device. So probe its first blocks.
        probed = Transformer(cfg.replace(n_layers=min(cfg.n_layers, 2 * len(listed(cfg.mixers)))))
    with without_zeros(probed.to(world.device)):
        size = forward_size(probed, affordable_length(probed, world, CPU_FLOPS), world)
        problem = unused_layers(probed, size) or (model.causal and looks_ahead(probed, size))
        if problem := problem or (cfg.intra_doc_masking and crosses_documents(probed, size)):
            raise UserError(problem)
    find_roles(model, probed, world)


def find_roles(model: Any, probed: Any, world: World) -> None:
    """Record the roles that uses.py finds. `probed` is the model, or one with fewer blocks."""

    def output() -> Tensor:
        with trial(probed), without_zeros(probed):
            size = forward_size(probed, min(MIN_LENGTH, model.cfg.seq_len), world)
            return _run_layers(probed.train(), torch.arange(size.length) % model.cfg.vocab_size, None, size)

    if isinstance(model, Transformer):
        model.elementwise = elementwise_slots(probed, output)
    elif is_whole_model(model.cfg):
        model.found_roles = roles_from_use(probed, output, model.cfg.vocab_size)


def unused_layers(model: Any, size: ProbeSize) -> str | None:
    """Find a layer that the settings choose and the model doesn't have, or an addon's place that it never reaches."""
    cfg, row = model.cfg, torch.zeros(size.length, dtype=torch.long)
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
        called = set()
        with _watching(model.layers, lambda block, *_: called.add(block)):
            _layer_outputs(model, row, None, size)
        if len(called) < len(model.layers):
            return (
                f"{model.lm.kilnlm_origin} must call each of its blocks, as in block(x), because parallel=fsdp and "
                "activation_checkpointing act on those calls"
            )
    ran = _layer_outputs(model, row, None, size) if cfg.addons else {}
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
    cfg = model.cfg
    positions = torch.arange(size.length) if cfg.intra_doc_masking else None
    cases = [(True, size.length // 2, 0), (False, size.length - 1, cfg.steps_budget)]
    if cfg.plugins:  # A user's layer may read context.step, and open a gate only later in training.
        cases.append((True, size.length // 2, max(cfg.steps_budget - 1, 0)))
    for training, near, step in cases:
        with trial(model):
            model.step, cut = step, _prime_up_to(near)
            leak = _first_leak(model.train(training), size, positions, changed=slice(cut, None), watched=slice(cut))
        if leak:
            return (
                f"{leak[0]} looks ahead: changing later tokens moves its earlier outputs by {leak[1]:.2g}, "
                "so its loss would mean nothing"
            )
    return None


def crosses_documents(model: Any, size: ProbeSize) -> str | None:
    """Pack two documents into a row, and change the first."""
    cut = _prime_up_to(size.length // 2)
    positions = torch.cat([torch.arange(cut), torch.arange(size.length - cut)])
    if leak := _first_leak(model, size, positions, changed=slice(cut), watched=slice(cut, None)):
        advice = ": make it obey context.positions, or set intra_doc_masking=false" * model.cfg.intra_doc_masking
        return (
            f"{leak[0]} ignores document starts: changing one document moves the next one's outputs by "
            f"{leak[1]:.2g}{advice}"
        )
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
        # A user's block may give a layer only some tokens. Then only the outputs after it can be compared.
        if call not in after or output.shape != after[call].shape or output.shape[:2] != (1, size.length):
            continue
        moved = (output - after[call])[:, watched].abs().max()
        if moved > TOLERANCE[size.world.dtype] * output.abs().max():
            return call[0], moved.item()
    return None


@torch.no_grad()
def _layer_outputs(model: Any, ids: Tensor, positions: Tensor | None, size: ProbeSize) -> dict[tuple[str, int], Tensor]:
    """Run one row, and return each output under its layer's name and its number among that layer's calls."""
    outputs: dict[tuple[str, int], Tensor] = {}
    calls: Counter[str] = Counter()

    def record(label: str, output: Tensor) -> None:
        calls[label] += 1
        # The -inf of a forbidden token's logit would make every difference look small.
        outputs[label, calls[label]] = output.float().nan_to_num(neginf=0)

    def after_layer(layer: Any, arguments: tuple[Any, ...], output: Any) -> None:
        # Blocks and addons may give the residual stream another shape, as hyper-connections do.
        is_free = layer.kilnlm_label.startswith(("the block ", "the addon ")) or not arguments
        if layer is getattr(model, "lm", None):
            model.check_logits(output, arguments[0])
        elif not isinstance(output, Tensor) or not (is_free or output.shape == arguments[0].shape):
            raise UserError(
                f"{layer.kilnlm_origin} returns {describe_value(output)}, not one tensor of its input's shape. "
                "A loss goes to context.add_loss, and a number to context.log."
            )
        record(layer.kilnlm_label, output)

    with trial(model), _watching(_registered_layers(model), after_layer):
        hidden = _run_layers(model, ids, positions, size)
    if isinstance(model, Transformer) and hidden.shape != (1, size.length, model.cfg.d_model):
        raise UserError(f"the head needs [B, T, D] from the last block or an addon, and gets {describe_value(hidden)}")
    record("the model", hidden)
    return outputs


def _run_layers(model: Any, ids: Tensor, positions: Tensor | None, size: ProbeSize) -> Tensor:
    """Run kilnlm's transformer up to its head, or a whole model, on one row."""
    ids = ids[None].to(model.device)
    with autocast(size.world):
        context = model.new_context(ids, None if positions is None else positions[None].to(model.device))
        model.prepare(context, ids, None)  # The layers may need what the objective leaves in the context.
        context.tokens = ids
        return model.hidden_states(context)


@contextlib.contextmanager
def _watching(layers: Any, hook: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield


def _registered_layers(model: nn.Module) -> list[Any]:
    """Every mixer, MLP and addon, and a plugin's blocks, norms or whole model."""
    return [module for module in model.modules() if hasattr(module, "kilnlm_label")]


def _prime_up_to(n: int) -> int:
    """Rows are cut at a prime. A cut on the edge of a layer's chunks would miss a leak inside a chunk."""
    return next((k for k in range(n, 1, -1) if all(k % d for d in range(2, math.isqrt(k) + 1))), 1)


# The model and the rows that a probe uses


@contextlib.contextmanager
def without_zeros(model: nn.Module) -> Iterator[None]:
    """Give the model random weights in place of zeros, and no extreme ones, and afterwards its own again.

    An output that starts at zero, or a gate that starts shut, would hide every fault behind it.
    """
    generator = torch.Generator().manual_seed(0)
    matrices = {module.weight for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding)}
    own = {param: param.data for param in model.parameters() if param.is_floating_point()}
    for param, values in own.items():
        if param not in matrices or values[0].abs().median() <= 1e-4:
            noise = torch.randn(values.shape, generator=generator).to(values)
            # A vector's values stay positive, since it may hold a decay rate or a variance.
            noise = noise / math.sqrt(values[0].numel()) if values.ndim > 1 else 0.5 * noise.abs()
            param.data = torch.where(values.abs() < 1e-3, noise, values.clamp(-3, 3))
    try:
        yield
    finally:
        for param, values in own.items():
            param.data = values


def affordable_length(model: Any, world: World, cpu_flops: float) -> int:
    """The length of a probe's row. On a CPU, its forward pass should cost about `cpu_flops`."""
    length = MAX_LENGTH
    if world.device.type == "cpu":
        flops_per_token = 2 * sum(param.numel() for param in (model.layers or model).parameters())
        length = max(int(cpu_flops / max(flops_per_token, 1)), MIN_LENGTH)
    return min(length, MAX_LENGTH, model.cfg.seq_len)


def forward_size(model: Any, length: int, world: World) -> ProbeSize:
    def forward(size: ProbeSize) -> None:
        _layer_outputs(model, torch.arange(size.length) % model.cfg.vocab_size, None, size)

    return supported_size(forward, length, model.cfg.seq_len, world)


def supported_size(run: Callable[[ProbeSize], object], length: int, seq_len: int, world: World) -> ProbeSize:
    """Choose the size for a probe, by trying it.

    A row of `length` tokens in float32 is cheap and precise, but a layer may need whole rows or the run's dtype. Each
    failure is reported. The last choice, the run's own size, isn't tried here, so an error there reaches the user.
    """
    exact, own = World(world.device), World(world.device, world.dtype)
    *preferred, of_run = dict.fromkeys([ProbeSize(length, exact), ProbeSize(seq_len, exact), ProbeSize(seq_len, own)])
    for size in preferred:
        try:
            run(size)
        except UserError:
            raise
        except Exception as error:
            notice(f"note: can't probe the model on {size.length} tokens in float32: {first_line(error)}")
        else:
            return size
    return of_run
