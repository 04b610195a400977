"""What it takes to show that a memory reads: fresh banks, a real control, and baselines."""

import json
import math
import random
import subprocess
import sys
import types
from collections import Counter

import pytest
from helpers import ROOT, shared_file
from hypothesis import given, settings, strategies as st

from kilnlm.memory.episodes import drawn_bank, wrong_banks
from kilnlm.memory.records import Document, read_documents


@given(st.integers(1, 9), st.integers(0, 60), st.integers(0, 5))
@settings(derandomize=True, deadline=None)
def test_an_epoch_takes_no_document_twice(size, more, epoch):
    n, rows = size + more, (size + more) // size
    taken = [index for row in range(rows) for index in drawn_bank(epoch * rows + row, n, size, 0)]
    assert len(set(taken)) == rows * size and set(taken) <= set(range(n))


def test_banks_are_fresh_for_each_epoch_and_seed():
    banks = [frozenset(drawn_bank(position, 80, 8, seed)) for position in range(100) for seed in (0, 1)]
    assert len(set(banks)) == 200
    together = Counter((a, b) for bank in banks for a in bank for b in bank if a < b)
    neighbours = sum(together[a, a + 1] for a in range(79)) / 79
    assert neighbours == pytest.approx(200 * 28 / math.comb(80, 2), rel=0.3)


documents = st.builds(Document, st.sampled_from("abcdefghij"), st.just([]), st.sampled_from(["", "X", "Y", "Z"]))


@given(st.lists(st.lists(documents, min_size=1, max_size=3), max_size=6), st.lists(documents, max_size=6))
@settings(derandomize=True, deadline=None)
def test_a_wrong_bank_shares_nothing_and_is_as_full_as_it_can_be(banks, spare):
    for bank, wrong in zip(banks, wrong_banks(banks, spare), strict=True):

        def unrelated(one, bank=bank):
            return all(one.text != other.text and (not one.article or one.article != other.article) for other in bank)

        assert all(map(unrelated, wrong))
        assert len(wrong) == min(len(bank), sum(map(unrelated, [*sum(banks, []), *spare])))  # noqa: RUF017


def test_squads_banks_and_controls():
    train, valid = (read_documents(str(shared_file(f"squad_dev_{part}.jsonl.gz"))) for part in ("train", "test"))
    drawn = [{train[index].article for index in drawn_bank(row, len(train), 8, 0)} for row in range(len(train) // 8)]
    assert len(drawn) == 210 and min(map(len, drawn)) >= 4
    banks = [valid[start : start + 8] for start in range(0, len(valid), 8)]
    untitled = [[Document(one.text, []) for one in bank] for bank in banks]
    article_of = {one.text: one.article for one in valid}
    for controls in (wrong_banks(banks, train), wrong_banks(untitled, [])):
        for bank, wrong in zip(banks, controls, strict=True):
            assert len(wrong) == len(bank)
            assert not {one.article for one in bank} & {article_of[one.text] for one in wrong}
    assert len({one.article for one in read_documents(str(shared_file("xquad.en.json")))}) == 48


def test_a_planted_word_is_the_only_clue():
    from benchmarks.planted_words import COLOURS, WORD, choose_banks, plant, read_gaps, renamed

    gaps, rng = read_gaps(str(shared_file("squad_dev_test.jsonl.gz"))), random.Random(0)
    assert len(set(COLOURS)) == 32
    for bank in choose_banks(gaps, 50, 8, rng):
        planted = plant(bank, rng)
        assert len({one.article for one in planted}) == len({one.questions[0][1][0] for one in planted}) == 8
        for one in planted:
            ((question, answers),) = one.questions
            assert [word for word in WORD.findall(f"{one.text} {question}".lower()) if word in COLOURS] == answers
    assert not any(set(next(stream).words()) & set(COLOURS) for stream in [renamed(gaps, 1, rng)] * 200)


def test_the_experiment_tells_a_reader_from_a_guesser():
    from benchmarks.memory_sentences import evaluate
    from benchmarks.planted_words import COLOURS, WORD, read_gaps

    def read(questions, texts):  # The experiment asks about a bank's documents in their order.
        return [next(word for word in WORD.findall(text.lower()) if word in COLOURS) for text in texts]

    def guess(questions, texts):
        return [COLOURS[0]] * len(questions)

    gaps = read_gaps(str(shared_file("squad_dev_test.jsonl.gz")))
    models = (types.SimpleNamespace(encode=list, answer=answer) for answer in (read, guess))
    reader, guesser = (evaluate(model, gaps, gaps, 40, with_baselines=False) for model in models)
    assert reader["right_bank"] == reader["wrong_bank_on_its_own_words"] == 100
    assert 0 < reader["wrong_bank"] < 10 and 0 < guesser["right_bank"] == guesser["wrong_bank"] < 10  # Chance is 3%.


@pytest.mark.slow
def test_the_experiment_runs():
    data = shared_file("squad_dev_test.jsonl.gz").parent
    command = [sys.executable, ROOT / "benchmarks/memory_sentences.py", "--data", data, "--scale=0.005", "--banks=4"]
    found = json.loads(subprocess.check_output([*command, "warmup_steps=1"], text=True).splitlines()[-1])
    assert found["questions"] == 32
    assert {"memory", "no_bank", "own_text", "bm25", "finetuning"} <= set(found["baselines"])
