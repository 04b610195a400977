"""The one pass over a token file, against plain Python, and how its result is remembered."""

import hashlib
import itertools
import os
import subprocess

import numpy as np
import pytest
from helpers import ROOT, python, random_ids, tiny, write_tokens

from kilnlm.corpus import contents, stream
from kilnlm.corpus.datasets import open_datasets
from kilnlm.corpus.foreign import open_foreign


@pytest.mark.parametrize("seed", range(25))
def test_documents_get_the_same_hash_wherever_blocks_and_files_end(tmp_path, monkeypatch, seed):
    def span(ids):
        return [sum(id * contents.BASE**place for place, id in enumerate(ids)) % 2**64, len(ids)]

    rng = np.random.default_rng(seed)
    contents._powers(contents.BASE), contents._powers(pow(contents.BASE, -1, 2**64))  # Cache them at their full size.
    monkeypatch.setattr(contents, "BLOCK", int(rng.integers(1, 20)))
    ids, separator = rng.integers(rng.choice([2, 5, 40]), size=300), int(rng.integers(2))
    for index, part in enumerate(np.split(ids, np.sort(rng.integers(300, size=3)))):
        np.save(tmp_path / f"{index}.npy", part.astype(rng.choice(["u1", "<u2", ">i4", "<i8"])))
    tokens = open_foreign(tmp_path, None)
    tokens.examine(separator)

    ends = [0, *(place for place, id in enumerate(ids, 1) if id == separator), len(ids)]
    expected = [span(ids[start:end].tolist()) for start, end in itertools.pairwise(ends) if end - start > 1]
    assert np.concatenate(list(contents.documents(file.contents for file in tokens.files))).tolist() == expected
    assert list(tokens.span()) == span(ids.tolist())
    for file in tokens.files:
        own = np.load(file.path)
        assert (file.contents.min_id, file.contents.max_id) == (own.min(), own.max())
        assert file.contents.sha256 == hashlib.sha256(file.path.read_bytes()).hexdigest()


def test_neither_a_start_after_prepare_nor_a_later_one_reads_the_data(tmp_path, monkeypatch):
    np.save(tmp_path / "valid.npy", random_ids(500, seed=1))
    train = write_tokens(tmp_path / "train", random_ids(5000), 64, shard_tokens=999)
    settings = {"trainset_path": train, "intra_doc_masking": True}
    with monkeypatch.context() as patch:
        patch.setattr(stream, "examine", None)
        open_datasets(tiny(**settings))
    cfg = tiny(validset_path=str(tmp_path / "valid.npy"), **settings)
    first = open_datasets(cfg)
    facts = first.with_checksums(first.facts)
    monkeypatch.setattr(stream, "examine", None)
    monkeypatch.setattr(stream.TokenFile, "read", None)
    monkeypatch.setattr(contents.Contents, "spans", None)
    second = open_datasets(cfg)
    assert second.with_checksums(second.facts) == facts


def test_of_several_processes_only_one_reads_a_file(tmp_path):
    np.save(tmp_path / "tokens.npy", random_ids(1000))
    code = f"""
import pathlib, time
from kilnlm.corpus import foreign, stream
examine, stream.examine = stream.examine, lambda *arguments: (print("read"), time.sleep(1), examine(*arguments))
foreign.open_foreign(pathlib.Path({str(tmp_path)!r}), None).examine(0)
"""
    jobs = [subprocess.Popen(python("-c", code), cwd=ROOT, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert "".join(job.communicate()[0] for job in jobs) == "read\n" and not any(job.returncode for job in jobs)


def test_a_run_needs_no_cache_folder(lab, monkeypatch, capsys):
    monkeypatch.setenv("KILNLM_CACHE", os.devnull + "/cache")
    lab.run(steps_budget=1)
    assert "set KILNLM_CACHE" in capsys.readouterr().err
