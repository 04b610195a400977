"""Which files of a folder belong to a held-out split, by the conventions of Hugging Face's data sets."""

import re
from pathlib import Path
from typing import Any

import yaml
from typing_extensions import TypedDict

from kilnlm.corpus.paths import HELD_OUT_NAMES, HELD_OUT_WORD
from kilnlm.files import fits_schema

HELD_OUT = re.compile(rf"(^|[-._ 0-9/])({HELD_OUT_NAMES})[-._ 0-9/]", re.IGNORECASE)  # as in `datasets`
TRAIN_WORD = re.compile(r"(?<![a-z])(training|train)(?![a-z])", re.IGNORECASE)
ONLY_A_SPLIT = re.compile(r"(validation|valid|val|dev|test|eval)[-_0-9]*\.te?xt(\.\w+)?", re.IGNORECASE)
PROSE = re.compile(r" |\.(md|rst)\b", re.IGNORECASE)  # No tool gives a split such a name.
SHARDED = re.compile(r"(?:^|/)data/([^/]+)-[0-9]{5}-of-[0-9]{5}[^/]*$")


class DatasetCard(TypedDict):
    configs: list


class CardFiles(TypedDict):
    split: str
    path: str | list[str]


class CardConfig(TypedDict):
    data_files: list[CardFiles]


def held_out_files(folder: Path, paths: set[Path], documents: set[Path]) -> set[Path]:
    """Pick the paths that belong to a held-out split. `documents` are those among them that are plain text.

    The folder's own name is ignored, because a user who names a folder wants its contents.
    """
    names = {path: path.relative_to(folder).as_posix() for path in paths}
    sharded = {path: SHARDED.search(name) for path, name in names.items()}
    splits = {path: match[1] for path, match in sharded.items() if match}
    splits |= {path: split for path, split in _declared_splits(folder).items() if path in paths}
    has_train = any("train" in split.lower() for split in splits.values())
    training_patterns = {place for name in names.values() for place in _name_patterns(name, TRAIN_WORD)}

    def is_held_out(path: Path, name: str) -> bool:
        if path in splits and has_train:
            return "train" not in splits[path].lower()
        if path not in documents:
            return bool(HELD_OUT.search(name))
        # A document may be about tests, so it also needs a counterpart with "train" in the same place.
        return bool(ONLY_A_SPLIT.fullmatch(name) or _name_patterns(name, HELD_OUT_WORD) & training_patterns)

    return {path for path, name in names.items() if is_held_out(path, name)}


def _name_patterns(name: str, word: re.Pattern[str]) -> set[str]:
    """The path up to each part that has the word, with * for it. wiki.valid.txt and wiki.train.txt give the same."""
    parts = name.split("/")
    return {
        "/".join([*parts[:index], re.sub("[0-9]+", "", word.sub("*", part))])
        for index, part in enumerate(parts)
        if word.search(part) and not PROSE.search(part)
    }


def _declared_splits(folder: Path) -> dict[Path, str]:
    """Read each file's split from the YAML at the top of a data set's README.md."""
    try:
        head = re.match(r"\s*---\n(.*?)\n---", (folder / "README.md").read_text("utf-8-sig"), re.DOTALL)
        card: Any = yaml.safe_load(head[1]) if head else None
    except (OSError, ValueError, yaml.YAMLError, RecursionError):
        return {}
    configs = card["configs"] if fits_schema(card, DatasetCard) else []
    splits: dict[Path, str] = {}
    for config in configs:
        if not fits_schema(config, CardConfig):
            continue
        for one in config["data_files"]:
            patterns = [one["path"]] if isinstance(one["path"], str) else one["path"]
            for pattern in patterns:
                if pattern and not pattern.startswith("/"):
                    # In pathlib a final ** matches only folders.
                    matches = folder.glob(f"{pattern}/*" if pattern.endswith("**") else pattern)
                    splits |= dict.fromkeys(matches, one["split"])
    return splits
