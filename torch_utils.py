"""The device, the process group, seeds, collectives and the stop flag."""

import contextlib
import ctypes
import datetime
import gc
import hashlib
import os
import platform
import random
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from kilnlm.cli import usable_cores
from kilnlm.messages import Interrupted, RunError, UserError, first_line, is_rank_zero, notice
from kilnlm.settings.keys import Settings

T = TypeVar("T")
PATIENCE = datetime.timedelta(hours=1)  # Ranks wait while rank 0 hashes or writes a large checkpoint.
SHORT_VALIDATION_SECONDS = 1.0

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first entry found in the device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "NVIDIA A100": 312,
    "L40S": 362,
}


@dataclass(frozen=True)
class World:
    device: torch.device
    dtype: torch.dtype = torch.float32
    rank: int = 0
    size: int = 1

    @property
    def device_name(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"{self.device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"

    @property
    def peak_flops(self) -> float | None:
        """Of all ranks together; None where it isn't known."""
        peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in self.device_name), None)
        whole_device = "MIG" not in self.device_name
        return peak * 1e12 * self.size if peak and whole_device and self.dtype != torch.float32 else None


def pytorch_setup(cfg: Settings) -> World:
    device = _device(cfg)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = cfg.cuda_matmul_allow_tf32
        torch.backends.cudnn.allow_tf32 = cfg.cudnn_allow_tf32
        if cfg.set_memory_fraction:
            torch.cuda.set_per_process_memory_fraction(cfg.set_memory_fraction, device)
    if device.type == "cpu":
        keep_freed_memory()
        if (neighbours := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1 and torch.get_num_threads() == 1:
            torch.set_num_threads(max(usable_cores() // neighbours, 1))  # torchrun leaves each rank one thread.
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(derive_seed(cfg.seed))

    dtype = getattr(torch, cfg.dtype) if cfg.dtype != "auto" else best_dtype(device)
    if dtype == torch.bfloat16 and best_dtype(device) != dtype:
        notice(f"warning: this {device.type} has no native bfloat16, so dtype=auto would be much faster")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return World(device, dtype)
    cuda = device.type == "cuda"
    dist.init_process_group("nccl" if cuda else "gloo", timeout=PATIENCE, device_id=device if cuda else None)
    return World(device, dtype, dist.get_rank(), dist.get_world_size())


def destroy_ddp() -> None:
    if dist.is_initialized():
        if dist.get_backend() == "gloo":
            # Its threads need the GIL to let go of the last tensor, and abort the process if Python is exiting by then.
            dist.barrier()
        gc.collect()
        dist.destroy_process_group()


def _device(cfg: Settings) -> torch.device:
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and alone, "cpu": True}
    kind = next(kind for kind in usable if usable[kind]) if cfg.device == "auto" else cfg.device
    given = torch.cuda.device_count() or os.environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0")
    if not usable["cuda"] and (cfg.device == "cuda" or (cfg.device == "auto" and given)):
        raise UserError(
            f"torch {torch.__version__} (CUDA {torch.version.cuda or 'none'}) can't use a GPU here. "
            "If the driver is older than that build needs, install torch's wheel for CUDA 12.6. "
            "To train without a GPU, set device=cpu"
        )
    if not usable[kind]:
        raise UserError(f"device={kind} is not available to torch {torch.__version__} here: use device=cpu")
    if kind != "cuda":
        return torch.device(kind)
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise UserError(f"more processes than the {torch.cuda.device_count()} GPU(s) here: lower --nproc_per_node")
    return torch.device(kind, index)


def best_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if not native and torch.cuda.get_device_capability(device)[0] >= 7:
            return torch.float16  # A V100's or T4's tensor cores take nothing else.
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        has = torch.cpu.get_capabilities()
        # torch's fast bfloat16 products on a CPU are oneDNN's.
        native = torch.backends.mkldnn.is_available() and any(map(has.get, ("avx512_bf16", "amx_bf16", "bf16")))
    return torch.bfloat16 if native else torch.float32


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, and each step then faults them in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        m_mxfast, m_trim_threshold, m_mmap_max = 1, -1, -4
        # Without fast bins, the scraps left by aligning a tensor merge again, and its place can be reused.
        for option, value in ((m_mmap_max, 0), (m_trim_threshold, -1), (m_mxfast, 0)):
            ctypes.CDLL(None).mallopt(option, value)


def can_compile(device: torch.device) -> bool:
    """Try it: a compiler, Python's headers and, on a GPU, Triton all have to be there."""
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=device))
    except Exception as error:
        reason = first_line(error)[:200]
        notice(f"warning: running eagerly, which is slower. torch.compile needs a working C++ compiler ({reason})")
        return False
    torch._dynamo.config.optimize_ddp = False  # Reduction already overlaps between compiled blocks.
    # Each kind of block takes a graph for training and one for validation, and so does each that reads its index.
    torch._dynamo.config.recompile_limit = 256
    return True


class Stopwatch:
    """Tells compiling apart from the rest, since its time depends on what earlier runs left in the cache."""

    def __init__(self) -> None:
        self._began, self._compiled_before = time.perf_counter(), self._total_compile_seconds()

    def read(self) -> tuple[float, float]:
        """The seconds since it was made that did not go into compiling, and those that did."""
        compiling = self._total_compile_seconds() - self._compiled_before
        return max(time.perf_counter() - self._began - compiling, 0.0), compiling

    @staticmethod
    def _total_compile_seconds() -> float:
        return float(torch._dynamo.utils.calculate_time_spent()["total_wall_time"])


