"""Read a YAML file and its key=value overrides. The result is a sweep of one or more jobs.

A value stays text until it is converted to its own setting's type. YAML's guesses are never used, since it reads `3e-4`
as text, `010` as 8 and `no` as false whatever the key is.
"""

import functools
import itertools
import json
import os
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args

import pydantic
import yaml

from kilnlm import files
from kilnlm.isolation import with_plugins
from kilnlm.messages import UserError, did_you_mean, first_line, notice
from kilnlm.plugins import code_labels, known, listed, load_plugins
from kilnlm.resolve import resolve
from kilnlm.settings import ALTERNATIVES, KEYS, PART_KEYS, SEEDS, Settings, Values, all_keys, flat, number, spell
from kilnlm.settings_checks import check

PRESETS = files.ROOT / "config"
MAX_FILE_BYTES, MAX_VALUES, MAX_JOBS = 1 << 20, 1 << 19, 10_000
VARIANTS, NUMBERS = "variants", "job_numbers"
NULLS = ("", "~", "null", "none")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
PLAINLM_ONLY = ("resume_micro_step", "save_scheduler", "save_scaler")  # These are accepted, and need no counterpart.


class Plain(str):
    """Text that the user wrote without quotes, so it may stand for null, a number or a boolean."""


# From text to mappings


def read_file(path: Path) -> Values:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(source) > MAX_FILE_BYTES:
        raise UserError(f"{path} is over 1 MB, which is too large for a settings file")
    return by_name(_parse(source, str(path)), str(path))


def read_arguments(arguments: Iterable[str]) -> Values:
    pairs = []
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals:
            raise UserError(f"expected key=value, got {argument!r}")
        # Only a list, a mapping or a quoted value goes through YAML, so that `#` and `: ` in a name stay text.
        pairs.append((name, _parse(text, argument) if text.startswith(("[", "{", "'", '"')) else Plain(text)))
    return by_name(_without_repeats(pairs, "command line"), "command line")


