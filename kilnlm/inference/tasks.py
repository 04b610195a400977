"""Benchmark tasks: `eval_tasks`, and those of them that are JSONL files. kilnlm/inference/harness.py has lm-eval's."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from kilnlm import files
from kilnlm.corpus.jsonl import checked_text, lines_of, parse_records, read_whole
from kilnlm.inference.scoring import Answer, Request, Scores, checksum, tokenized
from kilnlm.messages import UserError
from kilnlm.plugins import find, listed
from kilnlm.resolve import Resolved
from kilnlm.vocabulary import Tokenizer

SUFFIXES = (".jsonl", ".json", ".ndjson", ".gz")
Likelihoods = Callable[[Sequence[Request]], list[Answer]]


class Task(Protocol):
    """What a FileTask and a HarnessTask have in common."""

    @property
    def name(self) -> str: ...

    @property
    def requests(self) -> list[Request]: ...

    @property
    def checksums(self) -> dict[str, str]:
        """A checksum of the prompted items and the metrics, for its own name and, in a group, for each member's."""

    @property
    def score_names(self) -> list[str]: ...

    def score(self, scorer: Any, /) -> Scores: ...


@dataclass(frozen=True)
class Item:
    context: str
    choices: list[str]
    gold: int | None  # None where the one choice is a target to predict


@dataclass(frozen=True)
class FileTask:
    name: str
    items: list[Item]

    @property
    def requests(self) -> list[Request]:
        return [(item.context, f" {text}") for item in self.items for text in item.choices]

    @property
    def checksums(self) -> dict[str, str]:
        return {self.name: checksum([vars(item) for item in self.items])}

    @property
    def score_names(self) -> list[str]:
        return list(self.score(lambda requests: [(0.0, False)] * len(requests)))

    def score_items(self, likelihoods: Likelihoods) -> list[dict[str, float]]:
        answers = iter(likelihoods(self.requests))
        return [_score(item, [next(answers) for _ in item.choices]) for item in self.items]

    def score(self, likelihoods: Likelihoods) -> Scores:
        rows = self.score_items(likelihoods)
        means = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
        scores: Scores = {key: mean for key, mean in means.items() if key != "loss"}
        if "loss" in means:
            try:
                scores["perplexity"] = math.exp(means["loss"])
            except OverflowError:
                scores["perplexity"] = None
        return {f"task/{self.name}/{key}": value for key, value in scores.items()}


def _score(item: Item, answers: list[Answer]) -> dict[str, float]:
    if item.gold is None:
        return {"acc": float(answers[0][1]), "loss": -answers[0][0]}
    sums = [total for total, _ in answers]
    by_length = [total / max(len(text), 1) for total, text in zip(sums, item.choices, strict=True)]
    return {key: float(x.index(max(x)) == item.gold) for key, x in (("acc", sums), ("acc_norm", by_length))}


def is_file_task(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def open_tasks(names: str | None) -> list[Task]:
    tasks: list[Task] = [read_task(name) for name in listed(names) if is_file_task(name)]
    if theirs := [name for name in listed(names) if not is_file_task(name)]:
        from kilnlm.inference.harness import open_harness_tasks

        tasks += open_harness_tasks(theirs)
    found = [name for task in tasks for name in task.checksums]
    if twice := [name for name in found if found.count(name) > 1]:
        raise UserError(f"eval_tasks has two tasks called {twice[0]}; a file's name is what comes before its first dot")
    return tasks


def check_scorable(tasks: Sequence[Task], tokenizer: Tokenizer, cfg: Resolved) -> None:
    """Refuse tasks that the model can't be scored on."""
    if not find("objective", cfg.objective).causal:
        raise UserError(
            f"eval_tasks are scored from left to right, and objective={cfg.objective} is not causal: "
            "the model could see the answers. Set eval_tasks=null."
        )
    # A model may have fewer rows than its tokenizer has ids, if its training data never uses the others.
    if tokenizer.vocabulary.size <= cfg.vocab_size:
        return
    for task in tasks:
        for context, continuation in tokenized(task.requests, tokenizer, cfg.seq_len):
            if (largest := max(context + continuation)) >= cfg.vocab_size:
                raise UserError(
                    f"eval_tasks: {task.name} has the token id {largest}, but the model's vocab_size is "
                    f"{cfg.vocab_size}. Leave the task out, or train with vocab_size={tokenizer.vocabulary.size}"
                )


def read_task(name: str) -> FileTask:
    has_choices = set()

    def parse(record: dict[str, Any]) -> Item:
        item = _item(record)
        has_choices.add(item.gold is not None)
        if len(has_choices) > 1:
            raise ValueError("one file can't have both items with choices and items with a target")
        return item

    items = parse_records(f"eval_tasks: {name}", lines_of(read_whole(name)), parse)
    return FileTask(files.user_path(name).name.partition(".")[0], items)


def _item(record: dict[str, Any]) -> Item:
    if "context" not in record or ("target" in record) == ("choices" in record):
        raise ValueError(f"an item has context, and either choices and gold or target; this has {list(record)}")
    context = checked_text(record["context"], "context")
    if "target" in record:
        return Item(context, [checked_text(record["target"], "target")], None)
    if not isinstance(record["choices"], list) or len(record["choices"]) < 2:
        raise ValueError("choices must be a list of two texts or more")
    choices = [checked_text(text, "a choice") for text in record["choices"]]
    return Item(context, choices, _index(record.get("gold"), choices))


def _index(gold: Any, choices: list[str]) -> int:
    """Spreadsheets and data frames write a whole number as 0.0 or "0"."""
    number = None
    if type(gold) in (int, float, str):
        with contextlib.suppress(ValueError, OverflowError):
            number = float(gold)
    if number is None or number not in range(len(choices)):
        raise ValueError(f"gold must be the index of the right choice, from 0 to {len(choices) - 1}, not {gold!r:.40}")
    if gold in choices and choices[int(number)] != gold:
        raise ValueError(
            f"gold is {gold!r:.40}, which could be an index or a choice's text: write the index as a number"
        )
    return int(number)
