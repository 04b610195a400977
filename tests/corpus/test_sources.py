"""What opening a run's data refuses, and what it imports."""

import json

import numpy as np
import pytest
from helpers import call, random_ids, write_tokens


@pytest.mark.parametrize(("first", "second"), [("train", "valid"), ("valid", "train")])
def test_a_start_token_in_only_one_of_training_and_validation_data_is_refused(lab, capsys, first, second):
    def add_start_token(part):
        path = lab.root / part / "manifest.json"
        manifest = json.loads(path.read_text())
        manifest["tokenizer"]["start_id"] = 1
        path.write_text(json.dumps(manifest))

    add_start_token(first)
    lab.run(code=2, steps_budget=1)
    assert f"only one of {lab.root / 'train'} and {lab.root / 'valid'} has a start token" in capsys.readouterr().err
    assert not lab.out.exists()
    add_start_token(second)
    lab.run(steps_budget=1)


def test_masking_is_refused_on_one_document_and_works_between_markers(lab, capsys):
    settings = {"trainset_path": lab.root / "a.txt", "tokenizer": "bytes", "eval": False, "vocab_size": 257}
    (lab.root / "a.txt").write_text("Once upon a time. " * 50)
    lab.run(code=2, intra_doc_masking=True, **settings)
    assert "so it is one document" in capsys.readouterr().err
    (lab.root / "a.txt").write_text("Once upon a time.<|endoftext|>" * 50)
    lab.run("masked", intra_doc_masking=True, **settings)
    lab.run("plain", **settings)
    assert lab.column("train/loss", "masked") != lab.column("train/loss", "plain")


@pytest.mark.slow
def test_tokens_are_opened_without_the_code_for_other_formats(tmp_path):
    np.save(tmp_path / "tokens.npy", random_ids(500))
    paths = ["demo:train", write_tokens(tmp_path / "shards", random_ids(500), 64), tmp_path / "tokens.npy"]
    script = """
import sys
from kilnlm.corpus.datasets import open_datasets
from kilnlm.settings import Settings
optional = ("kilnlm.corpus.prepare", "kilnlm.corpus.tables", "kilnlm.corpus.foreign", "pyarrow")
for path in sys.argv[1:]:
    open_datasets(Settings(trainset_path=path, seq_len=16, vocab_size=257))
    print([name for name in optional if name in sys.modules])
"""
    result = call("-c", script, *paths)
    assert result.stdout.splitlines() == ["[]", "[]", "['kilnlm.corpus.foreign']"], result.stderr
