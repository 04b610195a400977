"""Settings as the run uses them: budgets as steps, fractions as counts, alternatives as one key."""

import bisect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, Self

from kilnlm.messages import UserError
from kilnlm.plugins import find
from kilnlm.settings import BUDGETS, Settings
from kilnlm.stages import ENDLESS, Stage, Starts, ramp_starts, stage_starts, timeline, tokens_in

# These settings are filled in from others, so two runs may differ in them although the user wrote the same.
OPEN_KEYS = (
    *BUDGETS, "vocab_size", "n_kv_heads", "warmup_steps", "cooldown_steps", "cooldown_ratio", "lr_start", "lr_end",
    "lr_end_pct", "batch_ramp_steps", "stages",
)  # fmt: skip
NO_STAGES = dict.fromkeys(("stages", "batch_size_start", "batch_ramp_steps"))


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

    @property
    def timeline(self) -> list[Stage]:
        """The run's stages. Without `stages` or a batch ramp there is one."""
        ramp = ramp_starts(self, int(self.batch_ramp_steps or 0))
        return timeline(self, ramp, stage_starts(self, ramp, self.steps_budget, None, (0, 0)))

    def stage_at(self, step: int) -> Stage:
        """The stage of update `step`, counted from 0."""
        if not self.stages and not self.batch_size_start:  # The loop asks several times in each update.
            return Stage(0, ENDLESS, self.trainset_path, self.seq_len, self.batch_size)
        return next(stage for stage in self.timeline if step < stage.end)

    def rows_in(self, first: int, end: int) -> int:
        """The rows that the updates in range(first, end) read together."""
        return sum(stage.n_steps(first, end) * stage.batch_size for stage in self.timeline)

    def tokens_in(self, first: int, end: int) -> int:
        return tokens_in(self.timeline, first, end)

    def during(self, stage: Stage) -> Self:
        """The settings of a run that has this stage's shape throughout."""
        return self.replace(seq_len=stage.seq_len, batch_size=stage.batch_size, **NO_STAGES)


def global_batch(cfg: Settings, world_size: int) -> int:
    if cfg.batch_size:
        return cfg.batch_size
    assert cfg.micro_batch_size != "auto", "the checks refuse auto without batch_size"
    return cfg.micro_batch_size * (cfg.grad_accumulation_steps or 1) * world_size


def resolve(
    cfg: Settings, vocab_size: int, train_rows: int, world_size: int, inherited: Sequence[int] | None = None
) -> Resolved:
    """Fill in what depends on the data and on the number of processes.

    For a branch, `inherited` is that of its `Record`, since what its parent has done counts towards the budget.
    """
    batch_size = global_batch(cfg, world_size)
    length = _Length(cfg.replace(batch_size=batch_size), train_rows, inherited)
    budget = length.steps()
    starts = length.starts(budget)
    is_in_shares = any(key.endswith("%") for key in cfg.stages or ())
    if is_in_shares and not inherited and sum(step < budget for step in starts) < len(cfg.stages or ()):
        raise UserError(f"one of the stages gets none of the {budget} steps: set its start further from the next")
    schedule, cooldown = find("schedule", cfg.scheduler), 0
    if cfg.is_cooldown:
        cooldown = length.cooldown(budget)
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
        "stages": {f"step {step}": overrides for step, overrides in starts.items()} or None,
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
    return resolve(with_budget_for(cfg.replace(**NO_STAGES), 1 << 50), vocab_size, train_rows, world_size=1)


def _exact(value: float) -> Fraction:
    """The decimal that the user wrote: in floats, 0.29 of 100 steps would round down to 28."""
    return Fraction(str(value))


def _count(steps: float | None, budget: int) -> int:
    """A number of steps, which may have been given as a fraction of the budget."""
    if not steps:
        return 0
    return math.floor(_exact(steps) * budget) if steps < 1 else int(steps)


class _Length:
    """Turns a budget or a cooldown into steps, and the stages' shares of the budget into their first steps."""

    def __init__(self, cfg: Settings, train_rows: int, inherited: Sequence[int] | None) -> None:
        assert cfg.tokens_per_param is None, "with_budget_for must come first"
        self.cfg, self.step_tokens = cfg, global_batch(cfg, 1) * cfg.seq_len
        self.first, _, own_rows, self.tokens_before = inherited or (0, 0, 0, 0)
        self.name = "epochs" if cfg.epochs is not None else "tokens_budget"
        self.tokens = None if cfg.tokens_budget is None else Fraction(cfg.tokens_budget)
        self.spent = self.tokens_before
        if cfg.epochs is not None:
            self.tokens, self.spent = _exact(cfg.epochs) * train_rows * cfg.seq_len, own_rows * cfg.seq_len

    def steps(self) -> int:
        if self.tokens is None:
            return self.cfg.steps_budget or 0
        if self.tokens < self.step_tokens:
            given, rows = f"{self.name}={getattr(self.cfg, self.name)}", self.tokens // self.cfg.seq_len
            raise UserError(f"{given} is {rows} rows, less than one update of {self.cfg.batch_size}")
        return self._end_after(self.first, self.tokens - self.spent, self.starts)

    def cooldown(self, budget: int) -> int:
        """cooldown_ratio is a share of the tokens, since a step needn't have the same number throughout."""
        steps, first = _count(self.cfg.cooldown_steps, budget), self.cfg.resume_step or 0
        if self.cfg.cooldown_ratio:
            share, starts = _exact(self.cfg.cooldown_ratio), self.starts(budget)
            tokens = (self.tokens_before or first * self.step_tokens) * share / (1 - share)
            steps = self._end_after(first, tokens, lambda _: starts) - first
        if steps == 0:
            raise UserError("the cooldown comes to 0 steps: give cooldown_steps as a whole number of at least 1")
        return steps

    def starts(self, budget: int) -> Starts:
        return stage_starts(self.cfg, self._ramp(budget), budget, self.tokens, (self.first, self.spent))

    def _ramp(self, budget: int) -> Starts:
        return ramp_starts(self.cfg, _count(self.cfg.batch_ramp_steps, budget))

    def _end_after(self, first: int, tokens: Fraction, starts: Callable[[int], Starts]) -> int:
        """The step up to which these tokens last. Where the stages start may depend on that step."""
        if not self.cfg.stages and not self.cfg.batch_size_start:
            return first + tokens // self.step_tokens

        def read_by(end: int) -> int:
            return tokens_in(timeline(self.cfg, self._ramp(end), starts(end)), first, end)

        return first + bisect.bisect_right(range(first, first + int(tokens) + 1), int(tokens), key=read_by) - 1
