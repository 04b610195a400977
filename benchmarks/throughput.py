"""Tokens per second of kilnlm's real training loop, beside those of other trainers or of other settings.

    python benchmarks/throughput.py [--shape S] [--rounds 3] [--steps 8] [SIDE ...]

A side is `llama`, `plainlm=CHECKOUT`, `nanochat=CHECKOUT`, or a change to kilnlm's settings such as
'mixers=window attention_window=512'. The default is `llama`. Each side runs in a process of its own, and they take
turns. All get the dtype that `dtype: auto` picks, and the allocator setting that kilnlm makes for itself.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kilnlm.cli import choose_job

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import numpy as np
import torch

from benchmarks import peers
from engine import TorchEngine
from kilnlm.config import read_arguments, read_sweep
from kilnlm.settings import Settings
from torch_utils import peak_memory, pytorch_setup
from train import train

SHAPES = {
    "S": "d_model=256 n_layers=4 n_heads=4 vocab_size=50304 seq_len=256 micro_batch_size=8",
    "body": "d_model=512 n_layers=8 n_heads=8 vocab_size=257 seq_len=512 micro_batch_size=4",
    "head": "d_model=128 n_layers=2 n_heads=2 vocab_size=50304 seq_len=256 micro_batch_size=4 dtype=float32",
    "long": "d_model=128 n_layers=2 n_heads=2 vocab_size=257 seq_len=2048 micro_batch_size=1 dtype=float32",
    # There is next to nothing to compute here, so this is the time that a GPU would wait for Python.
    "host": "d_model=16 n_layers=12 n_heads=2 vocab_size=257 seq_len=8 micro_batch_size=1 dtype=float32",
    # These are for a GPU. The micro-batches are as large as plainLM, which keeps all its logits, can take in 80 GB.
    "160M": "d_model=768 n_layers=12 n_heads=12 vocab_size=50304 seq_len=2048 micro_batch_size=32 "
    "bfloat16_residual=true",
    "50M": "d_model=384 n_layers=6 n_heads=6 vocab_size=50304 seq_len=1024 micro_batch_size=32",
    "8M": "d_model=256 n_layers=4 n_heads=4 vocab_size=8192 seq_len=512 micro_batch_size=16",
}
WARM_UP = 3


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def kilnlm_ticks(cfg: Settings, rows: np.ndarray) -> list[float]:
    """A whole run, from tokens on disk to metrics.jsonl. The only addition is a clock that is read once a step."""
    ticks, update = [], TorchEngine.update

    def timed_update(*arguments, **options):
        stats = update(*arguments, **options)
        ticks.append(now())
        return stats

    TorchEngine.update = timed_update
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/tokens.npy", rows.flatten().astype(np.uint16))
        train(cfg.replace(trainset_path=f"{folder}/tokens.npy", out_dir=folder, save_last_checkpoint=False))
        hardware = json.loads(Path(folder, "run", "summary.json").read_text())["hardware"]
        if cfg.torch_compile and not hardware["compiled"]:
            sys.exit("kilnlm could not compile")
    return ticks


def measure(shape: str, steps: int, side: str) -> dict[str, float]:
    """Run one side in this process."""
    name, _, checkout = side.partition("=")
    peer = getattr(peers, name, None)
    changes = [] if peer or side == "kilnlm" else side.split()
    given = {"trainset_path": "random", "steps_budget": str(WARM_UP + steps)} | read_arguments(SHAPES[shape].split())
    cfg, _ = choose_job(read_sweep(None, given | read_arguments(changes)), None, None, record=False)
    world = pytorch_setup(cfg)
    rows = np.random.default_rng(0).integers(
        cfg.vocab_size, size=(WARM_UP + steps, cfg.micro_batch_size, cfg.seq_len + 1)
    )
    if peer:
        update, batches = peer(cfg, world, checkout), torch.from_numpy(rows)
        ticks = [
            (update(batch), now())[1] for batch in (batches.pin_memory() if torch.cuda.is_available() else batches)
        ]
    else:
        ticks = kilnlm_ticks(cfg, rows)
    seconds = statistics.median(np.diff(ticks[WARM_UP - 1 :]))
    speed = cfg.micro_batch_size * cfg.seq_len / seconds
    return {"step_ms": 1e3 * seconds, "tokens_per_s": speed, "peak_mb": peak_memory(world.device) / 1e6}


def command(shape: str, steps: int, side: str) -> list[str]:
    return [sys.executable, __file__, f"--shape={shape}", f"--steps={steps}", f"--side={side}"]


def compare(shape: str, steps: int, others: list[str], rounds: int) -> None:
    results: dict[str, list] = {side: [] for side in ("kilnlm", *others)}
    for _, side in itertools.product(range(rounds), results):
        child = subprocess.run(command(shape, steps, side), capture_output=True, text=True)
        if child.returncode:
            print(f"{side} failed:\n{child.stderr[-2000:]}", file=sys.stderr)
        else:
            results[side].append(json.loads(child.stdout.splitlines()[-1]).values())
    medians = {side: [*map(statistics.median, zip(*runs, strict=True))] for side, runs in results.items() if runs}
    print(f"shape {shape}: {SHAPES[shape]}\n{'step, ms':>10}{'tokens/s':>12}{'peak MB':>10}{'time / kilnlm':>15}")
    for side, (step_ms, speed, peak) in medians.items():
        ratio = step_ms / medians.get("kilnlm", [np.nan])[0]
        print(f"{step_ms:>10,.2f}{speed:>12,.0f}{peak:>10,.0f}{ratio:>14.2f}x  {side}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("others", nargs="*", default=["llama"], metavar="SIDE")
    parser.add_argument("--shape", choices=SHAPES, default="S")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each process")
    parser.add_argument("--side", help="run one side in this process")
    args = parser.parse_args()
    if args.side:
        print(json.dumps(measure(args.shape, args.steps, args.side)))
    else:
        compare(args.shape, args.steps, args.others, args.rounds)
