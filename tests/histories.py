"""Random histories of a folder of runs: python tests/histories.py FOLDER SEED...

Runs are started, signalled, killed, overwritten, branched, renamed and pruned. After each of those, no finished run and
no branch point may be lost; at the end every run is finished, and must have the bits of an undisturbed one.
"""

import functools
import hashlib
import json
import random
import signal
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.kills import TINY, Ranks, bits, last_step

SHARED = [*TINY.split(), "n_layers=1", "save_every_steps=3", "keep_checkpoints=1", "eval_every_steps=4"]


def arguments(out, name, seed, parent=None, step=None):
    own = ["scheduler=warmup_constant", "steps_budget=15"]
    if parent:
        own = ["scheduler=linear_cooldown", "cooldown_steps=8", "resume=true", f"resume_exp_name={parent}"]
        own.append(f"resume_step={step}")
    return [*SHARED, *own, f"out_dir={out}", f"exp_name={name}", f"seed={seed}"]


def summaries(out):
    return {path.parent.name: json.loads(path.read_text()) for path in sorted(out.glob("[!.]*/summary.json"))}


def checkpoints(out):
    """By contents, the run that has each."""
    paths = out.glob("[!.]*/ckpt_step_*/state.safetensors")
    return {hashlib.sha256(path.read_bytes()).hexdigest(): path.parent.parent.name for path in paths}


def finished(out):
    done = {name: summary for name, summary in summaries(out).items() if summary["status"] == "finished"}
    return {name: (summary["wandb_id"], hash(bits(out / name)[1])) for name, summary in done.items()}


def repeat(out, name):
    """The command that goes on with a run, with its parent under whatever name that has now."""
    summary = summaries(out)[name]
    parent = summary["parent"] and (checkpoints(out)[summary["parent_digest"]], summary["parent"]["step"])
    return arguments(out, name, summary["settings"]["seed"], *parent or ())


def launch(out, name, command, ending, rng):
    before, ranks = summaries(out).get(name), Ranks(command, 1, out.with_suffix(".log"))
    if ending:
        ranks.until(lambda: (out / name / "summary.json").exists() and summaries_differ(out, name, before))
        goal = last_step(out / name) + rng.randint(0, 7)
        ranks.until(lambda: last_step(out / name) >= goal)
        ranks.send(ending)
    assert ranks.wait()[0] in (0, -(ending or 0)), ranks.log.read_text()[-1500:]


def summaries_differ(out, name, before):
    try:
        return json.loads((out / name / "summary.json").read_text()) != before
    except FileNotFoundError:
        return False


def act(out, number, rng):
    live = {name: summary for name, summary in summaries(out).items() if not name.endswith(".previous")}
    stems = [name for name, summary in live.items() if not summary["parent"]]
    action = rng.choice(["start", "go on", "go on", "over_write", "over_write", "branch", "branch", "rename"])
    ending, new = rng.choice([None, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL, signal.SIGKILL]), f"r{number}"
    if not stems or action == "start":
        launch(out, new, arguments(out, new, number), ending, rng)
    elif action == "go on":
        launch(out, name := rng.choice(list(live)), repeat(out, name), ending, rng)
    elif action == "over_write":
        launch(out, stems[0], [*arguments(out, stems[0], number), "over_write=true"], ending, rng)
    elif action == "rename":
        (out / rng.choice(list(live))).rename(out / new)
    elif points := sorted((out / (name := rng.choice(stems))).glob("ckpt_step_*")):
        step = rng.choice(points).name.rpartition("_")[2]
        launch(out, new, arguments(out, new, live[name]["settings"]["seed"], name, step), ending, rng)
    return action


@functools.cache
def undisturbed(root, seed, step):
    out = root / f"straight_{seed}_{step}"
    launch(out, "a", [*arguments(out, "a", seed), f"stop_at_step={step or 'null'}"], None, None)
    if step:
        launch(out, "b", arguments(out, "b", seed, "a", step), None, None)
    return bits(out / ("b" if step else "a"))


def history(root, seed):
    out, rng, actions = root / str(seed), random.Random(seed), Counter()
    out.mkdir()
    for number in range(25):
        before = finished(out)
        actions[act(out, number, rng)] += 1
        assert set(before.values()) <= set(finished(out).values())
        assert {one["parent_digest"] for one in summaries(out).values() if one["parent"]} <= set(checkpoints(out))
    for name, summary in summaries(out).items():
        launch(out, name, repeat(out, name), None, rng)
        assert bits(out / name) == undisturbed(root, summary["settings"]["seed"], (summary["parent"] or {}).get("step"))
    return actions


if __name__ == "__main__":
    print(json.dumps(sum((history(Path(sys.argv[1]), int(seed)) for seed in sys.argv[2:]), Counter())))
