"""`limited_train.py MIB COMMAND ...` runs a command of kilnlm, which may allocate only that much after its imports.

Under torchrun the limit is SLURM's, and only rank 1 has it.
"""

import importlib
import os
import resource
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[2]))
for module in ("train", "torch._dynamo", "matplotlib.figure", "matplotlib.backends.backend_agg"):
    importlib.import_module(module)
torch.set_num_threads(1)  # Each thread's stack would count against the limit.
importlib.import_module("kilnlm.log").plot_losses = lambda *_: None

mib, status = int(sys.argv.pop(1)), Path("/proc/self/status").read_text()
data, resident = (int(status.partition(field)[2].split()[0]) >> 10 for field in ("VmData:", "VmRSS:"))
if "RANK" not in os.environ:
    resource.setrlimit(resource.RLIMIT_DATA, ((data + mib) << 20,) * 2)
elif os.environ["RANK"] == "1":
    os.environ["SLURM_MEM_PER_NODE"] = str(2 * (resident + mib))
importlib.import_module("kilnlm.__main__").main()
