"""From the files, folders, globs and names on prepare's command line to an ordered list of inputs."""

import glob
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from kilnlm.corpus.prepare.splits import held_out_files
from kilnlm.corpus.shards import TRAINED_ON, UNFINISHED
from kilnlm.messages import UserError, notice

KINDS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
TABLES = (".csv", ".tsv")
HUB_PREFIX = "hf:"


@dataclass(frozen=True)
class Input:
    name: str
    kind: str  # one of KINDS' values, or "hub"
    compression: str | None = None
    size: int = 0
    mtime_ns: int = 0


def find_inputs(arguments: list[str], as_in_format_2: bool = False) -> list[Input]:
    """In the order given, and by name within a folder or a glob. A file that is named twice counts once."""
    found: dict[str, Input] = {}
    for argument in arguments:
        name = os.path.expanduser(argument)
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not matches and not is_hub_name(name):
            raise UserError(f"{argument}: no such file or folder")
        if not matches:
            found[name] = Input(name.removeprefix(HUB_PREFIX), "hub")
        for match in map(Path, matches):
            for path in _files_in(match, as_in_format_2) if match.is_dir() else [match]:
                found.setdefault(str(path.resolve()), _file(path))
    return list(found.values())


def dataset_files(folder: Path) -> list[Path]:
    """The Arrow files of a folder that `datasets` wrote with save_to_disk, in their order; else none."""
    try:
        return [folder / entry["filename"] for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []


def is_hub_name(name: str) -> bool:
    """owner/name or owner/name:config, unless it looks more like a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?", name)
    return name.startswith(HUB_PREFIX) or bool(shaped and not Path(name).parent.exists() and not _kind(Path(name)))


def _files_in(folder: Path, as_in_format_2: bool) -> list[Path]:
    if (folder / "dataset_dict.json").exists():
        if not (folder / "train").is_dir():
            raise UserError(f"{folder} has no train split: name the folder of the split that you want")
        notice(f"note: reading only the train split of {folder}")
        folder /= "train"
    if saved := dataset_files(folder):
        return saved

    paths = []
    for parent, children, names in os.walk(folder, onerror=_refuse, followlinks=True):
        here = Path(parent).resolve()
        children[:] = [n for n in children if not n.startswith(".") and not here.is_relative_to((here / n).resolve())]
        ours = {"shard_000000.bin", TRAINED_ON} & set(names) or (here.name == UNFINISHED and "progress.json" in names)
        if not ours:  # --out may lie inside an input.
            paths += [Path(parent, name) for name in names if not name.startswith(".")]
    records = any(_kind(path) not in (None, "text") for path in paths)
    # Beside record files, a README or a licence describes the data set and is no part of it.
    taken = {p for p in paths if _kind(p) and not (records and p.name.lower().startswith(("readme", "licen")))}
    if not taken:
        raise UserError(f"{folder} has no file ending in {', '.join(KINDS)}: name other text files with a glob")
    if left := sorted(set(paths) - taken):
        notice(f"note: leaving out {len(left)} file(s) of {folder}, such as {left[0].name}; a glob would take them")
    documents = set() if as_in_format_2 else {path for path in taken if _kind(path) == "text"}
    if (held_out := held_out_files(folder, taken, documents)) == taken:
        raise UserError(f"{folder} has only held-out files, such as {min(taken).name}: name those you want with a glob")
    if held_out:
        example = min(held_out).relative_to(folder)
        notice(
            f"note: leaving out {len(held_out)} held-out file(s) of {folder}, such as {example}; a glob would take them"
        )
    return sorted(taken - held_out)


def _refuse(error: OSError) -> None:
    raise UserError(f"cannot read {error.filename}: {error.strerror}")


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _kind(path: Path) -> str | None:
    return KINDS.get(_suffix(path))


def _file(path: Path) -> Input:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file; prepare may read an input twice, so a pipe won't do")
    if _suffix(path) in TABLES:
        raise UserError(f"{path} is a table, and would be read as one text: save it as JSONL or Parquet")
    stat = path.stat()
    return Input(
        str(path), _kind(path) or "text", COMPRESSIONS.get(path.suffix.lower()), stat.st_size, stat.st_mtime_ns
    )
