"""Raw text in trainset_path or validset_path is prepared into the cache, under a checksum of its contents."""

import contextlib
import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from kilnlm import files
from kilnlm.corpus.cache import cached, remembered
from kilnlm.corpus.prepare.encoding import end_with_parent
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.preparation import Recipe, prepare
from kilnlm.corpus.prepare.readers import read_pieces
from kilnlm.corpus.shards import open_shards
from kilnlm.corpus.stream import TokenStream
from kilnlm.isolation import Child, usable_cores
from kilnlm.messages import UserError, notice
from kilnlm.tokenization import load_vocabulary

ATTEMPTS = 3
OPENING_CHARS = 256


class Changed(Exception):
    """The text or the tokenizer is no longer what its checksum was taken of."""


def open_text(name: str, inputs: list[Input], tokenizer: str, held_out: Sequence[Input] = ()) -> TokenStream:
    """Return the tokens of the inputs, leaving out any file that has the same text as one in `held_out`."""
    key = ["copies", _stamps(inputs), _stamps(held_out)]
    copies = set(remembered(key, lambda: _copies(inputs, held_out)) if held_out else ())
    kept = [source for index, source in enumerate(inputs) if index not in copies]
    if not kept:
        raise UserError(f"all of {name} is validation text too: name other text, or set validset_path=null")
    for _ in range(ATTEMPTS):
        with contextlib.suppress(Changed):
            folder = _prepared(name, kept, tokenizer)
            break
    else:
        raise UserError(f"{name} keeps changing while it is tokenized: run this again when it is written")
    try:
        stream = open_shards(folder / "train")
    except UserError as error:
        raise UserError(f"the cached tokens of {name} are damaged: delete {folder} ({error})") from None
    stream.name, stream.vocabulary = name, load_vocabulary(tokenizer)
    stream.left_out = [inputs[index].name for index in sorted(copies)]
    return stream


def _prepared(name: str, inputs: list[Input], tokenizer: str) -> Path:
    def contents(source: Input) -> object:
        return source.kind, source.compression, source.name if source.kind == "hub" else files.sha256(Path(source.name))

    def fill(folder: Path) -> None:
        notice(f"tokenizing {name} with {tokenizer}, once, into {folder.parent}")
        # The work of a killed job is continued only if it was on the same files and they have not been touched since.
        out = folder / files.checksum(stamps, [source.name for source in inputs], tokenizer)
        for left in folder.iterdir():
            files.Lease(left, wait=True).close()  # Its process may still be ending.
            if left != out:
                shutil.rmtree(left)
        # prepare forks its workers, which is unsafe in a process that has started CUDA or gloo.
        with contextlib.closing(Child(with_script=False)) as child:
            child.call(_prepare_all, inputs, tokenizer, out)
        if _stamps(inputs) != stamps or load_vocabulary(tokenizer) != vocabulary:
            shutil.rmtree(out)
            raise Changed
        files.rename(out / "train", folder / "train")
        shutil.rmtree(out)

    stamps, vocabulary = _stamps(inputs), load_vocabulary(tokenizer)
    checksum = remembered(["text", stamps], lambda: files.checksum(*map(contents, inputs)))
    return cached(["tokens", checksum, vocabulary.checksum], fill)


def _prepare_all(inputs: list[Input], tokenizer: str, out: Path) -> None:
    end_with_parent()
    try:
        prepare(inputs, Recipe(tokenizer, valid_fraction=0), out, usable_cores())
    except UserError as error:
        raise UserError(f"{error} (`kilnlm prepare` has the options for other fields and bad records)") from None


def _stamps(inputs: Sequence[Input]) -> list[object]:
    return [source.stamp() for source in inputs]


def _copies(inputs: Sequence[Input], held_out: Sequence[Input]) -> list[int]:
    """The indices of the inputs with the text of a held-out one. Only files that start alike are read whole."""
    openings = {_text_checksum(source, OPENING_CHARS) for source in held_out}
    alike = [index for index, source in enumerate(inputs) if _text_checksum(source, OPENING_CHARS) in openings]
    checksums = {_text_checksum(source) for source in held_out} if alike else set()
    return [index for index in alike if _text_checksum(inputs[index]) in checksums]


def _text_checksum(source: Input, n_chars: int = 1 << 62) -> str:
    """It leaves out white space, so that neither a file's format nor its line ends hide a copy."""
    if source.kind == "hub":
        return source.name
    hasher = hashlib.sha256()
    for piece in read_pieces(source, "text", skip_bad=True):
        characters = "".join(piece.text.split())[:n_chars]
        hasher.update(characters.encode())
        n_chars -= len(characters)
        if not n_chars:
            break
    return hasher.hexdigest()
