"""Raw text in trainset_path or validset_path: tokenized once, into a cache known by its contents and tokenizer."""

import dataclasses
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.corpus.overlap import text_copies
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.shards import MANIFEST, open_shards
from kilnlm.corpus.stream import TokenStream
from kilnlm.corpus.tokenizers import Vocabulary, load_vocabulary
from kilnlm.files import IN_CHECKOUT, ROOT
from kilnlm.locks import Lock
from kilnlm.messages import UserError, notice

ATTEMPTS = 3


def cache_folder() -> Path:
    shared = files.user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "kilnlm"
    return files.user_path(os.environ.get("KILNLM_CACHE") or shared) / "tokens"


def open_text(name: str, inputs: list[Input], tokenizer: str, held_out: Sequence[Input] = ()) -> TokenStream:
    """The tokens of those inputs that don't have the text of one of `held_out`."""
    for _ in range(ATTEMPTS):
        stamps, vocabulary = _stamps(inputs), load_vocabulary(tokenizer)
        copies = set(_copies(inputs, held_out))
        kept = [source for index, source in enumerate(inputs) if index not in copies]
        if not kept:
            raise UserError(f"all of {name} is validation text too: name other text, or set validset_path=null")
        folder = _entry(kept, vocabulary)
        if not (folder / "train" / MANIFEST).exists():
            # Of many jobs that start together, one does the work and the others wait for it.
            with Lock(folder, wait=True):
                if not (folder / "train" / MANIFEST).exists():
                    work = _tokenize(name, kept, tokenizer, folder)
                    # The entry's name is a checksum from before the wait, so it holds only if nothing has changed.
                    if _stamps(inputs) == stamps and load_vocabulary(tokenizer) == vocabulary:
                        files.rename(work / "train", folder / "train")
                    shutil.rmtree(work)
        if _stamps(inputs) == stamps and (folder / "train").exists():
            break
    else:
        raise UserError(f"{name} keeps changing while it is tokenized: run this again when it is written")
    try:
        stream = open_shards(folder / "train")
    except UserError as error:
        raise UserError(f"the cached tokens of {name} are damaged: delete {folder} ({error})") from None
    stream.name, stream.vocabulary = name, vocabulary
    stream.left_out = [inputs[index].name for index in sorted(copies)]
    return stream


def _copies(inputs: list[Input], held_out: Sequence[Input]) -> list[int]:
    if not held_out:
        return []
    return _remembered(["copies", _stamps(inputs), _stamps(held_out)], lambda: text_copies(inputs, held_out))


def _entry(inputs: list[Input], vocabulary: Vocabulary) -> Path:
    def checksum() -> str:
        return _digest(
            [
                (one.kind, one.compression, one.name if one.kind == "hub" else files.sha256(Path(one.name)))
                for one in inputs
            ]
        )

    folder = cache_folder() / _digest([_remembered(["contents", _stamps(inputs)], checksum), vocabulary.checksum])
    folder.mkdir(exist_ok=True)
    return folder


def _remembered(stamps: object, compute: Callable[[], Any]) -> Any:
    """Files are read again only if their place, size or times have changed."""
    known = cache_folder() / "inputs"
    memo = known / _digest(stamps)
    if not memo.exists():
        try:
            known.mkdir(parents=True, exist_ok=True)
            lock = Lock(known, wait=True)
        except OSError as error:
            raise UserError(f"cannot use the token cache ({error}): set KILNLM_CACHE to another folder") from None
        with lock:
            if not memo.exists():
                files.write_text(memo, json.dumps(compute()))
    return json.loads(memo.read_text())


def _tokenize(name: str, inputs: list[Input], tokenizer: str, folder: Path) -> Path:
    """In a process of its own: prepare forks its workers, which is unsafe in one that has started CUDA or gloo."""
    notice(f"tokenizing {name} with {tokenizer}, once, into {folder}")
    # What a killed start left is continued only if it is of these very files, untouched since.
    work = folder / f"work_{_digest([_stamps(inputs), tokenizer])}"
    for left in folder.glob("work*"):
        Lock(left, wait=True).close()  # Its worker may still be ending.
        if left != work:
            shutil.rmtree(left)

    job = {"inputs": [dataclasses.asdict(source) for source in inputs], "tokenizer": tokenizer, "out": str(work)}
    env = {key: value for key, value in os.environ.items() if key != "RANK"}  # Whichever rank this is, it may speak.
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path] if IN_CHECKOUT else sys.path)
    command = [sys.executable, "-P", "-m", "kilnlm.corpus.prepare.cache_worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=env, text=True) as worker:
        print(json.dumps(job), file=worker.stdin, flush=True)
        failed = worker.wait()
    if failed:
        raise UserError(f"{name} could not be tokenized. `kilnlm prepare` has options for other fields and bad records")
    return work


def _stamps(inputs: Sequence[Input]) -> list[object]:
    found = [source.name if source.kind == "hub" else os.stat(source.name) for source in inputs]
    return [
        one if isinstance(one, str) else (os.path.abspath(source.name), one.st_ino, one.st_size, one.st_ctime_ns)
        for source, one in zip(inputs, found, strict=True)
    ]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
