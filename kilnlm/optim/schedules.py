"""The built-in learning rate schedules. Each is a pure function of the settings and the step `t`, counted from 0.

The warm-up comes before them, in engine.py. kilnlm/plugins.py gives them their names for `scheduler`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kilnlm.resolve import Resolved

# For each shape, the fraction of the drop that remains after a fraction x of the decay.
SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "sqrt": lambda x: 1 - math.sqrt(x),
}


def decay(cfg: Resolved, t: int, peak: float, length: float, shape: str) -> float:
    """Hold `peak`, then fall to lr_end over the last `length` steps of the budget."""
    done = t - (cfg.steps_budget - length)
    if done <= 0 or length == 0:
        return peak
    return cfg.lr_end + (peak - cfg.lr_end) * SHAPES[shape](min(done / length, 1))


def constant(cfg: Resolved, t: int) -> float:
    return cfg.lr


def cosine(cfg: Resolved, t: int) -> float:
    return decay(cfg, t, cfg.lr, cfg.steps_budget - cfg.warmup_steps, "cosine")


def linear(cfg: Resolved, t: int) -> float:
    return decay(cfg, t, cfg.lr, cfg.steps_budget - cfg.warmup_steps, "linear")


def inverse_sqrt(cfg: Resolved, t: int) -> float:
    return max(cfg.lr * math.sqrt(cfg.warmup_steps / t), cfg.lr_end)


def wsd(cfg: Resolved, t: int) -> float:
    return decay(cfg, t, cfg.lr, cfg.cooldown_steps, cfg.cooldown_shape)


def branch_cooldown(cfg: Resolved, t: int) -> float:
    """In a cooldown branch, lr_start holds the parent's learning rate at resume_step."""
    return decay(cfg, t, cfg.lr_start, cfg.cooldown_steps, cfg.cooldown_shape)
