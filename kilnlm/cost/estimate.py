"""The peak memory and the time of a whole run, as `kilnlm check` prints them."""

import bisect
import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from data import Layout
from kilnlm.corpus.datasets import Datasets
from kilnlm.cost.limits import gibibytes
from kilnlm.cost.micro_batch import FILL, micro_batch_sizes
from kilnlm.cost.trials import Trials
from kilnlm.identity import Record
from kilnlm.messages import UserError
from kilnlm.overview import memory_advice
from kilnlm.plugins import listed
from kilnlm.probes.runner import MIN_LENGTH
from kilnlm.resolve import Resolved
from torch_utils import World

MAX_MICRO_BATCH_SECONDS = 3.0  # A larger micro-batch is extrapolated.
FLOPS_PER_THREAD = 3e10  # What the first trial's micro-batch may cost on a CPU.


@dataclass(frozen=True)
class Estimate:
    """Memory is in bytes, for each process."""

    rows: int  # in a micro-batch
    tried_tokens: int  # in the micro-batch of the largest trial
    tried_layers: int
    compiled: bool
    peak_memory: float
    need: float  # `peak_memory`, and what a GPU's allocator reserves beyond it
    checkpoint: float
    seconds: float  # of training, as a run logs them
    step_seconds: float  # with the full batch
    validation_seconds: float  # for each token


