"""Kill a run with SIGKILL again and again, and compare its end with an undisturbed run's.

python tests/soak.py [--kills 50] [--ranks 1 2] [--seed 0]
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from helpers import ROOT, Lab, python, wait_for


def workers_of(pid):
    found = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True)
    return sorted(map(int, found.stdout.split()))


def kill_once(lab, ranks, settings, rng):
    """Returns whether the kill left a save half done."""
    folder = lab.out / "killed"

    def starts():
        return len(lab.summary("killed")["starts"]) if (folder / "summary.json").exists() else 0

    def saving():
        return any(folder.glob(".ckpt_step_*"))

    before = starts()
    command = python(ROOT / "train.py", *lab.arguments("killed", **settings), ranks=ranks)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    wait_for(lambda: starts() > before, process)
    workers = workers_of(process.pid) if ranks > 1 else [process.pid]
    moment = rng.choices(["start", "step", "save"], [1, 4, 5])[0]
    if moment != "start":
        step = lab.summary("killed")["step"] + rng.randint(1, 8)
        wait_for(lambda: lab.column("step", "killed")[-1:] >= [step], process)
    if moment == "save":
        wait_for(saving, process)
    time.sleep(rng.uniform(0, 0.01))
    for pid in rng.choice([workers, [rng.choice(workers)], [process.pid, *workers]]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.communicate(timeout=60)
    assert process.returncode != 0 and lab.summary("killed")["status"] == "running"
    return saving()


def soak(lab, ranks, kills, rng):
    settings = {"d_model": 64, "n_layers": 2, "dropout": 0.2, "grad_accumulation_steps": 2, "warmup_steps": 5}
    settings |= {"steps_budget": 15 * kills + 20, "eval_every_steps": 7, "save_every_steps": 3, "keep_checkpoints": 2}
    lab.launch("straight", ranks=ranks, **settings)
    in_saves = sum(kill_once(lab, ranks, settings, rng) for _ in range(kills))
    lab.launch("killed", ranks=ranks, **settings)
    lab.assert_identical("killed", "straight")
    resumed_at = {start["step"] for start in lab.summary("killed")["starts"]}
    assert len(resumed_at) > 1
    print(f"{ranks} rank(s): {kills} kills, {in_saves} inside a save, {len(resumed_at)} different restarts: identical")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            soak(Lab(Path(folder)), ranks, args.kills, random.Random(f"{args.seed} {ranks}"))
