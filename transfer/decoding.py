"""Continue prompts with a cache."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from models import LanguageModel
from torch_utils import derive_seed


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    n_ids: int  # A padded vocabulary has rows that no text stands for.
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    stop_id: int | None = None

    def choose(self, logits: Tensor, generator: torch.Generator) -> int:
        logits = logits[: self.n_ids]
        if self.temperature == 0:
            return int(logits.argmax())
        values, ids = logits.double().topk(min(self.top_k or len(logits), len(logits)))
        chances = ((values - values[0]) / self.temperature).softmax(0)
        chances[chances.cumsum(0) - chances >= self.top_p] = 0
        return int(ids[torch.multinomial(chances, 1, generator=generator)])


def generate(model: LanguageModel, prompts: dict[int, list[int]], how: Sampling) -> Iterator[tuple[int, int]]:
    return decode(model.eval().next_logits, model.head_weight.device, model.cfg.seq_len, prompts, how)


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
            if row[-1] != how.stop_id:
                yield number, row[-1]
            if row[-1] == how.stop_id or len(row) == len(prompts[number]) + how.max_new_tokens:
                active.remove(number)
        length += 1
