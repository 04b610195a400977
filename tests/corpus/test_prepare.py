import gzip
import json
import os
import random
import signal
import subprocess

import numpy as np
import pytest
from helpers import ROOT, call, python, snapshot, wait_for

from kilnlm.cli import run_command
from kilnlm.commands import prepare
from kilnlm.corpus import jsonl as jsonl_checks
from kilnlm.corpus.prepare import readers
from kilnlm.corpus.shards import open_shards
from kilnlm.tokenization import load_tokenizer

DOCS = ["First, one.\nAnd two.", "Zwölf € 日本語 \u2028 end", "Spelt out: <|endoftext| </s> <s> [SEP]"]
EXPECTED = [id for text in DOCS for id in (*text.encode(), 256)]
PLAIN = ("--tokenizer=bytes", "--valid_fraction=0")


def jsonl(texts, field="text"):
    return "".join(json.dumps({"id": 1, field: text}, ensure_ascii=False) + "\n" for text in texts).encode()


def prose(n_words, seed=0):
    words = ["kiln", "glaze,", "Clay.\n", "it's", "  fired", "1280", "°C", "陶器。", "\n\n", "\t"]
    return " ".join(random.Random(seed).choices(words, k=n_words))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Prepare in tmp_path, and return the training ids."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, out="out", code=0):
        assert run_command(prepare.main, [*map(str, arguments), "--out", out]) == code
        return ids(tmp_path / out / "train") if code == 0 else None

    return run


def ids(folder):
    stream = open_shards(folder)
    return stream.read(0, stream.n_tokens).tolist()


@pytest.mark.parametrize(
    "kind",
    ["jsonl", "messy", "gzip", "zstd", "texts", "glob", "parquet", "arrow", "saved", "splits", "hub"],
)
def test_every_kind_of_input_gives_the_same_tokens(run, tmp_path, kind):
    datasets, arrow = pytest.importorskip("datasets"), pytest.importorskip("pyarrow")
    folder, table = tmp_path / "in", datasets.Dataset.from_dict({"id": [1, 2, 3], "body": DOCS})
    folder.mkdir()
    lines = jsonl(DOCS, "body")
    contents = {
        "jsonl": {"a.jsonl": lines, "README.md": b"About the data"},
        "hub": {"train.jsonl": lines},
        "messy": {"A.JSONL": b"\xef\xbb\xbf\r\n" + lines.replace(b"\n", b" \r\n\r\n").rstrip()},
        "gzip": {"a.jsonl.gz": gzip.compress(lines)},
        "zstd": {"a.jsonl.zst": arrow.compress(lines, "zstd", asbytes=True)},
        "texts": {f"{i}.txt": text.replace("\n", "\r\n").encode("utf-8-sig") for i, text in enumerate(DOCS)},
        "glob": {f"{i}.page": text.encode() for i, text in enumerate(DOCS)},
    }
    for name, content in contents.get(kind, {}).items():
        (folder / name).write_bytes(content)
    if kind == "parquet":
        table.to_parquet(folder / "a.parquet")
    if kind == "arrow":
        with arrow.ipc.new_file(folder / "a.arrow", table.data.schema) as writer:
            writer.write_table(table.data.table)
    if kind == "saved":
        table.save_to_disk(folder, num_shards=2)
    if kind == "splits":
        datasets.DatasetDict(train=table, test=table).save_to_disk(folder)
    source = {"glob": "in/*.page", "hub": "hf:in"}.get(kind, "in")
    assert run(source, "--text_field=body", *PLAIN) == EXPECTED
    manifest = json.loads((tmp_path / "out" / "train" / "manifest.json").read_text())
    assert (manifest["n_bytes"], manifest["max_id"]) == (len("".join(DOCS).encode()), 256)


@pytest.mark.parametrize("seed", range(5))
def test_the_marker_separates_the_documents_of_a_text_file(run, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(readers, "BLOCK_CHARS", 300)
    monkeypatch.setattr(readers, "CUT_WINDOW", 30)
    rng = random.Random(seed)
    texts = [
        rng.choice([prose(rng.randrange(1, 300), rng.random()) + "x", "<" * rng.randrange(1, 900)]) for _ in range(60)
    ]
    (tmp_path / "a.txt").write_text("<|endoftext|>".join(["", *texts, "\n"]), "utf-8")
    assert run("a.txt", *PLAIN) == [id for text in texts for id in (*text.encode(), 256)]


def test_marked_documents_are_held_out_whole(run, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"story {i}<|endoftext|>" for i in range(1000)))
    (tmp_path / "a.jsonl").write_bytes(jsonl(f"story {i}" for i in range(1000)))
    assert run("a.txt", "--tokenizer=bytes") == run("a.jsonl", "--tokenizer=bytes", out="records")


