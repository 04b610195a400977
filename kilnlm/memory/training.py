"""`mode: amortize` for train.py. A row is an episode: a bank of bank_size documents, and a question on each."""

import functools
import math
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from data import Batch, Layout
from engine import TorchEngine
from kilnlm.corpus.order import rows_read
from kilnlm.experiment.record import DataFacts, Progress, Record
from kilnlm.inference.scores import score
from kilnlm.layers.loss import IGNORE
from kilnlm.memory.base import MAX_ANSWER_TOKENS
from kilnlm.memory.episodes import drawn_bank, wrong_banks
from kilnlm.memory.model import Episode, MemoryModel
from kilnlm.memory.records import Document, documents_checksum, read_documents
from kilnlm.messages import UserError, notice
from kilnlm.settings.keys import Settings
from kilnlm.settings.plugins import refuse_others_patches
from torch_utils import StopFlag, World, all_sum, derive_seed

SCORES = ("exact_match", "f1")


@dataclass(frozen=True)
class EpisodeBatch(Batch):
    episodes: tuple[Episode, ...] = ()

    def arguments(self, device: torch.device) -> list[Any]:
        return [list(self.episodes)]


class Amortizing:
    token_dtypes: Collection[str] = ()

    def __init__(self, given: Settings) -> None:
        assert isinstance(given.trainset_path, str)
        refuse_others_patches(given)
        self.train = read_documents(given.trainset_path)
        self.valid = read_documents(str(given.validset_path)) if given.validset_path and given.eval is not False else []
        if len(self.train) < (size := given.bank_size):
            raise UserError(
                f"training needs bank_size={size} documents, and {given.trainset_path} has {len(self.train)}"
            )
        self.banks = [self.valid[start : start + size] for start in range(0, len(self.valid), size)]
        self.controls = wrong_banks(self.banks, self.train)
        if not all(self.controls):
            notice("warning: validation has no wrong-bank control: the data has too few articles to make one")
        self.given, self.model = given, MemoryModel(given)
        self.checksum = documents_checksum(self.train)

    def facts(self) -> DataFacts:
        base, n_rows = self.model.base, len(self.train) // self.given.bank_size
        facts = DataFacts({self.checksum: 1.0}, n_rows, base.tokenizer.vocabulary.size, None, {"base": base.checksum})
        return replace(facts, valid_digest=documents_checksum(self.valid) if self.valid else None)

    def build(self, record: Record, world: World, fresh: bool) -> TorchEngine:
        self.record, self.cfg, self.layout = record, record.settings, Layout(record.settings, world)
        self.train_data = self
        self._inherited = rows_read(record, 0)[self.checksum]
        return TorchEngine(self.model, self.cfg, world)  # type: ignore[arg-type]

    def describe(self, progress: Progress) -> list[tuple[str, str]]:
        cfg, model, n_rows = self.cfg, self.model, self.record.data.n_rows
        rows = self._inherited + progress.rows_seen + (cfg.steps_budget - progress.step) * cfg.batch_size
        lines = [
            ("batch", f"{cfg.batch_size} episode(s) of {cfg.bank_size} documents an update; {rows / n_rows:.3g} epochs")
        ]
        for label, documents in (("data", self.train), ("validation", self.valid)):
            pairs = [pair for document in documents for pair in document.questions]
            cut = (
                sum(len(model.encoder_ids(one.text, cut=False)) > cfg.document_tokens for one in documents),
                sum(len(model.prompt_ids(question, cut=False)) > cfg.seq_len for question, _ in pairs),
                sum(len(model.base.tokenizer.encode(f" {answers[0]}")) > MAX_ANSWER_TOKENS for _, answers in pairs),
            )
            counts = f"{len(documents):,} documents, {len(pairs):,} questions"
            lines.append((label, f"{counts}; truncated: {cut[0]} documents, {cut[1]} questions, {cut[2]} answers"))
        return lines if self.valid else lines[:-1]

    def micro_batches(self, rows_seen: int, rows: int | None = None) -> list[Batch]:
        batches = []
        for positions in self.layout.shares(rows_seen):
            # A rank with no row left still runs a forward, or DDP hangs.
            episodes = [self._draw(position) for position in positions] or [self._draw(0, scored=False)]
            batches.append(_batch(episodes, derive_seed(self.cfg.seed, self._inherited + positions.start)))
        return batches

    def validate(self, engine: TorchEngine, stop: StopFlag | None = None) -> dict[str, float | None]:
        """The questions on each bank of neighbouring documents, with it, and as a control with other articles."""
        if not self.valid:
            return {}
        world, sides = engine.world, {"": self.banks} | ({"_wrong_bank": self.controls} if all(self.controls) else {})
        metrics: dict[str, float | None] = {}
        watched = functools.partial(stop.watching, world=world) if stop else iter
        for suffix, banks in sides.items():
            cases = list(zip(self.banks, banks, strict=True))[world.rank :: world.size]
            episodes = (
                self._episode(bank, len(bank), [q for one in asked for q in one.questions])
                for asked, bank in watched(cases)
            )
            metrics[f"valid/loss{suffix}"] = engine.evaluate(_batch([episode]) for episode in episodes)
            with engine.evaluating(), engine.autocast():
                found = [figures for asked, bank in watched(cases) for figures in self._scores(asked, bank)]
            *sums, count = all_sum([*(sum(one[key] for one in found) for key in SCORES), len(found)], world)
            metrics |= {f"valid/{key}{suffix}": total / count for key, total in zip(SCORES, sums, strict=True)}
        return metrics

    def show(self, engine: TorchEngine) -> None:
        notice("`kilnlm memory` adds documents to a bank with this model, and answers from it.")

    def _draw(self, position: int, scored: bool = True) -> Episode:
        cfg, size, position = self.cfg, self.cfg.bank_size, self._inherited + position
        if cfg.sampler == "random" and cfg.began_in_format > 1:  # Before, banks held neighbouring documents.
            members = [self.train[index] for index in drawn_bank(position, len(self.train), size, cfg.sampler_seed)]
        else:
            row = self.layout.row_at(position, self.record.data.n_rows)
            members = self.train[row * size : (row + 1) * size]
        rng = random.Random(derive_seed(cfg.sampler_seed, position))
        bank = rng.sample(members, size)
        n_trained = max(cfg.bank_size - math.floor(cfg.backprop_dropout * cfg.bank_size), 1)
        return self._episode(bank, n_trained, [rng.choice(one.questions) for one in bank[:n_trained]], scored)

    def _episode(
        self, bank: list[Document], n_trained: int, pairs: list[tuple[str, list[str]]], scored: bool = True
    ) -> Episode:
        model, base = self.model, self.model.base
        # An answer that was cut short gets no end-of-text.
        answers = [
            [*base.tokenizer.encode(f" {texts[0]}").tolist(), base.eot_id][: MAX_ANSWER_TOKENS + 1]
            for _, texts in pairs
        ]
        return Episode(
            [model.encoder_ids(one.text) for one in bank],
            n_trained,
            [model.encoder_ids(question) for question, _ in pairs],
            [model.prompt_ids(question) for question, _ in pairs],
            answers if scored else [[IGNORE] for _ in answers],
        )

    def _scores(self, asked: list[Document], bank: list[Document]) -> Iterator[dict[str, float]]:
        pairs = [pair for one in asked for pair in one.questions]
        encoded = self.model.document_encoder([self.model.encoder_ids(one.text) for one in bank])
        return map(
            score, self.model.answer([question for question, _ in pairs], encoded), (texts for _, texts in pairs)
        )


def _batch(episodes: list[Episode], seed: int = 0) -> Batch:
    targets = torch.tensor([id for episode in episodes for answer in episode.answers for id in answer])
    return EpisodeBatch(targets[:0], targets, seed=seed, episodes=tuple(episodes))
