"""Which of a sweep's earlier jobs each job of its file is."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from pathlib import Path
from typing import Any

from kilnlm.experiment.record import OPEN_KEYS, Record
from kilnlm.experiment.run_files import read_summary
from kilnlm.messages import UserError
from kilnlm.settings.keys import EXECUTION, KEYS, OPTIM_ARGS, Settings, all_keys, keys_of_kind
from kilnlm.settings.registry import known
from kilnlm.settings.resolve import resolve
from kilnlm.sweeps.manifest import Manifest, Values

BUDGETS = ("steps_budget", "tokens_budget", "epochs")
# One job may go on under other values of these, unless they are swept. Resuming checks the files that they name.
CHANGEABLE = frozenset({*keys_of_kind(EXECUTION), "init_from"})
# These have several spellings of one value, which only resolving them shows.
RESOLVED = frozenset(
    {*OPEN_KEYS, "batch_size", "grad_accumulation_steps", "sampler", "sampler_seed", "eval"}
    | {"eval_every_steps", "log_every_steps", "save_every_steps"}
)


def pair_jobs(jobs: list[Values], manifest: Manifest, runs: dict[int, Path]) -> list[int | None]:
    """Each job's number, or None for a new job. `runs` has the folders of the earlier jobs that have started."""
    key = JobKey(jobs, manifest.axes)
    numbers: list[int | None] = [None] * len(jobs)
    unpaired = dict(sorted(manifest.jobs.items()))

    def pair(among: Collection[int], ignoring: Collection[str], fits: Callable[[Values, int], bool]) -> None:
        if not (places := [place for place, number in enumerate(numbers) if number is None]):
            return
        alike = defaultdict(list)
        for number, written in unpaired.items():
            if number in among:
                alike[key(written, ignoring)].append(number)
        for place in places if alike else ():
            candidates = alike[key(jobs[place], ignoring)]
            found = numbers[place] = next((number for number in candidates if fits(jobs[place], number)), None)
            if found is not None:
                candidates.remove(found)
                del unpaired[found]

    # Work that is done comes first, however its settings were spelled.
    pair(runs, (), lambda job, number: True)
    pair(runs, RESOLVED, lambda job, number: _resolves_to(job, read_summary(runs[number]), key))
    pair(manifest.jobs, (), lambda job, number: True)
    if not set(BUDGETS) & set(manifest.axes):
        lengths = {*BUDGETS, "cooldown_steps"} - set(manifest.axes)
        pair(manifest.jobs, lengths, lambda job, number: _extends(job, manifest.jobs[number]))
    return numbers


class JobKey:
    """From settings as written to a value that is equal for one job, whether or not its defaults are spelled out."""

    def __init__(self, jobs: list[Values], axes: Collection[str]) -> None:
        self.declared = {plugins: all_keys(plugins) for plugins in dict.fromkeys(job.get("plugins") for job in jobs)}
        self.defaults = {name: key.default for keys in self.declared.values() for name, key in keys.items()}
        self.axes = set(axes) - {"exp_name", "out_dir"}  # Those two say which sweep it is.

    def __call__(self, written: Values, ignoring: Collection[str] = ()) -> Hashable:
        declared = self.declared.get(written.get("plugins"))
        arguments = {f"{OPTIM_ARGS}.{name}": value for name, value in (written.get(OPTIM_ARGS) or {}).items()}
        decisive = []
        for name, value in (arguments | written).items():
            if name == OPTIM_ARGS or name in ignoring or (name in self.defaults and value == self.defaults[name]):
                continue
            of_another_jobs_plugin = declared is not None and name.partition(".")[0] not in declared
            if name in self.axes or not (name in CHANGEABLE or of_another_jobs_plugin):
                decisive.append((name, hashable(value)))
        return frozenset(decisive)


def hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple(map(hashable, value.items()))
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def _resolves_to(job: Values, summary: dict[str, Any] | None, key: JobKey) -> bool:
    """Whether these settings come to the run's, as `batch_size: 8` does to a run that left it open and got 8."""
    if not summary:
        return False
    run, processes = Record.from_json(summary), summary["hardware"]["processes"]
    try:
        cfg = resolve(Settings.from_dict(job), run.data.vocab_size, run.data.n_rows, processes, run.inherited)
    except UserError:
        return False
    from_parent = ("lr_start", "resume_exp_name") if cfg.scheduler == "linear_cooldown" else ("resume_exp_name",)
    return key(cfg.to_dict(), from_parent) == key(run.settings.to_dict(), from_parent)


def _extends(job: Values, earlier: Values) -> bool:
    """A longer budget continues a job, if its schedule allows that."""
    schedule = known("schedule", job.get("plugins")).get(job.get("scheduler", KEYS["scheduler"].default))
    longer = any((job.get(name) or 0) > (earlier.get(name) or 0) for name in BUDGETS)
    return longer and schedule is not None and schedule.extends
