"""Settings as the run uses them: budgets as steps, fractions as counts, alternatives as one key."""

import bisect
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from kilnlm.messages import UserError
from kilnlm.plugins import find
from kilnlm.settings import BUDGETS, Settings

# These settings are filled in from others, so two runs may differ in them although the user wrote the same.
OPEN_KEYS = (
    *BUDGETS, "vocab_size", "n_kv_heads", "warmup_steps", "cooldown_steps", "cooldown_ratio", "lr_start", "lr_end",
    "lr_end_pct", "batch_ramp_steps",
)  # fmt: skip


class Resolved(Settings):
    """Settings in which everything that could be left open is filled in. Resolving them again changes nothing."""

    vocab_size: int = 0
    sampler_seed: int = 0
    n_kv_heads: int = 0
    steps_budget: int = 0
    micro_batch_size: int = 0
    batch_size: int = 0
    warmup_steps: int = 0
    cooldown_steps: int = 0
    lr_start: float = 0.0
    lr_end: float = 0.0

    @property
    def decay_start(self) -> int:
        """Under a schedule that can be extended, no learning rate up to this step depends on the budget."""
        return self.steps_budget - self.cooldown_steps

    @property
    def last_step(self) -> int:
        """The step at which this process stops: the end of the budget, or stop_at_step."""
        return min(self.steps_budget, self.stop_at_step or self.steps_budget)

    def is_due(self, step: int, interval: float | None) -> bool:
        return step == self.steps_budget or (interval is not None and step % interval == 0)

    def rows_at(self, step: int) -> int:
        """The global batch of update `step`, counted from 0."""
        return self.rows_in(step, step + 1)

    def rows_in(self, first: int, end: int) -> int:
        """The rows that the updates in range(first, end) read together."""
        return _rows_in(first, end, self.batch_size, self.batch_size_start, int(self.batch_ramp_steps or 0))


