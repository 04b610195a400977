"""A YAML file and its key=value overrides, read as a sweep of one or more jobs."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from experiment.messages import UserError, did_you_mean, first_line, notice
from experiment.resolve import resolve
from experiment.settings import ALTERNATIVES, PLAINLM_ONLY, Settings, check, spell
from experiment.values import NULLS, convert, number, takes_null

PRESETS = Path(__file__).parent.parent / "config"
MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Sweep:
    name: str
    values: dict[str, list[Any]]  # in file order; a key with several values is an axis

    @property
    def n_jobs(self) -> int:
        return math.prod(map(len, self.values.values()))

    def job(self, job_idx: int | None = None) -> Settings:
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
        cfg = Settings(**chosen)
        check(cfg)
        if cfg.steps_budget:  # Then no data is needed to see whether the phases fit.
            resolve(cfg, vocab_size=0, train_rows=0, world_size=1)

        name = os.path.normpath(cfg.exp_name)
        parent = os.path.normpath(cfg.resume_exp_name) if cfg.resume_exp_name else None
        own = name if job_idx is None else f"{name}/job_idx_{job_idx}"
        return dataclasses.replace(cfg, exp_name=own, resume_exp_name=None if parent in (name, own) else parent)


def read_sweep(config: str, overrides: list[str]) -> Sweep:
    path = _find(config)
    values = _read_entries(_file_entries(path))
    changes = _read_entries([_override_entry(text) for text in overrides])
    for group in ALTERNATIVES:
        # `epochs=2` on the command line replaces the file's steps_budget.
        if any(changes.get(name, [None]) != [None] for name in group):
            values = {name: value for name, value in values.items() if name not in group or name in changes}
    return Sweep(config, {"exp_name": [path.stem]} | values | changes if "exp_name" not in values else values | changes)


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
    root = _compose(source, str(path))
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise UserError(f"{path} must hold `key: value` lines")
    return [(key.value, value, f"{path}, line {key.start_mark.line + 1}") for key, value in root.value]


def _override_entry(text: str) -> Entry:
    name, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"expected key=value, got {text!r}")
    # Only a list or a quoted value goes through YAML, so that `#` and `: ` in a name stay text.
    node = _compose(value, text) if value.startswith(("[", "{", "'", '"')) else None
    return name, node or yaml.ScalarNode("", value), "command line"


def _read_entries(entries: list[Entry]) -> dict[str, list[Any]]:
    known = [field.name for field in dataclasses.fields(Settings)]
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
        if not items:
            raise UserError(f"{where}: {name} is an empty list, which would make a sweep of no jobs")
        values[name] = [_read_value(name, item, where) for item in items]
    return values


def _read_value(name: str, node: yaml.Node, where: str) -> Any:
    if name == "trainset_path" and isinstance(node, yaml.MappingNode):
        return _read_mixture(node, where)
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
