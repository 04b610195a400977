"""For anyone with an 80 GB GPU: our tokens per second and memory beside the peers'. Please send us the output.

    python benchmarks/gpu.py [plainlm=CHECKOUT] [nanochat=CHECKOUT] [--tests]

It trains models of 160M, 50M and 8M parameters on random tokens, so it needs no data. `--tests` then runs the GPU
tests. Each result is printed as it comes, so nothing is lost if you stop it early.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import throughput

STEPS = {"160M": 8, "50M": 30, "8M": 200}


def compare(steps_by_shape: dict[str, int], peers: list[str]) -> None:
    """Compiling takes most of the time, so all sides first fill the compile cache at once. Then each runs alone.

    A side that runs out of memory beside the others compiles the rest when its turn comes.
    """
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        commands = [throughput.command(shape, 1, side) for shape in steps_by_shape for side in ("kilnlm", *peers)]
        for child in [subprocess.Popen(one, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) for one in commands]:
            child.wait()
        for tuning in Path(cache).rglob("*.best_config"):  # These were chosen by timing kernels on a busy card.
            tuning.unlink()
        for shape, steps in steps_by_shape.items():
            throughput.compare(shape, steps, peers, rounds=1)


class PrintFailuresAtOnce:
    """A plugin for pytest, which otherwise keeps every traceback until the last test has ended."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            print(f"\n{report.longreprtext}\n{report.capstderr}", flush=True)


def run_tests(path: Path) -> int:
    return pytest.main(["-v", "--tb=short", "--no-summary", str(path)], plugins=[PrintFailuresAtOnce()])


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here")
    print(f"torch {torch.__version__}, CUDA {torch.version.cuda}", flush=True)
    compare(STEPS, [argument for argument in sys.argv[1:] if argument != "--tests"])
    if "--tests" in sys.argv:
        sys.exit(run_tests(Path(__file__).resolve().parent.parent / "tests" / "test_gpu.py"))
