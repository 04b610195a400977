"""Which runs a setting needs before it is ranked, and which of its runs count as independent seeds."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kilnlm.jobs.manifest import Manifest, read_manifest
from kilnlm.jobs.numbering import job_key
from kilnlm.run_folder import JOB_PREFIX, failure_cause, is_running, job_number
from kilnlm.settings import KEYS, SEEDS

Summaries = dict[Path, dict[str, Any]]


@dataclass(frozen=True)
class Needs:
    """The seeds that a sweep wants for one of its settings."""

    runs: frozenset[Path] = frozenset()  # the folders of the seeds that have started
    absent: tuple[str, ...] = ()  # the status of each of the others
    at_least: int = 1  # Without a manifest, only their number is known.


@dataclass
class Sweeps:
    """What the sweeps below a folder say about their runs."""

    needs: dict[Path, Needs] = field(default_factory=dict)
    surplus: list[Path] = field(default_factory=list)  # runs of removed seeds that not every setting has
    axes: list[str] = field(default_factory=list)
    causes: dict[Path, str] = field(default_factory=dict)  # of the jobs that died before they had a run
    notes: list[str] = field(default_factory=list)


def read_sweeps(root: Path, runs: Summaries) -> Sweeps:
    sweeps = Sweeps(axes=[key for summary in runs.values() for key in summary["swept"]])
    # A family is a sweep's jobs, or the cooldowns that have the same name inside its jobs' folders.
    families: dict[tuple[Path, Path], Summaries] = defaultdict(dict)
    for path, summary in runs.items():
        below_root = (folder for folder in (path, *path.parents) if root in folder.parents)
        # A report on one job's folder isn't waiting for the others.
        if job := next((folder for folder in below_root if job_number(folder) is not None), None):
            families[job.parent, path.relative_to(job)][path] = summary
    families.setdefault((root, Path()), {})  # Perhaps none of its jobs got as far as a run.
    for (folder, inside), family in families.items():
        manifest = read_manifest(folder) if inside == Path() else None
        if manifest and manifest.current:
            _add_manifest(sweeps, folder, manifest, family)
        elif family:
            _add_recorded_sizes(sweeps, folder, family, are_jobs=inside == Path())
    sweeps.axes = list(dict.fromkeys(sweeps.axes))
    return sweeps


def seeds_of(settings: dict[str, Any]) -> tuple[Any, Any]:
    """The seed of the initial weights, and that of the data order."""
    seed, sampler_seed = (settings.get(name, KEYS[name].default) for name in SEEDS)
    return seed, seed if sampler_seed is None else sampler_seed


def are_copies(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two finished runs of one setting came out the same, so that their seeds changed nothing."""
    # Another machine or micro-batch size still changes the last bits of a float32 sum.
    return all(math.isclose(one[key] or 0, other[key] or 0, rel_tol=1e-6) for key in ("train/loss", "valid/loss"))


def _add_manifest(sweeps: Sweeps, folder: Path, manifest: Manifest, runs: Summaries) -> None:
    """Work out from a sweep's manifest which seeds each of its settings needs."""
    sweeps.axes += manifest.axes
    absent = {}
    for path in (folder / f"{JOB_PREFIX}{number}" for number in manifest.current):
        if path not in runs:
            absent[path] = "running" if is_running(path) else "pending"
            if cause := failure_cause(path, None):
                absent[path], sweeps.causes[path] = "failed", cause
    if absent:
        sweeps.notes.append(f"{len(absent)} of the {len(manifest.current)} jobs of {folder} have no run here yet")

    current = set(manifest.current)
    jobs: dict[Any, dict[Any, Path]] = defaultdict(dict)  # by setting, and then by seeds
    wanted: dict[Any, set[Any]] = defaultdict(set)  # the seeds of each setting that the sweep still has
    for number in sorted(manifest.jobs, key=lambda number: number in current):
        written = manifest.jobs[number]
        setting = job_key(written, manifest.axes, ignoring=SEEDS)
        jobs[setting][seeds_of(written)] = folder / f"{JOB_PREFIX}{number}"
        if number in current:
            wanted[setting].add(seeds_of(written))
    finished = {
        setting: {seeds for seeds, path in paths.items() if path in runs and runs[path]["status"] == "finished"}
        for setting, paths in jobs.items()
    }
    # A seed that was removed still counts if every setting has it, and a removed setting needs the others' seeds.
    finished_by_all = set.intersection(*(finished[setting] for setting in wanted))
    wanted_by_all = set.intersection(*wanted.values())
    for setting, paths in jobs.items():
        started = {seeds: path for seeds, path in paths.items() if path in runs}
        needed = wanted.get(setting) or wanted_by_all or set(paths)
        counted = needed | (finished_by_all & finished[setting])
        if setting not in wanted and not needed <= set(started):
            counted |= set(started)  # It isn't ranked in any case, and keeps its row.
        sweeps.surplus += [path for seeds, path in started.items() if seeds not in counted]
        missing = (paths.get(seeds, folder) for seeds in needed if seeds not in started)
        needs = Needs(
            frozenset(path for seeds, path in started.items() if seeds in counted),
            tuple(absent.get(path, "never run") for path in missing),
        )
        sweeps.needs |= dict.fromkeys(needs.runs, needs)


def _add_recorded_sizes(sweeps: Sweeps, folder: Path, runs: Summaries, are_jobs: bool) -> None:
    """Without a manifest, as for cooldowns, the newest run says how many seeds there are."""
    seen = {repr([summary["swept"].get(name) for name in SEEDS]) for summary in runs.values()}
    sizes = {path: summary.get("sweep_size") or [0, len(seen)] for path, summary in runs.items()}
    newest = max(reversed(runs), key=lambda path: [str(start.get("time")) for start in runs[path]["starts"][-1:]])
    n_jobs = sizes[newest][0]
    for path, size in sizes.items():
        sweeps.needs[path] = Needs(at_least=size[-1] if size[0] == n_jobs else sizes[newest][-1])
    if are_jobs and n_jobs > len(runs):
        sweeps.notes.append(f"{n_jobs - len(runs)} of the {n_jobs} jobs of {folder} have no run here yet")
