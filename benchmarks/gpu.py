"""For anyone with a GPU: the MFU of the 160M presets, then the GPU tests. Please send us the output.

    python benchmarks/gpu.py [key=value ...]

It trains on random tokens, so it needs no data. On a card with less than 80 GB, add micro_batch_size=8.
Each result is printed as it comes, so nothing is lost if you stop it early.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
WARM_UP, STEPS = 3, 12


def speed(preset: Path, overrides: list[str]) -> str:
    """Train for a few steps, which print their own lines, and sum them up. Compiling may take as long as it needs."""
    with tempfile.TemporaryDirectory() as out:
        np.save(Path(out, "tokens.npy"), np.random.default_rng(0).integers(50257, size=1 << 23, dtype=np.uint16))
        settings = {"trainset_path": f"{out}/tokens.npy", "eval": "false", "stop_at_step": STEPS, "log_every_steps": 1}
        settings |= {"out_dir": out, "exp_name": "run"} | dict(text.split("=", 1) for text in overrides)
        command = [sys.executable, ROOT, "train", f"--config={preset}", *(f"{k}={v}" for k, v in settings.items())]
        code = subprocess.run(command).returncode
        if code:
            return f"failed with exit code {code}"
        rows = [json.loads(line) for line in Path(out, "run", "metrics.jsonl").read_text().splitlines()][WARM_UP:]
        hardware = json.loads(Path(out, "run", "summary.json").read_text())["hardware"]
    mfu = f"{statistics.median(row['mfu'] for row in rows):.1%}" if "mfu" in rows[0] else "unknown for this device"
    return f"{statistics.median(row['tokens_per_s'] for row in rows):,.0f} tokens/s, MFU {mfu}; {hardware}"


class PrintFailuresAtOnce:
    """A plugin for pytest, which otherwise keeps every traceback until the last test has ended."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(f"\n{report.longreprtext}\n{report.capstderr}", flush=True)


def run_tests(path: Path) -> int:
    return pytest.main(["-v", "--tb=short", "--no-summary", str(path)], plugins=[PrintFailuresAtOnce()])


if __name__ == "__main__":
    if not torch.cuda.is_available() and "device=cpu" not in sys.argv:
        sys.exit(f"torch {torch.__version__} finds no GPU here")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}", flush=True)
    for path in sorted((ROOT / "config").glob("transformer_160m*.yaml")):
        print(f"{path.stem}: {speed(path, sys.argv[1:])}", flush=True)
    sys.exit(run_tests(ROOT / "tests" / "test_gpu.py"))
