"""Damaged shards, and damaged records of an unfinished prepare, are refused."""

import json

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
