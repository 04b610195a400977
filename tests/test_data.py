"""Rows, their order, mixtures, and data that must be refused. Token i of counting data is i."""

import json
import math
import os
import time
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from helpers import ROOT, call, open_loaders, random_ids, tiny, write_tokens
from hypothesis import given, strategies as st

from data import TrainLoader
from kilnlm.corpus.order import Mixture, shuffled
from kilnlm.layers.loss import IGNORE
from kilnlm.messages import UserError


def first_tokens(cfg, steps, size=1):
    """For each update, the first token of each row, over all ranks."""
    loaders = [open_loaders(cfg, rank, size)[0] for rank in range(size)]
    updates = []
    for step in range(steps):
        batches = [batch for loader in loaders for batch in loader.micro_batches(step * cfg.batch_size)]
        rows = [(x, y) for batch in batches for x, y in zip(batch.inputs, batch.targets, strict=True) if y[0] != IGNORE]
        assert all((y == x + 1).all() and (x.diff() == 1).all() for x, y in rows)
        updates.append(sorted(int(x[0]) for x, _ in rows))
    return updates


@pytest.mark.parametrize("sizes", [(100, 90, 7), (100, 90, 7, 1, 3)])
@pytest.mark.parametrize("sampler", ["random", "sequential"])
def test_each_row_comes_once_an_epoch_on_any_number_of_ranks(tmp_path, sizes, sampler):
    for index, part in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        np.save(tmp_path / f"part_{index}.npy", part.astype(np.uint16))
    n_rows = (sum(sizes) - 1) // 8
    cfg = tiny(256, trainset_path=str(tmp_path), seq_len=8, batch_size=1, sampler=sampler)
    singly = [row for update in first_tokens(cfg, 2 * n_rows) for row in update]
    assert sorted(singly[:n_rows]) == sorted(singly[n_rows:]) == list(range(0, 8 * n_rows, 8))
    assert (singly[:n_rows] == singly[n_rows:]) == (sampler == "sequential")

    cfg = tiny(256, trainset_path=str(tmp_path), seq_len=8, batch_size=7, micro_batch_size=2, sampler=sampler)
    expected = [sorted(singly[7 * step : 7 * step + 7]) for step in range(6)]
    assert first_tokens(cfg, 6, size=1) == first_tokens(cfg, 6, size=2) == first_tokens(cfg, 6, size=3) == expected


def test_short_data_wraps_and_says_so(lab, capsys):
    lab.run(trainset_path=write_tokens(lab.root / "short", random_ids(20 * 16 + 8), 64), steps_budget=12)
    assert "2.4 epochs over 20 rows (7 tokens left over)" in capsys.readouterr().err
    assert lab.column("tokens")[-1] == 12 * 64


@given(st.integers(1, 600), st.text(max_size=4))
def test_the_shuffle_is_a_bijection(n, key):
    assert sorted(shuffled(index, n, key) for index in range(n)) == list(range(n))


def test_the_shuffle_has_no_order_left():
    order = np.array([shuffled(index, 20_000, "0 0") for index in range(20_000)])
    assert abs(np.corrcoef(order, np.arange(20_000))[0, 1]) < 0.03
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.sampled_from([1, 10]))
def test_a_mixture_is_exact_to_the_row(weights, scale):
    mixture, taken = Mixture(weight / scale for weight in weights), Counter()
    for position in range(2 * sum(weights) + 1):
        for source, weight in enumerate(weights):
            error = abs(taken[source] - Fraction(position * weight, sum(weights)))
            assert mixture.count(source, position) == taken[source]
            assert error <= (math.ceil(math.log2(len(weights))) / 2 if position % sum(weights) else 0)
        source, before = mixture.locate(position)
        assert before == taken[source]
        taken[source] += 1


@pytest.fixture
def sources(lab):
    return [write_tokens(lab.root / f"s{i}", np.arange(400 * i, 400 * i + n), 1000) for i, n in enumerate((321, 161))]


def test_a_mixture_trains_resumes_and_reports_each_source(lab, sources, capsys):
    settings = {"trainset_path": json.dumps({sources[0]: 0.75, sources[1]: 0.25}), "eval": False}
    lab.run("straight", **settings)
    err = capsys.readouterr().err
    assert "s0: 75.0% of rows, 3 epochs" in err and "s1: 25.0% of rows, 2 epochs" in err
    lab.run(stop_at_step=7, **settings)
    lab.run(**settings)
    lab.assert_identical("a", "straight")
    rows = Counter(np.ravel(first_tokens(tiny(1000, trainset_path={sources[0]: 3, sources[1]: 1}), 20)))
    assert rows == dict.fromkeys(range(0, 320, 16), 3) | dict.fromkeys(range(400, 560, 16), 2)
    lab.run(code=2, **settings | {"trainset_path": json.dumps(dict.fromkeys(sources, 1))})


def test_a_branch_with_another_mixture_replays_no_row(lab, sources, monkeypatch):
    seen, read = [], TrainLoader._read

    def watch(loader, *arguments):
        batches = read(loader, *arguments)
        seen.extend(batches[0].inputs[:, 0].tolist())
        return batches

    monkeypatch.setattr(TrainLoader, "_read", watch)
    shared = {"eval": False, "num_workers": 0, "scheduler": None}
    lab.run("a", trainset_path=json.dumps({sources[0]: 3, sources[1]: 1}), steps_budget=4, **shared)
    mixture = json.dumps({sources[1]: 1, sources[0]: 1})
    lab.run("b", trainset_path=mixture, steps_budget=7, resume=True, resume_exp_name="a", **shared)
    assert len(seen) == len(set(seen)) == 28