def from_python(settings: Values) -> Values:
    """The keywords of `kilnlm.run`, `load` and `frozen`. One call is one job, so a list of plugins means them all."""
    values = json.loads(
        json.dumps(settings, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    )
    for name in ("plugins", "mixers", "addons"):
        if isinstance(values.get(name), list):
            values[name] = ",".join(values[name])
    return by_name(values, "the settings")


def by_name(mapping: Any, where: str) -> Values:
    """A mapping of settings with its keys as kilnlm spells them. Only the NAME of optim_args.NAME keeps its case."""
    if not isinstance(mapping, dict):
        raise UserError(f"{where} must hold `key: value` lines")
    names = (re.sub(r"^[^.]*", lambda first: first[0].lower(), key.strip()) for key in mapping)
    values = _without_repeats(zip(names, mapping.values(), strict=True), where)
    if not _is_null(values.get("resume_micro_step")):
        notice("note: resume_micro_step is ignored: checkpoints lie between updates, and resume_step names them")
    values = _without(values, PLAINLM_ONLY)
    if VARIANTS in values:
        values[VARIANTS] = [by_name(variant, f"{where}: each of variants") for variant in _items(values, VARIANTS)]
        if any(VARIANTS in variant for variant in values[VARIANTS]):
            raise UserError(f"{where}: variants can't hold variants")
    patterns = values.get("reinit")
    if isinstance(patterns, list):  # A flat list is one value, and only a list of lists is an axis.
        lists = patterns if patterns and all(isinstance(one, list) for one in patterns) else [patterns]
        values["reinit"] = [",".join(map(str, one)) or None for one in lists]
    return values


def _parse(source: str | bytes, where: str) -> Any:
    """Parse YAML into dicts, lists and text. This constructs no other object, whatever tags the text has."""
    count = itertools.count()

    def value_of(node: Any) -> Any:
        if next(count) > MAX_VALUES:  # YAML's aliases can make a short file huge.
            raise UserError(f"{where} holds too many values")
        if isinstance(node, yaml.MappingNode):
            return _without_repeats(((str(key.value), value_of(value)) for key, value in node.value), where)
        if isinstance(node, yaml.SequenceNode):
            return list(map(value_of, node.value))
        return node and (node.value if node.style else Plain(node.value))

    try:
        return value_of(yaml.compose(source, Loader=yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line}: not valid YAML ({error.problem})") from None
    except yaml.YAMLError as error:
        raise UserError(f"{where} is not UTF-8 text ({first_line(error)})") from None
    except RecursionError:
        raise UserError(f"{where} is nested too deeply: settings are one flat mapping") from None


def _without_repeats(pairs: Iterable[tuple[str, Any]], where: str) -> Values:
    values = {}
    for name, value in pairs:
        if name in values:
            raise UserError(f"{where}: {name} is given twice")
        values[name] = value
    return values


def to_text(value: Any) -> str:
    """The YAML that `_parse` reads back to the same values."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{to_text(key)}: {to_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(to_text, value))}]"
    if isinstance(value, Plain) and re.fullmatch(r"[-+]?[\w.][\w.+-]*|~?", value.strip()):
        return value.strip() or "null"
    return json.dumps(value, ensure_ascii=False)


# From mappings to values of the settings' types


def convert(values: Values) -> Values:
    """Validate the values of one job. Settings that nothing in this process declares are left out."""
    keys, converted = all_keys(), {}
    for name, value in values.items():
        if name.startswith("optim_args."):
            converted[name] = _validated(KEYS["optim_args"], "optim_args", {name.partition(".")[2]: value}).popitem()[1]
        elif name not in keys:
            continue
        # For a plugin's text setting, "none" may well be one of its choices.
        elif not _is_null(value) or (value == "none" and name not in KEYS and isinstance(keys[name].default, str)):
            converted[name] = _validated(keys[name], name, value)
        elif NoneType in get_args(keys[name].annotation) or keys[name].default is None:
            converted[name] = None
        else:
            notice(f"note: {name} is empty, so it takes its default, {spell(keys[name].default)}")
    return converted


def _validated(key: Any, name: str, value: Any) -> Any:
    if isinstance(value, dict):
        value = {item: _argument(value[item]) if name == "optim_args" else _or_null(value[item]) for item in value}
    try:
        value = files.validator(Annotated[key.annotation, key]).validate_python(value)
    except pydantic.ValidationError as error:
        # Of the types of a union, report the one that the value comes closest to.
        problem = min(error.errors(), key=lambda one: one["type"].endswith("_type"))
        reason = problem["msg"].removeprefix("Value error, ").replace("Input", "it")
        if problem["type"] == "extra_forbidden":
            reason = f"a stage sets trainset_path, seq_len or batch_size, and not {problem['loc'][-1]}"
            reason += " (YAML needs a space after the colon)" if ":" in str(problem["loc"][-1]) else ""
        raise UserError(f"{name} can't be {value!r:.80}: {reason}") from None
    if name in PART_KEYS and name != "model":
        names = listed(value) if name.endswith("s") else [value.strip()]
        return ",".join(_as_registered(PART_KEYS[name], one) for one in names or [""])
    return value


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Plain) and value.strip().lower() in NULLS)


def _or_null(value: Any) -> Any:
    return None if _is_null(value) else value


def _as_registered(kind: str, name: str) -> str:
    """Letter case may differ, as long as only one part matches."""
    alike = [other for other in known(kind) if other and other.lower() == name.lower()]
    return alike[0] if len(alike) == 1 else name


def _argument(value: Any) -> Any:
    """One of optim_args, which has no declared type."""
    if isinstance(value, dict):
        raise UserError("each of optim_args takes a number, true, false, null, text, or a list of those")
    if isinstance(value, list):
        return list(map(_argument, value))
    return value if type(value) is str else guess(str(value))


def guess(text: str) -> Any:
    """The value of text that has no declared type: null, a boolean, a number, or else the text."""
    word = text.strip().lower()
    if word in (*NULLS, *BOOLEANS):
        return BOOLEANS.get(word)
    try:
        value = number(text)
    except ValueError:
        return text
    return int(value) if re.fullmatch(r"[-+]?[0-9_]+", word) else float(value)


def single_values(values: Values, allowed: Sequence[str]) -> Values:
    """The settings of a command that takes only some of them, and no lists. This loads the plugins that they name."""
    for name, value in values.items():
        if name not in allowed or isinstance(value, list):
            raise UserError(f"{name} can't be set so here. This command takes one value each of {', '.join(allowed)}")
    converted = convert(values)
    load_plugins(code_labels(converted))
    return converted


# Sweeps


@dataclass(frozen=True)
class Sweep:
    """Every combination of the values in a config's lists is one job. A config without lists is a sweep of one job.

    `variants` is an axis like any other, except that each of its values is a mapping that sets several keys.
    """

    name: str
    config: Values  # As it was written.
    numbers: tuple[int, ...] = ()  # The jobs' numbers in file order, from kilnlm/jobs/. Empty means 0, 1, 2...
    _converted: dict[int, Values] = field(default_factory=dict, compare=False)  # By a job's place in the file.

    @functools.cached_property
    def written(self) -> list[Values]:
        """The jobs in file order, in which the last axis changes fastest."""
        return _expand(self.config)

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """From each job's number, in ascending order, to its place in the file."""
        return dict(sorted((number, place) for place, number in enumerate(self.numbers or range(len(self.written)))))

    @functools.cached_property
    def axes(self) -> list[str]:
        """The keys that differ between jobs."""
        return self.listed_keys(at_least=2)

    def listed_keys(self, at_least: int = 1) -> list[str]:
        """The keys that have a list of so many values. Those with one may have been axes, or may become axes."""
        names: list[str] = []
        for name, value in self.config.items():
            if isinstance(value, list) and len(_expand({name: value})) >= at_least:
                names += itertools.chain(*value) if name == VARIANTS else [name]
        return list(dict.fromkeys(names))

    def place_of(self, number: int | None) -> int:
        if number is None and len(self.written) > 1:
            raise UserError(
                f"{self.name} is a sweep of {len(self.written)} jobs over {', '.join(self.axes)}: "
                "pick one with --job_idx, by its number in `kilnlm sweep --list`"
            )
        if number is not None and number not in self.places:
            spans = (str(first) if first == last else f"{first} to {last}" for first, last in ranges(self.places))
            raise UserError(
                f"--job_idx {number} is out of range: {self.name} has {len(self.written)} job(s), {', '.join(spans)}. "
                "A number stays with the settings that it was first given to, as `kilnlm sweep --list` shows"
            )
        return 0 if number is None else self.places[number]

    def code_labels(self, number: int | None) -> tuple[str, ...]:
        return code_labels({name: _or_null(value) for name, value in self.written[self.place_of(number)].items()})

    def only_code(self) -> tuple[str, ...] | None:
        """The plugins of the jobs, if all have the same."""
        choices = set(map(self.code_labels, self.places))
        return choices.pop() if len(choices) == 1 else None

    def chosen(self, number: int | None) -> Values:
        """The values that are written for one job. A process that has the job's plugins validates them."""
        place = self.place_of(number)
        if place not in self._converted:
            self._converted[place] = with_plugins(self.code_labels(number), convert, self.written[place])
        return self._converted[place]

    def refuse_unknown_keys(self) -> None:
        """A job may lack a setting that only another job's plugin declares."""
        choices = dict.fromkeys(map(self.code_labels, self.places))
        keys = {name for labels in choices for name in with_plugins(labels, _setting_names)}
        for name in (name for job in self.written for name in job):
            if name not in keys and not name.startswith("optim_args."):
                raise UserError(f"unknown key {name}; {did_you_mean(name, keys)}")

    def job(self, number: int | None = None) -> Settings:
        """One job's checked settings."""
        cfg = with_plugins(self.code_labels(number), checked, self.chosen(number))
        # A job trains in a subfolder. A resume_exp_name that names the run itself means a resume, not a branch.
        name = os.path.normpath(cfg.exp_name)
        parent = cfg.resume_exp_name and os.path.normpath(cfg.resume_exp_name)
        own = name if number is None else f"{name}/job_idx_{number}"
        return cfg.replace(exp_name=own, resume_exp_name=None if parent in (name, own) else parent)

    def swept(self, number: int | None) -> Values:
        """One job's values of the axes. A key that only other variants set has its default."""
        values = flat(self.job(number).to_dict()) | self.chosen(number)
        return {name: values.get(name) for name in self.axes}

    def size(self, number: int) -> tuple[int, int]:
        """The number of jobs, and of those that differ from this one only in their seeds."""
        own = _without(self.written[self.place_of(number)], SEEDS)
        return len(self.written), sum(_without(job, SEEDS) == own for job in self.written)

    def to_yaml(self) -> str:
        """A config file with the same jobs and numbers."""

        def unread(values: Values) -> Values:
            lists = {"reinit": list(map(listed, values["reinit"]))} if isinstance(values.get("reinit"), list) else {}
            return values | lists | ({VARIANTS: list(map(unread, values[VARIANTS]))} if VARIANTS in values else {})

        values = unread(self.config) | ({NUMBERS: list(self.numbers)} if self.numbers else {})
        return "".join(f"{name}: {to_text(value)}\n" for name, value in values.items())


def _setting_names() -> list[str]:
    return [VARIANTS, *all_keys()]


def checked(values: Values) -> Settings:
    """Every setting of the plugins gets a value, so that the run records it even if its default changes later."""
    cfg = Settings.from_dict({name: key.default for name, key in known("setting").items()} | values)
    check(cfg)
    if cfg.steps_budget:  # Then no data is needed to see whether the phases fit.
        resolve(cfg, vocab_size=0, train_rows=0, world_size=1)
    return cfg


def read_sweep(config: str | None, overrides: Iterable[str] | Values) -> Sweep:
    """Read a file or a preset, and apply the overrides to it and to each of its variants."""
    changes = overrides if isinstance(overrides, dict) else read_arguments(overrides)
    path = None if config is None else _find(config)
    values = read_file(path) if path else {}
    numbers = [guess(str(number)) for number in _items(values, NUMBERS)] if NUMBERS in values else []
    replaced = _replaced_by(changes)
    # An overridden axis keeps its place in the order.
    values = _without(values, {NUMBERS, *replaced} - set(changes)) | changes
    if VARIANTS in values and VARIANTS not in changes:
        values[VARIANTS] = [_without(variant, replaced) for variant in values[VARIANTS]]
    for name in itertools.chain(*map(_replaced_by, values.get(VARIANTS, []))):
        if name in values and len(_items(values, name)) > 1:
            raise UserError(f"{name} is swept, but a variant sets it too: put its list inside the variants")
    if path:
        values.setdefault("exp_name", path.stem)

    sweep = Sweep(config or "the settings", values, tuple(numbers))
    if numbers and len({n for n in numbers if type(n) is int and n >= 0}) != len(sweep.written):
        raise UserError(f"{config} has {len(sweep.written)} job(s), which its {NUMBERS} don't fit: remove that line")
    return sweep


def _expand(config: Values) -> list[Values]:
    jobs: list[Values] = [{}]
    for name in config:
        items = _items(config, name)
        choices: Iterator[Values] = ({name: item} for item in items)
        if name == VARIANTS:
            choices = ({VARIANTS: job} for variant in items for job in _expand(variant))
        axis = list(itertools.islice(choices, MAX_JOBS + 1))
        if len(jobs) * len(axis) > MAX_JOBS:
            raise UserError(f"the lists of these settings come to more than {MAX_JOBS:,} jobs, which is the limit")
        jobs = [job | choice for job in jobs for choice in axis]
    return [_without(job, {VARIANTS, *_replaced_by(job.get(VARIANTS, {}))}) | job.get(VARIANTS, {}) for job in jobs]


def _items(values: Values, name: str) -> list[Any]:
    if values[name] == []:
        raise UserError(f"{name} is an empty list, which would make a sweep of no jobs")
    return values[name] if isinstance(values[name], list) else [values[name]]


def _replaced_by(changes: Values) -> set[str]:
    """The changed keys and their alternatives. For example, `epochs=2` also replaces a file's steps_budget."""
    return set(changes).union(*(group for group in ALTERNATIVES if not all(_is_null(changes.get(k)) for k in group)))


def _without(values: Mapping[str, Any], names: Container[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and the last of each stretch of consecutive numbers."""
    stretches = (list(pairs) for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [(pairs[0][1], pairs[-1][1]) for pairs in stretches]


def _find(config: str) -> Path:
    for path in (Path(config), PRESETS / f"{config}.yaml"):
        if path.exists() and not path.is_dir():
            return path
    presets = ", ".join(sorted(path.stem for path in PRESETS.glob("*.yaml")))
    raise UserError(f"--config {config} is neither a file nor a preset ({presets})")
