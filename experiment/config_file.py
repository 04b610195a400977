"""A YAML file and its key=value overrides, read as a sweep of one or more jobs."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from experiment.messages import UserError, did_you_mean, first_line, notice
from experiment.resolve import resolve
from experiment.settings import ALTERNATIVES, PLAINLM_ONLY, Settings, check, spell
from experiment.values import NULLS, convert, number, takes_null

PRESETS = Path(__file__).parent.parent / "config"
MAX_FILE_BYTES, MAX_JOBS = 1 << 20, 10_000
VARIANTS = "variants"


@dataclass(frozen=True)
class Sweep:
    name: str
    values: dict[str, list[Any]]  # in file order; a key with several values is an axis, and variants holds mappings

    @property
    def n_jobs(self) -> int:
        return math.prod(map(len, self.values.values()))

    def chosen(self, job_idx: int | None) -> dict[str, Any]:
        """The keys that are given for one job."""
        if job_idx is None and self.n_jobs > 1:
            axes = " x ".join(f"{len(values)} {name}" for name, values in self.values.items() if len(values) > 1)
            raise UserError(
                f"{self.name} is a sweep of {self.n_jobs} jobs ({axes}): pick one with --job_idx 0 to {self.n_jobs - 1}"
            )
        if job_idx is not None and not 0 <= job_idx < self.n_jobs:
            raise UserError(
                f"--job_idx {job_idx} is out of range: {self.name} has {self.n_jobs} job(s), 0 to {self.n_jobs - 1}"
            )
        chosen, rest = {}, job_idx or 0
        for name, values in reversed(self.values.items()):
            rest, index = divmod(rest, len(values))
            chosen[name] = values[index]
        variant = chosen.pop(VARIANTS, {})
        return _without(chosen, _replaced_by(variant)) | variant

    def swept(self, job_idx: int | None) -> dict[str, Any]:
        """One job's values of the keys that differ between jobs."""
        axes = {name: values for name, values in self.values.items() if len(values) > 1}
        names = [key for name in axes for key in (chain(*axes[name]) if name == VARIANTS else [name])]
        chosen = self.chosen(job_idx)
        return {name: chosen.get(name, getattr(Settings, name)) for name in names}

    def job(self, job_idx: int | None = None) -> Settings:
        cfg = Settings(**self.chosen(job_idx))
        check(cfg)
        if cfg.steps_budget:  # Then no data is needed to see whether the phases fit.
            resolve(cfg, vocab_size=0, train_rows=0, world_size=1)

        name = os.path.normpath(cfg.exp_name)
        parent = os.path.normpath(cfg.resume_exp_name) if cfg.resume_exp_name else None
        own = name if job_idx is None else f"{name}/job_idx_{job_idx}"
        return dataclasses.replace(cfg, exp_name=own, resume_exp_name=None if parent in (name, own) else parent)

    def to_yaml(self) -> str:
        """A file of the same jobs. JSON is YAML in which all text is quoted."""
        values = {
            name: items[0] if len(items) == 1 and name != VARIANTS else items for name, items in self.values.items()
        }
        if len(patterns := self.values.get("reinit", [])) > 1:
            values["reinit"] = [[value] if value else [] for value in patterns]
        return "".join(f"{name}: {json.dumps(value, ensure_ascii=False)}\n" for name, value in values.items())


def read_sweep(config: str, overrides: list[str]) -> Sweep:
    path = _find(config)
    values = _read_entries(_file_entries(path))
    changes = _read_entries([_override_entry(text) for text in overrides])
    replaced = _replaced_by({name: items[-1] for name, items in changes.items()})
    values = _without(values, replaced - set(changes)) | changes
    if VARIANTS in values and VARIANTS not in changes:
        values[VARIANTS] = [_without(variant, replaced) for variant in values[VARIANTS]]
    for variant in values.get(VARIANTS, []):
        if twice := [name for name in _replaced_by(variant) if len(values.get(name, [])) > 1]:
            raise UserError(f"{twice[0]} is swept, but a variant sets it too: put its list inside the variants")
    values.setdefault("exp_name", [path.stem])
    return Sweep(config, values)


def read_overrides(overrides: list[str], allowed: tuple[str, ...]) -> dict[str, Any]:
    values = _read_entries([_override_entry(text) for text in overrides])
    if refused := [name for name in values if name not in allowed or len(values[name]) > 1]:
        raise UserError(f"{refused[0]} can't be set so here. This command takes one value each of {', '.join(allowed)}")
    return {name: items[0] for name, items in values.items()}


def _replaced_by(changes: dict[str, Any]) -> set[str]:
    """`epochs=2` replaces a file's epochs, and its steps_budget too."""
    return set(changes).union(*(group for group in ALTERNATIVES if any(changes.get(key) is not None for key in group)))


