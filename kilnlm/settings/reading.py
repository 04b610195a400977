"""Read settings from a YAML file, key=value arguments or Python values.

All three become entries, whose values are unconverted YAML nodes. `read_entries` turns those into checked values of
each setting's own type (values.py). Any setting may be given a list, which makes it an axis of a sweep.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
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
ONLY_MAPPINGS = {OPTIM_ARGS: "{eps: 1e-8}", "lr_scales": "{'*.mlp.*': 0.5}"}  # with an example of each
Entry = tuple[str, yaml.Node, str]  # a key, its value, and where the user wrote them


def _compose(source: str | bytes, where: str) -> yaml.Node | None:
    """Parse YAML into nodes. This constructs no Python object, whatever tags the text has."""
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


def nodes_of(name: str, entries: list[Entry]) -> list[tuple[yaml.Node, str]]:
    """Each value that the entries give a setting, with where it was written."""
    return [(item, where) for key, node, where in entries if key.strip().lower() == name for item in _items(node)]


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def load_named_plugins(from_file: list[Entry], overrides: list[Entry]) -> str:
    """Make the settings of the entries' plugins known, and return the names of all those plugins.

    Plugins that only some jobs of a sweep use are not imported into this process: see declarations.py.
    """

    def choices_in(entries: list[Entry]) -> list[str | None]:
        return [_value("plugins", node, where, None) for node, where in nodes_of("plugins", entries)]

    entries = overrides if nodes_of("plugins", overrides) else from_file + overrides
    choices = choices_in(entries)
    for variant, where in nodes_of(VARIANTS, entries):
        own = choices_in(_entries(variant, f"{where}: each of variants"))
        if own:
            choices = (choices or [None]) + own
    named = list(dict.fromkeys(filter(None, choices)))
    to_load = [one for one in named if len(set(choices)) == 1 or LOADED.keys() >= set(listed(one))]
    if to_load != named:
        declare([one for one in named if one not in to_load])
    for choice in to_load:
        load_plugins(choice)
    return ",".join(named)


def read_entries(entries: Iterable[Entry], plugins: str | None = None) -> dict[str, list[Any]]:
    """The values of each setting, as a list, since a sweep may give it several."""
    known = [VARIANTS, *all_keys(plugins)]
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
        if name == VARIANTS:
            values[name] = _variants(items, where, plugins)
        else:
            values[name] = [_value(name, item, where, plugins) for item in items]
    return values


def _variants(nodes: list[yaml.Node], where: str, plugins: str | None) -> list[dict[str, Any]]:
    """One mapping for each variant. A list inside a variant is multiplied out into several variants."""
    variants: list[dict[str, Any]] = []
    for node in nodes:
        entries = _entries(node, f"{where}: each of variants")
        if nodes_of(VARIANTS, entries):
            raise UserError(f"{where}: variants can't hold variants")
        inner = read_entries([(name, value, f"{where}, in variants") for name, value, _ in entries], plugins)
        if len(variants) + prod(map(len, inner.values())) > MAX_JOBS:
            raise UserError(f"{where}: variants come to more than {MAX_JOBS:,} jobs")
        variants += [dict(zip(inner, values, strict=True)) for values in product(*inner.values())]
    return variants


def _value(name: str, node: yaml.Node, where: str, plugins: str | None) -> Any:
    """The value of a setting for one job."""
    if name.startswith(f"{OPTIM_ARGS}."):
        return _argument(node, where, iter(range(MAX_ARGUMENT_VALUES)))
    if name in MAPPING_READERS and isinstance(node, yaml.MappingNode):
        return MAPPING_READERS[name](node, where)
    if name == "reinit" and isinstance(node, yaml.SequenceNode):
        return ",".join(_value("exp_name", item, where, None) for item in node.value) or None  # Each is plain text.
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"{where}: {name} takes one value, or a flat list of values to sweep")

    word = node.value.strip().lower()
    if node.style is None and word in NULLS:  # A quoted value has a style, and is always text.
        key = all_keys(plugins)[name]
        if takes_null(key):
            return None
        # For a plugin's text setting, "none" may well be one of its choices.
        if not (word == "none" and key.type is str and name not in all_keys(None)):
            notice(f"note: {name} is empty, so it takes its default, {spell(key.default)}")
            return key.default
    try:
        if name in ONLY_MAPPINGS:
            raise ValueError(f"a mapping such as {ONLY_MAPPINGS[name]}")
        return convert(name, node.value, plugins)
    except ValueError as error:
        raise UserError(f"{where}: {name} takes {error}, not {node.value!r}") from None


def _argument(node: yaml.Node, where: str, allowance: Iterator[int], depth: int = 0) -> Any:
    """One of optim_args. `allowance` limits its size, which YAML's aliases could otherwise make huge."""
    if next(allowance, None) is None or depth > 4 or isinstance(node, yaml.MappingNode):
        raise UserError(
            f"{where}: each of optim_args takes a number, true, false, null, text, or a short list of those"
        )
    if isinstance(node, yaml.SequenceNode):
        return [_argument(item, where, allowance, depth + 1) for item in node.value]
    return node.value if getattr(node, "style", None) else guess(node.value)


def _mapping(name: str, node: yaml.Node, where: str, read: Callable[[str], Any]) -> dict[str, Any]:
    """Convert each value of a flat mapping with `read`, which raises ValueError as `convert` does."""
    values = {}
    for key, value, _ in _entries(node, f"{where}: {name}"):
        if key in values:
            raise UserError(f"{where}: {name} has {key} twice")
        try:
            if not isinstance(value, yaml.ScalarNode):
                raise ValueError(f"one value; to sweep it, make {name} a list of mappings")
            values[key] = read(value.value)
        except ValueError as error:
            raise UserError(f"{where}: {key} in {name} takes {error}") from None
    return values


def _optim_args(node: yaml.Node, where: str) -> dict[str, Any] | None:
    """Read {eps: 1e-8} as optim_args.eps=1e-8 would be read, except that a list is one value and not an axis."""
    entries = [(f"{OPTIM_ARGS}.{key}", yaml.SequenceNode("", [item]), where) for key, item, _ in _entries(node, where)]
    return {name.partition(".")[2]: value for name, (value,) in read_entries(entries).items()} or None


def _lr_scales(node: yaml.Node, where: str) -> dict[str, float] | None:
    return dict(sorted(_mapping("lr_scales", node, where, lambda text: convert("lr", text)).items())) or None


def _mixture(node: yaml.Node, where: str) -> dict[str, float]:
    weights = _mapping("trainset_path", node, where, lambda text: float(number(text)))
    if not any(weights.values()) or min(weights.values()) < 0:
        raise UserError(f"{where}: trainset_path needs a weight above 0, and none below")
    return weights


def _named_sets(node: yaml.Node, where: str) -> dict[str, str]:
    sets = _mapping("validset_path", node, where, lambda text: convert("exp_name", text))
    if not sets or not all(re.fullmatch(r"[\w.-]+", name) and path.lower() not in NULLS for name, path in sets.items()):
        raise UserError(f"{where}: each set of validset_path needs a path and a name of its own, like wiki or c4")
    return sets


MAPPING_READERS: dict[str, Callable[[yaml.Node, str], Any]] = {
    OPTIM_ARGS: _optim_args,
    "lr_scales": _lr_scales,
    "trainset_path": _mixture,
    "validset_path": _named_sets,
}