@contextlib.contextmanager
def profiler(n_steps: int, path: Path, world: World) -> Iterator[Callable[[], None]]:
    """Trace rank 0 for n_steps, once compiling is over. Yields what to call after each step."""
    if not n_steps or world.rank:
        yield lambda: None
        return
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=2, warmup=1, active=n_steps, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(path)),
        record_shapes=True,
    ) as profile:
        yield profile.step
    notice(f"the profiler's trace is {path}" if path.exists() else "warning: no trace: it starts at the fourth step")


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def reseed(seed: int) -> None:
    """Every global generator that a layer or an optimizer might draw from."""
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The host's generators are left as they were."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    reseed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def all_gather(value: T, world: World) -> list[T]:
    values = [value] * world.size
    if world.size > 1:
        dist.all_gather_object(values, value)
    return values


def all_sum(values: list[Tensor | float], world: World) -> list[float]:
    """Sum each scalar over the ranks. This is where the host waits for the device."""
    dtype = torch.float32 if world.device.type == "mps" else torch.float64
    stacked = torch.stack(
        [v.to(dtype) if isinstance(v, Tensor) else torch.full((), v, dtype=dtype, device=world.device) for v in values]
    )
    if world.size > 1:
        dist.all_reduce(stacked)
    return stacked.tolist()


def on_all_ranks(world: World, work: Callable[..., T], *arguments: Any) -> T:
    """Work that needs no other rank. If it fails on one, all raise its error here, and can still save together."""
    if world.size == 1:
        return work(*arguments)
    failure: Any = None
    try:
        result = work(*arguments)
    except (UserError, RunError, OSError) as error:
        failure = error
    if all_sum([failure is not None], world)[0]:
        raise shared(next(filter(None, all_gather(failure, world))))
    return result


def shared(error: Any) -> Any:
    """Mark an error that every rank raises at the same point."""
    error.on_all_ranks = True
    return error


def from_rank_zero(work: Callable[[], T], world: World) -> T:
    """Run `work` once. Every rank gets its result or its error, so none waits for one that has left."""
    outcome: list[Any] = [None]
    if world.rank == 0:
        try:
            outcome = [work()]
        except (UserError, RunError, OSError) as error:
            outcome = [error]
    if world.size > 1:
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


@contextlib.contextmanager
def explain_failures() -> Iterator[None]:
    """Put failures of the machine in plain words. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = first_line(error)
        if (
            isinstance(error, MemoryError | torch.OutOfMemoryError)
            or "allocate memory" in text
            or "out of memory" in text
        ):
            raise RunError(
                f"out of memory: lower micro_batch_size (a resumed run keeps its batch), or the model's size.\n{text}"
            ) from None
        if "overflow" in text.lower() and "size" in text.lower():
            raise UserError(f"the model or its batch is too large: {text}") from None
        if isinstance(error, dist.DistError) or "gloo" in text:
            raise RunError(
                f"lost contact with another rank. Run it again, without over_write, to go on.\n{text}"
            ) from None
        raise


class StopFlag:
    """Whether this process has been asked to stop. TorchEngine.update makes the ranks agree."""

    SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2, signal.SIGXCPU)

    def __init__(self, stop_file: Path | None, max_minutes: float | None, folder: Any = None) -> None:
        self.stop_file, self.folder = stop_file, folder
        self.deadline = None if max_minutes is None else time.monotonic() + 60 * max_minutes
        self.launcher = os.getppid() if dist.is_torchelastic_launched() else None
        self.signal: str | None = None

    def __enter__(self) -> "StopFlag":
        nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        signals = [number for number in self.SIGNALS if not (nohup and number == signal.SIGHUP)]
        signals = signals if threading.current_thread() is threading.main_thread() else []
        self._handlers = {number: signal.signal(number, self._catch) for number in signals}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            # SLURM can send TERM several times, and a late one must not turn a clean stop into a failure.
            signal.signal(number, signal.SIG_IGN if self.signal == number.name != "SIGINT" else handler)

    def _catch(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal == "SIGINT":
            raise KeyboardInterrupt  # A second Ctrl-C doesn't wait for the checkpoint.
        self.signal = signal.Signals(number).name

    def reason(self) -> str | None:
        if self.signal:
            return self.signal
        # One clock and one view of the folder decide: those of the rank that reports the reason.
        if is_rank_zero() and self.deadline is not None and time.monotonic() >= self.deadline:
            return "max_minutes"
        if is_rank_zero() and self.stop_file and self.stop_file.exists():
            return "the stop file"
        if self.folder and self.folder.path != self.folder.first_path:
            return "its folder was moved or deleted"
        # SIGUSR1 kills torchrun without being passed on to its workers.
        return "torchrun has gone" if self.launcher not in (None, os.getppid()) else None

    def watching(self, items: Iterable[T], world: World) -> Iterator[T]:
        """The items of a validation. If that is long and a stop is asked for, all ranks raise Interrupted together."""
        began, iterator = time.monotonic(), iter(items)
        while True:
            item = on_all_ranks(world, next, iterator, None)
            reason = self.reason() if time.monotonic() - began > SHORT_VALIDATION_SECONDS else None
            left, stops = all_sum([item is not None, bool(reason)], world)
            if not left:
                return
            if stops:
                raise shared(Interrupted(self.reason() or "asked by another rank"))
            if item is not None:
                yield item


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # Importing DTensor would slow every start.


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Every rank must call this, in the same order."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, param: Any) -> Tensor:
    """This rank's part of a tensor that every rank has whole."""
    if not is_sharded(param) or tensor.shape != param.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
