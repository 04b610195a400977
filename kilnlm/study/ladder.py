"""The model sizes of a study, and how a variant's settings are scaled to each."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from kilnlm.corpus.order import most_epochs
from kilnlm.flops import planned_flops
from kilnlm.identity import DataFacts, Record
from kilnlm.messages import UserError
from kilnlm.plugins import listed
from kilnlm.pretraining import active_params, model_for_counting, with_tokens_budget
from kilnlm.resolve import resolve
from kilnlm.settings import Settings
from models import mlp_width

GROWTH = 2.5  # From one size to the next, in parameters without embeddings.
MLP_TOLERANCE = 0.1  # How far rounding may move the MLP's width from its proportion at the smallest size.


@dataclass(frozen=True)
class Size:
    """The baseline at one size. Every variant is scaled by the same factors, and gets the same tokens."""

    width_factor: Fraction
    depth_factor: Fraction
    n_params: int  # Those that are active for a token, with embeddings.
    n_stored: int  # All of them.
    flops_per_token: int | None
    tokens: int
    epochs: float  # Of the source that is repeated most.


def build_ladder(baseline: Settings, data: DataFacts, count: int) -> list[Size]:
    """Return `count` sizes that all have the baseline's tokens for each parameter. The first is the baseline itself."""
    first = resolve(with_tokens_budget(baseline, data), data.vocab_size, data.n_rows, world_size=1)
    first_tokens, step_tokens = first.tokens_in(0, first.steps_budget), first.batch_size * first.seq_len
    first_epochs = most_epochs(Record.new(baseline, first, data))
    sizes: list[Size] = []
    for width, depth in shapes(baseline, count):
        width_factor, depth_factor = Fraction(width, baseline.d_model), Fraction(depth, baseline.n_layers)
        model = model_for_counting(baseline.replace(**scaled_model(baseline, width_factor, depth_factor)), data)
        n_stored = sum(param.numel() for param in model.parameters())
        n_params, tokens = active_params(model) or n_stored, first_tokens
        if sizes and n_params <= sizes[-1].n_params:
            raise UserError(f"model={baseline.model} doesn't grow with d_model and n_layers: pass --sizes 1")
        if sizes:
            tokens = round(first_tokens * n_params / sizes[0].n_params / step_tokens) * step_tokens
        epochs = first_epochs * tokens / first_tokens
        sizes.append(Size(width_factor, depth_factor, n_params, n_stored, planned_flops(model), tokens, epochs))
    return sizes


def epochs_of(given: Settings, data: DataFacts) -> float:
    """How often a run reads the source that it repeats most."""
    return most_epochs(Record.new(given, resolve(given, data.vocab_size, data.n_rows, world_size=1), data))


def shapes(cfg: Settings, count: int) -> list[tuple[int, int]]:
    """Return each size's width and depth. The width grows by whole heads, and the depth by whole patterns of mixers."""
    width_unit = cfg.d_model // (cfg.n_kv_heads or cfg.n_heads)
    depth_unit = math.gcd(len(listed(cfg.mixers)), cfg.n_layers)
    found = [(cfg.d_model, cfg.n_layers)]
    for index in range(1, count):

        def error(shape: tuple[int, int], growth: float = GROWTH**index) -> float:
            wider, deeper = math.log(shape[0] / cfg.d_model), math.log(shape[1] / cfg.n_layers)
            return 2 * abs(2 * wider + deeper - math.log(growth)) + abs(wider - deeper)  # Of the size, and the shape.

        last_width, last_depth = found[-1]
        widths = range(last_width, 2 * last_width + 1, width_unit)
        depths = range(last_depth, 3 * last_depth + 1, depth_unit)
        found.append(min(((w, d) for w in widths for d in depths if (w, d) != found[-1]), key=error))
    return found


def scaled_model(cfg: Settings, width_factor: Fraction, depth_factor: Fraction) -> dict[str, Any]:
    """Return the settings that widen and deepen a model. The head size is kept as far as the width allows."""
    if width_factor == depth_factor == 1:
        return {}
    d_model = 2 * round(cfg.d_model * width_factor / 2)
    n_heads = _nearest_divisor(d_model // 2, cfg.n_heads * width_factor)  # The head size must be even.
    values = {"d_model": d_model, "n_layers": round(cfg.n_layers * depth_factor), "n_heads": n_heads}
    if cfg.n_kv_heads:
        values["n_kv_heads"] = _nearest_divisor(n_heads, Fraction(cfg.n_kv_heads * n_heads, cfg.n_heads))
    if cfg.expert_width:
        values["expert_width"] = round(cfg.expert_width * width_factor)
    if abs(mlp_width(cfg.replace(**values)) / (mlp_width(cfg) * width_factor) - 1) > MLP_TOLERANCE:
        values["mlp_multiple"] = math.ceil(cfg.mlp_multiple * width_factor)
    return values


def _nearest_divisor(number: int, target: Fraction) -> int:
    divisors = [divisor for divisor in range(1, number + 1) if number % divisor == 0]
    return min(divisors, key=lambda divisor: abs(math.log(divisor / target)))


def scaled_schedule(cfg: Settings, factor: float) -> dict[str, Any]:
    """Stretch the phases and stages that are given in steps, so that they keep their share of a longer run."""
    phases = {name: getattr(cfg, name) or 0 for name in ("warmup_steps", "cooldown_steps", "batch_ramp_steps")}
    values: dict[str, Any] = {name: max(math.floor(steps * factor), 1) for name, steps in phases.items() if steps >= 1}
    if cfg.stages and min(cfg.stages).startswith("step"):
        starts = (math.floor(int(start.removeprefix("step")) * factor) for start in cfg.stages)
        values["stages"] = {f"step {step}": own for step, own in zip(starts, cfg.stages.values(), strict=True)}
    return values


def at_exactly(given: Settings, data: DataFacts) -> dict[str, Any]:
    """Overrides that spend tokens_budget to within a row. If the batches don't divide it, the last takes the rest."""
    cfg = resolve(given, data.vocab_size, data.n_rows, world_size=1)
    last, left = cfg.stage_at(cfg.steps_budget - 1), (given.tokens_budget or 0) - cfg.tokens_in(0, cfg.steps_budget)
    if left < last.seq_len:
        return {"tokens_budget": given.tokens_budget}
    earlier: dict[str, Any] = {
        start: own for start, own in (cfg.stages or {}).items() if int(start.split()[1]) < cfg.steps_budget
    }
    own = [{}, *earlier.values()][-1] | {"batch_size": last.batch_size + left // last.seq_len}
    return {"steps_budget": cfg.steps_budget, "stages": earlier | {f"step {cfg.steps_budget - 1}": own}}
