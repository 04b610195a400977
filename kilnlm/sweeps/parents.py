"""The parent of a branch, among the jobs of a sweep."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

from kilnlm.experiment import plainlm_folder
from kilnlm.experiment.checkpoint_folder import pth_steps
from kilnlm.experiment.jobs import job_folders
from kilnlm.experiment.run_files import read_summary
from kilnlm.settings.keys import MODEL, Settings, all_keys
from kilnlm.sweeps.adoption import known_jobs
from kilnlm.sweeps.manifest import Values
from kilnlm.sweeps.pairing import BUDGETS, CHANGEABLE, hashable

# A branch has its own values of these, whatever its parent had.
OWN_KEYS = ("scheduler", "cooldown_steps", "cooldown_ratio", "cooldown_shape", "resume_step", "exp_name")


@dataclasses.dataclass(frozen=True)
class Candidate:
    name: str
    used: Values  # as the run resolved them
    written: Values  # over those, what the user wrote
    current: bool


Index = dict[tuple[str, ...], dict[Hashable, list[Candidate]]]  # by keys, then by their values


class Parents:
    """The runs in a sweep's folder, ours or plainLM's, indexed by the values that tell them apart."""

    def __init__(self, folder: Path) -> None:
        manifest = known_jobs(folder)
        current, theirs = set(manifest.current), []
        self.candidates: list[Candidate] = []
        for number, path in job_folders(folder).items():
            if summary := read_summary(path):
                used = Settings.from_dict(summary["settings"]).to_dict(dotted=True)
                written = used | manifest.jobs.get(number, {})
                self.candidates.append(Candidate(path.name, used, written, number in current))
            elif pth_steps(path):
                theirs.append(plainlm_folder.read_settings(path).to_dict())
                self.candidates.append(Candidate(path.name, theirs[-1], theirs[-1], False))
        written_keys = {name for job in manifest.jobs.values() for name in job} - CHANGEABLE - set(BUDGETS)
        self.axes = {*manifest.axes, *_differing(list(manifest.jobs.values()), written_keys)}
        self.axes |= _differing(theirs, set(plainlm_folder.KEYS.split()))
        self._index = functools.cache(self._by_values)

    def matching(self, cfg: Settings, written: Values) -> list[str]:
        """Those whose swept values, and whatever else a branch can't change, agree with what is written."""
        given = {name: value for name, value in written.items() if name not in OWN_KEYS}
        fixed = [name for name, key in all_keys(cfg.plugins).items() if key.kind == MODEL]
        if cfg.scheduler == "linear_cooldown":
            fixed.append("lr")
        inherited = {name: given[name] for name in fixed if given.get(name) is not None and name not in self.axes}
        names = tuple(name for name in given if name in self.axes)
        alike = [
            one for has, runs in self._index(names).items() for one in runs[hashable([given[name] for name in has])]
        ]
        found = [one for one in alike if all(one.used.get(name, value) == value for name, value in inherited.items())]
        # Jobs that have been removed from the sweep are parents only where no other is.
        return [one.name for one in found if one.current] or [one.name for one in found]

    def _by_values(self, names: tuple[str, ...]) -> Index:
        """A run that lacks one of the keys, as a baseline lacks a plugin's, stands under those that it has."""
        index: Index = defaultdict(lambda: defaultdict(list))
        for one in self.candidates:
            has = tuple(name for name in names if name in one.written)
            index[has][hashable([one.written[name] for name in has])].append(one)
        return index


def _differing(jobs: list[Values], names: set[str]) -> set[str]:
    return {name for name in names if len({hashable(job.get(name)) for job in jobs}) > 1}
