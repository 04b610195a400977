"""The learning rate as a pure function of the step."""

import math
from collections.abc import Callable

from experiment.resolve import Resolved

# How much of the way down is left after a share x of a decay.
SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "sqrt": lambda x: 1 - math.sqrt(x),
}


def learning_rate(cfg: Resolved, t: int) -> float:
    """The rate of update t, counted from 0."""
    if t < cfg.warmup_steps:
        return cfg.lr_start + (cfg.lr - cfg.lr_start) * t / cfg.warmup_steps
    return SCHEDULES[cfg.scheduler](cfg, t)


def decay(cfg: Resolved, t: int, peak: float, length: float, shape: str) -> float:
    """Hold `peak`, then fall to lr_end over the last `length` steps of the budget."""
    done = t - (cfg.steps_budget - length)
    if done <= 0 or length == 0:
        return peak
    return cfg.lr_end + (peak - cfg.lr_end) * SHAPES[shape](min(done / length, 1))


SCHEDULES: dict[str | None, Callable[[Resolved, int], float]] = {
    None: lambda cfg, t: cfg.lr,
    "warmup_constant": lambda cfg, t: cfg.lr,
    "warmup_cosine": lambda cfg, t: decay(cfg, t, cfg.lr, cfg.steps_budget - cfg.warmup_steps, "cosine"),
    "warmup_linear": lambda cfg, t: decay(cfg, t, cfg.lr, cfg.steps_budget - cfg.warmup_steps, "linear"),
    "inverse_sqrt": lambda cfg, t: max(cfg.lr * math.sqrt(cfg.warmup_steps / t), cfg.lr_end),
    "wsd": lambda cfg, t: decay(cfg, t, cfg.lr, cfg.cooldown_steps, cfg.cooldown_shape),
    # In a cooldown branch, lr_start holds the parent's rate at resume_step.
    "linear_cooldown": lambda cfg, t: decay(cfg, t, cfg.lr_start, cfg.cooldown_steps, cfg.cooldown_shape),
}
