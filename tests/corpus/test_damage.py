"""Damaged shards, and damaged records of an unfinished prepare, are refused."""

import json
import os

import numpy as np
import pytest
from helpers import write_tokens

from kilnlm.corpus.prepare.inputs import find_inputs
from kilnlm.corpus.prepare.preparation import Recipe, prepare
from kilnlm.corpus.shards import open_shards
from kilnlm.messages import UserError


@pytest.mark.parametrize(("content", "message"), [(None, "is missing"), (b"x", "has 1 bytes"), (bytes(8), "checksum")])
def test_a_shard_that_differs_from_its_manifest(tmp_path, content, message):
    write_tokens(tmp_path / "tokens", np.arange(4), 64)
    shard = tmp_path / "tokens" / "shard_000000.bin"
    shard.unlink()
    if content:
        shard.write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_shards(tmp_path / "tokens")


@pytest.mark.parametrize("counts", [{"n_bytes": 0}, {"n_tokens": "many", "n_bytes": 0}, None])
def test_progress_with_a_missing_or_wrong_count(tmp_path, counts):
    (tmp_path / "a.jsonl").write_text("not JSON")
    arguments = find_inputs([str(tmp_path / "a.jsonl")]), Recipe("bytes", valid_fraction=0), tmp_path / "out"
    with pytest.raises(UserError, match="not valid JSON"):
        prepare(*arguments)
    progress = tmp_path / "out" / "unfinished" / "progress.json"
    saved = json.loads(progress.read_text())
    saved["state"]["train"] = counts
    progress.write_text(json.dumps(saved))
    with pytest.raises(UserError, match="is damaged"):
        prepare(*arguments)


def test_an_unfinished_prepare_from_before_the_marker_starts_again(tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(b"one<|endoftext|>two")
    (tmp_path / "b.txt").write_bytes(b"\0")
    arguments = find_inputs([str(tmp_path / "*.txt")]), Recipe("bytes", valid_fraction=0), tmp_path / "out"
    with pytest.raises(UserError, match="NUL"):
        prepare(*arguments)
    progress = tmp_path / "out" / "unfinished" / "progress.json"
    progress.write_text(progress.read_text().replace('"marker"', '"unknown"'))
    prepare(*arguments, skip_bad=True)
    assert "starting again" in capsys.readouterr().err


@pytest.mark.slow
def test_half_of_a_large_shard_is_zeroed(lab, capsys):
    folder = write_tokens(lab.root / "big", np.ones(140_000_000, np.uint16), 64, shard_tokens=1 << 28)
    lab.run(trainset_path=folder, stop_at_step=1)
    before = (shard := lab.root / "big" / "shard_000000.bin").stat()
    with shard.open("r+b") as file:
        file.seek(140_000_000)
        file.write(bytes(140_000_000))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    for name in ("a", "new"):
        lab.run(name, code=2, trainset_path=folder)
        assert "doesn't match its checksum" in capsys.readouterr().err
    shard.unlink()


def test_a_resume_notices_any_one_token_of_another_trainers_file(lab, capsys):
    np.save(path := lab.root / "tokens.npy", ids := np.ones(200_000, np.uint16))
    lab.run(trainset_path=path, stop_at_step=1)
    ids[1100] = 2
    np.save(path, ids)
    lab.run(code=2, trainset_path=path)
    assert "the checksum of trainset_path" in capsys.readouterr().err
