"""From memory-mapped token files to micro-batches.

The tokens are cut into rows of `seq_len` inputs, and each target is the token after its input. The training rows form
one endless stream, in which the row at any position can be computed directly: each epoch is a permutation that depends
only on the seed and the epoch's number, and several sources are interleaved in a fixed pattern.

An update reads the positions [rows_seen, rows_seen + batch_size) of that stream, which are its global batch. Ranks and
micro-batches only divide that range among themselves, in parts of at most `micro_batch_size` rows. So the one integer
`rows_seen` says where a resumed run or a branch continues, with any number of ranks, and the loader has no state to
save. Only a stage or a branch with other training data starts a new stream. In a source that has been read before, that
stream goes on after those rows.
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
from kilnlm.corpus.order import Mixture, rows_read, shuffled, stretch_at, stretches
from kilnlm.corpus.stream import TokenStream
from kilnlm.identity import Record
from kilnlm.layers.loss import IGNORE
from kilnlm.resolve import Resolved
from torch_utils import World, derive_seed

Row = tuple[TokenStream, int, int]  # A source, the number of a row in it, and where in that row to start.


@dataclass(frozen=True)
class Batch:
    """One micro-batch. A target of IGNORE is not scored."""

    inputs: Tensor  # [rows, seq_len]
    targets: Tensor  # [rows, seq_len]
    positions: Tensor | None = None  # Each token's position in its document, with intra_doc_masking.
    seed: int = 0  # For dropout. It depends on the batch's place in the stream, and not on the rank.
    targets_per_row: float | None = None  # The global batch's mean, if the data has labels that mask some targets.
    row_seeds: tuple[int, ...] = ()  # For an objective's noise. Each depends on its row's place in the stream alone.

    def arguments(self, device: torch.device) -> list[Any]:
        """The arguments of the model's forward."""
        return [x.to(device, non_blocking=True) for x in (self.inputs, self.targets, self.positions) if x is not None]


class Layout:
    """How a global batch is divided among ranks and micro-batches, and in what order a source's rows come."""

    def __init__(self, cfg: Resolved, world: World, batch_size: int | None = None, seq_len: int | None = None) -> None:
        self.cfg, self.world = cfg, world
        self.batch_size, self.seq_len = batch_size or cfg.batch_size, seq_len or cfg.seq_len
        # Every rank must run the same number of micro-batches. If the batch doesn't divide evenly, the last are padded.
        self.accumulation_steps = math.ceil(self.batch_size / (world.size * cfg.micro_batch_size))
        self.micro_batch_size = math.ceil(self.batch_size / (world.size * self.accumulation_steps))

    def shares(self, rows_seen: int) -> Iterator[range]:
        """For each of this rank's micro-batches, the positions in the stream that it reads."""
        for index in range(self.accumulation_steps):
            first = rows_seen + (index * self.world.size + self.world.rank) * self.micro_batch_size
            yield range(first, min(first + self.micro_batch_size, rows_seen + self.batch_size))

    def row_at(self, n_taken: int, n_rows: int) -> int:
        """The row that a source of `n_rows` rows gives next, after `n_taken` have been taken from it."""
        epoch, row = divmod(n_taken, n_rows)
        return shuffled(row, n_rows, f"{self.cfg.sampler_seed} {epoch}") if self.cfg.sampler == "random" else row


