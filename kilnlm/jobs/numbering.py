"""Number a sweep's jobs. A job that the manifest knows keeps its number, and new jobs take the lowest free ones."""

import contextlib
import dataclasses
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from kilnlm.config import Sweep
from kilnlm.identity import Record, deciding_settings, difference, fingerprint, is_execution
from kilnlm.isolation import with_plugins
from kilnlm.jobs.manifest import Manifest, known_jobs, lock_manifest, read_manifest, write_manifest
from kilnlm.messages import UserError
from kilnlm.plugins import code_labels, find
from kilnlm.resolve import OPEN_KEYS, resolve, with_budget_for
from kilnlm.run_folder import Summary, job_folders, read_summary, run_path
from kilnlm.settings import BUDGETS, Settings, Values

# One value of these can be written in several ways, such as a warm-up in steps or as a fraction of the budget.
RESOLVED = (*OPEN_KEYS, "batch_size", "grad_accumulation_steps", "sampler", "sampler_seed", "weight_decay")


@dataclass(frozen=True)
class Numbering:
    """A sweep with its numbers, and the manifests that would record them."""

    sweep: Sweep
    manifests: dict[Path, Manifest]  # A sweep over exp_name or out_dir has several folders.

    def record(self) -> Sweep:
        """Write the manifests. The sweep that is returned has other numbers if another process was quicker."""
        if all(read_manifest(folder) == manifest for folder, manifest in self.manifests.items()):
            return self.sweep
        with contextlib.ExitStack() as locks:
            for folder in sorted({folder.resolve() for folder in self.manifests}):
                locks.enter_context(lock_manifest(folder))
            final = number_jobs(dataclasses.replace(self.sweep, numbers=()))
            for folder, manifest in final.manifests.items():
                write_manifest(folder, manifest)
        return final.sweep


def folder_of(written: Values) -> Path | None:
    """Where a job's folder and its sweep's manifest are. None for a cooldown that goes into its parent's folder."""
    cfg = Settings.from_dict(written)
    name = os.path.normpath(cfg.exp_name)
    return None if cfg.is_cooldown and os.path.normpath(cfg.resume_exp_name or name) == name else run_path(cfg, name)


def job_key(written: Values, axes: Collection[str], ignoring: Collection[str] = ()) -> str:
    """What the settings give of a job's identity. Its run checks the rest, such as the files that they name."""
    identity = deciding_settings(written, also=axes)
    # Those two say which sweep a job belongs to.
    return fingerprint({name: identity[name] for name in identity if name not in (*ignoring, "exp_name", "out_dir")})


def number_jobs(sweep: Sweep) -> Numbering:
    """Work out the numbers without writing anything. A frozen file keeps those that it has."""
    if sweep.numbers:
        return Numbering(sweep, {})
    by_folder: dict[Path, dict[int, Values]] = defaultdict(dict)  # Each folder's jobs, by their place in the file.
    for place in sweep.places:
        if folder := folder_of(sweep.chosen(place)):
            by_folder[folder][place] = sweep.chosen(place)

    earlier = {folder: _with_axes(known_jobs(folder), sweep.listed_keys(), job_folders(folder)) for folder in by_folder}
    kept: dict[int, int] = {}  # From a job's place in the file to the number that it already has.
    for folder, jobs in by_folder.items():
        kept |= _earlier_numbers(jobs, earlier[folder], job_folders(folder))
    if twice := [number for number, count in Counter(kept.values()).items() if count > 1]:
        raise UserError(
            f"two of this sweep's folders each have a job {twice[0]}, because they were started separately: "
            "start them separately again, with one exp_name and out_dir at a time"
        )

    taken = {number for manifest in earlier.values() for number in manifest.jobs}
    free = (number for number in itertools.count() if number not in taken)
    numbers = tuple(kept[place] if place in kept else next(free) for place in sweep.places)
    manifests = {}
    for folder, jobs in by_folder.items():
        current = {numbers[place]: job for place, job in jobs.items()}
        manifests[folder] = Manifest(earlier[folder].jobs | current, sorted(current), earlier[folder].axes)
    return Numbering(dataclasses.replace(sweep, numbers=numbers), manifests)


