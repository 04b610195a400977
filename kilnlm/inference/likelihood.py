"""The log-probability of texts after their contexts, tokenized and cut to length as lm-eval does, in float32.

Batches depend on the texts alone, and ranks take whole batches in turn, so no batch size moves a score.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from kilnlm.inference.scoring import Answer, Ids, Request, tokenized
from kilnlm.inference.sharded import unrounded_weights
from kilnlm.layers.loss import IGNORE
from kilnlm.layers.metrics import LayerMetrics
from kilnlm.messages import Diverged
from kilnlm.vocabulary import Tokenizer
from torch_utils import World, all_gather, reseed

BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Window:
    """One row of input for the model: a request, or a part of a long one."""

    request: int
    ids: Ids  # At most seq_len + 1.
    scored: int  # How many of the last ids are scored.


@dataclass(frozen=True)
class Scorer:
    """Answers a task's requests. Every rank must make the same calls, with the model in eval mode."""

    model: Any
    tokenizer: Tokenizer
    seq_len: int
    world: World
    watching: Callable[[Iterable[Any]], Iterable[Any]] = iter  # Wraps the batches, and may raise to interrupt.

    def __call__(self, requests: Sequence[Request]) -> list[Answer]:
        return self.of_ids(list(tokenized(requests, self.tokenizer, self.seq_len)))

    def whole_texts(self, texts: Sequence[str]) -> list[float]:
        """Each token is scored once, a row at a time, as in lm-eval's rolling tasks. A start token is only read."""
        pairs, owners = [], []
        for number, (first, text) in enumerate(tokenized((("", text) for text in texts), self.tokenizer, self.seq_len)):
            ids = first + text
            for start in range(len(first), len(ids), self.seq_len):
                pairs.append((ids[max(start - self.seq_len, 0) : start], ids[start : start + self.seq_len]))
                owners.append(number)
        totals = [0.0] * len(texts)
        for number, (total, _) in zip(owners, self.of_ids(pairs), strict=True):
            totals[number] += total
        return totals

    def of_ids(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[Answer]:
        batches = list(_batches([one for i, pair in enumerate(pairs) for one in _windows(i, *pair, self.seq_len)]))
        rank, own = self.world.rank, []
        firsts = tqdm(
            range(0, len(batches), self.world.size), "scoring", leave=False, disable=rank > 0 or None, delay=10
        )
        with unrounded_weights(self.model):
            for first in self.watching(firsts):
                if first + rank < len(batches):
                    own += self._run(batches[first + rank])
                else:
                    self._run(batches[-1])  # FSDP2 needs as many forward passes on every rank.
        results = [result for part in all_gather(own, self.world) for result in part]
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
        results = []  # For each scored token, its log-probability, and 1 if another token was more likely.

        def record(logits: Tensor, wanted: Tensor) -> None:
            logs = logits.log_softmax(-1)
            chosen = logs.gather(-1, wanted[:, None])[:, 0]
            results.append(torch.stack((chosen, (chosen < logs.amax(-1)).float()), dim=-1))

        inputs, targets = ids[:, :-1].contiguous().to(device), targets[:, 1:].contiguous().to(device)
        reseed(0)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # Each length would be compiled anew.
            self.model(inputs, targets, metrics=LayerMetrics(record))
        parts = torch.cat(results).cpu().double().split([one.scored for one in batch])
        return [(one.request, *part.sum(0).tolist()) for one, part in zip(batch, parts, strict=True)]


def _windows(request: int, context: Ids, continuation: Ids, seq_len: int) -> Iterator[Window]:
    """A context loses its start. A continuation that is longer than a row goes half a row at a time."""
    ids, stride = context + continuation, seq_len if len(continuation) <= seq_len else math.ceil(seq_len / 2)
    for start in range(len(context), len(ids), stride):
        end = min(start + stride, len(ids))
        yield Window(request, ids[max(end - seq_len - 1, 0) : end], end - start)


def _batches(windows: list[Window]) -> Iterator[list[Window]]:
    """Group windows of similar length, the longest first."""
    windows, start = sorted(windows, key=lambda one: -len(one.ids)), 0
    while start < len(windows):
        n_rows = max(BATCH_TOKENS // len(windows[start].ids), 1)
        yield windows[start : start + n_rows]
        start += n_rows
