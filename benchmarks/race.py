"""Time to a loss: the race presets against other trainers and recipes, taking turns.

    python benchmarks/race.py TRAIN VALID [--finish short long] [--seeds 3]
        [--plain] [--release CHECKOUT] [--nanochat CHECKOUT] [key=value ...]

TRAIN and VALID are token files with a vocabulary of 4,096; for nanochat they must be .npy. Each run is a process of its
own with 2 threads. Seconds are those of training, and compiling is shown apart. Each side's first seed starts with an
empty compile cache. Overrides go to this checkout's presets alone.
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
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
THREADS = 2
FINISHES = {"short": ("race", 300), "long": ("race_long", 1200)}  # the preset, and the plain transformer's steps
NANOCHAT = "--warmup_steps 5 --matrix_lr 0.03 --beta1 0.6 --scalar_lr_factor 0.1"  # its tuned settings
NANOCHAT_FINISHES = {
    "short": "--width 96 --layers 1 --heads 3 --steps 680 --head_lr 0.006",
    "long": "--width 128 --layers 3 --heads 4 --steps 2800 --head_lr 0.004",
}

Result = dict[str, float]


def call(*arguments: object) -> str:
    env = os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=env)
    return sys.exit(done.stderr) if done.returncode else done.stdout


def kilnlm(config: object, settings: list[str], seed: int, checkout: Path = ROOT) -> Result:
    with tempfile.TemporaryDirectory() as out:
        fixed = ["vocab_size=4096", "save_last_checkpoint=false", f"out_dir={out}", "exp_name=run"]
        call(checkout, "train", f"--config={config}", *fixed, *settings, f"seed={seed}")
        rows = [json.loads(line) for line in Path(out, "run", "metrics.jsonl").read_text().splitlines()]
    return result_of(rows)


def result_of(rows: list[Result]) -> Result:
    """The time by which the first step exceeds the second counts as compiling, for any version and for nanochat."""
    first, second, *_, last = (row["seconds"] + row.get("compile_seconds", 0) for row in rows)
    compiling = first - (second - first)
    return {"loss": rows[-1]["valid/loss"], "seconds": last - compiling, "compile_seconds": compiling}


def nanochat(arguments: list[str], seed: int) -> Result:
    return json.loads(call(ROOT / "benchmarks/nanochat_side.py", *arguments, f"--seed={seed}").splitlines()[-1])


def sides_of(finish: str, args: argparse.Namespace, overrides: list[str]) -> dict[str, Callable[[int], Result]]:
    """For each side, a function that runs one seed. Ours comes first."""
    preset, plain_steps = FINISHES[finish]
    data = [f"trainset_path={args.train}", f"validset_path={args.valid}"]
    sides = {preset: functools.partial(kilnlm, preset, [*data, *overrides])}
    if args.plain:
        config = ROOT / "benchmarks/race_baseline.yaml"
        sides["plain"] = functools.partial(kilnlm, config, [*data, f"steps_budget={plain_steps}"])
    if args.release:
        config = args.release / "config" / f"{preset}.yaml"
        sides["release"] = functools.partial(kilnlm, config, data, checkout=args.release)
    if args.nanochat:
        arguments = [args.nanochat, args.train, args.valid, *NANOCHAT.split(), *NANOCHAT_FINISHES[finish].split()]
        sides["nanochat"] = functools.partial(nanochat, arguments)
    return sides


def take_turns(sides: dict[str, Callable[[int], Result]], n_seeds: int) -> dict[str, list[Result]]:
    runs: dict[str, list[Result]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as cache:
        for seed, side in itertools.product(range(n_seeds), sides):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/{side}"
            began = time.perf_counter()
            runs[side].append(sides[side](seed) | {"process_seconds": time.perf_counter() - began})
            print(side, runs[side][-1], file=sys.stderr)
    return runs


def spread(runs: list[Result], key: str, form: str) -> str:
    values = [run[key] for run in runs]
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("--finish", nargs="+", choices=FINISHES, default=list(FINISHES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plain", action="store_true", help="run a tuned plain transformer with Muon")
    parser.add_argument("--release", type=Path, help="a checkout of another version of kilnlm, with its own presets")
    parser.add_argument("--nanochat", help="a checkout of karpathy/nanochat")
    args, overrides = parser.parse_known_args()
    for finish in args.finish:
        preset = FINISHES[finish][0]
        runs = take_turns(sides_of(finish, args, overrides), args.seeds)
        ours = statistics.median(run["seconds"] for run in runs[preset])
        for side, found in runs.items():
            compiling, whole = (
                ", ".join(f"{run[key]:.1f}" for run in found) for key in ("compile_seconds", "process_seconds")
            )
            ratio = statistics.median(run["seconds"] for run in found) / ours
            print(
                f"{side:<10} loss {spread(found, 'loss', '.3f')} in {spread(found, 'seconds', '.1f')} s, "
                f"{ratio:.2f}x as long as {preset}; compiling took {compiling} s, and the whole process {whole} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
