"""Compare the memory with prompting, retrieval and fine-tuning, on the same documents, questions and base."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm

from kilnlm.layers.loss import IGNORE
from kilnlm.memory.base import MAX_ANSWER_TOKENS, FrozenBase
from kilnlm.memory.model import MemoryModel, padded
from kilnlm.memory.records import Document, mean_scores
from kilnlm.messages import import_extra, table

PROMPT = "Question: {}\nAnswer:"
FINETUNE_ROWS = 8
# A method returns this after reading the documents: answer(question, its own document), and the bytes that it keeps.
Reader = tuple[Callable[[str, str], str], int]
Figures = dict[str, float]


def compare(
    model: MemoryModel, documents: list[Document], group: int, finetune_lr: float, finetune_passes: int
) -> dict[str, Figures]:
    """Measure every method. `all_text` is left out if the documents don't fit into the base's context."""
    base, bm25s = model.base, import_bm25()
    methods: dict[str, Callable[[list[str]], Reader]] = {
        "memory": lambda texts: in_memory(model, texts, group),
        "no_bank": lambda _: (lambda question, _: ask(model, base, question), 0),
        "own_text": lambda texts: (lambda question, text: ask(model, base, question, text), _bytes(texts)),
        "all_text": lambda texts: (lambda question, _: ask(model, base, question, "\n".join(texts)), _bytes(texts)),
        "bm25": lambda texts: retrieved(model, texts, bm25s),
        "finetuning": lambda texts: finetuned(model, texts, finetune_lr, finetune_passes),
    }
    longest = max(len(_question_ids(model, question)) for one in documents for question, _ in one.questions)
    if len(base.tokenizer.encode("\n".join(one.text for one in documents) + "\n")) > _room(base, longest):
        del methods["all_text"]
    return {name: measure(method, documents, name) for name, method in methods.items()}


def import_bm25() -> Any:
    return import_extra("bm25s", "--baselines", extra="baselines")


def measure(method: Callable[[list[str]], Reader], documents: list[Document], name: str = "") -> Figures:
    """Measure a method's scores, times and size, asking one question at a time."""
    texts, began = list(dict.fromkeys(one.text for one in documents)), _clock()
    answer, size = method(texts)
    cases, ready = [(one.text, *pair) for one in documents for pair in one.questions], _clock()
    answers = [answer(question, text) for text, question, _ in tqdm(cases, name, leave=False, disable=None, delay=2)]
    done = _clock()
    return mean_scores(answers, [references for _, _, references in cases]) | {
        "seconds_per_document": (ready - began) / len(texts),
        "seconds_per_answer": (done - ready) / len(cases),
        "bytes_per_document": size / len(texts),
    }


def as_table(results: dict[str, Figures]) -> str:
    rows = [["", "exact match, %", "F1, %", "ms to take in a document", "ms to answer", "bytes a document"]]
    for name, figures in results.items():
        exact, f1, reading, answering, size = figures.values()
        cells = [100 * exact, 100 * f1, 1000 * reading, 1000 * answering]
        rows.append([name, *(f"{cell:,.1f}" for cell in cells), f"{size:,.0f}"])
    return table(rows)


def in_memory(model: MemoryModel, texts: list[str], group: int) -> Reader:
    bank = model.encode(texts)
    return lambda question, _: model.answer([question], bank, group)[0], bank.nbytes


def retrieved(model: MemoryModel, texts: list[str], bm25s: Any) -> Reader:
    """Put the document that BM25 ranks first into the prompt."""
    index = bm25s.BM25()
    index.index(_terms(texts, bm25s), show_progress=False)

    def answer(question: str, _: str) -> str:
        best = index.get_scores(_terms([question], bm25s)[0]).argmax()
        return ask(model, model.base, question, texts[best])

    arrays = sum(index.scores[name].nbytes for name in ("data", "indices", "indptr"))
    return answer, _bytes(texts) + _bytes(list(index.vocab_dict)) + arrays


def finetuned(model: MemoryModel, texts: list[str], lr: float, passes: int) -> Reader:
    """Fine-tune a copy of the base on the documents with Adam, and then ask it the question alone."""
    base = copy.copy(model.base)
    base.lm = copy.deepcopy(base.lm).requires_grad_()
    optimizer = torch.optim.Adam(base.lm.parameters(), lr, fused=True)
    start = base.tokenizer.vocabulary.start_ids
    rows = [[*start, *base.tokenizer.encode(text).tolist(), base.eot_id][: base.context] for text in texts]
    generator = torch.Generator().manual_seed(0)
    for _ in range(passes):
        for chosen in torch.randperm(len(rows), generator=generator).split(FINETUNE_ROWS):
            ids = padded([rows[number] for number in chosen], IGNORE, base.lm.device)
            scored = ids[:, 1:] != IGNORE
            F.cross_entropy(base.logits(ids[:, :-1].clamp(min=0), None, scored), ids[:, 1:][scored]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return lambda question, _: ask(model, base, question), sum(param.nbytes for param in base.lm.parameters())


def ask(model: MemoryModel, base: FrozenBase, question: str, text: str = "") -> str:
    """Prompt the base with a text and a question. A text that is too long is truncated."""
    asked = _question_ids(model, question)
    shown = base.tokenizer.encode(f"{text}\n").tolist() if text else []
    return base.first_line(base.tokenizer.vocabulary.start_ids + shown[: _room(base, len(asked))] + asked)


def _question_ids(model: MemoryModel, question: str) -> list[int]:
    kept = model.base.tokenizer.to_text(model.prompt_ids(question))  # truncated as it is for the memory
    return model.base.tokenizer.encode(PROMPT.format(kept)).tolist()


def _room(base: FrozenBase, question_tokens: int) -> int:
    """How many tokens of text fit into a prompt."""
    return max(base.context - len(base.tokenizer.vocabulary.start_ids) - question_tokens - MAX_ANSWER_TOKENS, 0)


def _terms(texts: list[str], bm25s: Any) -> list[list[str]]:
    """Split texts into search terms. bm25s fails on a text with none, so that gets a placeholder."""
    return [terms or ["?"] for terms in bm25s.tokenize(texts, return_ids=False, show_progress=False)]


def _bytes(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def _clock() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()