class TrainLoader:
    def __init__(self, datasets: Datasets, record: Record, world: World) -> None:
        self.datasets, self.cfg, self.world = datasets, record.settings, world
        self._sources = dict(zip(record.data.keys, datasets.train, strict=True))
        self._stretches = stretches(record)  # There is one, unless stages change the data or the length of the rows.
        self._rows_inherited = sum(n for _, n in record.earlier_data)  # What a branch's ancestors read of other data.
        self._plainlm_shuffle = record.plainlm_shuffle
        self._pool = ThreadPoolExecutor(self.cfg.num_workers) if self.cfg.num_workers else None
        self._prefetched: dict[tuple[int, int], Future[list[Batch]]] = {}

    def micro_batches(self, rows_seen: int, batch_size: int | None = None) -> list[Batch]:
        """This rank's part of the global batch that starts at `rows_seen`. Threads read the next few ahead."""
        size = batch_size or self.cfg.batch_size
        if self._pool is None:
            return self._read(rows_seen, size)
        wanted = [(rows_seen + ahead * size, size) for ahead in range(self.cfg.num_workers + 1)]
        self._prefetched = {key: self._prefetched.get(key) or self._pool.submit(self._read, *key) for key in wanted}
        return self._prefetched.pop((rows_seen, size)).result()

    def _read(self, rows_seen: int, batch_size: int) -> list[Batch]:
        stretch = stretch_at(self._stretches, rows_seen)
        layout = Layout(self.cfg, self.world, batch_size, stretch.seq_len)
        mixture, keys = Mixture(stretch.weights.values()), list(stretch.weights)
        read_before = rows_read(stretch.earlier)

        def locate(position: int) -> Row:
            n_full_rows, piece = divmod(position - stretch.first_row, stretch.pieces)
            index, n_taken = mixture.locate(stretch.position + n_full_rows)
            source = self._sources[keys[index]]
            return source, self._row_of(source, read_before[keys[index]] + n_taken, layout), piece * stretch.seq_len

        targets_per_row = None
        if any(source.is_labelled for source in self.datasets.train):
            all_rows = map(locate, range(rows_seen, rows_seen + batch_size))
            targets_per_row = sum(source.n_scored(row, self.cfg.seq_len) for source, row, _ in all_rows) / batch_size
        batches = []
        for share in layout.shares(rows_seen):
            batch = collate(list(map(locate, share)), self.datasets, layout)
            seed = derive_seed(self.cfg.seed, self._rows_inherited + share.start)
            row_seeds = tuple(derive_seed(self.cfg.seed, "row", self._rows_inherited + row) for row in share)
            batches.append(replace(batch, seed=seed, targets_per_row=targets_per_row, row_seeds=row_seeds))
        return batches

    def _row_of(self, source: TokenStream, n_taken: int, layout: Layout) -> int:
        n_rows = source.n_rows(self.cfg.seq_len)
        if self._plainlm_shuffle:  # A branch of a plainLM run finishes the first epoch in plainLM's order.
            from kilnlm.plainlm import plainlm_order

            seed, n_ranks, shuffled_source = self._plainlm_shuffle
            if shuffled_source == source.key and n_taken < n_rows:
                return int(plainlm_order(n_rows, seed, n_ranks)[n_taken])
        return layout.row_at(n_taken, n_rows)


class ValidLoader:
    def __init__(self, datasets: Datasets, cfg: Resolved, world: World) -> None:
        self.datasets, self.cfg, self.world = datasets, cfg, world

    def __iter__(self) -> Iterator[Batch]:
        """This rank's batches. Over all ranks each token is a target once, including those of a short last row."""
        stream, seq_len = self.datasets.valid, self.cfg.seq_len
        assert stream
        layout = Layout(self.cfg, self.world)
        size = layout.micro_batch_size
        n_targets = self.datasets.n_valid_targets(self.cfg)
        n_rows = math.ceil(n_targets / seq_len)
        # Every rank gets the same number of batches, even if some are empty, or FSDP2 would hang.
        for start in range(0, n_rows, self.world.size * size):
            first = start + self.world.rank * size
            rows = [(stream, row, 0) for row in range(first, min(first + size, n_rows))]
            batch = collate(rows, self.datasets, layout, max_targets=max(n_targets - first * seq_len, 0))
            # The run's seed has no part in these, so that all runs are validated on the same noise.
            yield replace(batch, row_seeds=tuple(derive_seed("valid", row) for _, row, _ in rows))


def collate(rows: list[Row], datasets: Datasets, layout: Layout, max_targets: int | None = None) -> Batch:
    """Read rows into a micro-batch. What is missing is padded and not scored, so that compiled code sees one shape."""
    cfg, device = layout.cfg, layout.world.device
    shape = (layout.micro_batch_size, layout.seq_len)
    inputs, targets = np.empty(shape, np.int64), np.empty(shape, np.int64)
    inputs[len(rows) :], targets[len(rows) :] = 0, IGNORE
    document_starts = np.zeros(shape if cfg.intra_doc_masking else 0, np.int64)  # A start holds its column's number.
    for i, (source, row, first) in enumerate(rows):
        tokens = source.row(row, cfg.seq_len)
        length = min(len(tokens) - 1, layout.seq_len)
        inputs[i, :length] = tokens[first : first + length]
        targets[i, :length] = source.labels(row, tokens)[first + 1 : first + 1 + length]
        if length < layout.seq_len:
            inputs[i, length:], targets[i, length:] = 0, IGNORE
        if cfg.intra_doc_masking:
            starts = source.document_starts(row, tokens, datasets.separator_id) - first
            starts = starts[(starts > 0) & (starts < layout.seq_len)]
            document_starts[i, starts] = starts
    if max_targets is not None:
        targets.flat[max_targets:] = IGNORE
    positions = None
    if cfg.intra_doc_masking:
        positions = _to_tensor(np.arange(layout.seq_len) - np.maximum.accumulate(document_starts, axis=1), device)
    return Batch(_to_tensor(inputs, device), _to_tensor(targets, device), positions)


def _to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """A tensor in host memory, which is pinned if it is going to a GPU."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    with torch.cuda.device(device):  # A new thread would otherwise open a context on GPU 0.
        return torch.from_numpy(array).pin_memory()
