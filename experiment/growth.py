"""Numbers for the jobs of a sweep that has grown. Old jobs keep theirs, and new ones take the free ones in order."""

import contextlib
import dataclasses
import io
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experiment.run_files import read_summary, run_path
from settings.config_file import Sweep, read_sweep
from settings.keys import Settings, spell
from settings.reading import MAX_JOBS
from support import files
from support.messages import UserError

FROZEN = "sweep.yaml"
Values = dict[str, Any]


def frozen_folder(cfg: Settings) -> Path:
    return files.user_path(cfg.out_dir) / "sweeps" / cfg.exp_name


def given_values(summary: dict[str, Any]) -> Values:
    """A run's settings, as far as possible as they were written."""
    settings = Settings.from_dict(summary["settings"]).to_dict(dotted=True)
    given = summary.get("given") or {"warmup_steps": summary.get("given_warmup")}
    return settings | given | summary.get("swept", {})


def numbered(sweep: Sweep) -> Sweep:
    """By the jobs' folders, and by the frozen files that queued arrays will read. It writes nothing, and gives the
    same answer while the new jobs start one by one."""
    if sweep.numbers or not 1 < sweep.n_jobs <= MAX_JOBS or {"exp_name", "out_dir"} & set(sweep.axes):
        return sweep
    first = Settings.from_dict(sweep.chosen(0))
    if first.scheduler == "linear_cooldown" and first.resume_exp_name in (None, first.exp_name):
        return sweep  # These go into their parents' folders, whatever their numbers.
    folders = (path for path in run_path(first).glob("job_idx_*") if path.name[8:].isdecimal())
    runs = {int(path.name[8:]): summary for path in folders if (summary := read_summary(path))}
    frozen = sorted(frozen_folder(first).glob(f"*/{FROZEN}"), key=lambda path: -path.stat().st_mtime)
    if not runs and not frozen:
        return sweep

    finder, numbers = Finder(sweep), {}
    for number, summary in sorted(runs.items()):
        if (place := finder.take(summary.get("swept", {}), given_values(summary))) is not None:
            numbers[place] = number
    sizes = {(summary.get("sweep_size") or [len(runs)])[0] for summary in runs.values()}
    if sizes == {sweep.n_jobs} and len(numbers) == len(runs) and not frozen and max(runs) < sweep.n_jobs:
        return sweep  # Nothing was added, so an index that means other values is a mistake, and is refused.
    taken = set(runs)
    for number, swept, values in _queued(frozen, first.plugins, finder):
        if number not in taken and (place := finder.take(swept, values)) is not None:
            numbers[place] = number
            taken.add(number)
    free = (number for number in itertools.count() if number not in taken)
    order = tuple(numbers[place] if place in numbers else next(free) for place in range(sweep.n_jobs))
    return dataclasses.replace(sweep, numbers=order)


class Finder:
    """Finds an old job's place in the file. It may have had fewer axes, or more."""

    def __init__(self, sweep: Sweep) -> None:
        self.axes, self.jobs = sweep.axes, [sweep.chosen(place) | sweep.swept(place) for place in range(sweep.n_jobs)]
        self.defaults, self.used = Settings().to_dict(), set[int]()
        self.by_keys: dict[tuple[str, ...], dict[str, list[int]]] = {}

    def places(self, swept: Values, values: Values) -> list[int]:
        if (keys := tuple(sorted(swept))) not in self.by_keys:
            self.by_keys[keys] = defaultdict(list)
            for place, job in enumerate(self.jobs):
                self.by_keys[keys][repr([job.get(key, self.defaults.get(key)) for key in keys])].append(place)
        gained = [key for key in self.axes if key not in swept]

        def unlike(place: int) -> list[Any]:
            return [self.jobs[place][key] for key in gained if self.jobs[place][key] != values.get(key)]

        # A key that is left open may have been filled in when the old job ran.
        alike = self.by_keys[keys].get(repr([swept[key] for key in keys]), [])
        return sorted((p for p in alike if all(value is None for value in unlike(p))), key=lambda p: len(unlike(p)))

    def take(self, swept: Values, values: Values) -> int | None:
        place = next((place for place in self.places(swept, values) if place not in self.used), None)
        self.used |= {place} if place is not None else set()
        return place


def _queued(paths: list[Path], plugins: str | None, finder: Finder) -> Iterator[tuple[int, Values, Values]]:
    """The jobs of each frozen file that the sweep still holds whole. Such a file's own plugins are not imported."""
    for path in paths:
        if len(finder.used) == len(finder.jobs):
            return
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                old = read_sweep(str(path), [f"plugins={spell(plugins)}"])
            jobs = [(n, old.swept(n), Settings.from_dict(old.chosen(n)).to_dict(dotted=True)) for n in old.indices]
        except (UserError, OSError):
            continue
        if all(finder.places(swept, values) for _, swept, values in jobs):
            yield from jobs
