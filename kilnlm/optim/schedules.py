"""The learning rate as a pure function of the step."""

import math
from collections.abc import Callable

from kilnlm.messages import UserError
from kilnlm.settings.registry import SHARED, find
from kilnlm.settings.resolve import Resolved

SCHEDULES = SHARED["schedule"]  # kilnlm/settings/registry.py names the functions below

# How much of the way down is left after a share x of a decay.
SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "sqrt": lambda x: 1 - math.sqrt(x),
}


def learning_rate(cfg: Resolved, t: int) -> float:
    """The rate of update t, counted from 0."""
    schedule = find("schedule", cfg.scheduler, cfg.plugins)
    if schedule.warm_up and t < cfg.warmup_steps:
        return cfg.lr_start + (cfg.lr - cfg.lr_start) * t / cfg.warmup_steps
    rate = schedule(cfg, t)
    if not hasattr(rate, "__float__") or not 0 <= rate < math.inf:
        raise UserError(f"scheduler={cfg.scheduler} gives the rate {rate} at step {t}")
    return float(rate)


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
    """In a cooldown branch, lr_start holds the parent's rate at resume_step."""
    return decay(cfg, t, cfg.lr_start, cfg.cooldown_steps, cfg.cooldown_shape)