def check_frozen_job(written: Values, number: int) -> None:
    """Refuse a queued job whose number now means other settings, as after its sweep was deleted and started anew."""
    folder = folder_of(written)
    manifest = known_jobs(folder) if folder else Manifest()
    if folder and number in manifest.jobs:
        alone = dataclasses.replace(manifest, jobs={number: manifest.jobs[number]})
        if not _earlier_numbers({0: written}, alone, job_folders(folder)):
            raise UserError(
                f"job {number} of {folder} has other settings than when this file was frozen: "
                "run `kilnlm sweep` on the sweep's own file"
            )


def _with_axes(manifest: Manifest, swept: list[str], runs: dict[int, Path]) -> Manifest:
    """Add the keys that are swept for the first time.

    Until now a job could be resumed with another budget or, say, another dtype, so those are read again from its run.
    """
    new_axes = [name for name in swept if name not in manifest.axes]
    # A run records its parent job, and not that job's sweep.
    outdated = [name for name in new_axes if is_execution(name) and name != "resume_exp_name"]
    outdated += BUDGETS if set(BUDGETS) & set(new_axes) else ()
    jobs = dict(manifest.jobs)
    for number, path in runs.items() if outdated else ():
        if summary := read_summary(path):
            given = Settings.from_dict(summary["given"])
            jobs[number] = jobs[number] | {name: getattr(given, name) for name in outdated}
    return Manifest(jobs, manifest.current, manifest.axes + new_axes)


def _earlier_numbers(jobs: dict[int, Values], manifest: Manifest, runs: dict[int, Path]) -> dict[int, int]:
    """For each job that the manifest has, its number there. `runs` has the folders of the jobs that have started."""
    numbers: dict[int, int] = {}

    def pair(
        among: Collection[int], ignoring: Collection[str] = (), fits: Callable[[Values, int], bool] | None = None
    ) -> None:
        """Give each job that has no number the first free one that has its key and fits it."""
        by_key = defaultdict(list)
        for number in sorted((manifest.jobs.keys() & among) - set(numbers.values())):
            by_key[job_key(manifest.jobs[number], manifest.axes, ignoring)].append(number)
        for place in sorted(jobs.keys() - numbers.keys()) if by_key else ():
            alike = by_key[job_key(jobs[place], manifest.axes, ignoring)]
            found = next((number for number in alike if not fits or fits(jobs[place], number)), None)
            if found is not None:
                numbers[place] = found
                alike.remove(found)

    def is_its_run(job: Values, number: int) -> bool:
        return with_plugins(code_labels(job), _resolves_to, job, read_summary(runs[number]))

    def extends(job: Values, number: int) -> bool:
        is_longer = any((job.get(name) or 0) > (manifest.jobs[number].get(name) or 0) for name in BUDGETS)
        return is_longer and with_plugins(code_labels(job), _can_be_extended, job)

    # Jobs that have started come first, however their settings were written, so that no work is repeated.
    pair(runs)
    pair(runs, RESOLVED, is_its_run)
    pair(manifest.jobs)
    if set(BUDGETS).isdisjoint(manifest.axes):
        pair(manifest.jobs, {*BUDGETS, "cooldown_steps"} - set(manifest.axes), extends)
    return numbers


def _resolves_to(job: Values, summary: Summary | None) -> bool:
    """Whether a job resolves to a run's settings, as `batch_size: 8` does if the run left that open and got 8."""
    with contextlib.suppress(UserError):
        if summary:
            run, processes = Record.from_json(summary), summary["hardware"]["processes"]
            given = with_budget_for(Settings.from_dict(job), summary.get("n_active_params", summary["n_params"]))
            cfg = resolve(given, run.data.vocab_size, run.data.n_rows, processes, run.inherited)
            changed = difference(*(deciding_settings(vars(one)) for one in (run.settings, cfg)))
            # A cooldown gets that from its parent.
            return changed.keys() <= ({"lr_start"} if cfg.is_cooldown else set())
    return False


def _can_be_extended(job: Values) -> bool:
    return find("schedule", Settings.from_dict(job).scheduler).extends
