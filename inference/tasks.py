"""Benchmark tasks: `eval_tasks`, and those of them that are JSONL files. inference/harness.py has lm-eval's."""

import gzip
import hashlib
import json
import statistics
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from corpus.documents import checked_text, json_object
from experiment.run_log import perplexity
from settings.registry import listed
from support import files
from support.messages import UserError

MAX_CHARS = 1 << 28
SUFFIXES = (".jsonl", ".json", ".ndjson", ".gz")
# From contexts and their continuations to each one's log-probability, and whether it is the greedy one.
Likelihoods = Callable[[Sequence[tuple[str, str]]], list[tuple[float, bool]]]


class Task(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str: ...

    def score(self, likelihoods: Any) -> dict[str, float]: ...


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
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([vars(item) for item in self.items]).encode()).hexdigest()[:16]

    def score_items(self, likelihoods: Likelihoods) -> list[dict[str, float]]:
        answers = iter(likelihoods([(item.context, f" {text}") for item in self.items for text in item.choices]))
        return [_score(item, [next(answers) for _ in item.choices]) for item in self.items]

    def score(self, likelihoods: Likelihoods) -> dict[str, float]:
        rows = self.score_items(likelihoods)
        means = {key: statistics.fmean(row[key] for row in rows) for key in rows[0]}
        if "loss" in means:
            means["perplexity"] = perplexity(means.pop("loss"))
        return {f"task/{self.name}/{key}": value for key, value in means.items()}


def _score(item: Item, answers: list[tuple[float, bool]]) -> dict[str, float]:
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
        from inference.harness import open_harness_tasks

        tasks += open_harness_tasks(theirs)
    found = [task.name for task in tasks]
    if twice := [name for name in found if found.count(name) > 1]:
        raise UserError(f"eval_tasks has two tasks called {twice[0]}; a file's name is what comes before its first dot")
    return tasks


def read_task(name: str) -> FileTask:
    path, items = files.user_path(name), []
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARS + 1)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"eval_tasks: cannot read {name}: {error}") from None
    if len(text) > MAX_CHARS:
        raise UserError(f"eval_tasks: {name} is over the limit of {MAX_CHARS:,} characters")
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                items.append(_item({key.strip().lower(): value for key, value in json_object(line).items()}))
                if (items[0].gold is None) != (items[-1].gold is None):
                    raise ValueError("one file can't have both items with choices and items with a target")
        except ValueError as error:
            raise UserError(f"eval_tasks: {name}, line {number}: {error}") from None
    if not items:
        raise UserError(f"eval_tasks: {name} holds no items")
    return FileTask(path.name.partition(".")[0], items)


def _item(record: dict[str, Any]) -> Item:
    if "context" not in record or ("target" in record) == ("choices" in record):
        raise ValueError(f"an item has context, and either choices and gold or target; this has {list(record)}")
    context = checked_text(record["context"], "context")
    if "target" in record:
        return Item(context, [checked_text(record["target"], "target")], None)
    choices, gold = record["choices"], record.get("gold")
    if not isinstance(choices, list) or len(choices) < 2:
        raise ValueError("choices must be a list of two texts or more")
    if type(gold) is not int or not 0 <= gold < len(choices):
        raise ValueError(f"gold must be the index of the right choice, from 0 to {len(choices) - 1}, not {gold!r:.40}")
    return Item(context, [checked_text(text, "a choice") for text in choices], gold)
