"""What training needs from the machine: the device, the ranks, seeds, time and memory, and requests to stop.

A rank is one process of a run. Under torchrun there is one for each GPU, and otherwise there is only rank 0.
"""

import contextlib
import ctypes
import datetime
import errno
import gc
import hashlib
import os
import platform
import random
import resource
import signal
import sys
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

from kilnlm.isolation import STOP_SIGNALS, usable_cores
from kilnlm.messages import Interrupted, RunError, UserError, first_line, is_rank_zero, notice
from kilnlm.settings import Settings

T = TypeVar("T")
COLLECTIVE_TIMEOUT = datetime.timedelta(hours=1)  # Ranks wait while rank 0 verifies or writes a large checkpoint.
SHORT_VALIDATION_SECONDS = 1.0  # A validation this short is finished even if the run has been asked to stop.

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first entry found in the device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800 PCIe": 756,
    "H800": 989,
    "GB200": 2500,
    "B200": 2250,
    "NVIDIA A100": 312,
    "NVIDIA A800": 312,
    "L40S": 362,
    "L40": 181,
    "RTX 5090": 209.5,  # For the GeForce cards this is the rate with sums in float32, which training uses.
    "RTX 4090": 165.2,
    "RTX 3090": 71,
}


@dataclass(frozen=True)
class World:
    """This process's device and precision, its rank, and the number of ranks."""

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
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def peak_flops(self) -> float | None:
        """The peak FLOP/s of all ranks together, or None if it isn't known."""
        peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in self.device_name), None)
        whole_device = not any(kind in self.device_name for kind in ("MIG", "Laptop"))
        return peak * 1e12 * self.size if peak and whole_device and self.dtype != torch.float32 else None


