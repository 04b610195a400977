"""A tokenizer that is trained on the corpus."""

import json

import pytest

import kilnlm as library
from kilnlm.corpus.shards import open_shards


def test_a_trained_tokenizer_goes_with_its_shards_and_into_the_export(lab, kilnlm):
    transformers = pytest.importorskip("transformers")
    from kilnlm.corpus.demo import demo_documents

    texts = [text for topic in demo_documents()["demo:valid"] for text in topic]
    (lab.root / "text").mkdir()
    (lab.root / "text" / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    command = ["prepare", lab.root / "text", "--out", lab.root / "text" / "t", "--valid_fraction=0.2"]
    assert kilnlm(*command, "--train_tokenizer=500") == kilnlm(*command, "--train_tokenizer=500")
    assert "another tokenizer" in kilnlm(*command, "--train_tokenizer=600", code=2)
    assert "merges for only" in kilnlm(*command[:3], lab.root / "u", "--train_tokenizer=90000", code=2)
    moved = (lab.root / "text" / "t").rename(lab.root / "moved")
    lab.run(trainset_path=moved / "train", validset_path=moved / "valid", steps_budget=1)
    kilnlm("export", lab.out / "a", "--out", lab.root / "hf")
    stock, stream = transformers.AutoTokenizer.from_pretrained(lab.root / "hf"), open_shards(moved / "train")
    ids = stream.read(0, stream.n_tokens).tolist()
    first = ids[: ids.index(stock.eos_token_id)]
    assert stock.decode(first) in texts and stock(stock.decode(first)).input_ids == first
    assert lab.summary()["settings"]["vocab_size"] == len(stock) == 500 and stream.n_bytes > 2 * stream.n_tokens
    tokenizer = library.load(lab.out / "a")[1]
    assert tokenizer.decode(tokenizer.encode("東京 é")) == "東京 é"
