"""Write a corpus as train and valid shards.

All work happens in DIR/unfinished, where progress.json says how much of it is on disk. The parts
move up to DIR only when they are whole, train last.
"""

import contextlib
import dataclasses
import functools
import hashlib
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
from tqdm import tqdm
from typing_extensions import TypedDict

from kilnlm import files
from kilnlm.corpus.prepare.documents import Encoded, encode_blocks
from kilnlm.corpus.prepare.encoding import Cursor, encode_inputs
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.readers import END_OF_TEXT, read_pieces
from kilnlm.corpus.shards import FORMAT_VERSION, MANIFEST, UNFINISHED, Counts, ShardWriter, open_shards, read_manifest
from kilnlm.files import Lease, fits_schema
from kilnlm.messages import UserError, first_line, notice
from kilnlm.tokenization import load_tokenizer
from kilnlm.vocabulary import StoredVocabulary, Tokenizer, Vocabulary

PROGRESS = "progress.json"
SAVE_SECONDS = 2
MIN_HELD_OUT_DOCUMENTS = 4
NOTHING, BY_CONTENT, TAIL = "nothing", "documents, by content", "the tail"


class StoredProgress(TypedDict):
    identity: dict
    state: dict


@dataclass(frozen=True)
class Recipe:
    """The options that decide the output."""

    tokenizer: str
    text_field: str = "text"
    valid_fraction: float = 0.01
    max_tokens: int | None = None


@dataclass
class State:
    """What progress.json records. The ShardWriters update `train` and `valid` in place."""

    held_out: str
    cursor: Cursor = field(default_factory=Cursor)
    train: Counts = field(default_factory=Counts)
    valid: Counts = field(default_factory=Counts)
    n_documents: int = 0
    n_skipped: int = 0

    @property
    def n_tokens(self) -> int:
        return self.train.n_tokens + self.valid.n_tokens


def prepare(inputs: list[Input], recipe: Recipe, out: Path, workers: int = 1, skip_bad: bool = False) -> None:
    """Write out/train and out/valid, unless they were already made from the same inputs and recipe."""
    listing = [(os.path.realpath(s.name) if s.kind != "hub" else s.name, s.size, s.mtime_ns) for s in inputs]
    identity = dataclasses.asdict(recipe) | {
        "tokenizer": load_tokenizer(recipe.tokenizer).vocabulary.to_json(),
        "inputs": hashlib.sha256(repr(listing).encode()).hexdigest(),
    }
    try:
        lease = Lease(out)
    except OSError as error:
        raise UserError(f"cannot write to {out} ({error.strerror}): choose another --out") from None
    work = out / UNFINISHED
    # Progress is counted in blocks, and the marker decides where those of a text file end.
    of_work = identity | ({"marker": END_OF_TEXT} if any(source.kind == "text" for source in inputs) else {})
    with lease:
        if not _is_prepared(out, identity):
            state = _restore(work, of_work) or State(choose_split(inputs, recipe, skip_bad))
            if not (work / "train" / MANIFEST).exists():
                _write(inputs, recipe, work, of_work, state, workers, skip_bad)
            lease.require()
            for part in ("valid", "train"):
                if (work / part / MANIFEST).exists():
                    files.rename(work / part, out / part)
        if (work / PROGRESS).exists():
            shutil.rmtree(work)


def _is_prepared(out: Path, identity: dict[str, object]) -> bool:
    """Whether the output is already there. Any other output is refused and kept, since a job may be reading it."""
    for part in (out / "train", out / "valid"):
        if not part.exists() or (part.is_dir() and not os.listdir(part)):
            continue
        if not (part / MANIFEST).exists():
            raise UserError(f"{part} exists and was not written by prepare: choose another --out")
        made_from = read_manifest(part).get("made_from", {})
        differing = _differing(made_from, identity)
        if differing:
            raise UserError(
                f"{part} was prepared with other {', '.join(differing)}: delete it, or choose another --out"
            )
        open_shards(part)
    done = (out / "train" / MANIFEST).exists()
    if done and read_manifest(out / "train")["made_from"]["held_out"] != NOTHING and not (out / "valid").exists():
        raise UserError(f"{out} has lost its valid part: delete {out / 'train'}, or choose another --out")
    if done:
        notice(f"{out} is already prepared from these inputs")
    return done


