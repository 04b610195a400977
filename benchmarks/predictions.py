"""Compare what `kilnlm check` predicts with the `peak_memory` and `seconds` that the run then logs, on this CPU.

    python benchmarks/predictions.py [NAME ...]

Each check and each run is a process of its own.
The exit code is 1 if a prediction is off by more than 20% in memory or 35% in time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
MEMORY_TOLERANCE, TIME_TOLERANCE = 0.2, 0.35
COMMON = "device=cpu dtype=float32 sample_tokens=0 print_progress=false eval_every_steps=null valid_tokens=1024"
CONFIGS = {
    "deep, compiled": (
        "d_model=64 n_heads=2 n_layers=8 vocab_size=256 seq_len=128 micro_batch_size=48 steps_budget=8 "
        "torch_compile=true"
    ),
    "large vocabulary, ramp": (
        "d_model=128 n_layers=1 vocab_size=50304 seq_len=32 batch_size=16 micro_batch_size=8 batch_size_start=4 "
        "batch_ramp_steps=6 steps_budget=12 ema_decay=0.9 save_every_steps=5"
    ),
    "experts, DeltaNet, Muon": (
        "d_model=128 n_layers=2 vocab_size=1024 seq_len=128 mixers=deltanet,attention mlp_class=moe optim=muon "
        "micro_batch_size=32 steps_budget=6"
    ),
    "LSTM (a plugin's model)": (
        "plugins=examples/lstm.py model=lstm d_model=128 vocab_size=8192 seq_len=64 micro_batch_size=48 steps_budget=8"
    ),
    "SAM, convolution (plugins)": (
        "plugins=examples/sam.py,examples/gated_conv.py optim=sam mixers=gated_conv,attention d_model=96 n_layers=4 "
        "vocab_size=512 seq_len=128 batch_size=48 micro_batch_size=24 steps_budget=4"
    ),
}


def kilnlm(arguments: list[str]) -> str:
    result = subprocess.run([sys.executable, "-m", "kilnlm", *arguments], cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def measure(settings: str) -> tuple[dict[str, float], dict[str, float]]:
    """The prediction and the run's summary."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*COMMON.split(), *settings.split(), f"out_dir={folder}", "exp_name=run"]
        vocab_size = int(dict(argument.split("=") for argument in arguments)["vocab_size"])
        for seed, key in enumerate(("trainset_path", "validset_path")):
            np.save(Path(folder, f"{key}.npy"), np.random.default_rng(seed).integers(vocab_size, size=200_000))
            arguments.append(f"{key}={folder}/{key}.npy")
        predicted = json.loads(kilnlm(["check", "--json", *arguments]))
        kilnlm(["train", *arguments])
        return predicted, json.loads(Path(folder, "run", "summary.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the configs whose names contain one of these")
    options = parser.parse_args()
    chosen = [name for name in CONFIGS if any(part in name for part in options.names or [""])]
    if not chosen:
        parser.error(f"no config has such a name: {'; '.join(CONFIGS)}")

    print("| config | predicted MiB | logged MiB | ratio | predicted seconds | logged seconds | ratio |")
    print("|---|---|---|---|---|---|---|")
    missed = False
    for name in chosen:
        predicted, logged = measure(CONFIGS[name])
        memory, time = (predicted[key] / logged[key] for key in ("peak_memory", "seconds"))
        cells = [f"{one['peak_memory'] / 2**20:,.0f}" for one in (predicted, logged)] + [f"{memory:.2f}"]
        cells += [f"{one['seconds']:.1f}" for one in (predicted, logged)] + [f"{time:.2f}"]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        missed |= abs(memory - 1) > MEMORY_TOLERANCE or abs(time - 1) > TIME_TOLERANCE
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
