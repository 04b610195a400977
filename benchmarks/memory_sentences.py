"""Can a memory find a real sentence from a real question, and read a word that was planted in it?

    python benchmarks/memory_sentences.py --data FOLDER [--out FOLDER] [--seed N] [key=value ...]

FOLDER has squad_dev_train.jsonl.gz and squad_dev_test.jsonl.gz: SQuAD's records with their `title`, split by article.
Everything is trained from scratch on the first. docs/memory.md has the method. The last line is JSON, in percent.
Run again with the same --out, it goes on where it was.
"""

import argparse
import itertools
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import tokenizers
import torch
import transformers

import kilnlm
from benchmarks.planted_words import COLOURS, Gap, choose_banks, phrase, plant, read_gaps, renamed
from kilnlm.commands import prepare
from kilnlm.inference.scores import score
from kilnlm.memory import baselines, model as memory_model
from kilnlm.memory.records import Document

BANK, QUESTIONS_A_STEP, VOCABULARY, WIDTH = 8, 32, 2048, 128
STAGES = {"phrases": (4, 400), "sentences": (BANK, 3000)}  # the bank's size, and the last step
PASSAGES = 50_000
COMMON = {"torch_compile": False, "optim": "muon", "weight_decay": 0, "warmup_steps": 20, "log_every_steps": 50}
BASE = {"d_model": WIDTH, "n_layers": 2, "n_heads": 4, "expand": 2, "seq_len": 768, "micro_batch_size": 4}
BASE |= {"lr": 0.02, "embedding_lr": 0.03, "head_lr": 0.004, "vector_lr": 0.01, "qk_norm": True}
BASE |= {"scheduler": "wsd", "cooldown_steps": 0.4, "steps_budget": 800, "intra_doc_masking": True}
MEMORY = {"mode": "amortize", "memory_slots": 1, "seq_len": 64, "document_tokens": 128, "muon_momentum": 0.9}
MEMORY |= {"lr": 2e-3, "vector_lr": 1e-3, "embedding_lr": 1e-3, "dtype": "float32"}


def write_lines(path: Path, records: Iterable[dict]) -> None:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def as_record(one: Document) -> dict:
    ((question, answers),) = one.questions
    return {"title": one.article, "context": one.text, "question": question, "answers": answers}


def passage(stream: Iterator[Gap], rng: random.Random) -> str:
    """Sentences and then questions on them: as the baselines prompt the base, or bare, as the memory does."""
    (size,) = rng.choices([1, BANK], [40, 1])
    gaps = list(itertools.islice(stream, size))
    bank = plant([phrase(gaps[0], rng)] if size == 1 and rng.random() < 0.6 else gaps, rng)
    form = baselines.PROMPT if size > 1 or rng.random() < 0.5 else "{}"
    asked = (one.questions[0] for one in rng.sample(bank, size))
    return "\n".join([*(one.text for one in bank), *(f"{form.format(text)} {answer}" for text, (answer,) in asked)])


def write_parts(gaps: list[Gap], out: Path, renaming: float, scale: float, seed: int) -> None:
    """The base's tokens, the encoder, and each stage's data."""
    rng = random.Random(seed)
    stream = renamed(gaps, renaming, rng)
    texts = [passage(stream, rng) for _ in range(round(scale * PASSAGES))]
    write_lines(out / "base.jsonl", ({"text": text} for text in texts))
    options = [f"--out={out / 'tokens'}", f"--train_tokenizer={VOCABULARY}", "--valid_fraction=0"]
    prepare.main([str(out / "base.jsonl"), *options])
    write_encoder(texts, out / "t5", seed)
    for name, (_, last) in STAGES.items():
        chosen = itertools.islice(stream, round(scale * last * QUESTIONS_A_STEP))
        cut = (phrase(gap, rng) if name == "phrases" else gap for gap in chosen)
        write_lines(out / f"{name}.jsonl", (as_record(gap.filled(rng.choice(COLOURS))) for gap in cut))


