"""Find the parent of a branch, such as a cooldown, among the jobs of a sweep."""

import functools
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from kilnlm.identity import deciding_settings, difference, fingerprint
from kilnlm.jobs.manifest import known_jobs
from kilnlm.run_folder import checkpoint_steps, job_folders, read_summary
from kilnlm.settings import BUDGETS, KEYS, MODEL, Settings, Values, flat

# A branch has its own values of these keys, so they say nothing about its parent.
OWN_KEYS = ("scheduler", "cooldown_steps", "cooldown_ratio", "cooldown_shape", "resume_step", "exp_name")


@dataclass(frozen=True)
class Candidate:
    name: str
    used: Values  # The settings as the run resolved them.
    written: Values  # The same, except that what the user wrote stands as it was written.
    is_current: bool  # Whether the sweep's file still has this job.


Index = dict[tuple[str, ...], dict[str, list[Candidate]]]  # By some keys, and then by their values.


class Parents:
    """The runs in a sweep's folder, ours or plainLM's. `axes` has the keys that tell them apart."""

    def __init__(self, folder: Path) -> None:
        manifest = known_jobs(folder)
        current, plainlm_jobs = set(manifest.current), []
        self.candidates: list[Candidate] = []
        for number, path in job_folders(folder).items():
            if summary := read_summary(path):
                used = flat(summary["settings"])
                written = used | manifest.jobs.get(number, {})
                self.candidates.append(Candidate(path.name, used, written, number in current))
            elif checkpoint_steps(path, ".pth"):
                from kilnlm import plainlm

                used = plainlm.read_settings(path).to_dict()
                plainlm_jobs.append(used)
                self.candidates.append(Candidate(path.name, used, used, False))
        self.axes = set(manifest.axes)
        for jobs in ([deciding_settings(job) for job in manifest.jobs.values()], plainlm_jobs):
            differing = {name for job in jobs for name in difference(jobs[0], job)}
            self.axes |= differing if jobs is plainlm_jobs else differing - set(BUDGETS)
        self._index = functools.cache(self._build_index)  # Thousands of branches may look for their parents.

    def matching(self, cfg: Settings, written: Values) -> list[str]:
        """Name the runs that agree with a branch on the swept keys, and on the keys that a branch can't change."""
        given = {name: value for name, value in written.items() if name not in OWN_KEYS}
        found = []
        for names, runs in self._index(tuple(name for name in given if name in self.axes)).items():
            found += runs[fingerprint({name: given[name] for name in names})]

        fixed = [name for name, key in KEYS.items() if key.title == MODEL]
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
            index[present][fingerprint({name: run.written[name] for name in present})].append(run)
        return index
