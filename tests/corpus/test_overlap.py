"""Validation data is never trained on, whatever its name, place or format."""

import gzip
import json
import shutil

import numpy as np
import pytest
from helpers import random_ids, shared_file, tiny, write_tokens

from kilnlm.corpus.datasets import open_datasets

A, B = "The kiln was fired at dawn,\nand the glaze ran.\n" * 9, "Clay shrinks as it dries.\n" * 9
HELD, OTHER = "Nobody has read this line,\nnor the next.\n" * 9, "Celadon is green.\n" * 9


def ids_of(*texts):
    return [id for text in texts for id in (*text.encode(), 256)]


def training_ids(**settings):
    datasets = open_datasets(tiny(257, tokenizer="bytes", **settings))
    return [source.read(0, source.n_tokens).tolist() for source in datasets.train]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "corpus").mkdir()
    for path, text in {"corpus/a.txt": A, "corpus/z.txt": B, "held.txt": HELD, "other.txt": OTHER}.items():
        (tmp_path / path).write_text(text)
    return folder


def test_the_loss_is_the_same_with_the_validation_file_inside_the_folder(lab, corpus, capsys):
    text = shared_file("wikitext2_valid.txt").read_text("utf-8")
    for index, name in enumerate(["corpus/a.txt", "held.txt", "corpus/z.txt"]):
        (lab.root / name).write_text(text[index * 3000 : (index + 1) * 3000], "utf-8")
    lab.run("outside", trainset_path="corpus/", validset_path="held.txt", tokenizer="bytes")
    assert "left out" not in capsys.readouterr().err
    shutil.move("held.txt", corpus)
    lab.run(trainset_path="corpus/", validset_path="corpus/held.txt", tokenizer="bytes")
    assert "left out    corpus/held.txt" in capsys.readouterr().err
    assert lab.column("valid/loss") == lab.column("valid/loss", "outside") != []
    assert lab.summary()["data"] == lab.summary("outside")["data"]


COPIES = {
    "copy.md": HELD.encode(),
    "windows.txt": b"\xef\xbb\xbf" + HELD.replace("\n", "\r\n").encode(),
    "packed.txt.gz": gzip.compress(HELD.encode()),
    "trimmed.txt": HELD.strip().encode(),
    "lines.jsonl": "".join(json.dumps({"text": line}) + "\n" for line in HELD.splitlines()).encode(),
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("trainset_path", ["corpus", "corpus/*"])
def test_a_copy_is_left_out(corpus, name, trainset_path):
    (corpus / name).write_bytes(COPIES[name])
    assert training_ids(trainset_path=trainset_path, validset_path="held.txt") == [ids_of(A, B)]


def test_a_file_that_only_opens_alike_stays(corpus):
    (corpus / "m.txt").write_text(HELD[:-3])
    assert training_ids(trainset_path="corpus", validset_path="held.txt") == [ids_of(A, HELD[:-3], B)]


def test_named_sets_mixtures_and_sets_that_are_not_scored(corpus):
    (second := corpus.with_name("second")).mkdir()
    shutil.copy("held.txt", corpus)
    shutil.copy("other.txt", second)
    shutil.copy(corpus / "a.txt", second)
    settings = {"trainset_path": {"corpus": 1, "second": 2}, "validset_path": {"x": "held.txt", "y": "other.txt"}}
    assert training_ids(**settings) == training_ids(**settings, eval=False) == [ids_of(A, B), ids_of(A)]


def test_other_trainers_files_are_left_out_in_any_format(lab, capsys):
    (folder := lab.root / "parts").mkdir()
    for index in range(3):
        random_ids(200, index).astype("<u2").tofile(folder / f"part_{index}.bin")
    np.save(lab.root / "held.npy", random_ids(200, 1))
    settings = {"trainset_path": folder, "validset_path": lab.root / "held.npy", "token_dtype": "uint16"}
    lab.run(vocab_size=64, stop_at_step=5, **settings)
    assert f"left out    {folder / 'part_1.bin'}" in capsys.readouterr().err
    (folder / "part_1.bin").unlink()
    for name in ("a", "outside"):
        lab.run(name, vocab_size=64, **settings)
    assert lab.column("train/loss") == lab.column("train/loss", "outside")


def test_an_arrow_file_is_left_out_with_its_labels(tmp_path):
    datasets = pytest.importorskip("datasets")
    ids = random_ids(6 * 17).reshape(6, 17)
    datasets.Dataset.from_dict({"input_ids": ids, "labels": ids // 2}).save_to_disk(tmp_path / "rows", num_shards=3)
    paths = {"trainset_path": str(tmp_path / "rows"), "validset_path": str(min(tmp_path.glob("rows/*.arrow")))}
    (source,) = open_datasets(tiny(**paths)).train
    rows = [source.row(row, 16) for row in range(source.n_rows(16))]
    assert np.array_equal(rows, ids[2:]) and np.array_equal(source.labels(0, rows[0]), ids[2] // 2)


def test_identical_sets_are_refused(lab, corpus, capsys):
    in_two_shards = write_tokens(lab.root / "again", random_ids(40 * 16 + 5), 64, shard_tokens=400)
    lab.run(code=2, validset_path=lab.root / "train")
    lab.run(code=2, validset_path=in_two_shards)
    lab.run(code=2, trainset_path="corpus", validset_path="corpus/*.txt", tokenizer="bytes")
    assert capsys.readouterr().err.count("name other") == 3 and not lab.out.exists()


def test_documents_inside_prepared_shards_are_refused_or_counted(lab, corpus, kilnlm, capsys):
    kilnlm("prepare", "corpus", "held.txt", "--out=tokens", "--tokenizer=bytes", "--valid_fraction=0")
    lab.run(code=2, trainset_path="tokens/train", validset_path="held.txt")
    assert "100% of held.txt is also in trainset_path" in capsys.readouterr().err
    valid = write_tokens(lab.root / "v", ids_of(B, "x" * (9 * (len(B) + 1) - 1)), 257, name="bytes", eot_id=256)
    lab.run(trainset_path="tokens/train", validset_path=valid, steps_budget=1)
    assert "10.0% of the set is in documents that are also trained on" in capsys.readouterr().err


@pytest.mark.parametrize("own_shards", [False, True])
def test_validation_documents_are_found_far_into_the_training_data(lab, capsys, own_shards):
    """They lie past token 2^25, and the last of them goes on in the next file."""
    rng = np.random.default_rng(0)
    train, valid = rng.integers(1, 64, size=35_000_000, dtype=np.uint16), rng.integers(1, 64, size=3000)
    train[999::1000] = valid[999::1000] = 0
    train[34_000_000:34_003_000] = valid
    if own_shards:
        write_tokens(lab.root / "big", train, 64, shard_tokens=34_002_500)
    else:
        (lab.root / "big").mkdir()
        for index, part in enumerate(np.split(train, [34_002_500])):
            np.save(lab.root / "big" / f"{index}.npy", part)
    lab.run(code=2, trainset_path=lab.root / "big", validset_path=write_tokens(lab.root / "v", valid, 64))
    assert f"100% of {lab.root / 'v'} is also in trainset_path" in capsys.readouterr().err
