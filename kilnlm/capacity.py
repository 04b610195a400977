"""What fits this machine: trials of real updates in a child process, and micro_batch_size=auto.

A trial builds the run's own engine on the run's ranks, and measures the memory and time of a few updates. In a child
process it can run out of memory, and whatever it changes ends with it.
"""

import bisect
import contextlib
import dataclasses
import functools
import math
import os
import resource
import signal
import socket
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from data import Batch, Layout, TrainLoader
from engine import TorchEngine
from kilnlm.corpus.datasets import Datasets
from kilnlm.frozen_models import collecting_frozen_models
from kilnlm.identity import Record
from kilnlm.isolation import Child, usable_cores
from kilnlm.messages import RunError, UserError, collect_notices, notice
from kilnlm.overview import memory_advice
from kilnlm.plugins import code_labels, load_plugins
from kilnlm.probes import probe_model
from kilnlm.resolve import NO_STAGES, Resolved
from kilnlm.resume import Start
from kilnlm.run_folder import job_number, run_path
from kilnlm.settings import Settings
from models import construct_model
from torch_utils import (
    World,
    all_gather,
    all_sum,
    destroy_ddp,
    from_rank_zero,
    is_out_of_memory,
    peak_memory,
    proc_bytes,
    pytorch_setup,
)

T = TypeVar("T")
# The share of the usable memory that `auto` may fill. A long run's memory fragments, and other data may need more.
FILL = 0.9
# After an update that warms up, `check` times this many, or fewer if they take longer than this.
TIMED_UPDATES, TIMED_SECONDS = 5, 2.0
# For versions 2 and 1 of cgroups: the files of the limit and the usage, and what memory.stat calls cached files.
CGROUP_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))


class Measured(NamedTuple):
    """The figures of a trial, each the largest of any rank. Memory is in bytes."""

    peak: int  # as a run logs it, in training and validation
    reserved: int  # What CUDA's allocator holds beyond that. It counts against the device's memory too.
    checkpoint: int  # the copy that a save makes in the host's memory
    peak_at_end: int  # when the last checkpoint is saved
    step_seconds: float  # with all of the step's micro-batches
    validation_seconds: float  # for one micro-batch
    compiled: bool


def with_largest_micro_batch(start: Start, datasets: Datasets, world: World) -> Start:
    """Put the size that `auto` chooses into the run's settings. Every rank must call this, and all get the same one."""
    record, cfg = start.record, start.record.settings
    earlier = start.checkpoint.record if start.checkpoint else None
    recorded = earlier.settings.micro_batch_size if earlier and earlier.auto_micro_batch else None
    rows = largest_micro_batch(record, datasets, world, recorded)
    if not rows:
        advice = memory_advice(cfg.replace(micro_batch_size=1))
        raise RunError(f"out of memory with {gibibytes(usable_memory(cfg, world))} to use: {advice}.")
    if recorded and rows != recorded:
        notice(f"note: micro-batches of {recorded} rows no longer fit, so the run goes on with {rows}")
    notice(f"micro_batch_size=auto takes {rows}")

    changes = dict(start.changes)
    before = changes.pop("micro_batch_size", [cfg.micro_batch_size])[0]
    if earlier and before != rows:
        changes["micro_batch_size"] = [before, rows]
    return dataclasses.replace(
        start, record=record.replace(settings=cfg.replace(micro_batch_size=rows)), changes=changes
    )


def largest_micro_batch(record: Record, datasets: Datasets, world: World, recorded: int | None = None) -> int | None:
    """None if not even one row fits. Another size would round differently, so a `recorded` one stays while it fits."""
    cfg = record.settings.replace(callbacks=None)  # A plugin's callback may write files, which these trials must not.
    if world.device.type != "cuda" and sys.platform != "linux":
        raise UserError("micro_batch_size=auto can measure memory only on CUDA or under Linux: give a number")
    usable, comfortable = usable_memory(cfg, world), FILL * usable_memory(cfg, world, _share_of_host(cfg))

    @functools.cache
    def need(rows: int) -> float:
        found = measure(record.replace(settings=cfg.replace(micro_batch_size=rows)), datasets, world, usable, 1)
        # On a CPU there must be room for the copy that a save makes while training goes on.
        return found.peak + found.reserved + found.checkpoint * (world.device.type == "cpu") if found else math.inf

    if recorded and need(recorded) <= usable:
        return recorded
    sizes = micro_batch_sizes(cfg, world)
    if need(sizes[-1]) <= comfortable:
        return sizes[-1]
    n_fitting = bisect.bisect_left(sizes[:-1], True, key=lambda rows: need(rows) > comfortable)
    return sizes[n_fitting - 1] if n_fitting else 1 if need(1) <= usable else None


