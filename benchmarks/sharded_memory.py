"""The largest rank's peak memory in MB, above that of an idle process, under DDP and FSDP2 on the CPU.

    python benchmarks/sharded_memory.py [--layers 16]

Rows are short, so that weights, gradients and moments are nearly all of it. Freed memory goes back to the
system here, so that the peak is what was in use. No checkpoint is saved.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))


def rank(parallel: str, layers: int, out: str) -> None:
    import torch.distributed.fsdp  # noqa: F401

    import torch_utils
    from kilnlm.settings import Settings
    from train import train

    torch_utils.keep_freed_memory = lambda: None
    idle = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shape = {"n_layers": layers, "seq_len": 16, "micro_batch_size": 1, "steps_budget": 3, "dtype": "float32"}
    how = {"parallel": parallel, "device": "cpu", "torch_compile": False, "save_last_checkpoint": False}
    train(Settings(trainset_path="demo:train", out_dir=out, **shape, **how))
    Path(out, f"{os.environ['RANK']}.kb").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle))


def measure(parallel: str, ranks: int, layers: int) -> int:
    with tempfile.TemporaryDirectory() as out:
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc_per_node={ranks}",
        ]
        command = [sys.executable, *launcher, __file__, f"--layers={layers}", "--side", parallel, out]
        subprocess.run(command, stdout=sys.stderr, check=True, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})
        return round(max(int(path.read_text()) for path in Path(out).glob("*.kb")) * 1024 / 1e6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--side", nargs=2, help="be one rank")
    args = parser.parse_args()
    if args.side:
        rank(args.side[0], args.layers, args.side[1])
    else:
        layouts = (("ddp", 2), ("fsdp", 2), ("fsdp", 4))
        print(json.dumps({f"{how} x {ranks}": measure(how, ranks, args.layers) for how, ranks in layouts}))
