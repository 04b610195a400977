"""Train a memory: what train.py trains under `mode: amortize`.

A row of a batch is an episode: a bank of `bank_size` documents, and questions about them. An episode depends only on
the seed and its position in the run, so resuming and dividing a batch among ranks work as they do in data.py.
"""

import functools
import math
import random
from dataclasses import dataclass
from typing import Any, Self

import torch

from data import Batch, Layout
from engine import TorchEngine
from kilnlm.corpus.order import rows_read
from kilnlm.identity import DataFacts, Record
from kilnlm.inference.scores import score
from kilnlm.layers.loss import IGNORE
from kilnlm.memory.base import MAX_ANSWER_TOKENS
from kilnlm.memory.episodes import drawn_bank, wrong_banks
from kilnlm.memory.model import Episode, MemoryModel
from kilnlm.memory.records import SCORES, Document, documents_checksum, read_documents
from kilnlm.messages import UserError, notice
from kilnlm.run_folder import Progress
from kilnlm.settings import Settings
from torch_utils import StopFlag, World, all_sum, autocast, derive_seed

Question = tuple[str, list[str]]  # with its accepted answers


@dataclass(frozen=True)
class EpisodeBatch(Batch):
    episodes: tuple[Episode, ...] = ()

    def arguments(self, device: torch.device) -> list[Any]:
        return [list(self.episodes)]


