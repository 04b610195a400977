"""The memory statistics of the pretend GPU. Its tensors lie in the host's memory, so this counts what is resident."""

import ctypes
from pathlib import Path

import torch

RESERVED_PER_ALLOCATED = 1.45  # The most that has been reported for a real card's allocator.


def resident(field):
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])


def install(total):
    functions = {
        "max_memory_allocated": lambda device=None: resident("VmHWM"),
        "max_memory_reserved": lambda device=None: int(RESERVED_PER_ALLOCATED * resident("VmHWM")),
        "memory_reserved": lambda device=None: int(RESERVED_PER_ALLOCATED * resident("VmRSS")),
        "mem_get_info": lambda device=None: (total - torch.cuda.memory_reserved(), total),
        "empty_cache": lambda: ctypes.CDLL(None).malloc_trim(0),
        "reset_peak_memory_stats": lambda device=None: Path("/proc/self/clear_refs").write_text("5"),
        "set_per_process_memory_fraction": lambda fraction, device=None: None,
    }
    for name, function in functions.items():
        function.__name__ = name
        setattr(torch.cuda, name, function)