def test_the_locale_changes_nothing(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(DOCS))
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert call(ROOT, "prepare", "a.jsonl", "--out=out", *PLAIN, cwd=tmp_path, env=env).returncode == 0
    assert ids(tmp_path / "out" / "train") == EXPECTED


@pytest.mark.parametrize("name", ["gpt2", "openai-community/gpt2", "google-t5/t5-small", "FacebookAI/roberta-base"])
def test_tokenizers_add_one_separator_and_cut_long_files_unseen(run, tmp_path, monkeypatch, name):
    transformers = pytest.importorskip("transformers")
    peer = transformers.AutoTokenizer.from_pretrained(name if "/" in name else "openai-community/gpt2")
    monkeypatch.setattr(readers, "BLOCK_CHARS", 1000)
    monkeypatch.setattr(readers, "CUT_WINDOW", 500)
    (tmp_path / "long.txt").write_text(text := prose(3000), "utf-8")
    (tmp_path / "special.jsonl").write_bytes(jsonl([DOCS[2] + " <|endoftext|>"]))
    found = run("long.txt", "special.jsonl", f"--tokenizer={name}", "--valid_fraction=0")
    expected = [*peer.encode(text, add_special_tokens=False, verbose=False), peer.eos_token_id]
    assert found[: len(expected)] == expected
    assert not {peer.eos_token_id, peer.bos_token_id} & set(found[len(expected) : -1])
    assert found[-1] == peer.eos_token_id


def test_a_tokenizer_is_known_by_its_vocabulary_under_any_name(tmp_path):
    transformers = pytest.importorskip("transformers")
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(tmp_path)
    assert load_tokenizer(str(tmp_path)).vocabulary.matches(load_tokenizer("gpt2").vocabulary)


def test_a_very_long_run_of_one_character(run, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl([text := "a" + " " * 1_200_000 + "b" + "=" * 300_000]))
    found = run("a.jsonl", "--valid_fraction=0")
    assert load_tokenizer("gpt2").to_bytes(found[:-1]) == text.encode()


def test_copies_never_fall_on_both_sides(run, tmp_path):
    texts = [f"document {i}" for i in range(1000)]
    (tmp_path / "a.jsonl").write_bytes(jsonl(texts + texts[::-1]))
    parts = [run("a.jsonl", "--tokenizer=bytes", "--valid_fraction=0.1"), ids(tmp_path / "out" / "valid")]
    train, valid = (bytes(id % 256 for id in part).decode().split("\0")[:-1] for part in parts)
    assert not set(train) & set(valid) and sorted(train + valid) == sorted(texts * 2)
    assert 150 < len(valid) < 250


def test_one_document_gives_its_tail(run, tmp_path):
    (tmp_path / "a.txt").write_text("x" * 899 + "y" * 100)
    assert run("a.txt", "--tokenizer=bytes", "--valid_fraction=0.101") == [ord("x")] * 899
    assert ids(tmp_path / "out" / "valid") == [ord("y")] * 100 + [256]


