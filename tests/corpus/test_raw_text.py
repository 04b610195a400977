"""Text in trainset_path and validset_path, and folders with held-out splits."""

import json
import os
import shutil
import subprocess

import pytest
from helpers import ROOT, mostly_slow, python, wait_for
from rounding import close

from kilnlm.corpus.cache import cached
from kilnlm.corpus.prepare import text_cache
from kilnlm.corpus.prepare.inputs import find_inputs

WORDS = "The kiln was fired at dawn, and the glaze ran. " * 40


@pytest.fixture
def texts(lab, monkeypatch):
    monkeypatch.setenv("KILNLM_CACHE", str(lab.root / "cache"))
    (lab.root / "corpus").mkdir()
    (lab.root / "corpus" / "a.jsonl").write_text("".join(json.dumps({"text": WORDS[i:]}) + "\n" for i in range(3)))
    (lab.root / "held.txt").write_text(WORDS[::-1])
    return {"trainset_path": lab.root / "corpus", "validset_path": lab.root / "held.txt", "tokenizer": "bytes"}


def test_text_trains_as_its_prepared_shards_do_and_is_tokenized_once(lab, kilnlm, texts, capsys):
    for key in ("trainset_path", "validset_path"):
        kilnlm("prepare", texts[key], "--out", lab.root / key, "--tokenizer=bytes", "--valid_fraction=0")
    lab.run("shards", **{key: lab.root / key / "train" for key in ("trainset_path", "validset_path")})
    lab.run(stop_at_step=5, **texts)
    assert capsys.readouterr().err.count("tokenizing") == 2
    moved = {"trainset_path": shutil.copytree(lab.root / "corpus", lab.root / "moved"), "tokenizer": None}
    lab.run(**texts | moved)
    assert "tokenizing" not in capsys.readouterr().err
    lab.assert_identical("a", "shards")
    assert json.loads(kilnlm("eval", lab.out / "a", "dtype=float32"))["valid/bpb"] == close(lab.column("valid/bpb")[0])


