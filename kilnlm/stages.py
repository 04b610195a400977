"""Stages: stretches of a run that differ in their data, the length of their rows, or their global batch."""

import bisect
import math
from fractions import Fraction
from typing import Any, NamedTuple

from kilnlm.settings import Settings, Values

ENDLESS = 1 << 62
Starts = dict[int, Values]  # From the first step of each stage to its overrides.


class Stage(NamedTuple):
    first: int
    end: int  # The step after its last one.
    trainset_path: Any
    seq_len: int
    batch_size: int

    def n_steps(self, first: int, end: int) -> int:
        """How many of the steps in range(first, end) lie in this stage."""
        return max(min(self.end, end) - max(self.first, first), 0)


def timeline(cfg: Settings, *schedules: Starts) -> list[Stage]:
    """Divide the steps wherever one of the schedules changes. A later schedule overrides an earlier one."""
    edges, stages = sorted({0}.union(*schedules)), []
    for first, end in zip(edges, [*edges[1:], ENDLESS], strict=True):
        values: Values = {"trainset_path": cfg.trainset_path, "seq_len": cfg.seq_len, "batch_size": cfg.batch_size}
        for starts in schedules:
            values |= starts.get(max((step for step in starts if step <= first), default=0), {})
        stages.append(Stage(first, end, **values))
    return stages


def tokens_in(stages: list[Stage], first: int, end: int) -> int:
    return sum(stage.n_steps(first, end) * stage.batch_size * stage.seq_len for stage in stages)


def ramp_starts(cfg: Settings, ramp_steps: int) -> Starts:
    """The batch ramp is a short way to write stages of equal length, in each of which the batch doubles."""
    if not cfg.batch_size_start or not cfg.batch_size:
        return {}
    count = ((cfg.batch_size - 1) // cfg.batch_size_start).bit_length()
    doubling = {ramp_steps * k // count: {"batch_size": cfg.batch_size_start << k} for k in range(count)}
    return doubling | {ramp_steps: {}}


def stage_starts(cfg: Settings, ramp: Starts, n_steps: int, tokens: Fraction | None, done: tuple[int, int]) -> Starts:
    """Find each stage's first step. Shares are of `tokens` if that is the budget, and otherwise of `n_steps`.

    `done` has the steps and the tokens that a branch has inherited.
    """
    starts: Starts = {}
    for key, overrides in (cfg.stages or {}).items():
        if key.startswith("step"):
            step = int(key.removeprefix("step"))
        elif tokens is None:
            step = math.ceil(_share(key) * n_steps)
        else:
            so_far, steps = timeline(cfg, ramp, starts), range(done[0], done[0] + math.ceil(tokens))
            left = math.ceil(_share(key) * tokens) - done[1]
            step = done[0] + bisect.bisect_left(steps, left, key=lambda end: tokens_in(so_far, done[0], end))
        starts[step] = dict(overrides)
    return starts


def _share(key: str) -> Fraction:
    return Fraction(key.removesuffix("%")) / 100
