"""Rebuild a missing manifest, as for a sweep of an earlier release, from the sweep's runs and frozen files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kilnlm.experiment.jobs import job_folders
from kilnlm.experiment.run_files import read_summary
from kilnlm.messages import UserError
from kilnlm.settings.config_file import FROZEN, Sweep, folder_of
from kilnlm.settings.keys import KEYS, Settings
from kilnlm.settings.reading import NUMBERS, VARIANTS
from kilnlm.sweeps.manifest import Manifest, Values, read_manifest

OLD_FROZEN = f"{'?' * 8}/{FROZEN}"  # Only releases without a manifest used 8 characters for this folder.


def known_jobs(folder: Path, frozen_in: Path | None = None) -> Manifest:
    """Return the folder's manifest, completed with any run that it lacks. This writes nothing and imports no plugin.

    A sweep that never had a manifest may also have jobs in a queue, and their numbers are in `frozen_in`.
    """
    stored = read_manifest(folder)
    jobs, axes = (dict(stored.jobs), list(stored.axes)) if stored else ({}, [])
    for number, path in job_folders(folder).items():
        if number not in jobs and (summary := read_summary(path)):
            jobs[number] = as_written(summary)
            axes += summary.get("swept", {})
    if frozen_in and not stored:
        for sweep in _frozen_sweeps(frozen_in):
            for number in sweep.indices:
                written = sweep.chosen(number)
                if number not in jobs and folder_of(written) == folder:
                    jobs[number] = written
                    axes += sweep.axes
    return Manifest(jobs, stored.current if stored else [], list(dict.fromkeys(axes)))


def as_written(summary: dict[str, Any]) -> Values:
    """Reconstruct what the user wrote for a run, by leaving out the values that were filled in at its start."""
    used = Settings.from_dict(summary["settings"]).to_dict(dotted=True)
    written = used | {"grad_accumulation_steps": summary["given_accumulation"], "warmup_steps": summary["given_warmup"]}
    filled_in = {
        "batch_size": used["batch_size"] if summary["given_accumulation"] else _first_micro_batches(summary),
        "sampler_seed": used["seed"],
        "n_kv_heads": used["n_heads"],
        "vocab_size": summary["data"]["vocab_size"],
        "cooldown_steps": 0,
        "lr_start": 0,
        "lr_end": 0,
    }
    written |= {name: None for name, value in filled_in.items() if used[name] == value}
    # `given` comes last: a job that was extended kept its first budget under `swept`.
    written |= summary.get("swept", {}) | summary.get("given", {})
    return {name: value for name, value in written.items() if name not in KEYS or value != KEYS[name].default}


def _first_micro_batches(summary: dict[str, Any]) -> int:
    """Count the rows in one micro-batch of all processes together, at the run's first start."""
    changes = [start["changes"] for start in summary["starts"]]
    earlier = (change["micro_batch_size"][0] for change in changes[1:] if "micro_batch_size" in change)
    hardware = next((start["hardware"] for start in summary["starts"] if "hardware" in start), summary["hardware"])
    return next(earlier, summary["settings"]["micro_batch_size"]) * hardware["processes"]


def _frozen_sweeps(frozen_in: Path) -> Iterator[Sweep]:
    """Read the frozen files, newest first. Each line is a key and a JSON value, so no plugin is needed."""
    for path in sorted(frozen_in.glob(OLD_FROZEN), key=lambda path: -path.stat().st_mtime):
        try:
            lines = (line.partition(": ") for line in path.read_text("utf-8-sig").split("\n") if line.strip())
            content = {name: json.loads(value) for name, _, value in lines}
        except ValueError:
            raise UserError(f"{path} is damaged: once none of its jobs is queued, delete it") from None
        numbers = tuple(content.pop(NUMBERS, ()))
        yield Sweep(str(path), {name: _axis(name, value) for name, value in content.items()}, numbers)


def _axis(name: str, value: Any) -> list[Any]:
    """Undo what `Sweep.to_yaml` does to a key's list of values."""
    items = value if isinstance(value, list) else [value]
    if name == VARIANTS:
        return [{key: _axis(key, one)[0] for key, one in variant.items()} for variant in items]
    if name == "reinit" and isinstance(value, list):
        return [",".join(patterns) or None for patterns in items]
    return items
