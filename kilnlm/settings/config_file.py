"""Combine a YAML file and its key=value overrides into a sweep of one or more jobs."""

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import yaml

from kilnlm import files
from kilnlm.files import ROOT
from kilnlm.messages import UserError, notice
from kilnlm.settings.checks import check
from kilnlm.settings.keys import ALTERNATIVES, KEYS, Settings, all_keys
from kilnlm.settings.plugins import load_plugins
from kilnlm.settings.reading import (
    NUMBERS,
    VARIANTS,
    Entry,
    file_entries,
    load_named_plugins,
    nodes_of,
    override_entry,
    python_entries,
    read_entries,
)
from kilnlm.settings.registry import COOLDOWN, known
from kilnlm.settings.resolve import resolve

PRESETS = ROOT / "config"
SEEDS = ("seed", "sampler_seed")
FROZEN = "sweep.yaml"


@dataclass(frozen=True)
class Sweep:
    """Every combination of the values is one job. A config without lists is a sweep of one job.

    `variants` is an axis like any other, except that each of its values is a mapping that sets several keys.
    """

    name: str
    values: dict[str, list[Any]]  # Each setting's values, in file order. The last axis changes fastest.
    numbers: tuple[int, ...] = ()  # The jobs' numbers in that order, from kilnlm/sweeps/. Empty means 0, 1, 2...
    lists: tuple[str, ...] = ()  # the keys that were written as lists, even of one value

    @property
    def n_jobs(self) -> int:
        return math.prod(map(len, self.values.values()))

    @property
    def indices(self) -> Sequence[int]:
        return sorted(self.numbers) or range(self.n_jobs)

    @functools.cached_property
    def _places(self) -> dict[int, int]:
        """From each job's number to its position in file order."""
        return {number: place for place, number in enumerate(self.numbers)}

    def _combination(self, job_idx: int | None) -> dict[str, Any]:
        """One job's value from each list. Its variant is still a mapping under `variants`."""
        if job_idx is None and self.n_jobs > 1:
            axes = " x ".join(f"{len(values)} {name}" for name, values in self.values.items() if len(values) > 1)
            raise UserError(
                f"{self.name} is a sweep of {self.n_jobs} jobs ({axes}): pick one with --job_idx, "
                "by its number in `kilnlm sweep --list`"
            )
        if job_idx is not None and job_idx not in (self._places or range(self.n_jobs)):
            spans = (str(first) if first == last else f"{first} to {last}" for first, last in ranges(self.indices))
            message = f"--job_idx {job_idx} is out of range: {self.name} has {self.n_jobs} job(s), {', '.join(spans)}"
            if self.indices[-1] != self.n_jobs - 1:
                message += ". A number stays with the settings that it was first given to"
                message += ": `kilnlm sweep --list` shows them"
            raise UserError(message)
        place = 0 if job_idx is None else self._places.get(job_idx, job_idx)
        combination = {}
        for name, values in reversed(self.values.items()):
            place, index = divmod(place, len(values))
            combination[name] = values[index]
        return combination

    def chosen(self, job_idx: int | None) -> dict[str, Any]:
        """The settings that are written for one job."""
        chosen = self._combination(job_idx)
        variant = chosen.pop(VARIANTS, {})
        return _without(chosen, _replaced_by(variant)) | variant

    @functools.cached_property
    def axes(self) -> list[str]:
        """The keys that differ between jobs."""
        names: list[str] = []
        for name, values in self.values.items():
            if len(values) > 1:
                names += chain(*values) if name == VARIANTS else [name]
        return list(dict.fromkeys(names))

    @property
    def listed(self) -> list[str]:
        """The axes, and the keys that may have been or may become axes: lists of one value, and a lone variant's."""
        return list(dict.fromkeys(chain(self.axes, self.lists, *self.values.get(VARIANTS, []))))

    def swept(self, job_idx: int | None) -> dict[str, Any]:
        """One job's values of the axes. A key that only other variants set has its default."""
        chosen = self.chosen(job_idx)
        defaults = Settings.from_dict(chosen).to_dict(dotted=True)
        defaults |= {name: key.default for name, key in known("setting", chosen.get("plugins")).items()}
        return {name: chosen.get(name, defaults.get(name)) for name in self.axes}

    def size(self, job_idx: int | None) -> tuple[int, int]:
        """The number of jobs, and of those that differ from this one only in their seeds."""
        seeds = math.prod(len(self.values.get(name, [0])) for name in SEEDS)
        own = _without(self._combination(job_idx).get(VARIANTS, {}), SEEDS)
        alike = sum(_without(variant, SEEDS) == own for variant in self.values.get(VARIANTS, [{}]))
        return self.n_jobs, seeds * alike

    def job(self, job_idx: int | None = None) -> Settings:
        """Load one job's plugins, and return its checked settings."""
        chosen = self.chosen(job_idx)
        load_plugins(chosen.get("plugins"))
        cfg = _with_own_keys(Settings.from_dict(chosen))
        check(cfg)
        if cfg.steps_budget:  # Then no data is needed to see whether the phases fit.
            resolve(cfg, vocab_size=0, train_rows=0, world_size=1)

        # A job trains in a subfolder. A resume_exp_name that names the run itself means a resume, not a branch.
        name = os.path.normpath(cfg.exp_name)
        parent = os.path.normpath(cfg.resume_exp_name) if cfg.resume_exp_name else None
        own = name if job_idx is None else f"{name}/job_idx_{job_idx}"
        return dataclasses.replace(cfg, exp_name=own, resume_exp_name=None if parent in (name, own) else parent)

    def to_yaml(self) -> str:
        """A config file with the same jobs. Values are written as JSON, which is YAML with all text quoted."""

        def written(name: str, items: list[Any]) -> Any:
            if name == VARIANTS:
                return [{key: written(key, axis) for key, axis in variant.items()} for variant in _factored(items)]
            if name == "reinit" and len(items) > 1:
                return [[patterns] if patterns else [] for patterns in items]
            return items[0] if len(items) == 1 and not isinstance(items[0], list) else items

        values = {name: written(name, items) for name, items in self.values.items()}
        values |= {NUMBERS: list(self.numbers)} if self.numbers else {}
        return "".join(f"{name}: {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items())


def _factored(variants: list[dict[str, Any]]) -> list[dict[str, list[Any]]]:
    """The same variants in the same order, with lists again where reading had multiplied them out."""
    factored = []
    for names, alike in groupby(variants, key=list):
        blocks = [{name: [variant[name]] for name in names} for variant in alike]
        for name in reversed(names):
            merged = blocks[:1]
            for block in blocks[1:]:
                if all(repr(block[other]) == repr(merged[-1][other]) for other in names if other != name):
                    merged[-1][name] += block[name]
                else:
                    merged.append(block)
            blocks = merged
        factored += blocks
    return factored


def folder_of(written: dict[str, Any]) -> Path | None:
    """Where a job's folder and its sweep's manifest are. None for a cooldown that goes into its parent's folder."""
    name = os.path.normpath(written.get("exp_name", KEYS["exp_name"].default))
    parent = os.path.normpath(written.get("resume_exp_name") or name)
    if written.get("scheduler") == COOLDOWN and parent == name:
        return None
    return files.user_path(written.get("out_dir", KEYS["out_dir"].default)) / name


def frozen_folder(written: dict[str, Any]) -> Path:
    """Where `kilnlm sweep` keeps the copies of the config that its jobs read."""
    cfg = Settings.from_dict(written)
    return files.user_path(cfg.out_dir) / "sweeps" / cfg.exp_name


def ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and the last of each stretch of consecutive numbers."""
    stretches = (list(pairs) for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [(pairs[0][1], pairs[-1][1]) for pairs in stretches]


def read_sweep(config: str, overrides: list[str]) -> Sweep:
    return sweep_of(config, list(map(override_entry, overrides)))


def sweep_of(config: str | None, overrides: list[Entry]) -> Sweep:
    """Read a file or a preset, and apply the overrides to it and to each of its variants."""
    path = _find(config) if config is not None else None
    entries = file_entries(path) if path else []
    numbers = tuple(_number(node, where) for node, where in nodes_of(NUMBERS, entries))
    entries = [entry for entry in entries if entry[0] != NUMBERS]
    plugins = load_named_plugins(entries, overrides)
    values, changes = read_entries(entries, plugins), read_entries(overrides, plugins)

    replaced = _replaced_by({name: items[-1] for name, items in changes.items()})
    values = _without(values, replaced - set(changes)) | changes  # An overridden axis keeps its place in the order.
    if VARIANTS in values and VARIANTS not in changes:
        values[VARIANTS] = [_without(variant, replaced) for variant in values[VARIANTS]]
    for name in chain(*map(_replaced_by, values.get(VARIANTS, []))):
        if len(values.get(name, [])) > 1:
            raise UserError(f"{name} is swept, but a variant sets it too: put its list inside the variants")
    values.setdefault("exp_name", [path.stem if path else KEYS["exp_name"].default])

    nodes = {name.strip().lower(): node for name, node, _ in entries + overrides}
    lists = tuple(name for name in values if name != VARIANTS and isinstance(nodes.get(name), yaml.SequenceNode))
    sweep = Sweep(config or "the settings", values, numbers, lists)
    if numbers and not len(set(numbers)) == len(numbers) == sweep.n_jobs:
        raise UserError(f"{config} has {sweep.n_jobs} job(s), which its {NUMBERS} don't fit: remove that line")
    return sweep


def _number(node: Any, where: str) -> int:
    if not (isinstance(node, yaml.ScalarNode) and re.fullmatch("[0-9]{1,9}", node.value)):
        raise UserError(f"{where}: {NUMBERS} is a list that `kilnlm sweep` writes: remove that line")
    return int(node.value)


def read_overrides(overrides: list[str], allowed: tuple[str, ...]) -> dict[str, Any]:
    return single_values(list(map(override_entry, overrides)), allowed)


def single_values(entries: list[Entry], allowed: tuple[str, ...]) -> dict[str, Any]:
    """The settings of a command that takes only some keys, and no lists."""
    values = read_entries(entries, load_named_plugins([], entries))
    for name, items in values.items():
        if name not in allowed or len(items) > 1:
            raise UserError(f"{name} can't be set so here. This command takes one value each of {', '.join(allowed)}")
    return {name: items[0] for name, items in values.items()}


def checked(cfg: Settings, notes: bool = True) -> Settings:
    """Convert and check settings that were made in Python, just as if they came from the command line."""
    values = {name: value for name, value in cfg.to_dict().items() if name not in KEYS or value != KEYS[name].default}
    for name, value in values.items():
        if isinstance(value, list | tuple) and name != "reinit":
            raise UserError(f"{name} takes one value: one Settings is one job")
    cfg = _with_own_keys(cfg.replace(**single_values(python_entries(values), tuple(values))))
    check(cfg, notes)
    return cfg


def _with_own_keys(cfg: Settings) -> Settings:
    """Give every setting of the job's plugins a value, so that the run records it even if its default changes later."""
    keys = {name: key for name, key in all_keys(cfg.plugins).items() if name not in KEYS}
    if others := [name for name in cfg.own if name not in keys]:
        notice(f"note: {', '.join(others)} has no effect without the plugin that declares it")
    return dataclasses.replace(cfg, own={name: cfg.own.get(name, key.default) for name, key in keys.items()})


def _replaced_by(changes: dict[str, Any]) -> set[str]:
    """The changed keys and their alternatives. For example, `epochs=2` also replaces a file's steps_budget."""
    return set(changes).union(*(group for group in ALTERNATIVES if any(changes.get(key) is not None for key in group)))


def _without(values: dict[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def to_yaml(cfg: Settings) -> str:
    return yaml.safe_dump(cfg.to_dict(), sort_keys=False, allow_unicode=True)


def _find(config: str) -> Path:
    for path in (Path(config), PRESETS / f"{config}.yaml"):
        if path.exists() and not path.is_dir():
            return path
    presets = ", ".join(sorted(path.stem for path in PRESETS.glob("*.yaml")))
    raise UserError(f"--config {config} is neither a file nor a preset ({presets})")