def pytorch_setup(cfg: Settings) -> World:
    """Choose the device and the precision, and join the other ranks if there are any."""
    device = _device(cfg)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = cfg.cuda_matmul_allow_tf32
        torch.backends.cudnn.allow_tf32 = cfg.cudnn_allow_tf32
        if cfg.set_memory_fraction:
            torch.cuda.set_per_process_memory_fraction(cfg.set_memory_fraction, device)
    if device.type == "cpu":
        keep_freed_memory()
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if ranks_here > 1 and torch.get_num_threads() == 1:  # torchrun gives each rank only one thread.
            torch.set_num_threads(max(usable_cores() // ranks_here, 1))
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(derive_seed(cfg.seed))
    reset_peak_memory(device)  # This process may have trained before, as in a notebook.

    dtype = getattr(torch, cfg.dtype) if cfg.dtype != "auto" else best_dtype(device)
    if dtype == torch.bfloat16 and best_dtype(device) != dtype:
        notice(f"warning: this {device.type} has no native bfloat16, so dtype=auto would be much faster")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return World(device, dtype)
    if device.type == "cuda":
        dist.init_process_group("nccl", timeout=COLLECTIVE_TIMEOUT, device_id=device)
    else:
        dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
    return World(device, dtype, dist.get_rank(), dist.get_world_size())


def destroy_ddp() -> None:
    if dist.is_initialized():
        dist.barrier()  # Gloo's threads need the GIL to release their last tensor, and abort if Python is exiting.
        gc.collect()
        dist.destroy_process_group()


def _device(cfg: Settings) -> torch.device:
    alone = int(os.environ.get("WORLD_SIZE", 1)) == 1
    usable = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available() and alone, "cpu": True}
    kind = next(kind for kind in usable if usable[kind]) if cfg.device == "auto" else cfg.device
    has_gpus = torch.cuda.device_count() or os.environ.get("SLURM_GPUS_ON_NODE", "0") not in ("", "0")
    if not usable["cuda"] and (cfg.device == "cuda" or (cfg.device == "auto" and has_gpus)):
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
    """What dtype=auto means: a 16-bit type if the hardware is fast at one, and otherwise float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if not native and torch.cuda.get_device_capability(device)[0] >= 7:
            return torch.float16  # The tensor cores of a V100 or T4 support only float16.
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        has = torch.cpu.get_capabilities()
        # On a CPU, torch needs oneDNN for fast matrix products in bfloat16.
        native = torch.backends.mkldnn.is_available() and any(map(has.get, ("avx512_bf16", "amx_bf16", "bf16")))
    return torch.bfloat16 if native else torch.float32


def autocast(world: World) -> contextlib.AbstractContextManager[Any]:
    if world.dtype == torch.float32:
        return contextlib.nullcontext()
    return torch.autocast(world.device.type, world.dtype)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Make float32 exact on CUDA for a block of code. TF32 keeps 10 bits, so its rounding would look like a fault."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn] if torch.cuda.is_initialized() else []
    allowed = [backend for backend in backends if backend.allow_tf32]
    for backend in allowed:
        backend.allow_tf32 = False
    try:
        yield
    finally:
        for backend in allowed:
            backend.allow_tf32 = True


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, since each step would fault them in again page by page."""
    if platform.libc_ver()[0] == "glibc":
        m_mxfast, m_trim_threshold, m_mmap_max = 1, -1, -4
        # With fast bins off, the small gaps around an aligned tensor merge again, so its memory can be reused.
        for option, value in ((m_mmap_max, 0), (m_trim_threshold, -1), (m_mxfast, 0)):
            ctypes.CDLL(None).mallopt(option, value)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has had allocated on a GPU, or resident on a CPU, since the last reset."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # It records no peak, but its allocator keeps what has been freed.
        return torch.mps.driver_allocated_memory()
    if sys.platform == "linux":  # There, getrusage would count the peak of the program that started this one.
        return proc_bytes("self/status", "VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory(device: torch.device) -> None:
    """Give freed memory back, and count the peak from what remains. Only CUDA and Linux can restart the count."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif device.type == "mps":
        torch.mps.empty_cache()
    else:
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def proc_bytes(file: str, field: str) -> int:
    """A size from one of Linux's files below /proc, or 0 if this kernel doesn't report it."""
    _, found, rest = Path("/proc", file).read_text(errors="replace").partition(f"\n{field}:")
    return 1024 * int(rest.split(maxsplit=1)[0]) if found else 0


def can_compile(world: World) -> bool:
    """Whether every rank can compile a tiny function. That takes a C++ compiler and, on a GPU, Triton."""
    reason = None
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(8, device=world.device))
    except Exception as error:
        reason = first_line(error)[:200]
    if reason := next(filter(None, all_gather(reason, world)), None):
        notice(f"warning: running eagerly, which is slower. torch.compile needs a working C++ compiler ({reason})")
        return False
    torch._dynamo.config.optimize_ddp = False  # Blocks are compiled one by one, so DDP already overlaps with them.
    # Each kind of block needs up to two graphs, to train and to validate, as does each block that reads its index.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1024
    return True


class Stopwatch:
    """Times a step. Compiling is counted separately, since its time depends on what earlier runs left in the cache."""

    def __init__(self) -> None:
        self._began, self._compiled_before = time.perf_counter(), self._total_compile_seconds()

    def read(self) -> dict[str, Any]:
        compiling = self._total_compile_seconds() - self._compiled_before
        return {"seconds": max(time.perf_counter() - self._began - compiling, 0.0), "compile_seconds": compiling}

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
    """A seed that is the same in every process for the same parts, such as the run's seed and a step."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def weights_checksum(weights: dict[str, Tensor]) -> str:
    sha256 = hashlib.sha256()
    for name in sorted(weights):
        sha256.update(weights[name].detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return sha256.hexdigest()[:16]


def reseed(seed: int) -> None:
    """Seed every global generator that a layer or an optimizer might draw from."""
    if torch.cuda.is_initialized() or torch.backends.mps.is_available():
        torch.manual_seed(seed)
    else:  # torch.manual_seed takes milliseconds to queue the seeds of devices that aren't in use.
        torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators for a block of code, and afterwards restore those of the CPU."""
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


def all_sum(values: Iterable[Tensor | float], world: World) -> list[float]:
    """Sum each scalar over the ranks. This is where the host waits for the device."""
    dtype = torch.float32 if world.device.type == "mps" else torch.float64
    stacked = torch.stack(
        [v.to(dtype) if isinstance(v, Tensor) else torch.full((), v, dtype=dtype, device=world.device) for v in values]
    )
    if world.size > 1:
        dist.all_reduce(stacked)
    return stacked.tolist()


def on_all_ranks(world: World, work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` on every rank. If it fails on one, all ranks raise that error, so they can still save together."""
    if world.size == 1:
        return work(*arguments)
    failure: Any = None
    try:
        result = work(*arguments)
    except (UserError, RunError, OSError) as error:
        failure = error
    if all_sum([failure is not None], world)[0]:
        raise raised_on_all_ranks(next(filter(None, all_gather(failure, world))))
    return result


def raised_on_all_ranks(error: Any) -> Any:
    """Mark an error that every rank raises at the same point. After such an error, FSDP2's shards can be saved."""
    error.on_all_ranks = True
    return error


def from_rank_zero(work: Callable[[], T], world: World) -> T:
    """Run `work` on rank 0 only. Every rank gets its result or its error, so none waits for a rank that has left."""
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


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
        signs = ("allocate memory", "out of memory", "bad_alloc", "ALLOC_FAILED")
        return any(sign in first_line(error) for sign in signs)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or getattr(error, "errno", None) == errno.ENOMEM


@contextlib.contextmanager
def explain_failures(memory_advice: str = "lower micro_batch_size") -> Iterator[None]:
    """Put failures of the machine in plain words. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except (RuntimeError, MemoryError, OSError) as error:
        text = first_line(error)
        if is_out_of_memory(error):
            raise RunError(f"out of memory: {memory_advice}.\n{text}") from None
        if isinstance(error, OSError):
            raise
        if "overflow" in text.lower() and "size" in text.lower():
            raise UserError(f"the model or its batch is too large: {text}") from None
        if isinstance(error, dist.DistError) or "gloo" in text:
            raise RunError(
                f"lost contact with another rank. Run it again, without over_write, to go on.\n{text}"
            ) from None
        raise


class StopFlag:
    """Whether this process has been asked to stop, by a signal, a time limit or a stop file.

    A request never interrupts an update. The loop passes it to `TorchEngine.update`, where the ranks agree on it. They
    then finish that step, save and exit. Only a long validation is cut short, by `watching`.
    """

    def __init__(self, stop_file: Path, max_minutes: float | None) -> None:
        self.signal: str | None = None
        self.conditions: dict[str, Callable[[], bool]] = {}  # The other reasons to stop, each with its test.
        if is_rank_zero():  # Only one clock and one view of the file system should decide.
            if max_minutes is not None:
                deadline = time.monotonic() + 60 * max_minutes
                self.conditions["max_minutes"] = lambda: time.monotonic() >= deadline
            self.conditions["the stop file"] = lambda: os.path.exists(stop_file)
        if dist.is_torchelastic_launched():  # SIGUSR1 kills torchrun without being passed on to its workers.
            launcher = os.getppid()
            self.conditions["torchrun has gone"] = lambda: os.getppid() != launcher

    def __enter__(self) -> "StopFlag":
        self._previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
                if not under_nohup:
                    self._previous_handlers[number] = signal.signal(number, self._catch)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            # SLURM can send SIGTERM several times, and a late one must not turn a clean stop into a failure.
            may_come_again = number.name == self.signal and number != signal.SIGINT
            signal.signal(number, signal.SIG_IGN if may_come_again else handler)

    def _catch(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self.signal == "SIGINT":
            raise KeyboardInterrupt  # A second Ctrl-C doesn't wait for the checkpoint.
        self.signal = signal.Signals(number).name

    def reason(self) -> str | None:
        """Why this process should stop, or None."""
        return self.signal or next((reason for reason, holds in self.conditions.items() if holds()), None)

    def agreed_reason(self) -> str:
        """The reason to report once the ranks have agreed to stop."""
        return self.reason() or "asked by another rank"

    def watching(self, items: Iterable[T], world: World) -> Iterator[T]:
        """Yield a validation's items. If a stop is requested during a long one, all ranks raise Interrupted."""
        began, iterator = time.monotonic(), iter(items)
        while True:
            item = on_all_ranks(world, next, iterator, None)
            wants_stop = time.monotonic() - began > SHORT_VALIDATION_SECONDS and bool(self.reason())
            ranks_with_items, stop_requests = all_sum([item is not None, wants_stop], world)
            if not ranks_with_items:
                return
            if stop_requests:
                raise raised_on_all_ranks(Interrupted(self.agreed_reason()))
            if item is not None:
                yield item


def is_sharded(tensor: Tensor) -> bool:
    """Whether FSDP2 has split the tensor among the ranks. The three functions below pass other tensors through."""
    return hasattr(tensor, "device_mesh")  # Importing DTensor for isinstance would slow every start.


def local(tensor: Any) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Gather the shards. Every rank must call this, in the same order."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, param: Any) -> Tensor:
    """Shard a full tensor, which every rank has, in the same way as `param`."""
    if not is_sharded(param) or tensor.shape != param.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
