"""The fast_cpu preset beside nanoGPT's recipe for a CPU, on one text with its last tenth held out.

    python benchmarks/time_to_loss.py TEXT [--seeds 3] [--equal_time [key=value ...]]

Times are of whole processes, in turns, with empty compile caches. The text is turned into shards beforehand, as
nanoGPT's is. --equal_time adds a run with those overrides, meant to last at most as long as the baseline.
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

ROOT = Path(__file__).resolve().parent.parent


def timed(folder: str, *arguments: object) -> tuple[float, str]:
    env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, done.stdout


def baseline(folder: str, text: Path, seed: int) -> tuple[float, float]:
    seconds, loss = timed(folder, ROOT / "benchmarks" / "nanogpt_recipe.py", text, seed)
    return seconds, float(loss)


def kilnlm(folder: str, seed: int, *overrides: str) -> tuple[float, float]:
    out = tempfile.mkdtemp(dir=folder)
    seconds, _ = timed(folder, ROOT, "train", "--config=fast_cpu", f"out_dir={out}", f"seed={seed}", *overrides)
    return seconds, json.loads(Path(out, "fast_cpu", "summary.json").read_text())["valid/loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--equal_time", nargs="+")
    args = parser.parse_args()
    rounds = []
    with tempfile.TemporaryDirectory() as folder:
        timed(folder, ROOT, "prepare", args.text.resolve(), "--out=tokens", "--tokenizer=bytes", "--valid_fraction=0.1")
        for seed in range(args.seeds):
            rounds.append({"baseline": baseline(folder, args.text.resolve(), seed), "fast_cpu": kilnlm(folder, seed)})
            if args.equal_time:
                rounds[-1]["equal time"] = kilnlm(folder, seed, *args.equal_time)
            print(rounds[-1], file=sys.stderr)
    medians = {side: [statistics.median(one[side][k] for one in rounds) for k in (0, 1)] for side in rounds[0]}
    for side, (seconds, loss) in medians.items():
        print(f"{side:<12}{seconds:>7.1f} s   loss {loss:.4f}   {medians['baseline'][0] / seconds:.1f}x sooner")


if __name__ == "__main__":
    main()
