"""Time to a loss: the race presets against the best recipe for a plain transformer, taking turns.

    python benchmarks/race.py TRAIN VALID [--finish short long] [--seeds 3] [--nanochat CHECKOUT] [key=value ...]

TRAIN and VALID are token files with a vocabulary of 4,096; for nanochat they must be .npy. Each run is a process of its
own with 2 threads. Seconds are those of training, and compiling is shown apart. The first seed starts with an empty
compile cache. Overrides go to the presets alone.
"""

import argparse
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
THREADS = 2
FINISHES = {"short": ("race", 300), "long": ("race_long", 1200)}  # the preset, and the baseline's steps
NANOCHAT = {"short": (256, 2, 450), "long": (256, 4, 1200)}  # the width, layers and steps that got it there soonest


def call(*arguments: object) -> str:
    env = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=env)
    return sys.exit(done.stderr) if done.returncode else done.stdout


def kilnlm(config: object, settings: list[str], seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        fixed = ["vocab_size=4096", "save_last_checkpoint=false", f"out_dir={out}", "exp_name=run"]
        call(ROOT, "train", f"--config={config}", *fixed, *settings, f"seed={seed}")
        last = json.loads(Path(out, "run", "metrics.jsonl").read_text().splitlines()[-1])
    return {"loss": last["valid/loss"], "seconds": last["seconds"], "compile_seconds": last["compile_seconds"]}


def nanochat(arguments: list[object], seed: int) -> dict[str, float]:
    return json.loads(call(ROOT / "benchmarks/nanochat_side.py", *arguments, seed).splitlines()[-1])


def spread(runs: list[dict[str, float]], key: str, form: str) -> str:
    values = [run[key] for run in runs]
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--finish", nargs="+", choices=FINISHES, default=list(FINISHES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--nanochat", help="a checkout of karpathy/nanochat, to run beside the others")
    args, overrides = parser.parse_known_args()
    data = [f"trainset_path={args.train}", f"validset_path={args.valid}"]
    for finish in args.finish:
        preset, steps = FINISHES[finish]
        baseline = ROOT / "benchmarks/race_baseline.yaml"
        sides = {
            preset: functools.partial(kilnlm, preset, [*data, *overrides]),
            "baseline": functools.partial(kilnlm, baseline, [*data, f"steps_budget={steps}"]),
        }
        if args.nanochat:
            sides["nanochat"] = functools.partial(nanochat, [args.nanochat, args.train, args.valid, *NANOCHAT[finish]])
        runs = {side: [] for side in sides}
        with tempfile.TemporaryDirectory() as cache:
            for seed, side in itertools.product(range(args.seeds), sides):
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/{side}"
                runs[side].append(sides[side](seed))
                print(side, runs[side][-1], file=sys.stderr)
        ours = statistics.median(run["seconds"] for run in runs[preset])
        for side, found in runs.items():
            compiling = ", ".join(f"{run['compile_seconds']:.1f}" for run in found)
            ratio = statistics.median(run["seconds"] for run in found) / ours
            print(
                f"{side:<10} loss {spread(found, 'loss', '.3f')} in {spread(found, 'seconds', '.1f')} s, "
                f"{ratio:.1f}x as long as {preset}; compiling took {compiling} s"
            )


if __name__ == "__main__":
    main()
