"""The peak memory of aggregating 2,000 documents for one question, plainly and by levels, at DistilGPT2's size.

    python benchmarks/memory_aggregation.py

Each form runs in its own process. The figure is the peak above what the model and the bank take, on Linux.
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))


def memory_mb(kind: str) -> float:
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure(group: int) -> None:
    import torch

    from kilnlm.memory.model import MemoryModel
    from kilnlm.settings.keys import Settings

    model = MemoryModel(Settings(base="distilbert/distilgpt2", seq_len=64)).eval()
    slots, bank = torch.randn(1, 12, 768), torch.randn(1, 2000, 12, 768)
    with torch.no_grad():
        model.aggregate(slots, bank[:, :1])
        Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
        before, began = memory_mb("VmRSS"), time.perf_counter()
        model.aggregate(slots, bank, group or None)
    form = f"groups of {group}" if group else "plain"
    print(f"{form:<14}{memory_mb('VmHWM') - before:>6.0f} MB{time.perf_counter() - began:>6.1f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[1]))
    for size in () if sys.argv[1:] else ("0", "16"):
        subprocess.run(
            [sys.executable, __file__, size], check=True, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
        )