def test_other_tokenizers_are_refused(lab, capsys):
    other = write_tokens(lab.root / "other", random_ids(500, seed=5), 64, name="another")
    lab.run(code=2, validset_path=other)
    lab.run(code=2, trainset_path=json.dumps({str(lab.root / "train"): 1, other: 1}))
    lab.run(code=2, tokenizer="bytes")
    assert capsys.readouterr().err.count("tokenizers differ") == 3


@pytest.mark.parametrize("fault", ["short", "cut", "missing", "flipped", "large id"])
def test_bad_data_is_named_before_any_work(lab, capsys, fault):
    folder = write_tokens(lab.root / "bad", random_ids(16 if fault == "short" else 500), 64, shard_tokens=200)
    shard = lab.root / "bad" / "shard_000001.bin"
    if fault == "cut":
        os.truncate(shard, 398)
    if fault == "missing":
        shard.unlink()
    if fault == "flipped":
        shard.write_bytes(shard.read_bytes()[2:] + b"\0\0")
    lab.run(code=2, trainset_path=folder, vocab_size=50 if fault == "large id" else 64)
    assert {"short": f"{folder} has 16", "large id": "shard_000000.bin"}.get(
        fault, str(shard)
    ) in capsys.readouterr().err
    assert not lab.out.exists()


def test_a_large_id_that_no_metadata_shows_is_refused_at_the_start(lab, capsys):
    ids = random_ids(200_000).astype(np.uint16)
    ids[1100] = 64
    np.save(lab.root / "tokens.npy", ids)
    lab.run(code=2, trainset_path=lab.root / "tokens.npy", sampler="sequential")
    assert "has ids up to 64, but vocab_size is 64" in capsys.readouterr().err and not lab.out.exists()


def test_bits_per_byte_under_valid_tokens_counts_the_scored_tokens_own_bytes(lab):
    ids = np.array([*b"prose and more prose, ", *[256, 49] * 50])  # A separator stands for no bytes.
    train = write_tokens(lab.root / "t", random_ids(99), 257, name="bytes", eot_id=256)
    valid = write_tokens(lab.root / "v", ids, 257, name="bytes", eot_id=256, n_bytes=72)
    lab.run(trainset_path=train, validset_path=valid, valid_tokens=25, steps_budget=1)
    assert lab.column("valid/bpb") == pytest.approx([lab.column("valid/loss")[0] * 25 / 23 / math.log(2)])


def test_a_separator_that_never_occurs_is_refused_and_a_rare_one_is_found(lab, capsys):
    ids = np.maximum(random_ids(200_000), 1).astype(np.uint16)
    np.save(path := lab.root / "tokens.npy", ids)
    masked = {"intra_doc_masking": True, "separator_id": 0, "steps_budget": 1}
    lab.run(code=2, trainset_path=path, **masked)
    lab.run(code=2, trainset_path=write_tokens(lab.root / "own", ids, 64, eot_id=5), **masked)
    assert capsys.readouterr().err.count("the separator 0 never occurs") == 2 and not lab.out.exists()
    ids[1100] = 0
    np.save(path, ids)
    lab.run(trainset_path=path, **masked)


@pytest.mark.parametrize("cut_short", [False, True])
def test_one_token_that_changes_under_a_run_is_noticed(tmp_path, cut_short):
    np.save(path := tmp_path / "tokens.npy", ids := random_ids(200_000))
    loader, _ = open_loaders(tiny(trainset_path=str(path), num_workers=0))
    os.utime(path, (1, 1))
    loader.micro_batches(0)
    ids[1100] += 1
    np.save(path, ids[:2000] if cut_short else ids)
    for _ in range(2):
        with pytest.raises(UserError, match="has changed"):
            loader.micro_batches(0)


def test_bits_per_byte(lab):
    lab.run(validset_path=write_tokens(lab.root / "v", random_ids(71, seed=1), 64, n_bytes=280), steps_budget=1)
    assert lab.column("valid/bpb") == pytest.approx([lab.column("valid/loss")[0] * 70 / 280 / math.log(2)])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_data_and_no_shard_is_opened_twice():
    result = call(ROOT / "benchmarks" / "loader.py", "--gigabytes=1", "--rounds=1")
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout.splitlines()[-1])
    for phase in ("first pass", "later start"):
        assert figures[f"{phase}, whole"]["peak_mb"] < figures[f"{phase}, a tenth"]["peak_mb"] + 20
    assert 400 < figures["later start, whole"]["open_files"] < 450


@pytest.mark.slow
def test_more_shards_than_a_process_may_open(tmp_path):
    folder = write_tokens(tmp_path / "tokens", np.arange(60_000), shard_tokens=100)
    script = f"""
import pathlib, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
from kilnlm.corpus.shards import open_shards
print(open_shards(pathlib.Path({folder!r})).read(0, 60_000).tolist() == list(range(60_000)))
"""
    assert call("-c", script).stdout == "True\n"


def test_the_wait_for_data_is_logged(lab, monkeypatch):
    read = TrainLoader.micro_batches
    monkeypatch.setattr(TrainLoader, "micro_batches", lambda *arguments: time.sleep(0.05) or read(*arguments))
    lab.run(steps_budget=4, stop_at_step=2)
    lab.run(steps_budget=4)
    for step, (waited, total) in enumerate(zip(lab.column("data_seconds"), lab.column("seconds"), strict=True), 1):
        assert 0.05 * step <= waited < total
