"""Find the parent of a branch, such as a cooldown, among the jobs of a sweep."""

import functools
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

from kilnlm.experiment import plainlm_folder
from kilnlm.experiment.checkpoint_folder import pth_steps
from kilnlm.experiment.jobs import job_folders
from kilnlm.experiment.run_files import read_summary
from kilnlm.settings.fields import MODEL
from kilnlm.settings.keys import Settings, all_keys
from kilnlm.sweeps.adoption import known_jobs
from kilnlm.sweeps.manifest import Values
from kilnlm.sweeps.pairing import BUDGETS, CHANGEABLE, hashable

# A branch has its own values of these keys, so they say nothing about its parent.
OWN_KEYS = ("scheduler", "cooldown_steps", "cooldown_ratio", "cooldown_shape", "resume_step", "exp_name")


@dataclass(frozen=True)
class Candidate:
    name: str
    used: Values  # The settings as the run resolved them.
    written: Values  # The same, except that what the user wrote stands as it was written.
    is_current: bool  # Whether the sweep's file still has this job.


Index = dict[tuple[str, ...], dict[Hashable, list[Candidate]]]  # By some keys, and then by their values.


class Parents:
    """The runs in a sweep's folder, ours or plainLM's. `axes` has the keys that tell them apart."""

    def __init__(self, folder: Path) -> None:
        manifest = known_jobs(folder)
        current, plainlm_jobs = set(manifest.current), []
        self.candidates: list[Candidate] = []
        for number, path in job_folders(folder).items():
            if summary := read_summary(path):
                used = Settings.from_dict(summary["settings"]).to_dict(dotted=True)
                written = used | manifest.jobs.get(number, {})
                self.candidates.append(Candidate(path.name, used, written, number in current))
            elif pth_steps(path):
                used = plainlm_folder.read_settings(path).to_dict()
                plainlm_jobs.append(used)
                self.candidates.append(Candidate(path.name, used, used, False))
        written_keys = {name for job in manifest.jobs.values() for name in job} - CHANGEABLE - BUDGETS
        self.axes = set(manifest.axes)
        self.axes |= _differing(list(manifest.jobs.values()), written_keys)
        self.axes |= _differing(plainlm_jobs, set(plainlm_folder.KEYS.split()))
        self._index = functools.cache(self._build_index)  # Thousands of branches may look for their parents.

    def matching(self, cfg: Settings, written: Values) -> list[str]:
        """Name the runs that agree with a branch on the swept keys, and on the keys that a branch can't change."""
        given = {name: value for name, value in written.items() if name not in OWN_KEYS}
        found = []
        for names, runs in self._index(tuple(name for name in given if name in self.axes)).items():
            found += runs[hashable([given[name] for name in names])]

        fixed = [name for name, key in all_keys(cfg.plugins).items() if key.kind == MODEL]
        if cfg.is_cooldown:
            fixed.append("lr")
        inherited = {name: given[name] for name in fixed if given.get(name) is not None and name not in self.axes}
        found = [run for run in found if all(run.used.get(name, value) == value for name, value in inherited.items())]
        # A job that was removed from the sweep is a parent only if no current job matches.
        return [run.name for run in found if run.is_current] or [run.name for run in found]

    def _build_index(self, names: tuple[str, ...]) -> Index:
        """A run that lacks some of the keys, as a baseline lacks those of a plugin, is filed under the others."""
        index: Index = defaultdict(lambda: defaultdict(list))
        for run in self.candidates:
            present = tuple(name for name in names if name in run.written)
            index[present][hashable([run.written[name] for name in present])].append(run)
        return index


def _differing(jobs: list[Values], names: set[str]) -> set[str]:
    return {name for name in names if len({hashable(job.get(name)) for job in jobs}) > 1}
