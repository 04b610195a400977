"""Read settings from a YAML file, key=value arguments or Python values.

All three become entries with YAML nodes as their values, and a Reader turns those into typed, checked values.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import yaml

from kilnlm.messages import UserError, did_you_mean, first_line, notice
from kilnlm.settings.declarations import declare
from kilnlm.settings.keys import OPTIM_ARGS, PLAINLM_ONLY, all_keys, spell
from kilnlm.settings.plugins import LOADED, load_plugins
from kilnlm.settings.registry import listed
from kilnlm.settings.values import NULLS, convert, guess, number, takes_null

MAX_FILE_BYTES, MAX_JOBS, MAX_ARGUMENT_VALUES = 1 << 20, 10_000, 10_000
VARIANTS, NUMBERS = "variants", "job_numbers"
Entry = tuple[str, yaml.Node, str]  # a key, its value, and where the user wrote them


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


def file_entries(path: Path) -> list[Entry]:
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
    return [
        (k.value, value, f"{where}, line {k.start_mark.line + 1}" if k.start_mark else where) for k, value in node.value
    ]


def override_entry(text: str) -> Entry:
    name, equals, value = text.partition("=")
    if not equals:
        raise UserError(f"expected key=value, got {text!r}")
    # Only a list or a quoted value goes through YAML, so that `#` and `: ` in a name stay text.
    node = _compose(value, text) if value.startswith(("[", "{", "'", '"')) else None
    return name, node or yaml.ScalarNode("", value), "command line"


def python_entries(values: Mapping[str, Any]) -> list[Entry]:
    def node(value: Any) -> yaml.Node:
        if isinstance(value, Mapping):
            return yaml.MappingNode("", [(node(name), node(item)) for name, item in value.items()])
        if isinstance(value, list | tuple):
            return yaml.SequenceNode("", list(map(node, value)))
        return yaml.ScalarNode("", spell(value), style="'" if isinstance(value, str) else None)

    return [(name, node(value), "settings") for name, value in values.items()]


def reader_for(from_file: list[Entry], overrides: list[Entry]) -> "Reader":
    """A Reader that knows the settings of the plugins that these entries name.

    Plugins that only some jobs of a sweep use are not imported into this process: see declarations.py.
    """
    replaced = any(name.strip().lower() == "plugins" for name, _, _ in overrides)
    entries = overrides if replaced else from_file + overrides
    choices = _plugins_in(entries)
    for name, node, where in entries:
        if name.strip().lower() == VARIANTS:
            inner = [one for item in _items(node) for one in _plugins_in(_entries(item, f"{where}: each of variants"))]
            choices = [*(choices or [None]), *inner] if inner else choices
    named = list(dict.fromkeys(filter(None, choices)))
    loaded = [one for one in named if len(set(choices)) == 1 or LOADED.keys() >= set(listed(one))]
    if others := [one for one in named if one not in loaded]:
        declare(others)
    for choice in loaded:
        load_plugins(choice)
    return Reader(",".join(named))


def _plugins_in(entries: list[Entry]) -> list[str | None]:
    nodes = ((node, where) for name, node, where in entries if name.strip().lower() == "plugins")
    return [Reader().value("plugins", item, where) for node, where in nodes for item in _items(node)]


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


@dataclass(frozen=True)
class Reader:
    plugins: str | None = None

    def read(self, entries: Iterable[Entry]) -> dict[str, list[Any]]:
        """The values of each setting, as a list, since a sweep may give it several."""
        known = [VARIANTS, *all_keys(self.plugins)]
        values: dict[str, list[Any]] = {}
        for written, node, where in entries:
            first, dot, argument = written.strip().partition(".")
            name = first.lower() + dot + argument
            if name in values:
                raise UserError(f"{where}: {name} is given twice")
            if name in PLAINLM_ONLY:
                notice(f"note: {name} is ignored: {PLAINLM_ONLY[name]}")
                continue
            if name not in known and not (name.startswith(f"{OPTIM_ARGS}.") and argument.isidentifier()):
                raise UserError(f"{where}: unknown key {written}; {did_you_mean(name, known)}")
            items = _items(node)
            if name == "reinit" and not (items and all(isinstance(item, yaml.SequenceNode) for item in items)):
                items = [node]  # A flat list is one value; a list of lists is an axis.
            if not items:
                raise UserError(f"{where}: {name} is an empty list, which would make a sweep of no jobs")
            values[name] = (
                self._variants(items, where) if name == VARIANTS else [self.value(name, i, where) for i in items]
            )
        return values

    def value(self, name: str, node: yaml.Node, where: str) -> Any:
        if name.startswith(f"{OPTIM_ARGS}."):
            return _argument(node, where, iter(range(MAX_ARGUMENT_VALUES)))
        if name == OPTIM_ARGS and isinstance(node, yaml.MappingNode):
            entries = [(f"{name}.{key}", yaml.SequenceNode("", [v]), where) for key, v, _ in _entries(node, where)]
            return {key.partition(".")[2]: items[0] for key, items in self.read(entries).items()} or None
        if name == "trainset_path" and isinstance(node, yaml.MappingNode):
            return _read_mixture(node, where)
        if name == "lr_scales" and isinstance(node, yaml.MappingNode):
            return self._lr_scales(node, where)
        if name == "validset_path" and isinstance(node, yaml.MappingNode):
            return self._named_sets(node, where)
        if name == "reinit" and isinstance(node, yaml.SequenceNode):
            return ",".join(self.value("exp_name", item, where) for item in node.value) or None
        if not isinstance(node, yaml.ScalarNode):
            raise UserError(f"{where}: {name} takes one value, or a flat list of values to sweep")
        if node.style is None and node.value.strip().lower() in NULLS:
            key = all_keys(self.plugins)[name]
            if takes_null(key):
                return None
            # For a plugin's text setting, "none" may well be one of its choices.
            is_a_word = node.value.strip().lower() == "none" and key.type is str and name not in all_keys(None)
            if not is_a_word:
                notice(f"note: {name} is empty, so it takes its default, {spell(key.default)}")
                return key.default
        try:
            if name == OPTIM_ARGS:
                raise ValueError("a mapping such as {eps: 1e-8}")
            if name == "lr_scales":
                raise ValueError("a mapping such as {'*.mlp.*': 0.5}")
            return convert(name, node.value, self.plugins)
        except ValueError as error:
            raise UserError(f"{where}: {name} takes {error}, not {node.value!r}") from None

    def _lr_scales(self, node: yaml.MappingNode, where: str) -> dict[str, float] | None:
        scales = {}
        for pattern, factor, _ in _entries(node, where):
            if pattern in scales:
                raise UserError(f"{where}: lr_scales has {pattern} twice")
            try:
                scales[pattern] = convert("lr", factor.value if isinstance(factor, yaml.ScalarNode) else "")
            except ValueError as error:
                raise UserError(f"{where}: {pattern} in lr_scales takes {error}") from None
        return dict(sorted(scales.items())) or None

    def _named_sets(self, node: yaml.MappingNode, where: str) -> dict[str, str]:
        sets = {name: self.value("exp_name", path, where) for name, path, _ in _entries(node, where) if path.value}
        if not sets or len(sets) < len(node.value) or not all(re.fullmatch(r"[\w.-]+", name) for name in sets):
            raise UserError(f"{where}: each set of validset_path needs a path and a name of its own, like wiki or c4")
        return sets

    def _variants(self, nodes: list[yaml.Node], where: str) -> list[dict[str, Any]]:
        """A list inside a variant is an axis of that variant alone."""
        variants: list[dict[str, Any]] = []
        for node in nodes:
            entries = _entries(node, f"{where}: each of variants")
            if any(name.strip().lower() == VARIANTS for name, _, _ in entries):
                raise UserError(f"{where}: variants can't hold variants")
            inner = self.read([(name, value, f"{where}, in variants") for name, value, _ in entries])
            if len(variants) + prod(map(len, inner.values())) > MAX_JOBS:
                raise UserError(f"{where}: variants come to more than {MAX_JOBS:,} jobs")
            variants += [dict(zip(inner, values, strict=True)) for values in product(*inner.values())]
        return variants


def _argument(node: yaml.Node, where: str, allowance: Iterator[int], depth: int = 0) -> Any:
    """One of optim_args. `allowance` limits its size, which YAML's aliases could otherwise make huge."""
    if next(allowance, None) is None or depth > 4 or isinstance(node, yaml.MappingNode):
        raise UserError(
            f"{where}: each of optim_args takes a number, true, false, null, text, or a short list of those"
        )
    if isinstance(node, yaml.SequenceNode):
        return [_argument(item, where, allowance, depth + 1) for item in node.value]
    return node.value if getattr(node, "style", None) else guess(node.value)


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