def write_encoder(texts: list[str], folder: Path, seed: int) -> None:
    """A T5 of one layer with random weights, which at first gives the mean of a text's embeddings."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=["<unk>"], show_progress=False)
    backend.train_from_iterator(texts, trainer)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    torch.manual_seed(seed)
    shape = {"d_model": WIDTH, "d_kv": 64, "d_ff": 64, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
    t5 = transformers.T5Model(transformers.T5Config(vocab_size=VOCABULARY, **shape))
    for name, weight in t5.named_parameters():
        if name.endswith(("SelfAttention.o.weight", "wo.weight", "EncDecAttention.q.weight")):
            torch.nn.init.zeros_(weight)
        elif name.endswith(("EncDecAttention.v.weight", "EncDecAttention.o.weight")):
            torch.nn.init.orthogonal_(weight)
    t5.save_pretrained(folder)


def train(out: Path, seed: int, scale: float, changes: dict) -> Path:
    """The base, and then the memory, each stage of which is a branch of the one before."""
    common, parent = COMMON | {"out_dir": str(out), "seed": seed}, {}
    base = BASE | {"steps_budget": max(round(scale * BASE["steps_budget"]), 40)}
    kilnlm.run(**common, **base, trainset_path=str(out / "tokens/train"), exp_name="base")
    common |= MEMORY | {"base": str(out / "base"), "encoder": str(out / "t5")}
    for name, (size, last) in STAGES.items():
        stage = {"trainset_path": str(out / f"{name}.jsonl"), "exp_name": name, "steps_budget": round(scale * last)}
        stage |= {"bank_size": size} | dict.fromkeys(["batch_size", "micro_batch_size"], QUESTIONS_A_STEP // size)
        stage |= {"scheduler": "wsd", "cooldown_steps": 0.6} if parent else {"scheduler": "warmup_constant"}
        run = kilnlm.run(**common | parent | stage | changes)
        parent = {"resume": True, "resume_exp_name": name}
    return run.path


def exact(model, read: list[list[Document]], *asked: list[list[Document]]) -> list[float]:
    """In percent: answers from each bank of `read` to the first of `asked`, against the words of each of `asked`."""
    found = [
        answer
        for bank, own in zip(read, asked[0], strict=True)
        for answer in model.answer([one.questions[0][0] for one in own], model.encode(one.text for one in bank))
    ]
    wanted = ([one.questions[0][1] for bank in banks for one in bank] for banks in asked)
    scores = ([score(*pair)["exact_match"] for pair in zip(found, words, strict=True)] for words in wanted)
    return [round(100 * statistics.fmean(values), 2) for values in scores]


def compared(model, banks: list[list[Document]], rate: float) -> dict:
    found = [baselines.compare(model, bank, BANK, rate, 4) for bank in banks]
    return {
        name: {key: statistics.fmean(one[name][key] for one in found if name in one) for key in figures}
        for name, figures in max(found, key=len).items()
    }


def evaluate(model, seen: list[Gap], held_out: list[Gap], count: int, with_baselines: bool) -> dict:
    rng = random.Random("scoring")
    chosen = choose_banks(held_out, count, BANK, rng)
    right, redrawn, familiar, kin = (
        [plant(bank, rng) for bank in banks]
        for banks in (
            chosen,
            chosen,
            choose_banks(seen, count, BANK, rng),
            choose_banks(held_out, count, BANK, rng, True),
        )
    )
    result = {"questions": count * BANK, "distinct": len({gap for bank in chosen for gap in bank})}
    (result["right_bank"],) = exact(model, right, right)
    result["wrong_bank"], result["wrong_bank_on_its_own_words"] = exact(model, redrawn, right, redrawn)
    (result["bank_of_other_articles"],) = exact(model, familiar, right)
    (result["bank_of_one_article"],) = exact(model, kin, kin)
    (result["training_articles"],) = exact(model, familiar, familiar)
    if with_baselines:

        def tuned(rate: float) -> float:
            take_in = lambda texts: baselines.finetuned(model, texts, rate, 4)  # noqa: E731
            return statistics.fmean(baselines.measure(take_in, bank)["exact_match"] for bank in familiar[: count // 4])

        result["finetune_lr"] = max([1e-4, 3e-4, 1e-3, 3e-3, 1e-2], key=tuned)
        for name, banks in (("baselines", right), ("baselines_on_one_article", kin)):
            found = compared(model, banks, result["finetune_lr"])
            print(f"{name}\n{baselines.as_table(found)}\n")
            result[name] = {method: round(100 * figures["exact_match"], 2) for method, figures in found.items()}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, help="where to keep the runs (default: nowhere)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of steps")
    parser.add_argument("--banks", type=int, default=200, help="how many to score")
    parser.add_argument("--renaming", type=float, default=0.5, help="share of the rarer words that training swaps")
    parser.add_argument("--slot_std", type=float, default=memory_model.SLOT_STD)
    parser.add_argument("--no_baselines", action="store_true")
    parser.add_argument("changes", nargs="*", help="settings of the memory's runs")
    args = parser.parse_args()
    baselines.import_bm25()
    memory_model.SLOT_STD = args.slot_std
    seen, held_out = (read_gaps(str(args.data / f"squad_dev_{part}.jsonl.gz")) for part in ("train", "test"))
    if shared := {gap.article for gap in seen} & {gap.article for gap in held_out}:
        parser.error(f"both files have the article {min(shared)!r}")
    print(f"{len(seen):,} questions to train on, {len(held_out):,} held out")
    with tempfile.TemporaryDirectory() as scratch:
        (out := (args.out or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        if not (out / "base").exists():
            write_parts(seen, out, args.renaming, args.scale, args.seed)
        run = train(out, args.seed, args.scale, dict(text.split("=", 1) for text in args.changes))
        model, _ = memory_model.open_memory(str(run))
        print(json.dumps(evaluate(model, seen, held_out, args.banks, not args.no_baselines)))


if __name__ == "__main__":
    main()
