"""The data path on random tokens: the first pass, later starts, and the loader's speed and memory.

    python benchmarks/loader.py [--gigabytes 4] [--shards 400] [OTHER_CHECKOUT]

The shards are in the system's cache, and documents have 700 tokens on average. Each figure comes from a new process.
With another checkout, the two loaders take turns. The last line of the output is JSON.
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

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np

from kilnlm.corpus.shards import Counts, ShardWriter
from kilnlm.tokenization import BUILT_IN

ROOT = Path(__file__).resolve().parent.parent

# These scripts run in either checkout. Each prints its figures as JSON.
PEAK_MB = 'int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1e3'
FIRST_PASS = f"""
import json, os, pathlib, sys, time
from kilnlm.corpus.shards import open_shards
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
began = time.perf_counter()
stream = open_shards(pathlib.Path(sys.argv[1]))
print(json.dumps({{"mb_per_s": 2e-6 * stream.n_tokens / (time.perf_counter() - began), "peak_mb": {PEAK_MB}}}))
"""
LOADER = f"""
import json, os, sys, time
import engine, train, data
def read_only(loader, *_):
    print(json.dumps({{"start_s": time.time() - float(sys.argv[1])}}))
    n_batches, began = int(sys.argv[2]), time.perf_counter()
    for step in range(n_batches):
        micro_batches(loader, 64 * step)
    speed, files = n_batches * 64 * 2048 / (time.perf_counter() - began), len(os.listdir("/proc/self/fd"))
    print(json.dumps({{"tokens_per_s": speed, "peak_mb": {PEAK_MB}, "open_files": files}}), flush=True)
    os._exit(0)
micro_batches, data.TrainLoader.micro_batches = data.TrainLoader.micro_batches, read_only
model = "d_model=16 n_layers=1 n_heads=1 seq_len=2048 micro_batch_size=64 batch_size=64"
train.main([*model.split(), *sys.argv[3:]])
"""


def write_shards(folder: Path, n_tokens: int, n_shards: int = 1) -> Path:
    writer, rng = ShardWriter(folder, BUILT_IN["gpt2"], Counts(), n_tokens // n_shards), np.random.default_rng(n_tokens)
    for start in range(0, n_tokens, 1 << 24):
        ids = rng.integers(50256, size=min(1 << 24, n_tokens - start), dtype=np.uint16)
        ids[rng.integers(len(ids), size=len(ids) // 700)] = 50256
        writer.append(ids, 0)
    writer.finish({})
    return folder


def run(script: str, checkout: Path, cache: Path, *arguments: object) -> dict[str, float]:
    command, env = [sys.executable, "-c", script, *map(str, arguments)], os.environ | {"KILNLM_CACHE": str(cache)}
    done = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {name: value for line in done.stdout.splitlines() for name, value in json.loads(line).items()}


def measure(root: Path, n_tokens: int, n_shards: int, other: Path | None, rounds: int) -> dict[str, dict]:
    os.environ["KILNLM_CACHE"] = str(root / "cache")
    valid = write_shards(root / "valid", 1_000_000)
    sizes = {"whole": (n_tokens, n_shards), "a tenth": (n_tokens // 10, n_shards // 10), "4 MB": (2_000_000, 1)}
    folders = {name: write_shards(root / name, *size) for name, size in sizes.items()}
    figures = {f"first pass, {name}": run(FIRST_PASS, ROOT, root / "empty", folders[name]) for name in sizes}

    def load(checkout: Path, name: str) -> dict[str, float]:
        n_batches = max(sizes[name][0] // (4 * 64 * 2048), 1)  # a quarter of an epoch
        with tempfile.TemporaryDirectory() as out:
            paths = f"trainset_path={folders[name]}", f"validset_path={valid}", f"out_dir={out}"
            return run(LOADER, checkout, root / "cache", time.time(), n_batches, *paths)

    sides = {f"later start, {name}": (ROOT, name) for name in sizes} | (
        {"the other": (other, "whole")} if other else {}
    )
    for name in sizes:
        figures[f"first start after prepare, {name}"] = load(ROOT, name)
    turns = [{label: load(*side) for label, side in sides.items()} for _ in range(rounds)]
    for label in sides:
        figures[label] = {key: statistics.median(turn[label][key] for turn in turns) for key in turns[0][label]}
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", nargs="?", type=Path)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--shards", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        found = measure(Path(folder), int(args.gigabytes * 5e8), args.shards, args.other, args.rounds)
    for label, row in found.items():
        print(f"{label:<36}" + "  ".join(f"{name} {value:,.2f}" for name, value in row.items()))
    print(json.dumps(found))
