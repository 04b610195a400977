"""A tokenizer is known by all its contents, wherever it lies, and learns from training text alone."""

import dataclasses
import json
import random
import shutil

import pytest

from kilnlm.corpus.prepare.inputs import find_inputs
from kilnlm.corpus.prepare.text_cache import open_text
from kilnlm.corpus.shards import open_shards
from kilnlm.messages import UserError
from kilnlm.tokenization import keep_copy, load_tokenizer, load_vocabulary, located
from kilnlm.vocabulary import byte_letters

tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
MERGES = [("a", "b"), ("b", "c")]
VARIANTS = {
    "fewer merges": {"merges": MERGES[1:]},
    "merges in another order": {"merges": MERGES[::-1]},
    "normalizer": {"normalizer": tokenizers.normalizers.Lowercase()},
    "prefix space": {"add_prefix_space": True},
}


def save(folder, merges=MERGES, normalizer=None, add_prefix_space=False):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_letters() | {"ab": 256, "bc": 257}, merges))
    backend.normalizer, backend.decoder = normalizer, tokenizers.decoders.ByteLevel()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    return load_vocabulary(str(folder))


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_vocabulary_with_other_rules_is_another_tokenizer(tmp_path, variant):
    one, other = save(tmp_path / "one"), save(tmp_path / "other", **VARIANTS[variant])
    assert one.digest == other.digest and one.checksum != other.checksum and not one.matches(other)
    assert one.matches(save(tmp_path / "again"))
    assert dataclasses.replace(one, contents=None).matches(one)  # as older shards and runs record it


def test_each_has_its_own_cached_tokens(tmp_path, warm_children):
    (path := tmp_path / "a.txt").write_text("abc ABC")
    found = []
    for options in ({}, VARIANTS["normalizer"]):
        save(tmp_path / "tokenizer", **options)
        found.append(open_text("a", find_inputs([str(path)]), str(tmp_path / "tokenizer")).read(0, 99).tolist())
    assert found == [[256, *b"c ABC", 258], [256, *b"c ", 256, *b"c", 258]]


def test_a_copy_stands_in_for_a_tokenizer_that_was_replaced(tmp_path):
    own = save(tmp_path / "own")
    keep_copy(own, copy := tmp_path / "run" / "tokenizer")
    save(tmp_path / "own", **VARIANTS["normalizer"])
    assert load_tokenizer(located(own, tmp_path / "none", copy).name).encode("Aab").tolist() == [65, 256]
    with pytest.raises(UserError, match="now holds another tokenizer"):
        located(own)
    keep_copy(load_vocabulary("bytes"), tmp_path / "bytes")
    assert not (tmp_path / "bytes").exists()


def test_shards_of_an_older_release_are_still_prepared(tmp_path, kilnlm):
    (tmp_path / "a.txt").write_text("abc " * 99)
    command = ["prepare", tmp_path / "a.txt", "--out", tmp_path / "out", "--tokenizer", save(tmp_path / "t").name]
    kilnlm(*command)
    for path in tmp_path.glob("out/*/manifest.json"):
        manifest = json.loads(path.read_text())
        del manifest["tokenizer"]["contents"], manifest["made_from"]["tokenizer"]["contents"]
        path.write_text(json.dumps(manifest))
    kilnlm(*command)
    assert "already prepared" in kilnlm.err


def words(letters, count):
    rng = random.Random(0)
    return " ".join("".join(rng.choices(letters, k=5)) for _ in range(count))


@pytest.mark.parametrize("more", [[], ["--max_tokens=3000"]], ids=str)
def test_a_trained_tokenizer_learns_nothing_from_a_held_out_tail(tmp_path, kilnlm, more):
    """The tail's letters occur nowhere before it, so any merge of them was learned from it."""
    text = words("abcd", 900) + " " + words("xy", 60) if not more else words("abcd", 700) + " xyxyxyxy" * 2000
    (tmp_path / "a.txt").write_text(text)
    options = ["--train_tokenizer=290", "--valid_fraction=0.5" if more else "--valid_fraction=0.2", *more]
    assert "the tail" in kilnlm("prepare", tmp_path / "a.txt", "--out", tmp_path / "out", *options)
    tokenizer = load_tokenizer(str(tmp_path / "out" / "tokenizer"))
    assert b"x" not in tokenizer.to_bytes(open_shards(tmp_path / "out" / "train").read(0, 10**6).tolist())
    assert len(tokenizer.encode("xyyxxyxy")) == 8 and len(tokenizer.encode("abcdabcd")) < 8


def test_moved_shards_find_their_own_tokenizer_though_another_took_its_place(tmp_path, kilnlm):
    for letters in ("abcd", "wxyz"):
        (tmp_path / "a.txt").write_text(words(letters, 200))
        kilnlm("prepare", tmp_path / "a.txt", "--out", tmp_path / "out", "--train_tokenizer=270")
        if letters == "abcd":
            shutil.move(tmp_path / "out", tmp_path / "moved")
    assert located(open_shards(tmp_path / "moved" / "train").vocabulary).name == str(tmp_path / "moved" / "tokenizer")