class MemoryData:
    """What TextData is for pretraining. It also holds the model, whose tokenizers it needs, and is its own loader."""

    def __init__(self, given: Settings) -> None:
        assert isinstance(given.trainset_path, str)
        self.train = read_documents(given.trainset_path)
        self.valid = read_documents(str(given.validset_path)) if given.validset_path and given.eval is not False else []
        size = given.bank_size
        if len(self.train) < size:
            raise UserError(
                f"training needs bank_size={size} documents, and {given.trainset_path} has {len(self.train)}"
            )
        # Validation uses banks of neighbouring documents, and a wrong bank for each as a control.
        self.banks = [self.valid[start : start + size] for start in range(0, len(self.valid), size)]
        self.controls = wrong_banks(self.banks, self.train)
        if not all(self.controls):
            notice("warning: validation has no wrong-bank control: the data has too few articles to make one")
        self.given, self.model = given, MemoryModel(given)
        self.checksum = documents_checksum(self.train)
        base = self.model.base
        self.facts = DataFacts(
            weights={self.checksum: 1.0},
            n_rows=len(self.train) // self.given.bank_size,
            vocab_size=base.tokenizer.vocabulary.size,
            tokenizer=None,
            hf_config={"base": base.checksum},
            valid_digest=documents_checksum(self.valid) if self.valid else None,
        )

    def train_loader(self, record: Record, world: World) -> Self:
        self.record, self.cfg, self.layout = record, record.settings, Layout(record.settings, world)
        # These are the episodes that a branch's ancestors have read.
        self._inherited = rows_read(record.earlier_data)[self.checksum]
        return self

    def describe(self, record: Record, progress: Progress) -> list[tuple[str, str]]:
        """Lines for the start-up summary."""
        cfg = self.cfg
        rows = self._inherited + progress.rows_seen + (cfg.steps_budget - progress.step) * cfg.batch_size
        epochs = rows / self.record.data.n_rows
        batch = f"{cfg.batch_size} episode(s) of {cfg.bank_size} documents an update; {epochs:.3g} epochs"
        sets = {"data": self.train, "validation": self.valid}
        return [("batch", batch), *((label, self._counts(documents)) for label, documents in sets.items() if documents)]

    def _counts(self, documents: list[Document]) -> str:
        model, questions = self.model, _questions(documents)
        long_documents = model.n_truncated_documents(one.text for one in documents)
        long_questions = model.n_truncated_questions(question for question, _ in questions)
        long_answers = sum(len(self._answer_ids(answers)) > MAX_ANSWER_TOKENS for _, answers in questions)
        return (
            f"{len(documents):,} documents, {len(questions):,} questions; "
            f"truncated: {long_documents} documents, {long_questions} questions, {long_answers} answers"
        )

    def micro_batches(self, rows_seen: int, rows: int | None = None) -> list[Batch]:
        batches = []
        for positions in self.layout.shares(rows_seen):
            # A rank with no row left still runs a forward, or DDP hangs.
            episodes = [self._draw(position) for position in positions] or [self._draw(0, scored=False)]
            batches.append(_batch(episodes, derive_seed(self.cfg.seed, self._inherited + positions.start)))
        return batches

    def validate(self, engine: TorchEngine, stop: StopFlag | None = None) -> dict[str, float | None]:
        """Ask every validation question with its own bank, and again with a wrong bank as a control."""
        if not self.valid:
            return {}
        metrics = self._score(self.banks, engine, stop)
        if all(self.controls):
            metrics |= {f"{key}_wrong_bank": value for key, value in self._score(self.controls, engine, stop).items()}
        return metrics

    def _score(self, banks: list[list[Document]], engine: TorchEngine, stop: StopFlag | None) -> dict[str, Any]:
        """Ask the questions about each of `self.banks`, with the bank at the same index of `banks`."""
        model, world = self.model, engine.world
        watching = functools.partial(stop.watching, world=world) if stop else iter
        cases = list(zip(banks, map(_questions, self.banks), strict=True))[world.rank :: world.size]
        loss = engine.evaluate(_batch([self._episode(bank, len(bank), asked)]) for bank, asked in watching(cases))
        scores: list[dict[str, float]] = []
        with engine.evaluating(), autocast(world):
            for bank, asked in watching(cases):
                encoded = model.document_encoder([model.encoder_ids(one.text) for one in bank])
                answers = model.answer([question for question, _ in asked], encoded)
                scores += map(score, answers, (accepted for _, accepted in asked))
        *sums, count = all_sum([*(sum(one[key] for one in scores) for key in SCORES), len(scores)], world)
        return {"valid/loss": loss} | {f"valid/{key}": total / count for key, total in zip(SCORES, sums, strict=True)}

    def show_sample(self, engine: TorchEngine) -> None:
        notice("`kilnlm memory` adds documents to a bank with this model, and answers from it.")

    def _draw(self, position: int, scored: bool = True) -> Episode:
        """The training episode at a position of the run."""
        cfg, size = self.cfg, self.cfg.bank_size
        position += self._inherited
        if cfg.sampler == "random":
            members = [self.train[index] for index in drawn_bank(position, len(self.train), size, cfg.sampler_seed)]
        else:
            row = self.layout.row_at(position, self.record.data.n_rows)
            members = self.train[row * size : (row + 1) * size]
        rng = random.Random(derive_seed(cfg.sampler_seed, position))
        bank = rng.sample(members, size)
        # Backpropagation dropout: only the first documents get gradients, so only those are asked about.
        n_trained = max(size - math.floor(cfg.backprop_dropout * size), 1)
        return self._episode(bank, n_trained, [rng.choice(one.questions) for one in bank[:n_trained]], scored)

    def _episode(self, bank: list[Document], n_trained: int, asked: list[Question], scored: bool = True) -> Episode:
        model = self.model
        # An answer that is truncated loses its end-of-text token.
        answers = [[*self._answer_ids(accepted), model.base.eot_id][: MAX_ANSWER_TOKENS + 1] for _, accepted in asked]
        return Episode(
            documents=[model.encoder_ids(one.text) for one in bank],
            n_trained=n_trained,
            questions=[model.encoder_ids(question) for question, _ in asked],
            prompts=[model.prompt_ids(question) for question, _ in asked],
            answers=answers if scored else [[IGNORE] for _ in answers],
        )

    def _answer_ids(self, accepted: list[str]) -> list[int]:
        """The loss is on the first accepted answer."""
        return self.model.base.tokenizer.encode(f" {accepted[0]}").tolist()


def _questions(documents: list[Document]) -> list[Question]:
    return [question for document in documents for question in document.questions]


def _batch(episodes: list[Episode], seed: int = 0) -> Batch:
    """The model reads the episodes. The engine uses `targets` only to count the scored tokens."""
    targets = torch.tensor([id for episode in episodes for answer in episode.answers for id in answer])
    return EpisodeBatch(targets[:0], targets, seed=seed, episodes=tuple(episodes))