def _without(values: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def to_yaml(cfg: Settings) -> str:
    return yaml.safe_dump(dataclasses.asdict(cfg), sort_keys=False, allow_unicode=True)


Entry = tuple[str, yaml.Node, str]  # a key, its value, and where the user wrote them


def _find(config: str) -> Path:
    for path in (Path(config), PRESETS / f"{config}.yaml"):
        if path.exists() and not path.is_dir():
            return path
    presets = ", ".join(sorted(path.stem for path in PRESETS.glob("*.yaml")))
    raise UserError(f"--config {config} is neither a file nor a preset ({presets})")


def _compose(source: str | bytes, where: str) -> yaml.Node | None:
    try:
        return yaml.compose(source, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: not valid YAML ({error.problem})") from None
    except yaml.YAMLError as error:
        raise UserError(f"{where} is not UTF-8 text ({first_line(error)})") from None
    except RecursionError:
        raise UserError(f"{where} is nested too deeply: settings are one flat mapping") from None


def _file_entries(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(source) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MB, which is too large for a settings file")
    return _entries(_compose(source, str(path)), str(path))


def _entries(node: yaml.Node | None, where: str) -> list[Entry]:
    if not isinstance(node, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise UserError(f"{where} must hold `key: value` lines")
    return [(key.value, value, f"{where}, line {key.start_mark.line + 1}") for key, value in node.value]


def _override_entry(text: str) -> Entry:
    name, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"expected key=value, got {text!r}")
    # Only a list or a quoted value goes through YAML, so that `#` and `: ` in a name stay text.
    node = _compose(value, text) if value.startswith(("[", "{", "'", '"')) else None
    return name, node or yaml.ScalarNode("", value), "command line"


def _read_entries(entries: list[Entry]) -> dict[str, list[Any]]:
    known = [VARIANTS, *(field.name for field in dataclasses.fields(Settings))]
    values: dict[str, list[Any]] = {}
    for written, node, where in entries:
        name = written.strip().lower()
        if name in values:
            raise UserError(f"{where}: {name} is given twice")
        if name in PLAINLM_ONLY:
            notice(f"note: {name} is ignored: {PLAINLM_ONLY[name]}")
            continue
        if name not in known:
            raise UserError(f"{where}: unknown key {written}; {did_you_mean(name, known)}")
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if name == "reinit" and not (items and all(isinstance(item, yaml.SequenceNode) for item in items)):
            items = [node]  # A flat list is one value; a list of lists is an axis.
        if not items:
            raise UserError(f"{where}: {name} is an empty list, which would make a sweep of no jobs")
        values[name] = (
            _read_variants(items, where) if name == VARIANTS else [_read_value(name, i, where) for i in items]
        )
    return values


def _read_variants(nodes: list[yaml.Node], where: str) -> list[dict[str, Any]]:
    """A list inside a variant is an axis of that variant alone."""
    variants: list[dict[str, Any]] = []
    for node in nodes:
        entries = _entries(node, f"{where}: each of variants")
        if any(name.strip().lower() == VARIANTS for name, _, _ in entries):
            raise UserError(f"{where}: variants can't hold variants")
        inner = Sweep(where, _read_entries([(name, value, f"{where}, in variants") for name, value, _ in entries]))
        if len(variants) + inner.n_jobs > MAX_JOBS:
            raise UserError(f"{where}: variants come to more than {MAX_JOBS:,} jobs")
        variants += [dict(reversed(inner.chosen(index).items())) for index in range(inner.n_jobs)]
    return variants


def _read_value(name: str, node: yaml.Node, where: str) -> Any:
    if name == "trainset_path" and isinstance(node, yaml.MappingNode):
        return _read_mixture(node, where)
    if name == "reinit" and isinstance(node, yaml.SequenceNode):
        return ",".join(_read_value("exp_name", item, where) for item in node.value) or None
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{where}: {name} takes one value, or a flat list of values to sweep")
    if node.style is None and node.value.strip().lower() in NULLS:
        if takes_null(name):
            return None
        notice(f"note: {name} is empty, so it takes its default, {spell(getattr(Settings, name))}")
        return getattr(Settings, name)
    try:
        return convert(name, node.value)
    except ValueError as error:
        raise UserError(f"{where}: {name} takes {error}, not {node.value!r}") from None


def _read_mixture(node: yaml.MappingNode, where: str) -> dict[str, float]:
    weights: dict[str, float] = {}
    for path, weight in node.value:
        try:
            if not isinstance(path, yaml.ScalarNode) or not isinstance(weight, yaml.ScalarNode):
                raise ValueError("one number; to sweep mixtures, make trainset_path a list of them")
            if path.value in weights:
                raise UserError(f"{where}: trainset_path has {path.value} twice")
            weights[path.value] = float(number(weight.value))
        except ValueError as error:
            raise UserError(f"{where}: each path in trainset_path takes as its weight {error}") from None
    if not any(weights.values()) or min(weights.values()) < 0:
        raise UserError(f"{where}: trainset_path needs a weight above 0, and none below")
    return weights
