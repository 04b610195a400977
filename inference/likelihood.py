"""The log-probability of texts after their contexts, tokenized and cut to length as lm-eval does, in float32.

Batches depend on the texts alone, and ranks take whole batches in turn, so no batch size moves a score.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from corpus.tokenizers import Tokenizer
from layers.loss import IGNORE
from support.messages import Diverged
from torch_utils import World, reseed

BATCH_TOKENS, HEAD_ROWS = 2048, 256
Ids = list[int]


@dataclass(frozen=True)
class Window:
    request: int
    ids: Ids  # at most seq_len + 1
    scored: int  # how many of the last ones


class RecordingHead:
    """Stands in for head_loss, as layers/labelled.py does, and keeps each scored token's result."""

    def __init__(self) -> None:
        self.results: list[Tensor] = []  # rows of a log-probability, and 1 where another token was likelier

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor, compiled: bool = False) -> Tensor:
        hidden, targets = hidden[targets != IGNORE], targets[targets != IGNORE]
        for part, wanted in zip(hidden.split(HEAD_ROWS), targets.split(HEAD_ROWS), strict=True):
            self.count(F.linear(part, weight), wanted)
        return hidden.new_zeros(())

    def count(self, logits: Tensor, targets: Tensor) -> None:
        if not (kept := targets != IGNORE).all():
            logits, targets = logits[kept], targets[kept]
        logs = logits.float().log_softmax(-1)
        chosen = logs.gather(-1, targets[:, None])[:, 0]
        self.results.append(torch.stack((chosen, (chosen < logs.amax(-1)).float()), dim=-1))


@dataclass(frozen=True)
class Scorer:
    """Every rank must make the same calls, with the model in eval mode."""

    model: Any
    tokenizer: Tokenizer
    seq_len: int
    world: World
    watching: Callable[[Iterable[Any]], Iterable[Any]] = iter  # lets a request to stop through

    def __call__(self, requests: Sequence[tuple[str, str]]) -> list[tuple[float, bool]]:
        encode, vocabulary, pairs = functools.lru_cache(4)(self.encode), self.tokenizer.vocabulary, []
        for context, continuation in requests:
            before = encode(context.rstrip())  # A space belongs to the word after it.
            after = encode(context + continuation)[len(before) :] or encode(continuation)
            pairs.append((vocabulary.start_ids + before or [vocabulary.eot_id], after))
        return self.of_ids(pairs)

    def encode(self, text: str) -> Ids:
        return self.tokenizer.encode(text).tolist()

    def of_ids(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[tuple[float, bool]]:
        batches = list(_batches([one for i, pair in enumerate(pairs) for one in _windows(i, *pair, self.seq_len)]))
        size, results = self.world.size, []
        firsts = tqdm(
            range(0, len(batches), size), "scoring", leave=False, disable=self.world.rank > 0 or None, delay=10
        )
        for first in self.watching(firsts):
            # FSDP2 needs as many forward passes on every rank, so one that has no batch left runs the shortest.
            found = self._run(batches[min(first + self.world.rank, len(batches) - 1)])
            results += found * (first + self.world.rank < len(batches))
        if size > 1:
            gathered: list[Any] = [None] * size
            dist.all_gather_object(gathered, results)
            results = [result for part in gathered for result in part]
        totals, greedy = [0.0] * len(pairs), [True] * len(pairs)
        for request, total, misses in sorted(results):
            totals[request] += total
            greedy[request] &= not misses
        if not all(map(math.isfinite, totals)):
            raise Diverged("diverged: a task's log-probability is not finite")
        return list(zip(totals, greedy, strict=True))

    def _run(self, batch: list[Window]) -> list[tuple[Any, ...]]:
        width, device = len(batch[0].ids), self.world.device
        ids = torch.tensor([one.ids + [0] * (width - len(one.ids)) for one in batch])
        targets = torch.full_like(ids, IGNORE)
        for row, one in enumerate(batch):
            span = slice(len(one.ids) - one.scored, len(one.ids))
            targets[row, span] = ids[row, span]
        of_training, self.model.labelled = self.model.labelled, (head := RecordingHead())
        reseed(0)
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # Each length would be compiled anew.
                self.model(ids[:, :-1].contiguous().to(device), targets[:, 1:].contiguous().to(device))
        finally:
            self.model.labelled = of_training
        parts = torch.cat(head.results).cpu().double().split([one.scored for one in batch])
        return [(one.request, *part.sum(0).tolist()) for one, part in zip(batch, parts, strict=True)]


def _windows(request: int, context: Ids, continuation: Ids, seq_len: int) -> Iterator[Window]:
    """A context loses its start. A continuation that is longer than a row goes half a row at a time."""
    ids, stride = context + continuation, seq_len if len(continuation) <= seq_len else math.ceil(seq_len / 2)
    for start in range(len(context), len(ids), stride):
        end = min(start + stride, len(ids))
        yield Window(request, ids[max(end - seq_len - 1, 0) : end], end - start)


def _batches(windows: list[Window]) -> Iterator[list[Window]]:
    """Of about one length each, the longest first."""
    windows, start = sorted(windows, key=lambda one: -len(one.ids)), 0
    while start < len(windows):
        yield (batch := windows[start : start + max(BATCH_TOKENS // len(windows[start].ids), 1)])
        start += len(batch)
