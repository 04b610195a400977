"""From the files, folders, globs and names on prepare's command line to an ordered list of inputs."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kilnlm.corpus.paths import COMPRESSIONS, HUB_PREFIX, KINDS, dataset_files, is_hub_name, text_kind, text_suffix
from kilnlm.corpus.prepare.splits import held_out_files
from kilnlm.corpus.shards import TRAINED_ON, UNFINISHED
from kilnlm.files import stamp
from kilnlm.messages import UserError, notice

TABLES = (".csv", ".tsv")


@dataclass(frozen=True)
class Input:
    name: str
    kind: str  # one of KINDS' values, or "hub"
    compression: str | None = None
    size: int = 0
    mtime_ns: int = 0

    def stamp(self) -> object:
        """It changes whenever the file does. A data set on the hub has only its name."""
        return self.name if self.kind == "hub" else [self.kind, self.compression, *stamp(self.name)]


def find_inputs(arguments: list[str]) -> list[Input]:
    """List the inputs in the order given, sorted by name within a folder or glob. A file named twice counts once."""
    found: dict[str, Input] = {}
    for argument in arguments:
        name = os.path.expanduser(argument)
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not matches and not is_hub_name(name):
            raise UserError(f"{argument}: no such file or folder")
        if not matches:
            found[name] = Input(name.removeprefix(HUB_PREFIX), "hub")
        for match in map(Path, matches):
            for path in _files_in(match) if match.is_dir() else [match]:
                found.setdefault(str(path.resolve()), _file(path))
    return list(found.values())


def _files_in(folder: Path) -> list[Path]:
    """The files of a folder that hold training text. The user is told about the rest."""
    if (folder / "dataset_dict.json").exists():
        if not (folder / "train").is_dir():
            raise UserError(f"{folder} has no train split: name the folder of the split that you want")
        notice(f"note: reading only the train split of {folder}")
        folder /= "train"
    if dataset_files(folder):
        return dataset_files(folder)

    paths = set(_walk(folder))
    taken = {path for path in paths if text_kind(path)}
    if any(text_kind(path) != "text" for path in taken):
        # Beside files of records, a README or a licence describes the data set and is not part of it.
        taken = {path for path in taken if not path.name.lower().startswith(("readme", "licen"))}
    if not taken:
        raise UserError(f"{folder} has no file ending in {', '.join(KINDS)}: name other text files with a glob")
    left = paths - taken
    if left:
        notice(f"note: leaving out {len(left)} file(s) of {folder}, such as {min(left).name}; a glob would take them")

    documents = {path for path in taken if text_kind(path) == "text"}
    held_out = held_out_files(folder, taken, documents)
    if held_out == taken:
        raise UserError(f"{folder} has only held-out files, such as {min(taken).name}: name those you want with a glob")
    if held_out:
        example = min(held_out).relative_to(folder)
        notice(
            f"note: leaving out {len(held_out)} held-out file(s) of {folder}, such as {example}; a glob would take them"
        )
    return sorted(taken - held_out)


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder, except hidden ones and prepare's own output, which may be inside an input."""
    for parent, children, names in os.walk(folder, onerror=_refuse, followlinks=True):
        here = Path(parent).resolve()
        # A link back to an enclosing folder would be followed for ever.
        children[:] = [n for n in children if not n.startswith(".") and not here.is_relative_to((here / n).resolve())]
        is_output = "shard_000000.bin" in names or TRAINED_ON in names
        is_unfinished_output = here.name == UNFINISHED and "progress.json" in names
        if not is_output and not is_unfinished_output:
            yield from (Path(parent, name) for name in names if not name.startswith("."))


def _refuse(error: OSError) -> None:
    raise UserError(f"cannot read {error.filename}: {error.strerror}")


def _file(path: Path) -> Input:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file; prepare may read an input twice, so a pipe won't do")
    if text_suffix(path) in TABLES:
        raise UserError(f"{path} is a table, and would be read as one text: save it as JSONL or Parquet")
    stat = path.stat()
    return Input(
        str(path), text_kind(path) or "text", COMPRESSIONS.get(path.suffix.lower()), stat.st_size, stat.st_mtime_ns
    )
