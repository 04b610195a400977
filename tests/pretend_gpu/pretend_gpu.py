"""Two pretend H100s, which run the CUDA path with real values on torch's CPU wheel. It needs Linux and g++.

    PYTHONPATH=$PWD/tests/pretend_gpu pytest -m gpu

They show tensors on the wrong device, CUDA's autocast rules, and code that can't stand a card's rounding, which
card_rounding.py imitates. They can't show speed, or faults of CUDA's kernels, Triton, cuDNN, NCCL or streams: the
kernels are the CPU's, the collectives are gloo's, and torch.compile traces its graphs but generates no code.

This patches torch's internals, so a new release of torch may break it.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

SOURCE = Path(__file__).with_name("device.cpp")
NAME = "NVIDIA H100 (pretend)"
CARD = SimpleNamespace(
    name=NAME,
    gcnArchName=NAME,
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 << 20,
)


def install():
    install_device()

    import card_rounding
    import torch

    card_rounding.install()
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


def install_device():
    """Only the device, with the CPU's rounding and torch's own compiler. benchmarks/gpu_estimate.py builds on this."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Otherwise torch warns that kernels are being replaced.
    library = ctypes.CDLL(build())  # This must come before torch is imported, which looks for CUDA only once.
    add_kernels(library)
    patch_cuda(library)
    patch_distributed()
    sys.modules["fla"] = None  # flash-linear-attention's kernels need a real card, so it counts as not installed.


def build():
    """Compile device.cpp, once for each version of it and of torch."""
    home = Path(importlib.util.find_spec("torch").origin).parent
    checksum = hashlib.sha256(f"{SOURCE.read_text()} {home} {importlib.metadata.version('torch')}".encode()).hexdigest()
    built = SOURCE.parent / "__pycache__" / f"device_{checksum[:16]}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            output = Path(folder, built.name)
            linking = [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib"]
            options = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include"]
            subprocess.run(["g++", *options, SOURCE, *linking, "-o", output], check=True, stdout=sys.stderr)
            output.replace(built)
    return str(built)


def add_kernels(library):
    import torch

    for operation in torch._C._dispatch_get_all_op_names():
        space, name = operation.split("::")
        # These have one kernel for all devices, which would look for CUDA's own code.
        is_generic = name in ("copy_", "convolution", "convolution_backward") or name.startswith("_foreach")
        has_cpu_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(operation, "CPU")
        if space in ("aten", "c10d") and (has_cpu_kernel or is_generic):
            library.add_cuda_kernel(space.encode(), name.encode())
            if space == "c10d" and "barrier" not in name:  # NCCL takes no tensor of the host's.
                library.refuse_host_tensors(space.encode(), name.encode())


def do_nothing(*_, **__):
    pass


def patch_cuda(library):
    import card_memory
    import torch

    class Event(torch.cpu.Event):
        __init__ = do_nothing

    class Stream(torch.cpu.Stream):
        __init__ = wait_event = synchronize = do_nothing
        cuda_stream = 0

        def record_event(self, *_):
            return Event()

    def set_device(device):
        library.set_device(torch.cuda._utils._get_device_index(device, optional=True))

    # torch.compile keeps tables of these functions, so no two may be the same object.
    functions = {
        "_lazy_init": lambda: None,
        "_lazy_call": lambda *_, **__: None,
        "_exchange_device": lambda _: library.get_device(),
        "_maybe_exchange_device": lambda _: library.get_device(),
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: library.get_device(),
        "set_device": set_device,
        "get_device_properties": lambda device=None: CARD,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: None,
        "get_rng_state": lambda *_: torch.get_rng_state(),  # The device draws from the CPU's generator.
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
    }
    for name, function in functions.items():
        function.__name__ = name
        setattr(torch.cuda, name, function)
    torch.cuda.Event, torch.cuda.Stream, torch.cuda.current_stream = Event, Stream, Stream
    torch.cuda.stream = contextlib.nullcontext
    torch.cuda._initialized = True
    card_memory.install(CARD.total_memory)
    torch.Tensor.pin_memory = lambda self: self.clone()
    torch.Tensor.record_stream = do_nothing

    # FSDP2 frees storages and grows them again. The pretend device has no allocator, so here they keep their size.
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda self, size: self if self.device.type == "cuda" else resize(self, size)


def patch_distributed():
    """Let gloo stand in for NCCL."""
    import torch.cuda.nccl
    import torch.distributed as dist

    torch.cuda.nccl.version = lambda: (2, 0, 0)  # The profiler writes it into its trace.
    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, device_id=None, **options: init_process_group("gloo", **options)
    dist.get_backend = lambda group=None: "nccl"
    dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"
    dist.Logger.set_runtime_stats_and_log = do_nothing  # DDP would time itself with CUDA's events.