def test_an_edit_that_keeps_size_and_time_is_never_stale(lab, texts, capsys):
    lab.run(stop_at_step=2, **texts)
    before = (path := lab.root / "corpus" / "a.jsonl").stat()
    path.write_text(path.read_text().replace("dawn", "dusk"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    lab.run(code=2, **texts)
    assert "the checksum of trainset_path" in capsys.readouterr().err


def test_shards_that_are_not_there_are_not_looked_for_on_the_hub(lab, capsys, monkeypatch):
    monkeypatch.chdir(lab.root)
    lab.run(code=2, trainset_path="tokens/train")
    assert "tokens/train does not exist" in capsys.readouterr().err


def test_a_bad_record_is_named(lab, texts, capfd):
    (lab.root / "corpus" / "a.jsonl").write_text('{"text": "a"}\n{')
    lab.run(code=2, **texts)
    assert "a.jsonl, line 2" in capfd.readouterr().err and not lab.out.exists()


def opening(path):
    imports = (
        "from kilnlm.corpus.prepare.inputs import find_inputs; from kilnlm.corpus.prepare.text_cache import open_text"
    )
    return f"{imports}; print(open_text('text', find_inputs([{str(path)!r}]), 'bytes').sha256_of_ids())"


@pytest.mark.parametrize("jobs", [6, pytest.param(50, marks=pytest.mark.slow)])
def test_of_many_jobs_that_start_together_one_tokenizes(lab, texts, jobs):
    code = opening(lab.root / "corpus")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(python("-c", code), cwd=ROOT, **pipes) for _ in range(jobs)]
    outs, errs = zip(*(process.communicate(timeout=300) for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * jobs, errs
    assert len(set(outs)) == 1 and "".join(errs).count("tokenizing") == 1


CARD = """---
configs:
- config_name: default
  data_files: [{split: train, path: a/*}, {split: test, path: b/*}]
---
"""


@pytest.mark.parametrize(
    "names",
    [
        [f"data/{split}-00000-of-00001" for split in ("train", "validation", "test")],
        [f"data/{split}-00000-of-00001" for split in ("train", "holdout")],
        ["train/0", "dev/0", "eval_sets/0"],
        ["wiki.train", "wiki.valid", "test2"],
        ["a/0", "b/0", "README"],
        ["contest", "latest/devices"],
    ],
    ids=" ".join,
)
def test_what_datasets_holds_out_stays_out_of_train(tmp_path, names):
    datasets = pytest.importorskip("datasets")
    for name in names:
        (path := tmp_path / "d" / (name + (".md" if name == "README" else ".jsonl"))).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(CARD if name == "README" else json.dumps({"text": name}))
    expected = datasets.load_dataset(str(tmp_path / "d"), cache_dir=tmp_path / "cache")["train"]["text"]
    found = [os.path.relpath(source.name, tmp_path / "d") for source in find_inputs([str(tmp_path / "d")])]
    assert found == sorted(f"{name}.jsonl" for name in expected)
    assert len(find_inputs([f"{tmp_path}/d/**/*.jsonl"])) == len(set(names) - {"README"})


def test_zstds_long_window_names_the_remedy(tmp_path, kilnlm):
    pytest.importorskip("pyarrow")
    line = b'{"text": "a"}\n'
    for name, window_log in (("short", 27), ("long", 31)):  # A frame by RFC 8878, with one raw block.
        frame = b"\x28\xb5\x2f\xfd\x00" + bytes([window_log - 10 << 3]) + (len(line) << 3 | 1).to_bytes(3, "little")
        (tmp_path / f"{name}.jsonl.zst").write_bytes(frame + line)
    options = ["--tokenizer=bytes", "--valid_fraction=0", "--out"]
    assert "1 document" in kilnlm("prepare", tmp_path / "short.jsonl.zst", *options, tmp_path / "a")
    assert "zstd -d --long=31" in kilnlm("prepare", tmp_path / "long.jsonl.zst", *options, tmp_path / "b", code=2)


@pytest.mark.parametrize(
    ("kept", "held_out"),
    [
        (["a.md", "how to test code.md", "dev/notes.md", "how to train code.md", "testing.md", "unit_test.txt"], []),
        (["docs/train.md", "docs/eval.md", "dev.md", "training/a.md"], []),
        (["wiki.train.txt", "corpus.txt"], ["wiki.valid.txt", "wiki.test.txt", "test.txt"]),
        (["set/train/a.md", "train-01.txt"], ["set/Test/b.md", "set/dev/more/c.txt", "validation-00.txt"]),
    ],
    ids=range(4),
)
def test_a_document_is_no_split_for_a_word_in_its_name(tmp_path, kept, held_out):
    for name in kept + held_out:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert {os.path.relpath(source.name, tmp_path) for source in find_inputs([str(tmp_path)])} == set(kept)


def text_of(path):
    stream = text_cache.open_text(str(path), find_inputs([str(path)]), "bytes")
    return bytes(stream.read(0, stream.n_tokens - 1).tolist()).decode()


def test_a_file_that_is_replaced_while_a_job_waits_is_cached_as_what_was_read(lab, texts, monkeypatch):
    (path := lab.root / "x.txt").write_text("old text")

    def after_a_wait(key, fill):
        if path.read_text() == "old text":
            path.write_text("new text")
        return cached(key, fill)

    with monkeypatch.context() as patch:
        patch.setattr(text_cache, "cached", after_a_wait)
        assert text_of(path) == "new text"
    path.write_text("old text")
    assert text_of(path) == "old text"


@pytest.mark.parametrize("moved", mostly_slow([False, True]))
def test_a_start_after_a_kill_of_only_the_parent_gets_the_tokens(lab, texts, moved):
    (path := lab.root / "x.txt").write_text(text := WORDS * 10_000)
    parent = subprocess.Popen(python("-c", opening(path)), cwd=ROOT, stderr=subprocess.PIPE)
    wait_for(lambda: list(lab.root.glob("cache/data/*/work/*/unfinished")), parent)
    parent.kill()
    parent.wait()
    assert text_of(path.rename(lab.root / "y.txt") if moved else path) == text
    parent.communicate(timeout=30)  # Its pipe closes only when all its workers have ended.
    assert not list(lab.root.glob("cache/data/*/work"))
