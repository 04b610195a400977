"""kilnlm's own token format: raw little-endian arrays, and a manifest that is written last."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NotRequired

import numpy as np
from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.corpus.stream import VERIFY_BYTES, Shard, TokenStream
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

    def truncate(self) -> None:
        """Remove whatever an interrupted writer left on disk beyond `counts`."""
        kept = {shard.path: shard.n_tokens * shard.dtype.itemsize for shard in self.shards()}
        for path in set(self.folder.glob("shard_*.bin")) - set(kept):
            path.unlink()
        for path, size in kept.items():
            if not path.exists() or path.stat().st_size < size:
                raise UserError(f"{path} has lost tokens since it was written: delete {self.folder.parent}")
            with path.open("r+b") as file:
                file.truncate(size)

    def sync(self) -> None:
        for path in (*self._unsynced, self.folder):
            files.sync(path)
        self._unsynced.clear()

    def shards(self) -> list[Shard]:
        starts = range(0, self.counts.n_tokens, self.shard_tokens)
        sizes = (min(self.shard_tokens, self.counts.n_tokens - start) for start in starts)
        return [Shard(self._path(index), DTYPES[self.dtype], size) for index, size in enumerate(sizes)]

    def finish(self, made_from: dict[str, Any]) -> None:
        """Write the manifest, which marks the folder as complete."""
        self.sync()
        with ThreadPoolExecutor() as pool:
            entries = list(pool.map(_describe, self.shards()))
        manifest = {
            "format_version": FORMAT_VERSION,
            "tokenizer": self.vocabulary.to_json(),
            "dtype": self.dtype,
            **dataclasses.asdict(self.counts),
            "max_id": max((entry["max_id"] for entry in entries), default=0),
            "shards": entries,
            "made_from": made_from,
        }
        files.write_json(self.folder / MANIFEST, manifest)

    def _path(self, index: int) -> Path:
        return self.folder / f"shard_{index:06d}.bin"


def _describe(shard: Shard) -> dict[str, Any]:
    with shard.path.open("rb") as file:
        max_id = max(int(np.frombuffer(block, shard.dtype).max()) for block in iter(lambda: file.read(1 << 20), b""))
    return {"file": shard.path.name, "n_tokens": shard.n_tokens, "max_id": max_id, "sha256": files.sha256(shard.path)}


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        return files.read_json(folder / MANIFEST, FORMAT_VERSION, ShardManifest)
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {folder / MANIFEST} ({error}): prepare the data again") from None


def open_shards(folder: Path) -> TokenStream:
    """Open a folder of shards, and check its files against the manifest."""
    manifest = read_manifest(folder)
    dtype = DTYPES[manifest["dtype"]]
    shards = [
        Shard(folder / entry["file"], dtype, entry["n_tokens"], sha256=entry["sha256"], max_id=entry["max_id"])
        for entry in manifest["shards"]
    ]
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
    for shard in shards:
        if not shard.path.exists():
            raise UserError(f"{shard.path} is missing: {AGAIN}")
        size, expected = shard.path.stat().st_size, shard.n_tokens * dtype.itemsize
        if size != expected:
            raise UserError(f"{shard.path} has {size:,} bytes, but its manifest says {expected:,}: {AGAIN}")
        if stream.size_on_disk <= VERIFY_BYTES and files.sha256(shard.path) != shard.sha256:
            raise UserError(f"{shard.path} doesn't match its checksum: {AGAIN}")
    return stream