def micro_batch_sizes(cfg: Resolved, world: World) -> list[int]:
    """The rows of each micro-batch that some number of accumulation steps gives. data.py evens out any other."""
    rows = math.ceil(cfg.batch_size / world.size)
    return sorted({math.ceil(rows / steps) for steps in range(1, rows + 1)})


def _share_of_host(cfg: Resolved) -> float:
    """The jobs of a local sweep run side by side. Each gets the share of the memory that it has of the cores."""
    run, threads = run_path(cfg), os.environ.get("OMP_NUM_THREADS", "")
    is_job = job_number(run) is not None or job_number(run.parent) is not None
    if not is_job or not threads.isdecimal() or "LOCAL_WORLD_SIZE" in os.environ:
        return 1.0
    return min(max(int(threads), 1) / usable_cores(), 1.0)


# Trials


def measure(
    record: Record, datasets: Datasets, world: World, usable: int, timed_updates: int = TIMED_UPDATES, seq_len: int = 0
) -> Measured | None:
    """None if it runs out of memory. `seq_len` is that of a stage with shorter rows. Every rank must call it."""
    # From an update's second micro-batch on, the gradients are held with the activations. Any more add only time.
    layout = Layout(record.settings, world)
    rows = min(layout.accumulation_steps, 2) * layout.micro_batch_size * world.size
    cfg = record.settings.replace(batch_size=rows, micro_batch_size=layout.micro_batch_size, num_workers=0)
    cfg = cfg.replace(**NO_STAGES | {"stages": {"step 0": {"seq_len": seq_len or cfg.seq_len}}})
    loader = TrainLoader(datasets, record.replace(settings=cfg, inherited=None), world)
    updates = [loader.micro_batches(step * rows) for step in range(1 + timed_updates)]
    arguments = record.data.hf_config, updates, layout.accumulation_steps
    found = in_child(_time_updates, cfg, world, usable, *arguments)
    return found and Measured(*map(max, zip(*all_gather(found, world), strict=True)))


def _time_updates(
    cfg: Resolved, world: World, hf_config: Any, updates: list[list[Batch]], accumulation_steps: int
) -> Measured:
    def clock() -> float:
        torch.get_device_module(world.device).synchronize()
        return time.perf_counter()

    model = construct_model(cfg, meta=cfg.parallel == "fsdp" and world.size > 1, hf_config=hf_config)
    with collect_notices():  # The run or the probes will show them.
        probe_model(model, world)
    # Whether the run diverges is for the run to find, so these updates are tiny.
    engine = TorchEngine(model, cfg.replace(lr=1e-6 * min(cfg.lr, 1), lr_start=0.0, lr_end=0.0), world)
    timings, spent = [], 0.0
    for step, batches in enumerate(updates):
        times = [clock()]
        for batch in batches:
            engine.step(batch, last=batch is batches[-1])
            times.append(clock())
        passes = 1 + engine.update(step).replays
        seconds = clock() - times[0]
        # With several ranks, only the last micro-batch exchanges the gradients, so the others are like the first.
        each = times[1] - times[0] if world.size > 1 else times[-1] - times[-2]
        timings.append(seconds + (accumulation_steps - len(batches)) * passes * each)
        spent += seconds if step else 0
        if max(all_gather(spent, world)) > TIMED_SECONDS:
            break
    validation_seconds = 0.0
    for _ in range(2 if cfg.eval else 0):  # The first may compile.
        began = clock()
        engine.evaluate(batches[:1])
        validation_seconds = clock() - began

    peak = peak_memory(world.device)
    reserved = torch.cuda.max_memory_reserved(world.device) - peak if world.device.type == "cuda" else 0
    checkpoint = sum(tensor.nbytes for tensor in engine.state_dict().values())
    step_seconds = statistics.median(timings[1:])
    return Measured(
        peak, reserved, checkpoint, peak_memory(world.device), step_seconds, validation_seconds, engine.compiled
    )


