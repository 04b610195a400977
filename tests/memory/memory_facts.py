"""A task that a small memory learns from scratch in about a minute, with its base model and encoder.

A document is "Ada likes red on Monday", with its value drawn afresh for each episode. A fifth of all possible
documents are kept out of training, and validation uses only those. The base is a small byte-level kilnlm model that
can repeat a word from its context, and knows none of the facts. The encoder is a small T5 with random weights.
"""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers

import train
from kilnlm.commands import prepare

NAMES = ["Ada", "Bo", "Cy", "Di", "Eve", "Flo", "Gus", "Hal", "Ivy", "Jo"]
VALUES = ["red", "blue", "green", "white", "pink", "cyan", "mauve", "tan", "olive", "umber"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
BANK = 8
COMMON = ["torch_compile=false", "dtype=float32", "scheduler=wsd", "cooldown_steps=0.3", "sample_tokens=0"]


def write_episodes(path: Path, count: int, held_out: bool, rng: random.Random) -> None:
    with path.open("w") as file:
        for index in (index for _ in range(count) for index in rng.sample(range(len(NAMES)), BANK)):
            value = rng.randrange(len(VALUES))
            day = rng.choice([day for i, day in enumerate(DAYS) if ((index + value + i) % 5 == 0) == held_out])
            question, answer = f"{NAMES[index]} likes", VALUES[value]
            file.write(
                json.dumps({"context": f"{question} {answer} on {day}", "question": question, "answers": [answer]})
                + "\n"
            )


def write_parts(folder: Path) -> dict[str, object]:
    """The data, the encoder and the base. Returns the settings that train a memory on them."""
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    write_episodes(folder / "train.jsonl", 4000, False, rng)
    write_episodes(folder / "valid.jsonl", 50, True, rng)

    words = {word: id for id, word in enumerate(["<pad>", "</s>", "<unk>", "likes", "on", *DAYS, *NAMES, *VALUES])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder / "t5")
    torch.manual_seed(0)
    shape = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
    transformers.T5Model(transformers.T5Config(vocab_size=len(words), **shape)).save_pretrained(folder / "t5")

    texts = (f"{value}: {rng.choice(NAMES)} likes {value}" for value in rng.choices(VALUES, k=5000))
    (folder / "base.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    prepare.main([str(folder / "base.jsonl"), f"--out={folder / 'tokens'}", "--tokenizer=bytes", "--valid_fraction=0"])
    base = [f"trainset_path={folder / 'tokens/train'}", "d_model=64", "n_layers=2", "n_heads=4", "seq_len=32"]
    base += ["optim=muon", "lr=0.03", "embedding_lr=0.03", "head_lr=0.004", "vector_lr=0.01"]
    train.main([*base, *COMMON, "eval=false", "steps_budget=150", f"out_dir={folder}", "exp_name=base"])

    paths = {
        "trainset_path": "train.jsonl",
        "validset_path": "valid.jsonl",
        "base": "base",
        "encoder": "t5",
        "out_dir": "",
    }
    settings = {key: str(folder / name) for key, name in paths.items()} | dict(text.split("=") for text in COMMON)
    settings |= {"mode": "amortize", "bank_size": BANK, "memory_slots": 1, "seq_len": 12, "micro_batch_size": 4}
    settings |= {"optim": "muon", "lr": 5e-3, "vector_lr": 2e-3, "embedding_lr": 0.01, "muon_momentum": 0.9}
    settings["sampler"] = "sequential"  # A bank drawn from all documents would give one name several values.
    return settings | {"steps_budget": 700, "weight_decay": 0, "warmup_steps": 20, "exp_name": "memory"}
