"""Documents with their questions, from JSONL (plain or gzip) or SQuAD's JSON."""

import gzip
import hashlib
import itertools
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kilnlm import files
from kilnlm.corpus.prepare.documents import checked_text, json_object
from kilnlm.messages import UserError

MAX_CHARS = 1 << 30


@dataclass(frozen=True)
class Document:
    text: str
    questions: list[tuple[str, list[str]]]  # each with its answers
    article: str = field(default="", compare=False)  # its record's `title`

    @property
    def source(self) -> str:
        return self.article or self.text


def read_documents(name: str, needed: tuple[str, ...] = ("context", "question", "answers")) -> list[Document]:
    """Neighbouring records of one context make one document."""
    text, records = _read(name), []
    for where, raw in _entries(text, name):
        try:
            record = json_object(checked_text(raw, "the line")) if isinstance(raw, str) else raw
            records.append(_fields({key.strip().lower(): value for key, value in record.items()}, needed))
        except ValueError as error:
            raise UserError(f"{name}, {where}: {error}") from None
    if not records:
        raise UserError(f"{name} holds no records")
    runs = (list(run) for _, run in itertools.groupby(records, lambda record: record[0]))
    return [Document(run[0][0], [(question, answers) for _, question, answers, _ in run], run[0][3]) for run in runs]


def fingerprint(documents: list[Document]) -> str:
    return hashlib.sha256(json.dumps([(one.text, one.questions) for one in documents]).encode()).hexdigest()


def read_texts(name: str) -> list[str]:
    """Documents alone. A text file is one."""
    if Path(name).suffix.lower() not in (".txt", ".md"):
        return [document.text for document in read_documents(name, ("context",))]
    try:
        return [_fields({"context": _read(name)}, ("context",))[0]]
    except ValueError:
        raise UserError(f"{name} is empty, or is not UTF-8 text") from None


def _read(name: str) -> str:
    opener: Any = gzip.open if name.lower().endswith(".gz") else open
    try:
        with opener(files.user_path(name), "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_CHARS + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {name}: {error}") from None
    if len(text) > MAX_CHARS:
        raise UserError(f"{name} is over the limit of {MAX_CHARS:,} characters")
    return text


def _entries(text: str, name: str) -> Iterator[tuple[str, Any]]:
    try:
        articles = json.loads(text)["data"]
    except (ValueError, KeyError, TypeError, RecursionError):
        yield from ((f"line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        return
    try:
        for number, article in enumerate(articles):
            for paragraph in article["paragraphs"]:
                shared = {"context": paragraph["context"], "title": article.get("title") or f"article {number}"}
                for entry in paragraph["qas"]:
                    answers = [""] if entry.get("is_impossible") else entry.get("answers")
                    yield f"question {entry.get('id')}", entry | shared | {"answers": answers}
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{name} has SQuAD's `data`, but not the rest of its layout ({error!r})") from None


def _fields(record: dict[str, Any], needed: tuple[str, ...]) -> tuple[str, str, list[str], str]:
    answers = record.get("answers", record.get("answer"))
    answers = answers.get("text") if isinstance(answers, dict) else answers  # as `datasets` has them
    answers = answers if isinstance(answers, list) else [] if answers is None else [answers]
    answers = [
        item.get("text") if isinstance(item, dict) else str(item) if type(item) is int else item for item in answers
    ]
    found = {
        name: checked_text(record.get(name, ""), name).strip() if name in needed else ""
        for name in ("context", "question")
    }
    answers = [checked_text(item, "answers").strip() for item in answers] if "answers" in needed else []
    if missing := [name for name in needed if not found.get(name, answers)]:
        raise ValueError(f"{missing[0]!r} is missing or empty; the fields are {', '.join(map(repr, record)) or 'none'}")
    return (
        found["context"],
        found["question"],
        answers,
        "" if (title := record.get("title")) is None else str(title).strip(),
    )
