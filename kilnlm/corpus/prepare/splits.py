"""Which files of a folder belong to a held-out split, by the conventions of Hugging Face's data sets."""

import re
from pathlib import Path
from typing import Any

import yaml

from kilnlm.shapes import fits, list_of

BETWEEN = r"[-._ 0-9/]"
NAMES = "validation|valid|dev|val|test|testing|eval|evaluation"
HELD_OUT = re.compile(rf"(^|{BETWEEN})({NAMES}){BETWEEN}", re.IGNORECASE)
HELD_OUT_WORD = re.compile(rf"(?<![a-z])({NAMES})(?![a-z])", re.IGNORECASE)
TRAIN_WORD = re.compile(r"(?<![a-z])(training|train)(?![a-z])", re.IGNORECASE)
ONLY_A_SPLIT = re.compile(r"(validation|valid|val|dev|test|eval)[-_0-9]*\.te?xt(\.\w+)?", re.IGNORECASE)
PROSE = re.compile(r" |\.(md|rst)\b", re.IGNORECASE)  # No tool names a split so.
SHARDED = re.compile(r"(?:^|/)data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*$")


def held_out_files(folder: Path, paths: set[Path], documents: set[Path]) -> set[Path]:
    """The folder's own name has no say: to name it is to ask for it. `documents` are the paths that are plain text."""
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    splits = {path: found[1] for path, name in names.items() if (found := SHARDED.search(name))}
    splits |= {path: split for path, split in _declared_splits(folder).items() if path in paths}
    has_train = any("train" in split.lower() for split in splits.values())
    of_training = {place for name in names.values() for place in _places(name, TRAIN_WORD)}

    def is_held_out(path: Path, name: str) -> bool:
        if path in splits and has_train:
            return "train" not in splits[path].lower()
        if path not in documents:
            return bool(HELD_OUT.search(name))
        # A document may be about tests, so a word in its name is not enough.
        return bool(ONLY_A_SPLIT.fullmatch(name) or _places(name, HELD_OUT_WORD) & of_training)

    return {path for path, name in names.items() if is_held_out(path, name)}


def _places(name: str, word: re.Pattern[str]) -> set[str]:
    """The path up to each part that has the word, with a gap for it: wiki.valid.txt and wiki.train.txt share one."""
    parts = name.split("/")
    return {
        "/".join([*parts[:index], re.sub("[0-9]+", "", word.sub("*", part))])
        for index, part in enumerate(parts)
        if word.search(part) and not PROSE.search(part)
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
