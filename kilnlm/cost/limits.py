"""How much memory one process of a run may use, and how much it has taken."""

import contextlib
import ctypes
import os
import resource
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from kilnlm.settings import Settings
from torch_utils import World, all_gather, peak_memory, proc_bytes, reset_peak_memory

# For versions 2 and 1 of cgroups: the files of the limit and the usage, and what memory.stat calls cached files.
CGROUP_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))
CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_LIMIT_LOCK = threading.RLock()  # All threads share one limit, so none may restore it while another has lifted it.


def usable_memory(cfg: Settings, world: World, share: float = 1.0) -> int:
    """The bytes that each rank may hold, with those that it holds now. `share` is this run's part of the host's."""
    device = world.device
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        own = min(free + torch.cuda.memory_reserved(device), (cfg.set_memory_fraction or 1) * total)
    elif device.type == "mps":
        own = torch.mps.recommended_max_memory()
    else:
        reset_peak_memory(device)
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


def peak_taken(device: torch.device) -> int:
    """The peak that counts against `usable_memory`. CUDA's allocator can reserve far more than it has allocated."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else peak_memory(device)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("others", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("rest", ctypes.c_size_t * 2))


def heap_in_use() -> int:
    """The bytes that malloc has handed out, which unlike the resident ones are exact. It is 0 without glibc 2.33."""
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is None:
        return 0
    mallinfo2.restype = _MallocInfo
    return mallinfo2().in_use


@contextlib.contextmanager
def refusing_more_than(usable: int, device: torch.device) -> Iterator[None]:
    """Make an allocation past `usable` raise an error, as on a GPU. Linux would grant it, and then kill the process."""
    if device.type != "cpu" or sys.platform != "linux":
        yield
        return
    torch.ones(1 << 20).sum()  # This starts torch's threads. If their stacks were refused, the process would abort.
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = proc_bytes("self/status", "VmData") + max(usable - proc_bytes("self/status", "VmRSS"), 0)
    limited = (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
    start = threading.Thread.start

    def start_without_limit(thread: threading.Thread) -> None:
        """If a new thread is refused the memory to begin, Python waits for it forever."""
        with _LIMIT_LOCK, _data_limit((soft, hard)):
            start(thread)

    with _data_limit(limited), mock.patch.object(threading.Thread, "start", start_without_limit):
        yield


@contextlib.contextmanager
def _data_limit(limits: tuple[int, int]) -> Iterator[None]:
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    try:
        yield
    finally:
        with _LIMIT_LOCK:
            resource.setrlimit(resource.RLIMIT_DATA, before)


def gibibytes(n_bytes: float) -> str:
    return f"{n_bytes / 2**30:,.{1 if n_bytes >= 10 << 30 else 2}f} GiB"
