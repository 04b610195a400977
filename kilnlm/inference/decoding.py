"""Generate text: sample one token after another, with a key-value cache where the model supports one."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kilnlm.messages import UserError, first_line, notice
from models import LanguageModel
from torch_utils import derive_seed, without_tf32

PROBED_STEPS = 6
CACHE_TOLERANCE = 2e-4  # of the largest logit


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    n_ids: int  # The tokenizer's size. A model's vocabulary may be padded beyond it.
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    stop_id: int | None = None
    batch_rows: int = 32
    more_stop_ids: Collection[int] = ()

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        logits = logits[: self.n_ids]
        if self.temperature == 0:
            return int(logits.argmax())
        values, ids = logits.double(), torch.arange(len(logits))
        if self.top_k or self.top_p < 1:  # Sorting takes longer than a small model does.
            values, ids = values.topk(min(self.top_k or len(values), len(values)))
        probabilities = ((values - values.max()) / self.temperature).softmax(0)
        totals = probabilities.cumsum(0)
        totals = totals[totals - probabilities < self.top_p]
        draw = torch.rand((), dtype=totals.dtype, generator=generator)
        return int(ids[torch.searchsorted(totals, (1 - draw) * totals[-1])])


def require_causal(model: LanguageModel) -> None:
    if not model.causal:
        raise UserError(f"objective={model.cfg.objective} is not causal, so its model can't generate token by token")


def generate(model: LanguageModel, prompts: dict[int, list[int]], how: Sampling) -> Iterator[tuple[int, int]]:
    """Yield a prompt's number and its next id, as they are sampled.

    Prompts share a batch only if their lengths are close, since the longer ones wait for the shortest.
    """
    require_causal(model)
    model, context = model.eval(), model.cfg.seq_len
    problem = cache_problem(model, min(max(map(len, prompts.values())) + how.max_new_tokens, context))
    if problem:
        notice(f"note: {problem}, so each new token runs the whole text again")

    def next_logits(ids: Tensor, cache: Any) -> tuple[Tensor, Any]:
        return (model.logits(ids)[:, -1], None) if problem else model.next_logits(ids, cache)

    waiting = sorted(prompts, key=lambda number: len(prompts[number]))
    while waiting:
        limit = len(prompts[waiting[0]]) + how.max_new_tokens
        group = [number for number in waiting[: how.batch_rows] if len(prompts[number]) <= limit]
        yield from decode(next_logits, model.device, context, {n: prompts[n] for n in group}, how)
        del waiting[: len(group)]


@torch.no_grad()
@without_tf32()
def cache_problem(model: LanguageModel, length: int) -> str | None:
    """What is wrong with decoding from the model's cache, or None if nothing is.

    A few cached steps near the start and the end of a text are compared with one pass over all of it.
    That also finds a model whose early positions change as the text grows, which makes any cache stale.
    """
    ids = torch.randint(model.cfg.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    ids, worst = ids.to(model.device), 0.0
    expected = model.logits(ids)
    try:
        for first in {min(2, length), max(length - PROBED_STEPS, 1)}:
            cache = None
            for end in range(first, min(first + PROBED_STEPS, length) + 1):
                logits, cache = model.next_logits(ids[:, :end], cache)
                worst = max(worst, (logits - expected[:, end - 1]).abs().nan_to_num(math.inf).max().item())
    except Exception as error:
        return f"decoding from a cache fails ({first_line(error)})"
    wrong = worst > CACHE_TOLERANCE * expected.abs().max()
    return f"decoding from a cache gives logits that are off by {worst:.2g}" if wrong else None


@torch.no_grad()
def decode(
    next_logits: Callable[[Tensor, Any], tuple[Tensor, Any]],
    device: torch.device,
    context: int,
    prompts: dict[int, list[int]],
    how: Sampling,
) -> Iterator[tuple[int, int]]:
    """Yields a prompt's number and its next id, as they come.

    Nothing is padded, so a row gives what it would give alone, in any architecture. All start at the
    shortest prompt's end, and a longer prompt is fed its own tokens until it has caught up.
    """
    length = min(map(len, prompts.values()))
    rows = {number: prompt[:length] for number, prompt in prompts.items()}
    generators = {number: torch.Generator().manual_seed(derive_seed(how.seed, number)) for number in prompts}
    active, cache, start, stride = set(prompts), None, 0, max(context // 2, 1)
    while active:
        if length - start > context:  # The window moves on by half, and the cache is built anew.
            start, cache = stride * math.ceil((length - context) / stride), None
        window = torch.tensor([row[start:] for row in rows.values()], device=device)
        logits, cache = next_logits(window, cache)
        for (number, row), scores in zip(rows.items(), logits.cpu(), strict=True):
            if number not in active or length < len(prompts[number]):
                row.append(prompts[number][length] if number in active else 0)
                continue
            row.append(how.choose(scores, generators[number]))
            ended = row[-1] == how.stop_id or row[-1] in how.more_stop_ids
            if not ended:
                yield number, row[-1]
            if ended or len(row) == len(prompts[number]) + how.max_new_tokens:
                active.remove(number)
        length += 1
