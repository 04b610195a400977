"""Memmapped tokens -> rows -> batches.

An update reads positions [rows_seen, rows_seen + batch_size) of one global stream. Ranks and
micro-batches only cut that range up, so there is no iterator state to save or to get wrong.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from corpus.datasets import Datasets
from corpus.stream import TokenStream
from experiment.resolve import Resolved
from layers.loss import IGNORE
from torch_utils import World


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    targets: Tensor
    position: int = 0  # of its first row in the stream; seeds dropout


def collate(rows: list[np.ndarray], shape: tuple[int, int], position: int, device: torch.device) -> Batch:
    """Missing rows and tokens are padded and not scored, so that compiled code sees one shape."""
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
    for i, row in enumerate(rows):
        inputs[i, : len(row) - 1], targets[i, : len(row) - 1] = row[:-1], row[1:]
    tensors = [torch.from_numpy(inputs), torch.from_numpy(targets)]
    if device.type == "cuda":
        with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
            tensors = [tensor.pin_memory() for tensor in tensors]
    return Batch(tensors[0], tensors[1], position)


class TrainLoader:
    def __init__(self, datasets: Datasets, cfg: Resolved, world: World) -> None:
        self.datasets, self.cfg, self.world = datasets, cfg, world
        # Every rank runs the same number of micro-batches, even where the batch doesn't divide evenly.
        self.n_micro = math.ceil(cfg.batch_size / (world.size * cfg.micro_batch_size))
        self.micro_rows = math.ceil(cfg.batch_size / (world.size * self.n_micro))
        self._pool = ThreadPoolExecutor(cfg.num_workers) if cfg.num_workers else None
        self._ahead: dict[int, Future[list[Batch]]] = {}

    def micro_batches(self, rows_seen: int) -> list[Batch]:
        """This rank's share of the update that follows rows_seen."""
        if self._pool is None:
            return self._read(rows_seen)
        wanted = (rows_seen + i * self.cfg.batch_size for i in range(self.cfg.num_workers + 1))
        self._ahead = {start: self._ahead.get(start) or self._pool.submit(self._read, start) for start in wanted}
        return self._ahead.pop(rows_seen).result()

    def _read(self, rows_seen: int) -> list[Batch]:
        cfg, batches = self.cfg, []
        seed = cfg.sampler_seed if cfg.sampler == "random" else None
        for micro in range(self.n_micro):
            first = rows_seen + (micro * self.world.size + self.world.rank) * self.micro_rows
            positions = range(first, min(first + self.micro_rows, rows_seen + cfg.batch_size))
            located = (self.datasets.locate(position, cfg.seq_len, seed) for position in positions)
            rows = [source.row(row, cfg.seq_len, cfg.vocab_size) for source, row in located]
            batches.append(collate(rows, (self.micro_rows, cfg.seq_len), first, self.world.device))
        return batches


class ValidLoader:
    """This rank's share of the validation tokens. Over all ranks each is a target once, the last short row too."""

    def __init__(self, stream: TokenStream, cfg: Resolved, world: World, micro_rows: int) -> None:
        self.stream, self.cfg, self.world, self.micro_rows = stream, cfg, world, micro_rows
        self.n_targets = min(stream.n_targets(), cfg.valid_tokens or stream.n_targets())

    def __iter__(self) -> Iterator[Batch]:
        seq_len, size = self.cfg.seq_len, self.micro_rows
        n_rows = math.ceil(self.n_targets / seq_len)
        for first in range(self.world.rank * size, n_rows, self.world.size * size):
            rows = [
                self.stream.row(i, seq_len, self.cfg.vocab_size)[: self.n_targets - i * seq_len + 1]
                for i in range(first, min(first + size, n_rows))
            ]
            yield collate(rows, (size, seq_len), first, self.world.device)


def get_dataloaders(cfg: Resolved, datasets: Datasets, world: World) -> tuple[TrainLoader, ValidLoader | None]:
    train = TrainLoader(datasets, cfg, world)
    return train, ValidLoader(datasets.valid, cfg, world, train.micro_rows) if datasets.valid else None
