"""The loader alone: its start on a trillion tokens, and its speed beside bare reads of the same rows.

    python benchmarks/loader.py

The 10,000 large shards are sparse files. The speed is of 1 GB read from 64 warm shards, at seq_len 2,048.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch

from data import TrainLoader
from kilnlm.corpus.datasets import open_datasets
from kilnlm.corpus.shards import MANIFEST, Counts, ShardWriter
from kilnlm.identity import Record
from kilnlm.resolve import resolve
from kilnlm.settings import Settings
from kilnlm.tokenization import BUILT_IN
from torch_utils import World

SEQ_LEN, ROWS = 2048, 64


def memory_mb(kind: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) / 1e3


def write_shards(folder: Path, ids: np.ndarray, shard_tokens: int) -> ShardWriter:
    writer = ShardWriter(folder, BUILT_IN["gpt2"], Counts(), shard_tokens)
    writer.append(ids, 0)
    writer.finish({})
    return writer


def write_sparse(folder: Path, n_shards: int = 10_000, n_tokens: int = 10**8) -> None:
    write_shards(folder, np.zeros(1), 1)
    manifest = json.loads((folder / MANIFEST).read_text())
    names = [f"shard_{index:06d}.bin" for index in range(n_shards)]
    for name in names:
        with (folder / name).open("wb") as file:
            file.truncate(2 * n_tokens)
    shards = [manifest["shards"][0] | {"file": name, "n_tokens": n_tokens} for name in names]
    (folder / MANIFEST).write_text(json.dumps(manifest | {"shards": shards, "n_tokens": n_shards * n_tokens}))


def open_loader(folder: Path) -> TrainLoader:
    cfg = Settings(trainset_path=str(folder), seq_len=SEQ_LEN, micro_batch_size=ROWS, steps_budget=1)
    datasets = open_datasets(cfg)
    resolved = resolve(cfg, datasets.facts.vocab_size, datasets.facts.n_rows, 1)
    return TrainLoader(datasets, Record.new(cfg, resolved, datasets.facts), World(torch.device("cpu")))


def measure(root: Path) -> dict[str, float]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    write_sparse(root / "huge")
    before, began = memory_mb("VmRSS"), time.perf_counter()
    loader = open_loader(root / "huge")
    loader.micro_batches(7_000_000 * ROWS)
    figures = {"start_s": time.perf_counter() - began, "start_mb": memory_mb("VmRSS") - before}
    for step in range(50):
        loader.micro_batches(step * ROWS)
    figures["open_files"] = len(os.listdir("/proc/self/fd"))

    rng = np.random.default_rng(0)
    shards = write_shards(root / "warm", rng.integers(50257, size=1 << 26, dtype=np.uint16), 1 << 20).shards()
    loader, steps, heap = open_loader(root / "warm"), (1 << 29) // (ROWS * SEQ_LEN), []
    began = time.perf_counter()
    for step in range(steps):
        loader.micro_batches(step * ROWS)
        if step in (steps // 10, steps - 1):
            heap.append(memory_mb("RssAnon"))
    figures |= {"tokens_per_s": (1 << 29) / (time.perf_counter() - began), "heap_growth_mb": heap[1] - heap[0]}

    maps, began = [np.memmap(shard.path, shard.dtype, "r") for shard in shards], time.perf_counter()
    for _ in range(steps // 4):
        picks = zip(rng.integers(len(maps), size=ROWS), rng.integers(len(maps[0]) - SEQ_LEN, size=ROWS), strict=True)
        np.stack([maps[shard][start : start + SEQ_LEN + 1].astype(np.int64) for shard, start in picks])
    return figures | {"of_bare_reads": figures["tokens_per_s"] * (time.perf_counter() - began) / (1 << 27)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args().json
    with tempfile.TemporaryDirectory() as folder:
        found = measure(Path(folder))
    print(json.dumps(found) if as_json else "\n".join(f"{name:<16}{value:>16,.2f}" for name, value in found.items()))