def estimate(
    record: Record, datasets: Datasets, world: World, usable: int, flops_per_token: int | None
) -> Estimate | None:
    """None means that even the smallest trial ran out of memory."""
    cfg, trials = record.settings, Trials(record, datasets, world)
    sizes = micro_batch_sizes(cfg, world)
    if not record.auto_micro_batch:
        wanted = Layout(cfg, world).micro_batch_size * cfg.seq_len
        sizes = [*(cfg.seq_len << k for k in range((wanted // cfg.seq_len - 1).bit_length())), wanted]
    limit = FILL * usable if record.auto_micro_batch else usable

    short_rows = _short_rows(cfg, world, flops_per_token)
    try:
        fitting = trials.largest([*short_rows, *sizes], limit, MAX_MICRO_BATCH_SECONDS)
    except UserError:
        raise
    except Exception:  # A layer may need whole rows. Any other fault is raised again by the second attempt.
        if not short_rows or world.size > 1:
            raise
        trials = Trials(record, datasets, world)
        fitting = trials.largest(sizes, limit, MAX_MICRO_BATCH_SECONDS)
    if not trials.done:
        return None
    trials.prepare_to_predict(sizes[-1])
    tokens = sizes[-1]
    if record.auto_micro_batch:
        tokens = max(size for size in sizes if size <= max(fitting or 0, sizes[0]) or trials.need(size) <= limit)
    return _whole_run(trials, cfg.replace(micro_batch_size=tokens // cfg.seq_len), world)


def estimate_from_fewer_layers(
    record: Record, datasets: Datasets, world: World, usable: int, flops_per_token: int | None
) -> Estimate | None:
    """For a transformer that is too large to try. This extrapolates from one and two repetitions of its mixers."""
    cfg, period = record.settings, len(listed(record.settings.mixers))
    if record.auto_micro_batch:
        cfg = cfg.replace(micro_batch_size=1)
    if cfg.n_layers <= 2 * period:
        return None
    found = []
    for n_layers in (period, 2 * period):
        shallow = dataclasses.replace(record, settings=cfg.replace(n_layers=n_layers), given={})
        flops = flops_per_token and flops_per_token * 2 * period // cfg.n_layers
        if not (one := estimate(shallow, datasets, world, usable, flops)):
            return None
        found.append(one)

    def at_full_depth(name: str) -> float:
        first, second = (getattr(one, name) for one in found)
        return second + max(second - first, 0) * (cfg.n_layers / period - 2)

    figures: dict[str, Any] = {
        field.name: at_full_depth(field.name) for field in dataclasses.fields(Estimate) if field.type is float
    }
    return dataclasses.replace(found[1], **figures)


def _short_rows(cfg: Resolved, world: World, flops_per_token: int | None) -> list[int]:
    """The lengths to try first, where a whole row would keep a CPU busy for too long."""
    lengths, length = [], cfg.seq_len
    while world.device.type == "cpu" and length >= 4 * MIN_LENGTH:
        if (flops_per_token or 0) * length <= FLOPS_PER_THREAD * torch.get_num_threads():
            break
        length //= 2
        lengths.append(length)
    return lengths[::-1]


def _whole_run(trials: Trials, cfg: Resolved, world: World) -> Estimate:
    last, tokens = trials.done[-1], cfg.micro_batch_size * cfg.seq_len

    def step_seconds(batch_size: int) -> float:
        layout = Layout(cfg, world, batch_size)
        each = trials.predict("micro_batch_seconds", layout.micro_batch_size * cfg.seq_len)
        return layout.accumulation_steps * each + max(last.update_seconds, 0)

    seconds = sum(n_steps * step_seconds(batch_size) for batch_size, n_steps in _stages(cfg))
    peak = trials.predict("peak", tokens)
    reserved = trials.predict("taken", tokens) - peak
    by_steps = (cfg.save_every_steps or math.inf) < cfg.last_step
    by_timer = 60 * (cfg.save_every_minutes or math.inf) < seconds
    if cfg.save_intermediate_checkpoints and (by_steps or by_timer):  # Training goes on while the copy is written.
        peak += trials.copy_on_device
    elif cfg.save_last_checkpoint or cfg.last_step < cfg.steps_budget:
        peak = max(peak, last.peak_at_end)
    return Estimate(
        rows=cfg.micro_batch_size,
        tried_tokens=last.tokens,
        tried_layers=cfg.n_layers,
        compiled=last.compiled,
        peak_memory=peak,
        need=peak + reserved,
        checkpoint=last.checkpoint,
        seconds=seconds,
        step_seconds=step_seconds(cfg.batch_size),
        validation_seconds=last.validation_seconds / (last.tokens * world.size),
    )


def _stages(cfg: Resolved) -> Iterator[tuple[int, int]]:
    """Each size that the global batch has during the run, and for how many steps."""
    step = cfg.resume_step or 0
    while step < cfg.last_step:
        end = bisect.bisect_right(range(cfg.last_step), cfg.rows_at(step), key=cfg.rows_at)
        yield cfg.rows_at(step), end - step
        step = end


def describe(
    found: Estimate, cfg: Resolved, world: World, usable: int, valid_tokens: int | None, knows_length: bool
) -> list[tuple[str, str]]:
    """The lines that `kilnlm check` prints. `valid_tokens` is the size of one validation, if that is known."""
    mode = f"{str(world.dtype).removeprefix('torch.')}, {'compiled' if found.compiled else 'eager'}"
    lines = [("device", f"{world.size} x {world.device_name}, {mode}")]

    rows = f"{found.rows} row{'s' * (found.rows > 1)}"
    reserved = f" ({gibibytes(found.need)} reserved)" if world.device.type == "cuda" else ""
    memory = f"{gibibytes(found.peak_memory)}{reserved} of {gibibytes(usable)}, with micro-batches of {rows}"
    lines.append(("peak memory", memory))
    if found.need > usable:
        lines.append(("", f"that does not fit: {memory_advice(cfg.replace(micro_batch_size=found.rows))}"))
    if world.device.type != "cpu":
        lines.append(("", f"saving a checkpoint also takes {gibibytes(found.checkpoint)} of the host's memory"))

    in_all = f"{_duration(found.seconds)} of training" if knows_length else "the number of steps depends on the data"
    lines.append(("time", f"{_duration(found.step_seconds)} a step, and {in_all}"))
    left_out = "starting up, compiling, reading the data, saving"
    if valid_tokens:
        count = math.ceil(cfg.steps_budget / (cfg.eval_every_steps or cfg.steps_budget))
        times = f", {count:,} time{'s' * (count > 1)}" if knows_length else ""
        lines.append(("", f"a validation adds {_duration(found.validation_seconds * valid_tokens)}{times}"))
    elif cfg.eval:
        left_out += ", validation"
    lines.append(("", f"not counted: {left_out}{', eval_tasks' if cfg.eval_tasks else ''}"))

    tried = [f"{found.tried_tokens:,} tokens"] if found.tried_tokens < found.rows * cfg.seq_len else []
    tried += [f"{found.tried_layers} layers"] if found.tried_layers < cfg.n_layers else []
    if tried:
        lines.append(("", f"memory and time are extrapolated from trials with {' and '.join(tried)}"))
    return lines


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.3g} s"
