"""For anyone with a GPU: the MFU of the 160M presets, then the GPU tests, within 10 minutes. Please send us the output.

    python benchmarks/gpu.py [key=value ...]

It trains on random tokens, so it needs no data. On a card with less than 80 GB, add micro_batch_size=8.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent
SECONDS, WARM_UP, STEPS = 580, 3, 12


def speed(preset: Path, overrides: list[str], seconds: float) -> str:
    with tempfile.TemporaryDirectory() as out:
        np.save(Path(out, "tokens.npy"), np.random.default_rng(0).integers(50257, size=1 << 23, dtype=np.uint16))
        settings = {"trainset_path": f"{out}/tokens.npy", "eval": "false", "stop_at_step": STEPS, "log_every_steps": 1}
        settings |= {"out_dir": out, "exp_name": "run"} | dict(text.split("=", 1) for text in overrides)
        command = [sys.executable, ROOT, "train", f"--config={preset}", *(f"{k}={v}" for k, v in settings.items())]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return f"not done in {seconds:.0f} s"
        if done.returncode:
            return f"failed:\n{done.stderr[-2000:]}"
        rows = [json.loads(line) for line in Path(out, "run", "metrics.jsonl").read_text().splitlines()][WARM_UP:]
        hardware = json.loads(Path(out, "run", "summary.json").read_text())["hardware"]
    mfu = f"{statistics.median(row['mfu'] for row in rows):.1%}" if "mfu" in rows[0] else "unknown for this device"
    return f"{statistics.median(row['tokens_per_s'] for row in rows):,.0f} tokens/s, MFU {mfu}; {hardware}"


if __name__ == "__main__":
    if not torch.cuda.is_available() and "device=cpu" not in sys.argv:
        sys.exit(f"torch {torch.__version__} finds no GPU here")
    deadline = time.monotonic() + SECONDS
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}")
    for path in sorted((ROOT / "config").glob("transformer_160m*.yaml")):
        print(f"{path.stem}: {speed(path, sys.argv[1:], SECONDS / 5)}", flush=True)
    tests = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "tests/test_gpu.py"]
    try:
        sys.exit(subprocess.run(tests, cwd=ROOT, timeout=deadline - time.monotonic()).returncode)
    except subprocess.TimeoutExpired:
        sys.exit("\nthe time is up: `pytest -m gpu` runs the rest")
