"""Which files of a folder belong to a held-out split, by the conventions of Hugging Face's data sets."""

import re
from pathlib import Path
from typing import Any

import yaml

from support.shapes import fits, list_of

BETWEEN = r"[-._ 0-9/]"
HELD_OUT = re.compile(rf"(^|{BETWEEN})(validation|valid|dev|val|test|testing|eval|evaluation){BETWEEN}", re.IGNORECASE)
SHARDED = re.compile(r"(?:^|/)data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*$")


def held_out_files(folder: Path, paths: set[Path]) -> set[Path]:
    """The folder's own name has no say: to name it is to ask for it."""
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    splits = {path: found[1] for path, name in names.items() if (found := SHARDED.search(name))}
    splits |= {path: split for path, split in _declared_splits(folder).items() if path in paths}
    has_train = any("train" in split.lower() for split in splits.values())
    return {
        path
        for path, name in names.items()
        if ("train" not in splits[path].lower() if path in splits and has_train else HELD_OUT.search(name))
    }


def _declared_splits(folder: Path) -> dict[Path, str]:
    """From the YAML at the head of a data set's README.md."""
    try:
        head = re.match(r"\s*---\n(.*?)\n---", (folder / "README.md").read_text("utf-8-sig"), re.DOTALL)
        card: Any = yaml.safe_load(head[1]) if head else None
    except (OSError, ValueError, yaml.YAMLError, RecursionError):
        return {}
    entry = {"split": str, "path": str | list[str]}
    configs = card["configs"] if fits(card, {"configs": list}) else []
    return {
        path: one["split"]
        for config in configs
        if fits(config, {"data_files": list_of(entry)})
        for one in config["data_files"]
        for pattern in ([one["path"]] if isinstance(one["path"], str) else one["path"])
        if pattern and not pattern.startswith("/")
        for path in folder.glob(pattern + "/*" * pattern.endswith("**"))
    }
