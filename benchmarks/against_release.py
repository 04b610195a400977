"""This checkout against another, taking turns: tokens per second at shape S, and the start of the 160M preset.

    python benchmarks/against_release.py OTHER_CHECKOUT [--rounds 3]

The start is the time from the end of the imports to the first step, with the probes and without compiling.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
START = """
import os, sys, time
sys.path.insert(0, sys.argv[1])
import engine, train
def first_step(*_, **__):
    print(time.perf_counter() - began, flush=True)
    os._exit(0)
engine.TorchEngine.step = first_step
began = time.perf_counter()
data = ["trainset_path=demo:train", "validset_path=demo:valid", "intra_doc_masking=true"]
train.main(["--config=transformer_160m", *data, "torch_compile=false", "out_dir=" + sys.argv[2]])
"""


def last_line(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    return sys.exit(done.stderr) if done.returncode else done.stdout.splitlines()[-1]


def measure(checkout: Path) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        start = float(last_line("-c", START, checkout, out))
    return json.loads(last_line(checkout / "benchmarks" / "throughput.py", "--side=kilnlm"))["tokens_per_s"], start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rounds = []
    for _ in range(args.rounds):
        rounds.append((*measure(ROOT), *measure(args.other.resolve())))
        print(rounds[-1], file=sys.stderr)
    speed, start, other_speed, other_start = map(statistics.median, zip(*rounds, strict=True))
    print(f"tokens/s: {speed:,.0f} against {other_speed:,.0f} ({speed / other_speed:.3f}x)")
    print(f"start: {start:.2f} s against {other_start:.2f} s ({start - other_start:+.2f} s)")
