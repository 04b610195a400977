"""The probes of `kilnlm check` that compute gradients or take steps. Each returns what is wrong, or None."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from data import Batch
from engine import TorchEngine
from kilnlm.layers.loss import IGNORE
from kilnlm.layers.snapshot import own_attributes
from kilnlm.messages import first_line
from kilnlm.probes.runner import Untestable, scratch_copy
from torch_utils import seeded

SPLIT_TOLERANCE = 1e-3  # of the whole gradient's norm


def gradients(model: Any, batches: Iterable[Batch], seed: int = 0) -> dict[str, Tensor]:
    """The gradient of the batches' summed loss, by parameter name. The model itself is left unchanged."""
    model = scratch_copy(model).train()
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    with seeded(seed):
        loss = torch.stack([model(*batch.arguments(model.device)) for batch in batches]).sum()
    found = torch.autograd.grad(loss, list(params.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(params, found, strict=True))


def without_gradient(model: Any, batches: list[Batch]) -> str | None:
    """Find parameters that get no gradient from any batch. A single batch might leave an expert idle by chance."""
    idle = [name for name, param in model.named_parameters() if param.requires_grad]
    for batch in batches:
        found = gradients(model, [batch])
        idle = [name for name in idle if not found[name].any()]
        if not idle:
            return None
    more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
    return f"none reaches {', '.join(idle[:3])}{more}; if that is meant, set requires_grad=False"


def depends_on_split(model: Any, batch: Batch) -> str | None:
    """Compare the gradient of a batch with that of two micro-batches: the last row with a filler row, and the rest."""

    def rows(index: slice, filler: int = 0) -> Batch:
        def cut(tensor: Any, padding: int) -> Any:
            return torch.cat([tensor[index], torch.full_like(tensor[:filler], padding)])

        positions = None if batch.positions is None else torch.cat([batch.positions[index], batch.positions[:filler]])
        return Batch(cut(batch.inputs, 0), cut(batch.targets, IGNORE), positions)

    whole = gradients(model, [batch])
    if _distance(whole, gradients(model, [batch], seed=1))[0] > SPLIT_TOLERANCE:
        raise Untestable("a layer draws random numbers, and those differ with the split")
    distance, name = _distance(whole, gradients(model, [rows(slice(-1)), rows(slice(-1, None), filler=1)]))
    if distance > SPLIT_TOLERANCE:
        return f"the gradient moves by {distance:.1%}, most of all that of {name}: does a layer mix a batch's rows?"
    return None


def depends_on_earlier_passes(model: Any, batch: Batch) -> str | None:
    """Find a counter, or other state, that each forward pass changes and the next one reads.

    How many passes a run has made depends on its micro-batch size and its ranks. A counter may only matter after many,
    so each number that a pass changes is moved on as a thousand or a million passes would move it.
    """

    def after_a_pass(model: Any) -> Any:
        model = scratch_copy(model).train()
        with torch.no_grad(), seeded(0):
            model(*batch.arguments(model.device))
        return model

    once = after_a_pass(model)  # The first pass may fill caches, which is harmless.
    before, after = _numbers(once), _numbers(after_a_pass(once))
    changes = {}
    for key, value in before.items():
        old, new = torch.as_tensor(value), torch.as_tensor(after.get(key, value))
        if old.shape == new.shape and old.dtype != torch.bool and not torch.equal(old, new):
            changes[key] = after[key] - value
    if not changes:
        return None
    expected = gradients(once, [batch])
    for passes in (-1, 1, 1000, 1_000_000):
        later = scratch_copy(once)
        for (path, name), change in changes.items():
            setattr(later.get_submodule(path), name, before[path, name] + passes * change)
        try:
            distance = _distance(expected, gradients(later, [batch]))[0]
        except Exception:  # An index, for example, may not be able to go that far.
            continue
        if distance > SPLIT_TOLERANCE:
            return (
                f"each forward pass changes {'.'.join(next(iter(changes)))}, and the loss depends on that, so it "
                "depends on micro_batch_size. To follow the progress of training, read context.step."
            )
    return None


def _numbers(model: nn.Module) -> dict[tuple[str, str], Any]:
    """The buffers and the attributes that hold numbers, by their module's path and their own name."""
    return {
        (path, name): value
        for path, module in model.named_modules()
        for name, value in (own_attributes(module) | module._buffers).items()
        if isinstance(value, Tensor | int | float)
    }


def resumes_differently(new_engine: Callable[[], TorchEngine], batches: list[Batch]) -> str | None:
    """Compare four updates in one go with two updates, a save, a load into a new engine and two more."""

    def train(steps: range, saved: bytes | None = None) -> dict[str, Tensor]:
        engine = new_engine()
        if saved:
            engine.load_state_dict(safetensors.torch.load(saved))
            engine.model.step = steps.start
        with _deterministic() if engine.world.device.type == "cuda" else contextlib.nullcontext():
            for step in steps:
                engine.step(dataclasses.replace(batches[step], seed=step))
                engine.update(step)
        return engine.state_dict()

    straight = train(range(4))
    resumed = train(range(2, 4), saved=safetensors.torch.save(train(range(2))))
    for key in straight | resumed:
        if key not in straight or key not in resumed or not _same_bits(straight[key], resumed[key]):
            return f"{key} differs after a resume: is some state outside state_dict()?"
    return None


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Some of CUDA's kernels, such as attention's backward pass, otherwise give other last bits each time they run."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        if "does not have a deterministic implementation" in str(error) and not enabled:
            raise Untestable(first_line(error).partition(", but you set")[0]) from None
        raise
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def _distance(a: dict[str, Tensor], b: dict[str, Tensor]) -> tuple[float, str]:
    """The distance between two gradients, relative to the size of the first, and the parameter that differs most."""
    gaps = {name: (a[name] - b[name]).norm().item() for name in a}
    size = torch.stack([grad.norm() for grad in a.values()]).norm().item()
    return sum(gap**2 for gap in gaps.values()) ** 0.5 / max(size, 1e-30), max(gaps, key=lambda name: gaps[name])
