"""Memmapped tokens -> rows -> batches.

An update reads positions [rows_seen, rows_seen + batch_size) of one global stream. Ranks and
micro-batches only cut that range up, so there is no iterator state to save or to get wrong.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kilnlm.corpus.datasets import Datasets
from kilnlm.corpus.order import Mixture, rows_read, shuffled
from kilnlm.corpus.plainlm_order import plainlm_order
from kilnlm.corpus.stream import TokenStream
from kilnlm.experiment.record import Record
from kilnlm.layers.loss import IGNORE
from kilnlm.settings.resolve import Resolved
from torch_utils import World, derive_seed

Row = tuple[TokenStream, int]


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    targets: Tensor
    positions: Tensor | None = None  # of each token in its document, with intra_doc_masking
    seed: int = 0  # for dropout; it depends on the batch's place in the run, and not on the rank
    targets_per_row: float | None = None  # the whole update's mean, where labels leave tokens out

    def arguments(self, device: torch.device) -> list[Any]:
        """For the model's forward."""
        return [x.to(device, non_blocking=True) for x in (self.inputs, self.targets, self.positions) if x is not None]


class Layout:
    """How an update's rows are cut up among ranks and micro-batches, and in what order they come."""

    def __init__(self, cfg: Resolved, world: World) -> None:
        self.cfg, self.world = cfg, world
        # Every rank runs the same number of micro-batches, even where the batch doesn't divide evenly.
        self.n_micro = math.ceil(cfg.batch_size / (world.size * cfg.micro_batch_size))
        self.micro_rows = math.ceil(cfg.batch_size / (world.size * self.n_micro))

    def shares(self, rows_seen: int) -> Iterator[range]:
        """The stream's positions in each of this rank's micro-batches."""
        for micro in range(self.n_micro):
            first = rows_seen + (micro * self.world.size + self.world.rank) * self.micro_rows
            yield range(first, min(first + self.micro_rows, rows_seen + self.cfg.batch_size))

    def row_at(self, n_taken: int, n_rows: int) -> int:
        epoch, row = divmod(n_taken, n_rows)
        return shuffled(row, n_rows, f"{self.cfg.sampler_seed} {epoch}") if self.cfg.sampler == "random" else row


class Loader(Layout):
    def __init__(self, datasets: Datasets, cfg: Resolved, world: World) -> None:
        super().__init__(cfg, world)
        self.datasets = datasets

    def collate(self, rows: list[Row], seed: int = 0, n_targets: int | None = None) -> Batch:
        """Missing rows and tokens are padded and not scored, so that compiled code sees one shape."""
        cfg, shape = self.cfg, (self.micro_rows, self.cfg.seq_len)
        inputs, targets, starts = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64), np.zeros(shape, np.int64)
        for i, (source, row) in enumerate(rows):
            tokens = source.row(row, cfg.seq_len, cfg.vocab_size)
            inputs[i, : len(tokens) - 1] = tokens[:-1]
            targets[i, : len(tokens) - 1] = source.labels(row, tokens, cfg.vocab_size)[1:]
            if cfg.intra_doc_masking:
                found = source.document_starts(row, tokens, self.datasets.separator_id)
                starts[i, found[found < cfg.seq_len]] = found[found < cfg.seq_len]
        if n_targets is not None:
            targets.flat[n_targets:] = IGNORE
        positions = None
        if cfg.intra_doc_masking:
            positions = self._tensor(np.arange(cfg.seq_len) - np.maximum.accumulate(starts, axis=1))
        return Batch(self._tensor(inputs), self._tensor(targets), positions, seed)

    def _tensor(self, array: np.ndarray) -> Tensor:
        if self.world.device.type != "cuda":
            return torch.from_numpy(array)
        with torch.cuda.device(self.world.device):  # A new thread would otherwise open a context on GPU 0.
            return torch.from_numpy(array).pin_memory()


class TrainLoader(Loader):
    def __init__(self, datasets: Datasets, record: Record, world: World) -> None:
        super().__init__(datasets, record.settings, world)
        self._mixture = Mixture(record.data.weights.values())
        # A branch with another mixture goes on in each source where its ancestors left off.
        self._inherited = rows_read(record, 0)
        self._offsets = [self._inherited[fingerprint] for fingerprint in record.data.weights]
        self._plainlm = record.plainlm_shuffle  # A branch of its run finishes its epoch in its order.
        self._pool = ThreadPoolExecutor(self.cfg.num_workers) if self.cfg.num_workers else None
        self._ahead: dict[int, Future[list[Batch]]] = {}

    def micro_batches(self, rows_seen: int) -> list[Batch]:
        """This rank's share of the update that follows rows_seen."""
        if self._pool is None:
            return self._read(rows_seen)
        wanted = (rows_seen + i * self.cfg.batch_size for i in range(self.cfg.num_workers + 1))
        self._ahead = {start: self._ahead.get(start) or self._pool.submit(self._read, start) for start in wanted}
        return self._ahead.pop(rows_seen).result()

    def _read(self, rows_seen: int) -> list[Batch]:
        batches, scored = [], None
        if any(source.is_labelled for source in self.datasets.train):
            rows = map(self._locate, range(rows_seen, rows_seen + self.cfg.batch_size))
            scored = sum(source.n_scored(row, self.cfg.seq_len) for source, row in rows) / self.cfg.batch_size
        for share in self.shares(rows_seen):
            seed = derive_seed(self.cfg.seed, self._inherited.total() + share.start)
            batches.append(replace(self.collate(list(map(self._locate, share)), seed), targets_per_row=scored))
        return batches

    def _locate(self, position: int) -> Row:
        index, taken = self._mixture.locate(position)
        source = self.datasets.train[index]
        taken, n_rows = self._offsets[index] + taken, source.n_rows(self.cfg.seq_len)
        if self._plainlm and self._plainlm[2] == source.fingerprint() and taken < n_rows:
            return source, plainlm_order(n_rows, *self._plainlm[:2])[taken].item()
        return source, self.row_at(taken, n_rows)


class ValidLoader(Loader):
    def __iter__(self) -> Iterator[Batch]:
        """This rank's share. Over all ranks each token is a target once, those of a last, short row too."""
        stream, seq_len, size = self.datasets.valid, self.cfg.seq_len, self.micro_rows
        assert stream
        n_targets = self.datasets.n_valid_targets(self.cfg)
        n_rows = math.ceil(n_targets / seq_len)
        for start in range(0, n_rows, self.world.size * size):  # As many on every rank, if empty, for FSDP2.
            first = start + self.world.rank * size
            rows = [(stream, row) for row in range(first, min(first + size, n_rows))]
            yield self.collate(rows, n_targets=max(n_targets - first * seq_len, 0))


def get_dataloaders(record: Record, datasets: Datasets, world: World) -> tuple[TrainLoader, ValidLoader | None]:
    valid = ValidLoader(datasets, record.settings, world) if datasets.valid else None
    return TrainLoader(datasets, record, world), valid
