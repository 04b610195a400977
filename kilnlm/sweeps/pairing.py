"""Recognize the jobs of an edited sweep file among the jobs that the sweep had before."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from pathlib import Path
from typing import Any

from kilnlm.experiment.record import OPEN_KEYS, Record
from kilnlm.experiment.run_files import read_summary
from kilnlm.messages import UserError
from kilnlm.settings.fields import EXECUTION
from kilnlm.settings.keys import KEYS, OPTIM_ARGS, Settings, all_keys, keys_of_kind
from kilnlm.settings.registry import known
from kilnlm.settings.resolve import resolve, with_budget_for
from kilnlm.sweeps.manifest import Manifest, Values

BUDGETS = frozenset({"steps_budget", "tokens_budget", "tokens_per_param", "epochs"})
# A job stays the same job when one of these changes, unless it is swept. Resuming checks the files that they name.
CHANGEABLE = frozenset({*keys_of_kind(EXECUTION), "init_from"})
# One value of these can be written in several ways, such as a warmup in steps or as a fraction of the budget.
RESOLVED = frozenset(
    {*OPEN_KEYS, "batch_size", "grad_accumulation_steps", "sampler", "sampler_seed", "eval"}
    | {"eval_every_steps", "log_every_steps", "save_every_steps"}
)


def pair_jobs(jobs: list[Values], manifest: Manifest, runs: dict[int, Path]) -> list[int | None]:
    """Return each job's earlier number, or None for a new job. `runs` has the folders of the jobs that have started."""
    key = JobKey(jobs, manifest.axes)
    numbers: list[int | None] = [None] * len(jobs)

    def pair(
        among: Collection[int], ignoring: Collection[str] = (), fits: Callable[[Values, int], bool] = lambda *_: True
    ) -> None:
        """Give each job that has no number the first free one that has its key and fits it."""
        unpaired = [place for place, number in enumerate(numbers) if number is None]
        free = sorted((manifest.jobs.keys() & among) - set(numbers))
        if not unpaired or not free:
            return
        by_key = defaultdict(list)
        for number in free:
            by_key[key(manifest.jobs[number], ignoring)].append(number)
        for place in unpaired:
            candidates = by_key[key(jobs[place], ignoring)]
            for number in candidates:
                if fits(jobs[place], number):
                    numbers[place] = number
                    candidates.remove(number)
                    break

    # Jobs that have started come first, however their settings were written, so that no work is repeated.
    pair(runs)
    pair(runs, RESOLVED, lambda job, number: _resolves_to(job, read_summary(runs[number]), key))
    pair(manifest.jobs)
    if BUDGETS.isdisjoint(manifest.axes):
        lengths = {*BUDGETS, "cooldown_steps"} - set(manifest.axes)
        pair(manifest.jobs, lengths, lambda job, number: _extends(job, manifest.jobs[number]))
    return numbers


class JobKey:
    """Maps settings as they were written to a key that is equal for the same job, even if defaults are written out."""

    def __init__(self, jobs: list[Values], axes: Collection[str]) -> None:
        self.declared = {plugins: all_keys(plugins) for plugins in dict.fromkeys(job.get("plugins") for job in jobs)}
        self.defaults = {name: key.default for keys in self.declared.values() for name, key in keys.items()}
        self.axes = set(axes) - {"exp_name", "out_dir"}  # Those two say which sweep a job belongs to.

    def __call__(self, written: Values, ignoring: Collection[str] = ()) -> Hashable:
        declared = self.declared.get(written.get("plugins"))
        arguments = {f"{OPTIM_ARGS}.{name}": value for name, value in (written.get(OPTIM_ARGS) or {}).items()}
        decisive = []
        for name, value in (arguments | written).items():
            is_default = name in self.defaults and value == self.defaults[name]
            if is_default or name == OPTIM_ARGS or name in ignoring:
                continue
            is_of_another_plugin = declared is not None and name.partition(".")[0] not in declared
            if name in self.axes or not (name in CHANGEABLE or is_of_another_plugin):
                decisive.append((name, hashable(value)))
        return frozenset(decisive)


def hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple(map(hashable, value.items()))
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


def _resolves_to(job: Values, summary: dict[str, Any] | None, key: JobKey) -> bool:
    """Whether a job resolves to a run's settings, as `batch_size: 8` does if the run left that open and got 8."""
    if not summary:
        return False
    run, processes = Record.from_json(summary), summary["hardware"]["processes"]
    try:
        given = with_budget_for(Settings.from_dict(job), summary.get("n_active_params", summary["n_params"]))
        cfg = resolve(given, run.data.vocab_size, run.data.n_rows, processes, run.inherited)
    except UserError:
        return False
    from_parent = ("lr_start", "resume_exp_name") if cfg.is_cooldown else ("resume_exp_name",)
    return key(cfg.to_dict(), from_parent) == key(run.settings.to_dict(), from_parent)


def _extends(job: Values, earlier: Values) -> bool:
    """Whether a job has a longer budget than an earlier one, and a schedule that can be extended."""
    schedule = known("schedule", job.get("plugins")).get(job.get("scheduler", KEYS["scheduler"].default))
    is_longer = any((job.get(name) or 0) > (earlier.get(name) or 0) for name in BUDGETS)
    return is_longer and schedule is not None and schedule.extends
