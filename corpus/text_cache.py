"""Raw text in trainset_path or validset_path: tokenized once, into a cache known by its contents and tokenizer."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

from corpus.inputs import Input, find_inputs
from corpus.shards import MANIFEST, open_shards
from corpus.stream import TokenStream
from corpus.tokenizers import load_vocabulary
from support import files
from support.messages import UserError, notice
from support.moved import ROOT


def cache_folder() -> Path:
    shared = files.user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kilnlm"
    return files.user_path(os.environ.get("KILNLM_CACHE") or shared) / "tokens"


def open_text(name: str, tokenizer: str) -> TokenStream:
    """Of many jobs that start together, one does the work and the others wait for it."""
    inputs, vocabulary, root = find_inputs([name]), load_vocabulary(tokenizer), cache_folder()
    try:
        (root / "inputs").mkdir(parents=True, exist_ok=True)
        folder = root / _digest([_contents(inputs, root / "inputs"), vocabulary.identity, vocabulary.start_id])
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot use the token cache ({error}): set KILNLM_CACHE to another folder") from None
    if not (folder / "train" / MANIFEST).exists():
        with files.lock(folder, wait=True):
            if not (folder / "train" / MANIFEST).exists():
                _tokenize(name, inputs, tokenizer, folder)
    try:
        stream = open_shards(folder / "train")
    except UserError as error:
        raise UserError(f"the cached tokens of {name} are damaged: delete {folder} ({error})") from None
    stream.name, stream.vocabulary, stream.made_from = name, vocabulary, [Path(source.name) for source in inputs]
    return stream


def _tokenize(name: str, inputs: list[Input], tokenizer: str, folder: Path) -> None:
    """In a process of its own: prepare forks its workers, which is unsafe in one that has started CUDA or gloo."""
    notice(f"tokenizing {name} with {tokenizer}, once, into {folder}")
    stamps, work = _stamps(inputs), folder / "work"
    options = [f"--out={work}", f"--tokenizer={tokenizer}", "--valid_fraction=0", "--", name]
    env = {key: value for key, value in os.environ.items() if key != "RANK"}  # Whichever rank this is, it may speak.
    if subprocess.run([sys.executable, ROOT, "prepare", *options], stdout=subprocess.DEVNULL, env=env).returncode:
        raise UserError(f"{name} could not be tokenized. `kilnlm prepare` has options for other fields and bad records")
    if _stamps(inputs) == stamps:
        files.rename(work / "train", folder / "train")
    shutil.rmtree(work)
    if not (folder / "train").exists():
        raise UserError(f"{name} changed while it was tokenized: run this again")


def _contents(inputs: list[Input], known: Path) -> str:
    """Files are read again only if their place, size or times have changed."""
    memo = known / _digest(_stamps(inputs))
    with files.lock(known, wait=True):
        if not memo.exists():
            parts = [(s.kind, s.compression, s.name if s.kind == "hub" else files.sha256(Path(s.name))) for s in inputs]
            files.write_text(memo, _digest(parts))
    return memo.read_text()


def _stamps(inputs: list[Input]) -> list[object]:
    found = [source.name if source.kind == "hub" else os.stat(source.name) for source in inputs]
    return [
        one if isinstance(one, str) else (os.path.abspath(source.name), one.st_ino, one.st_size, one.st_ctime_ns)
        for source, one in zip(inputs, found, strict=True)
    ]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
