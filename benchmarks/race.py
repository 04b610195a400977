"""Seconds to a loss: the race presets beside the plain transformer's best recipe, in turns.

    python benchmarks/race.py TRAIN VALID [--finish short long] [--seeds 3] [key=value ...]

TRAIN and VALID are token files with a vocabulary of 4,096. Each run is a process of its own with 2 threads. Seconds are
the sum of its steps, with the first counted as long as the second; that one compiles, and is shown apart. Overrides
go to the presets alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FINISHES = {"short": ("race", 300), "long": ("race_long", 1200)}  # the preset, and the baseline's steps


def measure(config: object, *settings: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        fixed = ["vocab_size=4096", "save_last_checkpoint=false", "log_every_steps=1", f"out_dir={out}", "exp_name=run"]
        command = [sys.executable, ROOT, "train", f"--config={config}", *fixed, *settings]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
        if done.returncode:
            sys.exit(done.stderr)
        rows = [json.loads(line) for line in Path(out, "run", "metrics.jsonl").read_text().splitlines()]
    before = [0, *(row["tokens"] for row in rows)]
    steps = [(row["tokens"] - tokens) / row["tokens_per_s"] for row, tokens in zip(rows, before, strict=False)]
    return {"loss": rows[-1]["valid/loss"], "seconds": steps[1] + sum(steps[1:]), "first step": steps[0]}


def spread(runs: list[dict[str, float]], key: str, form: str) -> str:
    values = [run[key] for run in runs]
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--finish", nargs="+", choices=FINISHES, default=list(FINISHES))
    parser.add_argument("--seeds", type=int, default=3)
    args, overrides = parser.parse_known_args()
    data = [f"trainset_path={args.train}", f"validset_path={args.valid}"]
    for preset, steps in map(FINISHES.get, args.finish):
        sides = {
            preset: (preset, *overrides),
            "baseline": (ROOT / "benchmarks/race_baseline.yaml", f"steps_budget={steps}"),
        }
        runs = {side: [] for side in sides}
        for seed in range(args.seeds):
            for side, arguments in sides.items():
                runs[side].append(measure(*arguments, *data, f"seed={seed}"))
                print(side, runs[side][-1], file=sys.stderr)
        for side, found in runs.items():
            figures = (
                spread(found, "loss", ".3f"),
                spread(found, "seconds", ".1f"),
                spread(found, "first step", ".1f"),
            )
            print("{:<10} loss {}, {} s, first step {} s".format(side, *figures))
        ours, theirs = (statistics.median(run["seconds"] for run in runs[side]) for side in sides)
        print(f"{preset} takes {ours / theirs:.2f} of the baseline's seconds")


if __name__ == "__main__":
    main()