def _rows_in(first: int, end: int, batch_size: int, start_size: int | None, ramp: int) -> int:
    """The batch doubles in stages of equal length, so that compiled code sees few shapes."""
    sizes = [start_size << k for k in range(((batch_size - 1) // start_size).bit_length())] if start_size else []
    edges = [0, *(ramp * (k + 1) // len(sizes) for k in range(len(sizes))), end]
    stages = zip([*sizes, batch_size], itertools.pairwise(edges), strict=True)
    return sum(size * max(min(high, end) - max(low, first), 0) for size, (low, high) in stages)


def global_batch(cfg: Settings, world_size: int) -> int:
    if cfg.batch_size:
        return cfg.batch_size
    assert cfg.micro_batch_size != "auto", "the checks refuse auto without batch_size"
    return cfg.micro_batch_size * (cfg.grad_accumulation_steps or 1) * world_size


def resolve(
    cfg: Settings, vocab_size: int, train_rows: int, world_size: int, inherited: Sequence[int] | None = None
) -> Resolved:
    """Fill in what depends on the data and on the number of processes.

    For a branch, `inherited` holds its parent's steps, rows, and rows of the same data, which count towards the budget.
    """
    batch_size = global_batch(cfg, world_size)
    budget = _budget(cfg, batch_size, train_rows, *inherited or (0, 0, 0))
    schedule, cooldown = find("schedule", cfg.scheduler), 0
    if cfg.is_cooldown:
        cooldown = _branch_cooldown(cfg, budget, batch_size, inherited[1] if inherited else None)
        budget = (cfg.resume_step or 0) + cooldown
    elif schedule.may_read("cooldown_steps"):
        cooldown = _count(cfg.cooldown_ratio or cfg.cooldown_steps, budget)
    warmup = _count(cfg.warmup_steps, budget) if schedule.may_read("warmup_steps") else 0
    if cfg.scheduler == "inverse_sqrt":
        warmup = max(warmup, 1)
    if warmup + cooldown > budget:
        phases = f"warmup_steps ({warmup})" + (f" plus cooldown_steps ({cooldown})" if cooldown else "")
        raise UserError(f"{phases} is longer than the budget of {budget} steps")

    ramp = _count(cfg.batch_ramp_steps, budget) if cfg.batch_size_start else None
    if ramp == 0:
        raise UserError(f"batch_ramp_steps comes to 0 of {budget} steps: give it as a whole number")
    if train_rows and (cfg.batch_size_start or 0) > batch_size:
        raise UserError(f"batch_size_start ({cfg.batch_size_start}) is above the batch of {batch_size} rows")

    def interval(steps: float | None) -> int | None:
        return max(1, _count(steps, budget)) if steps else None

    known: dict[str, Any] = {
        "vocab_size": cfg.vocab_size or vocab_size,
        "sampler": cfg.sampler.removeprefix("stateful_"),
        "sampler_seed": cfg.seed if cfg.sampler_seed is None else cfg.sampler_seed,
        "n_kv_heads": cfg.n_kv_heads or cfg.n_heads,
        "steps_budget": budget,
        "batch_size": batch_size,
        # For auto this is only an upper limit, which kilnlm/capacity.py lowers to what fits.
        "micro_batch_size": batch_size if cfg.micro_batch_size == "auto" else cfg.micro_batch_size,
        "batch_ramp_steps": ramp,
        "warmup_steps": warmup,
        "cooldown_steps": cooldown,
        "lr_start": cfg.lr_start or 0.0,
        "lr_end": (cfg.lr_end_pct or 0.0) * cfg.lr if cfg.lr_end is None else cfg.lr_end,
        "eval": bool(cfg.validset_path) if cfg.eval is None else cfg.eval,
        "eval_every_steps": interval(cfg.eval_every_steps),
        "log_every_steps": interval(cfg.log_every_steps),
        "save_every_steps": interval(cfg.save_every_steps),
    }
    converted = dict.fromkeys(("tokens_budget", "epochs", "grad_accumulation_steps", "cooldown_ratio", "lr_end_pct"))
    return Resolved.from_dict(cfg.to_dict() | known | converted)


def with_budget_for(cfg: Settings, n_params: int | None) -> Settings:
    """Turn tokens_per_param into the tokens_budget of a model with this many active parameters, before resolving."""
    if cfg.tokens_per_param is None:
        return cfg
    if n_params is None:
        raise UserError("this model's active parameters can't be counted, so give tokens_budget for tokens_per_param")
    return cfg.replace(tokens_per_param=None, tokens_budget=math.floor(_exact(cfg.tokens_per_param) * n_params))


def resolve_model(cfg: Settings, vocab_size: int, train_rows: int) -> Resolved:
    """Settings that are good for building the model, before its size and thus the budget is known."""
    return resolve(with_budget_for(cfg, 1 << 50), vocab_size, train_rows, world_size=1)


def _exact(value: float) -> Fraction:
    """The decimal that the user wrote: in floats, 0.29 of 100 steps would round down to 28."""
    return Fraction(str(value))


def _count(steps: float | None, budget: int) -> int:
    """A number of steps, which may have been given as a fraction of the budget."""
    if not steps:
        return 0
    return math.floor(_exact(steps) * budget) if steps < 1 else int(steps)


def _budget(cfg: Settings, batch_size: int, train_rows: int, steps: int, all_rows: int, own_rows: int) -> int:
    """The length of the run in steps. The last three arguments are what a branch has inherited."""
    assert cfg.tokens_per_param is None, "with_budget_for must come first"
    if cfg.tokens_budget is not None:
        name, rows, done = "tokens_budget", Fraction(cfg.tokens_budget, cfg.seq_len), all_rows
    elif cfg.epochs is not None:
        name, rows, done = "epochs", _exact(cfg.epochs) * train_rows, own_rows
    else:
        return cfg.steps_budget or 0
    if rows < batch_size:
        raise UserError(f"{name}={getattr(cfg, name)} is {math.floor(rows)} rows, less than one update of {batch_size}")
    if not cfg.batch_size_start:
        return steps + (rows - done) // batch_size

    def read_by(end: int) -> int:
        return done + _rows_in(steps, end, batch_size, cfg.batch_size_start, _count(cfg.batch_ramp_steps, end))

    return bisect.bisect_right(range(steps + int(rows) + 1), int(rows), key=read_by) - 1


def _branch_cooldown(cfg: Settings, budget: int, batch_size: int, rows_before: int | None) -> int:
    """The length of a cooldown in steps. cooldown_ratio is a fraction of the rows, since the batch may be growing."""
    if cfg.cooldown_ratio:
        share, first = _exact(cfg.cooldown_ratio), cfg.resume_step or 0
        rows = math.floor((first * batch_size if rows_before is None else rows_before) * share / (1 - share))

        def read_in(steps: int) -> int:
            ramp = _count(cfg.batch_ramp_steps, first + steps)
            return _rows_in(first, first + steps, batch_size, cfg.batch_size_start, ramp)

        steps = bisect.bisect_right(range(rows + 1), rows, key=read_in) - 1
    else:
        steps = _count(cfg.cooldown_steps, budget)
    if steps == 0:
        raise UserError("the cooldown comes to 0 steps: give cooldown_steps as a whole number of at least 1")
    return steps
