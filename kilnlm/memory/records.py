"""Documents with their questions, from JSONL (plain or gzip) or SQuAD's JSON."""

import hashlib
import itertools
import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kilnlm.corpus.jsonl import Located, checked_text, lines_of, parse_records, read_whole
from kilnlm.inference.scores import score
from kilnlm.messages import UserError

SCORES = ("exact_match", "f1")


@dataclass(frozen=True)
class Document:
    text: str
    questions: list[tuple[str, list[str]]]  # each with its answers
    article: str = field(default="", compare=False)  # its record's `title`

    @property
    def source(self) -> str:
        """The article that it belongs to. A document without a title is its own article."""
        return self.article or self.text


class _Entry(NamedTuple):
    """The fields of one record."""

    context: str
    question: str
    answers: list[str]
    title: str


def read_documents(name: str, needed: tuple[str, ...] = ("context", "question", "answers")) -> list[Document]:
    """Read a file of questions. Consecutive records with the same context make one document."""
    records = parse_records(name, _raw_records(name), lambda record: _fields(record, needed))
    documents = []
    for context, group in itertools.groupby(records, lambda record: record.context):
        entries = list(group)
        documents.append(Document(context, [(one.question, one.answers) for one in entries], entries[0].title))
    return documents


def documents_checksum(documents: list[Document]) -> str:
    return hashlib.sha256(json.dumps([(one.text, one.questions) for one in documents]).encode()).hexdigest()


def mean_scores(answers: list[str], references: list[list[str]]) -> dict[str, float]:
    scores = [score(answer, accepted) for answer, accepted in zip(answers, references, strict=True)]
    return {key: statistics.fmean(one[key] for one in scores) for key in SCORES}


def read_texts(name: str) -> list[str]:
    """Read documents without their questions. A .txt or .md file is one document."""
    if Path(name).suffix.lower() not in (".txt", ".md"):
        return [document.text for document in read_documents(name, ("context",))]
    try:
        return [_fields({"context": read_whole(name)}, ("context",)).context]
    except ValueError:
        raise UserError(f"{name} is empty, or is not UTF-8 text") from None


def _raw_records(name: str) -> Iterator[Located]:
    """Yield each record with its place in the file: a dict from SQuAD's JSON, or else an unparsed line."""
    text = read_whole(name)
    try:
        articles = json.loads(text)["data"]
    except (ValueError, KeyError, TypeError, RecursionError):
        yield from lines_of(text)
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


def _fields(record: dict[str, Any], needed: tuple[str, ...]) -> _Entry:
    """Read and check the fields that are needed. The others are left empty."""
    title = record.get("title")
    entry = _Entry(
        context=checked_text(record.get("context", ""), "context").strip() if "context" in needed else "",
        question=checked_text(record.get("question", ""), "question").strip() if "question" in needed else "",
        answers=_answers(record.get("answers", record.get("answer"))) if "answers" in needed else [],
        title="" if title is None else str(title).strip(),
    )
    for name in needed:
        if not getattr(entry, name):
            raise ValueError(f"{name!r} is missing or empty; the fields are {', '.join(map(repr, record)) or 'none'}")
    return entry


def _answers(value: Any) -> list[str]:
    """Accept one answer, a list of them, SQuAD's list of {"text": ...}, or the {"text": [...]} of `datasets`."""
    if isinstance(value, dict):
        value = value.get("text")
    if value is None:
        return []
    answers = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict):
            item = item.get("text")
        elif type(item) is int:
            item = str(item)
        answers.append(checked_text(item, "answers").strip())
    return answers
