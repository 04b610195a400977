"""Tokenize raw text in trainset_path or validset_path once, into a cache keyed by its contents and tokenizer."""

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
from kilnlm.corpus.prepare.inputs import Input
from kilnlm.corpus.prepare.text_copies import text_copies
from kilnlm.corpus.shards import MANIFEST, open_shards
from kilnlm.corpus.stream import TokenStream
from kilnlm.files import IN_CHECKOUT, ROOT, Lease
from kilnlm.messages import UserError, notice
from kilnlm.tokenization import load_vocabulary
from kilnlm.vocabulary import Vocabulary

ATTEMPTS = 3


def cache_folder() -> Path:
    return files.cache_folder() / "tokens"


def open_text(name: str, inputs: list[Input], tokenizer: str, held_out: Sequence[Input] = ()) -> TokenStream:
    """Return the tokens of the inputs, leaving out any file that has the same text as one in `held_out`."""
    for _ in range(ATTEMPTS):
        stamps, vocabulary = _stamps(inputs), load_vocabulary(tokenizer)
        key = ["copies", stamps, _stamps(held_out)]
        copies = set(_remembered(key, lambda: text_copies(inputs, held_out))) if held_out else set()
        kept = [source for index, source in enumerate(inputs) if index not in copies]
        if not kept:
            raise UserError(f"all of {name} is validation text too: name other text, or set validset_path=null")
        folder = _cache_entry(kept, vocabulary)
        manifest = folder / "train" / MANIFEST
        if not manifest.exists():
            # If several jobs start together, one does the work and the others wait for it.
            with Lease(folder, wait=True):
                if not manifest.exists():
                    work = _tokenize(name, kept, tokenizer, folder)
                    # The folder is named after a checksum from before the wait, which is wrong if anything has changed.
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


def _cache_entry(inputs: list[Input], vocabulary: Vocabulary) -> Path:
    """The cache folder for these contents and this tokenizer."""

    def contents(source: Input) -> object:
        return source.kind, source.compression, source.name if source.kind == "hub" else files.sha256(Path(source.name))

    checksum = _remembered(["contents", _stamps(inputs)], lambda: _checksum(list(map(contents, inputs))))
    folder = cache_folder() / _checksum([checksum, vocabulary.checksum])
    folder.mkdir(exist_ok=True)
    return folder


def _remembered(stamps: object, compute: Callable[[], Any]) -> Any:
    """Cache a result on disk under the files' stamps, so that unchanged files are not read again."""
    known = cache_folder() / "inputs"
    memo = known / _checksum(stamps)
    if not memo.exists():
        try:
            lock = Lease(known, wait=True)
        except OSError as error:
            raise UserError(f"cannot use the token cache ({error}): set KILNLM_CACHE to another folder") from None
        with lock:
            if not memo.exists():
                files.write_text(memo, json.dumps(compute()))
    return json.loads(memo.read_text())


def _tokenize(name: str, inputs: list[Input], tokenizer: str, folder: Path) -> Path:
    """Run prepare in a new process. It forks workers, which is unsafe in a process that has started CUDA or gloo."""
    notice(f"tokenizing {name} with {tokenizer}, once, into {folder}")
    # The work of a killed job is continued only if it was on the same files and they have not been touched since.
    work = folder / f"work_{_checksum([_stamps(inputs), tokenizer])}"
    for left in folder.glob("work*"):
        Lease(left, wait=True).close()  # Its worker may still be ending.
        if left != work:
            shutil.rmtree(left)

    job = {"inputs": [dataclasses.asdict(source) for source in inputs], "tokenizer": tokenizer, "out": str(work)}
    env = {key: value for key, value in os.environ.items() if key != "RANK"}  # Only rank 0 would print errors.
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path] if IN_CHECKOUT else sys.path)
    command = [sys.executable, "-P", "-m", "kilnlm.corpus.prepare.cache_worker"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=env, text=True) as worker:
        print(json.dumps(job), file=worker.stdin, flush=True)
        failed = worker.wait()
    if failed:
        raise UserError(f"{name} could not be tokenized. `kilnlm prepare` has options for other fields and bad records")
    return work


def _stamps(inputs: Sequence[Input]) -> list[object]:
    """For each input, a value that changes whenever the file does. A data set on the hub has only its name."""
    stamps: list[object] = []
    for source in inputs:
        if source.kind == "hub":
            stamps.append(source.name)
        else:
            stat = os.stat(source.name)
            stamps.append((os.path.abspath(source.name), stat.st_ino, stat.st_size, stat.st_ctime_ns))
    return stamps


def _checksum(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
