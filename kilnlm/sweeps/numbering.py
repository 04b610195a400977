"""Number a sweep's jobs. A job that the manifest knows keeps its number, and new jobs take the lowest free ones."""

import contextlib
import dataclasses
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from kilnlm.experiment.jobs import job_folders
from kilnlm.experiment.run_files import read_summary
from kilnlm.messages import UserError
from kilnlm.settings.config_file import Sweep, folder_of, frozen_folder
from kilnlm.settings.reading import MAX_JOBS
from kilnlm.sweeps.adoption import as_written, known_jobs
from kilnlm.sweeps.manifest import Manifest, Values, lock_manifest, read_manifest, write_manifest
from kilnlm.sweeps.pairing import BUDGETS, CHANGEABLE, JobKey, pair_jobs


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


def number_jobs(sweep: Sweep) -> Numbering:
    """Work out the numbers without writing anything. A frozen file keeps those that it has."""
    if sweep.n_jobs > MAX_JOBS:
        raise UserError(f"{sweep.name} has {sweep.n_jobs:,} jobs, and the limit is {MAX_JOBS:,}")
    if sweep.numbers:
        return Numbering(sweep, {})
    by_folder: dict[Path, dict[int, Values]] = defaultdict(dict)  # Each folder's jobs, by their place in the file.
    for place in range(sweep.n_jobs):
        job = sweep.chosen(place)
        if folder := folder_of(job):
            by_folder[folder][place] = job

    earlier: dict[Path, Manifest] = {}
    kept: dict[int, int] = {}  # From a job's place in the file to the number that it already has.
    for folder, jobs in by_folder.items():
        written, runs = list(jobs.values()), job_folders(folder)
        earlier[folder] = _with_axes(known_jobs(folder, frozen_folder(written[0])), sweep.listed, runs)
        paired = zip(jobs, pair_jobs(written, earlier[folder], runs), strict=True)
        kept |= {place: number for place, number in paired if number is not None}
    if twice := [number for number, count in Counter(kept.values()).items() if count > 1]:
        raise UserError(
            f"two of this sweep's folders each have a job {twice[0]}, because they were started separately: "
            "start them separately again, with one exp_name and out_dir at a time"
        )

    taken = {number for manifest in earlier.values() for number in manifest.jobs}
    free = (number for number in itertools.count() if number not in taken)
    numbers = tuple(kept[place] if place in kept else next(free) for place in range(sweep.n_jobs))
    manifests = {
        folder: _with_jobs(earlier[folder], {numbers[place]: job for place, job in jobs.items()}, job_folders(folder))
        for folder, jobs in by_folder.items()
    }
    return Numbering(dataclasses.replace(sweep, numbers=numbers), manifests)


def check_frozen_job(written: Values, number: int) -> None:
    """Refuse a queued job whose number now means other settings, as after its sweep was deleted and started anew."""
    folder = folder_of(written)
    manifest = known_jobs(folder) if folder else Manifest()
    if folder is None or number not in manifest.jobs:
        return
    this_job_alone = dataclasses.replace(manifest, jobs={number: manifest.jobs[number]})
    if pair_jobs([written], this_job_alone, job_folders(folder)) != [number]:
        raise UserError(
            f"job {number} of {folder} has other settings than when this file was frozen: "
            "run `kilnlm sweep` on the sweep's own file"
        )


def _with_axes(manifest: Manifest, swept: list[str], runs: dict[int, Path]) -> Manifest:
    """Add the keys that are swept for the first time.

    Until now a job could be resumed with another budget or, say, another dtype, so those are read again from its run.
    """
    new_axes = [name for name in swept if name not in manifest.axes]
    outdated = set(new_axes) & (CHANGEABLE - {"resume_exp_name"})  # A run records its parent job, not that job's sweep.
    if not BUDGETS.isdisjoint(new_axes):
        outdated |= BUDGETS
    jobs = dict(manifest.jobs)
    for number, path in runs.items():
        if outdated and (summary := read_summary(path)):
            unchanged = {name: value for name, value in jobs.get(number, {}).items() if name not in outdated}
            jobs[number] = unchanged | {name: value for name, value in as_written(summary).items() if name in outdated}
    return Manifest(jobs, manifest.current, manifest.axes + new_axes)


def _with_jobs(manifest: Manifest, current: dict[int, Values], runs: dict[int, Path]) -> Manifest:
    """Add the file's jobs. A job that has started keeps its entry, unless it is extended or written another way."""
    key, jobs = JobKey(list(current.values()), manifest.axes), dict(manifest.jobs)
    for number, written in current.items():
        if number not in runs or number not in jobs or key(written) != key(jobs[number]):
            jobs[number] = written
    return Manifest(jobs, sorted(current), manifest.axes)
