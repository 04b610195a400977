"""All the probes of `kilnlm check`: those of probes.py, and some that compute gradients or take steps.

Each returns what is wrong, or None.
"""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from data import Batch
from engine import TorchEngine
from kilnlm import probes
from kilnlm.inference.decoding import cache_problem
from kilnlm.layers.loss import IGNORE
from kilnlm.messages import Diverged, UserError, first_line
from kilnlm.resolve import Resolved
from kilnlm.state import GENERATORS, Snapshot, assign, can_assign, path_of, plugin_roots, trial, walk
from models import construct_model
from torch_utils import World, autocast, reseed

ROWS, BATCHES = 4, 16
CPU_FLOPS = 1e10  # for the forward pass of one row
SPLIT_TOLERANCE = 1e-3  # of the whole gradient's norm
Verdict = tuple[str, str]  # ok, note or FAILED, and the details


class Untestable(Exception):
    """The probe can't tell whether this model has the fault."""


def run_all_probes(cfg: Resolved, world: World, hf_config: Any, batches: list[Batch]) -> dict[str, Verdict]:
    """`batches` are BATCHES batches of ROWS rows."""
    # Dropout's noise would hide small differences.
    model: Any = construct_model(cfg.replace(dropout=0.0), hf_config=hf_config).to(world.device)
    unmasked = "" if cfg.intra_doc_masking else "intra_doc_masking is off"
    by_design = "the architecture is built that way" if hf_config else ""
    verdicts = {}

    def run(name: str, probe: Callable[[], str | None], harmless_because: str = "") -> None:
        if model.causal or name not in ("causal", "cache"):
            with trial(model):
                verdicts[name] = verdict_of(probe, harmless_because)

    def forward_and_backward(size: probes.ProbeSize) -> None:
        gradients(model, [_shortened(batches[0], size.length)], size.world)

    with probes.without_zeros(torch.nn.Module() if hf_config else model):
        if hf_config:
            run("causal", model.looks_ahead)
            run("document starts", model.crosses_documents, unmasked)
        else:
            whole_rows = probes.forward_size(model, min(cfg.seq_len, probes.MAX_LENGTH), world)
            run("layers used", lambda: probes.unused_layers(model, whole_rows))
            run("causal", lambda: probes.looks_ahead(model, whole_rows))
            run("document starts", lambda: probes.crosses_documents(model, whole_rows), unmasked)

        model.step = cfg.steps_budget // 2  # A layer that follows context.step may be switched off at step 0.
        length = probes.affordable_length(model, world, CPU_FLOPS)
        size = probes.supported_size(forward_and_backward, length, cfg.seq_len, world)
        short, at = [_shortened(batch, size.length) for batch in batches], size.world
        run("cache", lambda: cache_problem(model.eval(), min(cfg.seq_len, 4 * length)), "generate goes without it")
        run("gradients", lambda: without_gradient(model, short, at), by_design)
        run(
            "batch split",
            lambda: depends_on_passes(model, short[0], at) or depends_on_split(model, short[0], at),
            by_design,
        )
    run("resume", lambda: resumes_differently(cfg, hf_config, world, short))
    return verdicts


def verdict_of(probe: Callable[[], str | None], harmless_because: str = "") -> Verdict:
    """A refusal or a divergence fails the probe. Any other exception is a bug, and reaches the user as it is."""
    try:
        problem = probe()
    except Untestable as reason:
        return "note", f"not tested: {reason}"
    except (UserError, Diverged) as error:
        return "FAILED", str(error)
    if not problem:
        return "ok", ""
    return ("note", f"{problem} ({harmless_because})") if harmless_because else ("FAILED", problem)


def _shortened(batch: Batch, length: int) -> Batch:
    positions = None if batch.positions is None else batch.positions[:, :length].contiguous()
    return Batch(batch.inputs[:, :length].contiguous(), batch.targets[:, :length].contiguous(), positions)


def gradients(model: Any, batches: Iterable[Batch], world: World, seed: int = 0) -> dict[str, Tensor]:
    """The gradient of the batches' summed loss, by parameter name."""
    params = {name: param for name, param in model.named_parameters() if param.requires_grad}
    with trial(model):
        reseed(seed)
        with autocast(world):
            loss = torch.stack([model.train()(*batch.arguments(world.device)) for batch in batches]).sum()
        found = torch.autograd.grad(loss, list(params.values()), allow_unused=True, materialize_grads=True)
    return dict(zip(params, found, strict=True))


def without_gradient(model: Any, batches: list[Batch], world: World) -> str | None:
    """Find parameters that get no gradient from any batch. A single batch might leave an expert idle by chance.

    One that only gets a gradient at the first or the last step, in a model that changes as it trains, is in use too.
    """
    idle = [name for name, param in model.named_parameters() if param.requires_grad]
    steps = [model.step] * len(batches) + [0, model.cfg.steps_budget - 1]
    for step, batch in zip(steps, [*batches, *batches[:2]], strict=True):
        model.step = step
        found = gradients(model, [batch], world)
        idle = [name for name in idle if not found[name].any()]
        if not idle:
            return None
    more = f" and {len(idle) - 3} more" if len(idle) > 3 else ""
    return f"none reaches {', '.join(idle[:3])}{more}; if that is meant, set requires_grad=False"


