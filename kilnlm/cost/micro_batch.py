"""micro_batch_size=auto: the largest micro-batch that fits the device."""

import contextlib
import dataclasses
import math
import os
import sys

import torch

from kilnlm.cli import usable_cores
from kilnlm.corpus.datasets import Datasets
from kilnlm.cost.limits import gibibytes, refusing_more_than, usable_memory
from kilnlm.cost.trials import Trials
from kilnlm.messages import RunError, UserError, notice
from kilnlm.overview import memory_advice
from kilnlm.resolve import Resolved
from kilnlm.resume import Start
from kilnlm.run_folder import job_number, run_path
from torch_utils import World, reset_peak_memory

# The share of the usable memory that a trial may fill. A long run's memory fragments, and other data may need more.
FILL = 0.9


def with_largest_micro_batch(start: Start, datasets: Datasets, world: World) -> Start:
    """Put the size into the run's settings. Every rank must call this, and all get the same size."""
    record, cfg = start.record, start.record.settings
    if world.device.type != "cuda" and sys.platform != "linux":
        raise UserError("micro_batch_size=auto can measure memory only on CUDA or under Linux: give a number")
    earlier = start.checkpoint.record if start.checkpoint else None
    recorded = earlier.settings.micro_batch_size if earlier and earlier.auto_micro_batch else None
    usable, own_part = usable_memory(cfg, world), usable_memory(cfg, world, _share_of_host(cfg))

    # A plugin's callback may write files, which a trial must not.
    trials = Trials(dataclasses.replace(record, settings=cfg.replace(callbacks=None)), datasets, world, probe=True)
    sizes = micro_batch_sizes(cfg, world)
    # Only a single process can go on after a trial has run out of memory. Several ranks take smaller steps instead.
    with refusing_more_than(usable, world.device) if world.size == 1 else contextlib.nullcontext():
        # Another size would round differently, so the recorded one stays for as long as it fits at all.
        if recorded and _still_fits(trials, min(recorded * cfg.seq_len, sizes[-1]), sizes, usable):
            rows = recorded
        else:
            tokens = _largest(trials, sizes, FILL * own_part)
            if not tokens and not (trials.done and trials.need(sizes[0]) <= usable):
                advice = memory_advice(cfg.replace(micro_batch_size=1))
                raise RunError(f"out of memory with {gibibytes(usable)} to use: {advice}.")
            rows = (tokens or sizes[0]) // cfg.seq_len
            if recorded and rows != recorded:
                notice(f"note: micro-batches of {recorded} rows no longer fit, so the run goes on with {rows}")
    notice(f"micro_batch_size=auto takes {rows}, with {gibibytes(own_part)} of memory to use")

    # torch.compile remembers which shapes it has seen, and would generate other code for the run because of them.
    torch.compiler.reset()
    reset_peak_memory(world.device)
    changes = dict(start.changes)
    before = changes.pop("micro_batch_size", [cfg.micro_batch_size])[0]
    if earlier and before != rows:
        changes["micro_batch_size"] = [before, rows]
    record = dataclasses.replace(record, settings=cfg.replace(micro_batch_size=rows))
    return dataclasses.replace(start, record=record, changes=changes)


def micro_batch_sizes(cfg: Resolved, world: World) -> list[int]:
    """The tokens of each micro-batch that some number of accumulation steps gives. data.py evens out any other."""
    rows, sizes = math.ceil(cfg.batch_size / world.size), []
    size = rows
    while size:
        size = math.ceil(rows / math.ceil(rows / size))
        sizes.append(size * cfg.seq_len)
        size -= 1
    return sizes[::-1]


def _largest(trials: Trials, sizes: list[int], limit: float) -> int | None:
    """As `trials.largest`, but if one row shows that the last size fits with much to spare, that isn't tried."""
    if not trials.largest(sizes[:1], limit):
        return None
    if 2 * trials.need_at_most(sizes[-1]) <= limit:
        return sizes[-1]
    return trials.largest(sizes[1:], limit) or sizes[0]


def _still_fits(trials: Trials, tokens: int, sizes: list[int], usable: int) -> bool:
    if _largest(trials, [*(size for size in sizes if size < tokens), tokens], usable) == tokens:
        return True
    # Several ranks are too cautious to try a size near the limit. This one has passed a trial at an earlier start.
    return trials.world.size > 1 and bool(trials.done) and trials.need(tokens) <= usable


def _share_of_host(cfg: Resolved) -> float:
    """The jobs of a local sweep run side by side. Each gets the share of the memory that it has of the cores."""
    run, threads = run_path(cfg), os.environ.get("OMP_NUM_THREADS", "")
    is_job = job_number(run) is not None or job_number(run.parent) is not None
    if not is_job or not threads.isdecimal() or "LOCAL_WORLD_SIZE" in os.environ:
        return 1.0
    return min(max(int(threads), 1) / usable_cores(), 1.0)