@pytest.mark.parametrize("count", [5, 21, 30, 10**6])
def test_max_tokens(run, tmp_path, count):
    (tmp_path / "a.jsonl").write_bytes(jsonl(DOCS))
    assert run("a.jsonl", f"--max_tokens={count:e}", *PLAIN) == EXPECTED[:count]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"body": "x", "url": 1}', "no field 'text'; the fields are 'body', 'url'"),
        (b'{"text": "cut sho', "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud800"}', "not valid UTF-8"),
        (b'{"text": null}', "'text' holds null"),
        (b'["text"]', "not a JSON object"),
        (b'{"text": "' + b"x" * 2000 + b'"}', "the record is over the limit of 1,000"),
    ],
)
def test_a_bad_record_is_named_or_counted(run, tmp_path, capsys, monkeypatch, line, message):
    for module in (jsonl_checks, readers):
        monkeypatch.setattr(module, "MAX_RECORD_CHARS", 1000)
    monkeypatch.setattr(readers, "BLOCK_CHARS", 50)
    (tmp_path / "a.jsonl").write_bytes(jsonl(DOCS[:2]) + b"\n" + line + b"\n" + jsonl(DOCS[2:]))
    run("a.jsonl", *PLAIN, code=2)
    assert f"a.jsonl, line 4: {message}" in capsys.readouterr().err
    assert not (tmp_path / "out" / "train").exists()
    assert run("a.jsonl", "--skip_bad_records", *PLAIN) == EXPECTED
    assert "1 bad record(s) skipped" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: not valid UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.txt", b"", "no tokens"),
        ("a.jsonl.gz", gzip.compress(jsonl(DOCS))[:-20], "cannot read a.jsonl.gz"),
        ("a.parquet", b"not parquet", "cannot read a.parquet"),
    ],
)
def test_a_bad_file_is_named(run, tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    run(name, "--tokenizer=bytes", code=2)
    assert message in capsys.readouterr().err


def test_a_second_prepare_is_never_stale(run, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_bytes(jsonl(DOCS))
    assert run("a.jsonl", *PLAIN) == run("a.jsonl", *PLAIN)
    before = snapshot(tmp_path / "out")
    for flag in ("tokenizer=gpt2", "text_field=id", "max_tokens=3"):
        run("a.jsonl", *PLAIN, f"--{flag}", code=2)
        assert f"other {flag.split('=')[0]}" in capsys.readouterr().err
    (tmp_path / "a.jsonl").write_bytes(jsonl(DOCS[::-1]))
    run("a.jsonl", *PLAIN, code=2)
    assert snapshot(tmp_path / "out") == before


def scripted(setup, *arguments):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); {setup}\n"
    code += "import kilnlm.commands.prepare as p; p.main(sys.argv[1:])"
    return ["-c", code, *arguments]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """12 MB, and what one worker makes of it."""
    root = tmp_path_factory.mktemp("corpus")
    for name in "ab":
        (root / f"{name}.jsonl").write_bytes(jsonl(prose(1500, f"{name}{i}") for i in range(600)))
    assert call(ROOT, "prepare", root / "*.jsonl", "--out", root / "out", "--workers=1").returncode == 0
    return root / "*.jsonl", snapshot(root / "out")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_change_nothing(corpus, tmp_path, method):
    setup = f"import multiprocessing; multiprocessing.set_start_method({method!r})"
    assert call(*scripted(setup, corpus[0], "--out", tmp_path, "--workers=2")).returncode == 0
    assert snapshot(tmp_path) == corpus[1]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_an_interrupted_prepare_continues(corpus, lab, capsys, how):
    out = lab.root / "tokens"
    # A shell's background jobs inherit an ignored SIGINT.
    setup = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    setup += "from kilnlm.corpus.prepare import preparation; preparation.SAVE_SECONDS = 0"
    arguments = scripted(setup, corpus[0], "--out", out, "--workers=1")
    process = subprocess.Popen(python(*arguments), stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    shard = out / "unfinished" / "train" / "shard_000000.bin"
    wait_for(lambda: shard.exists() and shard.stat().st_size > 2e6, process)
    process.send_signal(how)
    process.communicate(timeout=60)
    for path in (out, out / "train", shard.parent):
        lab.run(code=2, trainset_path=path, token_dtype="uint16")
        assert "kilnlm prepare" in capsys.readouterr().err
    assert "continuing after" in call(ROOT, "prepare", corpus[0], "--out", out).stderr
    assert snapshot(out) == corpus[1]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_memory_is_flat(tmp_path, suffix):
    block, peaks = jsonl([prose(1500)]), []
    # VmHWM, because a process's own ru_maxrss starts at that of the one that launched it.
    own = "open('/proc/self/status').read().split('VmHWM:')[1].split()[0]"
    report = f"import atexit, resource; atexit.register(lambda: print({own}, resource.getrusage(-1).ru_maxrss))"
    for size in (20e6, 200e6):
        (source := tmp_path / f"a{suffix}").write_bytes(block * int(size / len(block)))
        result = call(*scripted(report, source, "--out", tmp_path / str(size), "--tokenizer=bytes", "--workers=2"))
        peaks.append(np.array(result.stdout.splitlines()[-1].split(), int))
    assert (peaks[1] < 1.3 * peaks[0]).all()