def depends_on_split(model: Any, batch: Batch, world: World) -> str | None:
    """Compare the gradient of a batch with that of two micro-batches: the last row with a filler row, and the rest."""

    def rows(index: slice, filler: int = 0) -> Batch:
        def cut(tensor: Any, padding: int) -> Any:
            return torch.cat([tensor[index], torch.full_like(tensor[:filler], padding)])

        positions = None if batch.positions is None else torch.cat([batch.positions[index], batch.positions[:filler]])
        return Batch(cut(batch.inputs, 0), cut(batch.targets, IGNORE), positions)

    whole = gradients(model, [batch], world)
    has_generator = any(type(node.value) in GENERATORS for node in walk({"model": model} | plugin_roots()).values())
    if _distance(whole, gradients(model, [batch], world, seed=1))[0] > SPLIT_TOLERANCE or has_generator:
        raise Untestable("a layer draws random numbers, and those differ with the split")
    distance, name = _distance(whole, gradients(model, [rows(slice(-1)), rows(slice(-1, None), filler=1)], world))
    if distance > SPLIT_TOLERANCE:
        return f"the gradient moves by {distance:.1%}, most of all that of {name}: does a layer mix a batch's rows?"
    return None


def depends_on_passes(model: Any, batch: Batch, world: World) -> str | None:
    """Find a counter, or other state, that each forward pass changes and the next one reads.

    How many passes a run has made depends on its micro-batch size and its ranks. A counter may only matter after many,
    so each number that a pass changes is moved on as a thousand or a million passes would move it.
    """

    def numbers_after_a_pass() -> dict[str, tuple[Any, Any, Any]]:
        with torch.no_grad(), autocast(world):
            reseed(0)
            model.train()(*batch.arguments(world.device))
        return {
            path_of(node.path, key, index): (node.value, key, item.clone() if isinstance(item, Tensor) else item)
            for node in walk({"model": model} | plugin_roots()).values()
            for index, (key, item) in enumerate(node.contents.items())
            if type(item) in (Tensor, int, float) and can_assign(node.value, key)
        }

    with trial(model):
        before = numbers_after_a_pass()  # The first pass may fill caches, which is harmless.
        with Snapshot(model):
            after = numbers_after_a_pass()
        changes = {}
        for path in before.keys() & after.keys():
            old, new = torch.as_tensor(before[path][2]), torch.as_tensor(after[path][2])
            if old.shape == new.shape and old.dtype != torch.bool and not torch.equal(old, new):
                changes[path] = after[path][2] - before[path][2]
        expected = gradients(model, [batch], world)
        for passes in (-1, 1, 1000, 1_000_000) if changes else ():
            for path, change in changes.items():
                owner, key, value = before[path]
                assign(owner, key, value + passes * change)
            try:
                distance = _distance(expected, gradients(model, [batch], world))[0]
            except Exception:  # An index, for example, may not be able to go that far.
                continue
            if distance > SPLIT_TOLERANCE:
                return (
                    f"each forward pass changes {min(changes)}, and the loss depends on that, so it depends on "
                    "micro_batch_size. To follow the progress of training, read context.step."
                )
    return None


def resumes_differently(cfg: Resolved, hf_config: Any, world: World, batches: list[Batch]) -> str | None:
    """Compare four updates in one go with two updates, a save, a load into a new engine and two more."""
    cfg = cfg.replace(torch_compile=False)
    # In float16 the first updates are skipped while the loss scale settles, which would leave nothing to compare.
    world = World(world.device) if world.dtype == torch.float16 else world

    def train(steps: range, saved: bytes | None = None) -> dict[str, Tensor]:
        with trial():  # Like a new process, each engine finds the plugins' modules as they were imported.
            model = construct_model(cfg, hf_config=hf_config)
            probes.find_roles(model, model.to(world.device), world)
            engine = TorchEngine(model, cfg, world)
            if saved:
                engine.load_state_dict(safetensors.torch.load(saved))
                model.step = steps.start
            for step in steps:
                engine.step(dataclasses.replace(batches[step], seed=step))
                engine.update(step)
            return engine.state_dict()

    # Some of CUDA's kernels, such as attention's backward pass, otherwise give other last bits each time they run.
    torch.use_deterministic_algorithms(cfg.deterministic or world.device.type == "cuda")
    try:
        straight = train(range(4))
        resumed = train(range(2, 4), saved=safetensors.torch.save(train(range(2))))
    except RuntimeError as error:
        if "does not have a deterministic implementation" in str(error) and not cfg.deterministic:
            raise Untestable(first_line(error).partition(", but you set")[0]) from None
        raise
    for key in straight | resumed:
        # A callback may keep times in `state`. Any difference there that matters shows in the tensors.
        if key != "state" and not (key in straight and key in resumed and _same_bits(straight[key], resumed[key])):
            return f"{key} differs after a resume: does something depend on the clock, a file or an unseeded generator?"
    return None


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


def _distance(a: dict[str, Tensor], b: dict[str, Tensor]) -> tuple[float, str]:
    """The distance between two gradients, relative to the size of the first, and the parameter that differs most."""
    gaps = {name: (a[name] - b[name]).norm().item() for name in a}
    size = torch.stack([grad.norm() for grad in a.values()]).norm().item()
    return sum(gap**2 for gap in gaps.values()) ** 0.5 / max(size, 1e-30), max(gaps, key=lambda name: gaps[name])