def _differing(recorded: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """Name the inputs and options that have changed. A tokenizer that has only moved counts as unchanged."""
    names = [name for name in identity if recorded.get(name) != identity[name]]
    if "tokenizer" in names and fits_schema(recorded.get("tokenizer"), StoredVocabulary):
        then, now = Vocabulary(**recorded["tokenizer"]), Vocabulary(**identity["tokenizer"])
        if then.matches(now) and then.start_id == now.start_id:
            names.remove("tokenizer")
    return names


def _restore(work: Path, identity: dict[str, object]) -> State | None:
    """Read the saved progress. Work on other inputs or options is deleted."""
    if not (work / PROGRESS).exists():
        if work.exists() and set(os.listdir(work)) - {f".{PROGRESS}.partial"}:
            raise UserError(f"{work} exists and was not written by prepare: choose another --out")
        return None
    try:
        saved = files.read_json(work / PROGRESS, FORMAT_VERSION, StoredProgress)
        state = pydantic.TypeAdapter(State).validate_python(saved["state"])
        if dataclasses.asdict(state) != saved["state"]:  # A missing count must not become its default of 0.
            raise ValueError(f"{PROGRESS} has the wrong fields")
    except ValueError as error:
        raise UserError(f"{work} is damaged ({first_line(error)}): delete it, and prepare starts again") from None
    if _differing(saved["identity"], identity):
        notice(f"note: starting again, since {work} is of other inputs or options")
        for part in ("train", "valid"):
            shutil.rmtree(work / part, ignore_errors=True)
        (work / PROGRESS).unlink()
        return None
    return state


def _write(
    inputs: list[Input], recipe: Recipe, work: Path, identity: dict, state: State, workers: int, skip_bad: bool
) -> None:
    """Fill the work folder with complete train and valid parts, continuing from `state`."""
    tokenizer = load_tokenizer(recipe.tokenizer)
    if state.train.n_tokens:
        notice(f"continuing after {state.n_tokens:,} tokens")
    work.mkdir(exist_ok=True)
    _save_progress(work, identity, state)
    train = ShardWriter(work / "train", tokenizer.vocabulary, state.train)
    valid = ShardWriter(work / "valid", tokenizer.vocabulary, state.valid)

    encode = functools.partial(
        encode_blocks, vocabulary=tokenizer.vocabulary, field=recipe.text_field, skip_bad=skip_bad
    )
    batches = encode_inputs(inputs, recipe.text_field, state.cursor, encode, workers)
    held_out_below = recipe.valid_fraction if state.held_out == BY_CONTENT else 0
    total_bytes, last_save = sum(source.size for source in inputs), time.monotonic()
    bar = tqdm(total=total_bytes or None, initial=state.cursor.n_bytes, unit="B", unit_scale=True, disable=None)
    with contextlib.closing(batches), bar:
        for batch, cursor in batches:
            if recipe.max_tokens and state.n_tokens + len(batch.ids) >= recipe.max_tokens:
                batch = _first_tokens(batch, recipe.max_tokens - state.n_tokens, tokenizer)
                cursor = Cursor(len(inputs))
            is_held_out = batch.shares < held_out_below
            _append_pieces(train, batch, ~is_held_out)
            _append_pieces(valid, batch, is_held_out)
            state.cursor = cursor
            state.n_documents += batch.n_documents
            state.n_skipped += batch.n_skipped
            if cursor.input == len(inputs):
                break
            bar.set_postfix_str(f"{state.n_tokens:,} tokens", refresh=False)
            bar.update(max(cursor.n_bytes - bar.n, 0))
            if time.monotonic() - last_save > SAVE_SECONDS:
                _save_progress(work, identity, state, train, valid)
                last_save = time.monotonic()
        bar.update(total_bytes - bar.n)

    if recipe.valid_fraction and not state.valid.n_tokens:
        state.held_out = TAIL
        _copy_tail(train, valid, recipe.valid_fraction, tokenizer)
    if not state.train.n_tokens:
        raise UserError("the inputs give no tokens to train on")
    _save_progress(work, identity, state, train, valid)
    train.truncate()
    made_from = identity | {"held_out": state.held_out, "n_documents": state.n_documents, "n_skipped": state.n_skipped}
    if recipe.valid_fraction:
        valid.finish(made_from)
    train.finish(made_from)


def _append_pieces(writer: ShardWriter, batch: Encoded, chosen: np.ndarray) -> None:
    """Write the pieces of a batch for which `chosen` is true."""
    writer.append(batch.ids[np.repeat(chosen, batch.n_tokens)], int(batch.n_bytes[chosen].sum()))


def _save_progress(work: Path, identity: dict[str, object], state: State, *writers: ShardWriter) -> None:
    """The tokens reach the disk first, so that the record never counts more than is there."""
    for writer in writers:
        writer.sync()
    content = {"format_version": FORMAT_VERSION, "identity": identity, "state": dataclasses.asdict(state)}
    files.write_json(work / PROGRESS, content)


def choose_split(inputs: list[Input], recipe: Recipe, skip_bad: bool) -> str:
    """Hold out whole documents if there are enough of them, and otherwise the tail. Reads only as far as it must."""
    if not recipe.valid_fraction:
        return NOTHING
    n_documents, sides = 0, set()
    for source in inputs:
        for piece in read_pieces(source, recipe.text_field, skip_bad):
            n_documents += 1
            sides.add(piece.share < recipe.valid_fraction)
            if len(sides) == 2 and n_documents * recipe.valid_fraction >= MIN_HELD_OUT_DOCUMENTS:
                return BY_CONTENT
            if not piece.last:  # A file with so long a document most likely has no other.
                break
    return TAIL


def _first_tokens(batch: Encoded, count: int, tokenizer: Tokenizer) -> Encoded:
    """Cut a batch down to its first `count` tokens."""
    ends = batch.n_tokens.cumsum()
    kept = int(np.searchsorted(ends, count)) + 1
    n_tokens, n_bytes = batch.n_tokens[:kept].copy(), batch.n_bytes[:kept].copy()
    excess = int(ends[kept - 1]) - count
    if excess:
        n_tokens[-1] -= excess
        n_bytes[-1] = tokenizer.count_bytes(batch.ids[count - n_tokens[-1] : count])
    ids, eot_id = batch.ids[:count], tokenizer.vocabulary.eot_id
    n_documents = int((ids[:-1] == eot_id).sum()) + 1  # The last one counts even if it is cut short.
    return Encoded(ids, n_tokens, n_bytes, batch.shares[:kept], n_documents, batch.n_skipped)


def tail_start(n_tokens: int, fraction: float) -> int:
    """Where the held-out tail starts. It has at least two tokens, so that one can be scored."""
    return max(n_tokens - max(round(n_tokens * fraction), 2), 0)


def _copy_tail(train: ShardWriter, valid: ShardWriter, fraction: float, tokenizer: Tokenizer) -> None:
    """Move the tail from train to valid. It also stays in the train files until the progress has been saved."""
    stream = train.stream()
    for start in range(tail_start(stream.n_tokens, fraction), stream.n_tokens, 1 << 16):
        ids = stream.read(start, start + (1 << 16))
        valid.append(ids, tokenizer.count_bytes(ids))
    train.counts.n_tokens -= valid.counts.n_tokens
    train.counts.n_bytes -= valid.counts.n_bytes
