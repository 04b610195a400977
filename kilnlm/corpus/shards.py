"""kilnlm's own token format: raw little-endian arrays, and a manifest that is written last."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NotRequired

import numpy as np
from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.corpus.stream import Shard, TokenFile, TokenStream
from kilnlm.messages import UserError
from kilnlm.vocabulary import StoredVocabulary, Vocabulary

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
UNFINISHED = "unfinished"  # the folder in which prepare works
TOKENIZER = "tokenizer"  # the folder beside train and valid, if prepare trained a tokenizer
TRAINED_ON = "trained_on.json"  # marks a tokenizer that prepare made
DTYPES: dict[str, np.dtype] = {"uint16": np.dtype("<u2"), "uint32": np.dtype("<u4")}
SHARD_TOKENS = 1 << 28
AGAIN = "copy or prepare the data again"


class StoredShard(TypedDict):
    file: str
    n_tokens: int
    max_id: int
    sha256: str


class ShardManifest(TypedDict):
    tokenizer: StoredVocabulary
    dtype: Literal["uint16", "uint32"]
    n_tokens: int
    n_bytes: int
    shards: list[StoredShard]
    made_from: NotRequired[dict]


@dataclass
class Counts:
    n_tokens: int = 0
    n_bytes: int = 0


class ShardWriter:
    """Appends to a folder of shards. `counts` is its whole state: anything on disk beyond it is cut off."""

    def __init__(self, folder: Path, vocabulary: Vocabulary, counts: Counts, shard_tokens: int = SHARD_TOKENS) -> None:
        self.folder, self.vocabulary, self.counts, self.shard_tokens = folder, vocabulary, counts, shard_tokens
        self.dtype = "uint16" if vocabulary.size <= 1 << 16 else "uint32"
        self._unsynced: set[Path] = set()
        folder.mkdir(parents=True, exist_ok=True)
        self.truncate()

    def append(self, ids: np.ndarray, n_bytes: int) -> None:
        self.counts.n_bytes += n_bytes
        while len(ids):
            index, used = divmod(self.counts.n_tokens, self.shard_tokens)
            part, ids = ids[: self.shard_tokens - used], ids[self.shard_tokens - used :]
            with files.naming(self._path(index)) as path, path.open("ab") as file:
                file.write(part.astype(DTYPES[self.dtype]).tobytes())
            self._unsynced.add(path)
            self.counts.n_tokens += len(part)
            if used + len(part) == self.shard_tokens:  # The shard is complete, and still in the system's cache.
                self.stream(first=index).examine(self.vocabulary.eot_id)

    def truncate(self) -> None:
        """Remove whatever an interrupted writer left on disk beyond `counts`."""
        kept = {path: n_tokens * DTYPES[self.dtype].itemsize for path, n_tokens in self._sizes()}
        for path in set(self.folder.glob("shard_*.bin")) - set(kept):
            path.unlink()
        for path, size in kept.items():
            if not path.exists() or path.stat().st_size < size:
                raise UserError(f"{path} has lost tokens since it was written: delete {self.folder.parent}")
            if path.stat().st_size > size:
                os.truncate(path, size)

    def sync(self) -> None:
        for path in (*self._unsynced, self.folder):
            files.sync(path)
        self._unsynced.clear()

    def stream(self, first: int = 0) -> TokenStream:
        shards = [Shard(TokenFile(path), DTYPES[self.dtype], n_tokens) for path, n_tokens in self._sizes()[first:]]
        return TokenStream(str(self.folder), shards)

    def finish(self, made_from: dict[str, Any]) -> None:
        """Write the manifest, which marks the folder as complete."""
        self.sync()
        stream = self.stream()
        stream.examine(self.vocabulary.eot_id)
        entries = [
            {"file": file.path.name, "n_tokens": found.ids.length, "max_id": found.max_id, "sha256": found.sha256}
            for file, found in ((file, file.contents) for file in stream.files)
        ]
        manifest = {
            "format_version": FORMAT_VERSION,
            "tokenizer": self.vocabulary.to_json(),
            "dtype": self.dtype,
            **dataclasses.asdict(self.counts),
            "max_id": max((file.contents.max_id for file in stream.files), default=0),
            "shards": entries,
            "made_from": made_from,
        }
        files.write_json(self.folder / MANIFEST, manifest)

    def _sizes(self) -> list[tuple[Path, int]]:
        starts = enumerate(range(0, self.counts.n_tokens, self.shard_tokens))
        return [(self._path(index), min(self.shard_tokens, self.counts.n_tokens - start)) for index, start in starts]

    def _path(self, index: int) -> Path:
        return self.folder / f"shard_{index:06d}.bin"


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        return files.read_json(folder / MANIFEST, FORMAT_VERSION, ShardManifest)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {folder / MANIFEST} ({error}): prepare the data again") from None


def open_shards(folder: Path) -> TokenStream:
    """Open a folder of shards, and check its files against the manifest."""
    manifest = read_manifest(folder)
    dtype = DTYPES[manifest["dtype"]]
    shards = []
    for entry in manifest["shards"]:
        path, expected = folder / entry["file"], entry["n_tokens"] * dtype.itemsize
        if not path.exists():
            raise UserError(f"{path} is missing: {AGAIN}")
        if path.stat().st_size != expected:
            raise UserError(f"{path} has {path.stat().st_size:,} bytes, but its manifest says {expected:,}: {AGAIN}")
        shards.append(Shard(TokenFile(path), dtype, entry["n_tokens"], sha256=entry["sha256"]))
    try:
        vocabulary = Vocabulary(**manifest["tokenizer"])
    except TypeError as error:
        raise UserError(f"{folder / MANIFEST} is damaged ({error!r}): prepare the data again") from None
    trained = folder.resolve().parent / TOKENIZER
    if Path(vocabulary.name).name == TOKENIZER and (trained / TRAINED_ON).exists():
        vocabulary = dataclasses.replace(vocabulary, name=str(trained))  # It may have moved with the shards.
    stream = TokenStream(str(folder), shards, vocabulary, manifest["n_bytes"])
    stream.made_from = manifest.get("made_from")
    if stream.n_tokens != manifest["n_tokens"]:
        raise UserError(f"{folder / MANIFEST} is damaged (its shards don't add up): prepare the data again")
    stream.examine(vocabulary.eot_id)
    for shard in stream.shards:
        if shard.file.contents.sha256 != shard.sha256:
            raise UserError(f"{shard.file.path} doesn't match its checksum: {AGAIN}")
    return stream
