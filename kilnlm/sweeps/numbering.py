"""Give a sweep's jobs their numbers: the ones in its manifest, and the lowest free ones to new jobs in file order."""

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
    sweep: Sweep  # with its numbers
    manifests: dict[Path, Manifest]  # as they should be. A sweep over exp_name or out_dir has several folders.

    def record(self) -> Sweep:
        """Make the numbers last. If another sweep has taken some of them meanwhile, those returned are other ones."""
        if all(read_manifest(folder) == manifest for folder, manifest in self.manifests.items()):
            return self.sweep
        with contextlib.ExitStack() as locks:
            for folder in sorted({folder.resolve() for folder in self.manifests}):
                locks.enter_context(lock_manifest(folder))
            final = number_jobs(dataclasses.replace(self.sweep, numbers=()))
            for folder, manifest in final.manifests.items():
                if read_manifest(folder) != manifest:
                    write_manifest(folder, manifest)
        return final.sweep


def number_jobs(sweep: Sweep) -> Numbering:
    """It writes nothing. A frozen file has its numbers already, and may be older than what the manifest says."""
    if sweep.n_jobs > MAX_JOBS:
        raise UserError(f"{sweep.name} has {sweep.n_jobs:,} jobs, and the limit is {MAX_JOBS:,}")
    if sweep.numbers:
        return Numbering(sweep, {})
    jobs = [sweep.chosen(place) for place in range(sweep.n_jobs)]
    places_in = defaultdict(list)
    for place, job in enumerate(jobs):
        if folder := folder_of(job):
            places_in[folder].append(place)

    earlier: dict[Path, Manifest] = {}
    found: dict[int, int | None] = {}  # each job's earlier number, by its place in the file
    for folder, places in places_in.items():
        runs = job_folders(folder)
        earlier[folder] = _with_axes(known_jobs(folder, frozen_folder(jobs[places[0]])), sweep.listed, runs)
        found |= dict(zip(places, pair_jobs([jobs[place] for place in places], earlier[folder], runs), strict=True))
    taken = {number for manifest in earlier.values() for number in manifest.jobs}
    free = (number for number in itertools.count() if number not in taken)
    numbers = [next(free) if (number := found.get(place)) is None else number for place in range(len(jobs))]
    if twice := [number for number, count in Counter(numbers).items() if count > 1]:
        raise UserError(
            f"two of this sweep's folders each have a job {twice[0]}, from being started apart: "
            "start them apart again, with one exp_name and out_dir at a time"
        )
    manifests = {
        folder: _with_jobs(earlier[folder], {numbers[place]: jobs[place] for place in places}, job_folders(folder))
        for folder, places in places_in.items()
    }
    return Numbering(dataclasses.replace(sweep, numbers=tuple(numbers)), manifests)


def check_frozen_job(written: Values, number: int) -> None:
    """A frozen file outlives its sweep's folder, which may have been deleted and used again."""
    folder = folder_of(written)
    if folder and number in (manifest := known_jobs(folder)).jobs:
        runs = job_folders(folder)
        if pair_jobs([written], dataclasses.replace(manifest, jobs={number: manifest.jobs[number]}), runs) != [number]:
            raise UserError(
                f"job {number} of {folder} has other settings than when this file was frozen: "
                "run `kilnlm sweep` on the sweep's own file"
            )


def _with_axes(manifest: Manifest, swept: list[str], runs: dict[int, Path]) -> Manifest:
    """Until a key was swept, a job could go on under another value of it. Only the run knows which it has now."""
    gained = [name for name in swept if name not in manifest.axes]
    unsure = set(gained) & (CHANGEABLE - {"resume_exp_name"})  # A run has that one as its parent's own folder.
    if set(gained) & set(BUDGETS):
        unsure |= set(BUDGETS)
    jobs = dict(manifest.jobs)
    for number, path in runs.items():
        if unsure and (summary := read_summary(path)):
            kept = {name: value for name, value in jobs.get(number, {}).items() if name not in unsure}
            jobs[number] = kept | {name: value for name, value in as_written(summary).items() if name in unsure}
    return Manifest(jobs, manifest.current, manifest.axes + gained)


def _with_jobs(manifest: Manifest, current: dict[int, Values], runs: dict[int, Path]) -> Manifest:
    """A job that has started keeps the settings that it started with, unless it is extended or spelled anew."""
    key, jobs = JobKey(list(current.values()), manifest.axes), dict(manifest.jobs)
    for number, written in current.items():
        if number not in runs or number not in jobs or key(written) != key(jobs[number]):
            jobs[number] = written
    return Manifest(jobs, sorted(current), manifest.axes)