def in_child(function: Callable[..., T], cfg: Resolved, world: World, usable: int, *arguments: Any) -> T | None:
    """Call `function(cfg, world, *arguments)` in a child of each rank. None means that one ran out of memory."""
    variables = {"WORLD_SIZE": str(world.size)}
    if world.size > 1:  # The children form a group of their own.
        variables |= {"MASTER_PORT": str(from_rank_zero(_free_port, world)), "TORCHELASTIC_USE_AGENT_STORE": "False"}
    with ThreadPoolExecutor(1) as thread, contextlib.closing(Child()) as child:
        call = thread.submit(child.call, _run_trial, function, cfg, variables, usable, *arguments)
        try:
            # The other children would wait forever for one that has failed.
            while True:
                ended = bool(wait([call], timeout=0.05).done)
                failed = ended and (call.exception() is not None or call.result()[0] is None)
                n_ended, n_failed = all_sum([ended, failed], world)
                if n_failed or n_ended == world.size:
                    break
        finally:
            child.process.kill()
            wait([call])
    error = call.exception() if failed else None
    was_killed = isinstance(error, RunError) and str(error).endswith(f"code {-signal.SIGKILL}")
    if any(all_gather(was_killed or (failed and error is None), world)):
        return None
    for one in filter(None, all_gather(error, world)):
        raise one
    result, notes = call.result()
    for note in notes:
        notice(note)
    return result


def _run_trial(
    function: Callable[..., T], cfg: Resolved, variables: dict[str, str], usable: int, *arguments: Any
) -> tuple[T | None, list[str]]:
    os.environ.update(variables)
    load_plugins(code_labels(vars(cfg)))
    with collect_notices() as notes, collecting_frozen_models():
        try:
            world = pytorch_setup(cfg)
            if sys.platform == "linux":
                limit = usable if world.device.type == "cpu" else usable_host_memory()
                threading.Thread(target=_end_when_above, args=[limit], daemon=True).start()
            result = function(cfg, world, *arguments)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return None, notes
    destroy_ddp()
    return result, notes


def _end_when_above(limit: float) -> None:
    """Linux grants more memory than it has, and then kills some process. It should be this one, and before that."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    parent = os.getppid()
    while proc_bytes("self/status", "VmRSS") <= limit and os.getppid() == parent:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return listener.getsockname()[1]


# How much memory there is


def usable_memory(cfg: Settings, world: World, share: float = 1.0) -> int:
    """The bytes that each rank may hold, with those that it holds now. `share` is this run's part of the host's."""
    device = world.device
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        own = min(free + torch.cuda.memory_reserved(device), (cfg.set_memory_fraction or 1) * total)
    elif device.type == "mps":
        own = torch.mps.recommended_max_memory()
    else:
        own = usable_host_memory(share / int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return int(min(all_gather(own, world)))


def usable_host_memory(share: float = 1.0) -> float:
    """The least that the machine, the cgroups, SLURM and ulimit allow. All but the last are shared with others."""
    if sys.platform != "linux":
        return share * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    resident = proc_bytes("self/status", "VmRSS")
    limits = [resident + share * free for free in (proc_bytes("meminfo", "MemAvailable"), *free_in_cgroups())]
    if allocation := slurm_allocation():  # A cluster may enforce it by watching the job, without a cgroup.
        limits.append(share * allocation)
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            limits.append(resident + limit - proc_bytes("self/status", field))
    return min(limits)


def free_in_cgroups(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """What is left under each limit of this process's cgroup and its ancestors. Cached files count as free."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, cached = CGROUP_V1 if controllers else CGROUP_V2
        relative = Path(group.lstrip("/"))
        for folder in (root / controllers / part for part in (relative, *relative.parents)):
            try:
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stat = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # A container doesn't see every level, and no limit is written as "max".
                continue
            yield limit - usage + sum(int(stat.get(name, 0)) for name in cached)


def slurm_allocation() -> int:
    """The bytes that the job has on this node, or 0 if it has no limit."""
    names = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    per_node, per_cpu, cpus = (int(text) if (text := os.environ.get(name, "")).isdecimal() else 0 for name in names)
    return (per_node or per_cpu * cpus) << 20


def gibibytes(n_bytes: float) -> str:
    return f"{n_bytes / 2**30:,.{1 if n_bytes >= 10 << 30 else 2}f} GiB"
