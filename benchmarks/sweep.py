"""Time `kilnlm sweep --local` on 16 jobs of 20 tiny steps, here and in another checkout.

usage: python benchmarks/sweep.py OTHER_CHECKOUT [--rounds 3]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
SWEEP = """
trainset_path: demo:train
validset_path: demo:valid
seq_len: 64
d_model: 32
n_layers: 1
n_heads: 2
micro_batch_size: 8
steps_budget: 20
torch_compile: false
dtype: float32
lr: [0.001, 0.002, 0.004, 0.008]
seed: [0, 1, 2, 3]
"""


def run_sweep(checkout: Path) -> tuple[float, list[float]]:
    """Return the seconds that the sweep took, and each job's validation loss."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tiny.yaml").write_text(SWEEP)
        command = [sys.executable, str(checkout), "sweep", "--config", "tiny.yaml", "--local"]
        began = time.perf_counter()
        result = subprocess.run(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": str(checkout)}, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
        if result.returncode:
            sys.exit(result.stderr)
        summaries = sorted(Path(folder).glob("runs/tiny/job_idx_*/summary.json"))
        return seconds, [json.loads(path.read_text())["valid/loss"] for path in summaries]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="a checkout of another version")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = [(run_sweep(HERE), run_sweep(arguments.other.resolve())) for _ in range(arguments.rounds)]
    ours, theirs = (statistics.median(seconds for seconds, _ in side) for side in zip(*rounds, strict=True))
    (_, our_losses), (_, their_losses) = rounds[0]
    gap = max(abs(one - other) for one, other in zip(our_losses, their_losses, strict=True))
    print(f"here {ours:.1f} s, there {theirs:.1f} s: {theirs / ours:.2f}x sooner (medians of {len(rounds)} rounds)")
    print(f"the losses of the {len(our_losses)} jobs differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()
