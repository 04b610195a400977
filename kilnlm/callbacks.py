"""Callbacks: code that runs at every update. A run without `callbacks`, `ema_decay` or `log_norms` has none.

A callback is a class with `__init__(cfg, model)` and any of the methods in METHODS. docs/hacking.md describes them.
"""

import difflib
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from kilnlm.messages import UserError
from kilnlm.optim.ema import EMA
from kilnlm.optim.norms import LogNorms
from kilnlm.plugins import accepts, describe, find, listed
from kilnlm.resolve import Resolved
from kilnlm.saved_state import TrainingState
from torch_utils import derive_seed, full_tensor, reseed

METHODS = {
    "before_update": ("step", "optimizers"),
    "after_update": ("step", "optimizers"),
    "on_log": ("row",),
    "state_dict": (),
    "load_state_dict": ("state",),
}


class Callbacks:
    """All callbacks of a run. Those of plugins come first, so that kilnlm's own see what they have changed."""

    def __init__(self, cfg: Resolved, model: nn.Module, state: TrainingState) -> None:
        self.cfg, self.state = cfg, state
        self.of_plugins = {name: _build(name, cfg, model) for name in listed(cfg.callbacks)}
        state.add_callbacks(self.of_plugins)
        self.by_label = {describe("callback", name, type(one)): one for name, one in self.of_plugins.items()}
        if cfg.log_norms:
            self.by_label["log_norms"] = LogNorms(cfg, model)
        self.ema = EMA(cfg, model) if cfg.ema_decay else None
        if self.ema:
            self.by_label["ema_decay"] = self.ema
        self._first_scales = [group["lr_scale"] for group in self._groups()]

    @property
    def may_change_gradients(self) -> bool:
        return any(hasattr(callback, "before_update") for callback in self.of_plugins.values())

    def call(self, method: str, step: int, numbers: dict[str, float | None]) -> None:
        """Call one method of each callback, and add what they return to the update's `numbers`."""
        reseed(derive_seed(self.cfg.seed, method, step))  # Their random draws must agree on all ranks.
        for label, callback in self.by_label.items():
            returned = getattr(callback, method)(step, self.state.optimizers) if hasattr(callback, method) else None
            for name, value in _as_numbers(returned, f"{method} of {label}").items():
                if name in (*numbers, "loss", "ppl"):
                    raise UserError(f"{label} returns {name}, and train/{name} is logged already: choose another name")
                numbers[name] = value

    def applied_lr(self, scheduled: float) -> float:
        """The learning rate to log. If a callback has changed that of the hidden matrices, it follows theirs."""
        trained = [(group, scale) for group, scale in zip(self._groups(), self._first_scales, strict=False) if scale]
        for group, scale in sorted(trained, key=lambda pair: pair[0].get("role") != "hidden"):
            return scheduled if group["lr"] == scheduled * scale else float(group["lr"]) / scale
        return scheduled

    def on_log(self, row: dict[str, Any]) -> None:
        for callback in self.of_plugins.values():
            if hasattr(callback, "on_log"):
                with self.state.only_watching():
                    callback.on_log(dict(row))

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.state.optimizers for group in optimizer.param_groups]


def _build(name: str, cfg: Resolved, model: nn.Module) -> Any:
    build = find("callback", name).build
    label = describe("callback", name, build)
    if not accepts(build, 2):
        raise UserError(f"{label} needs __init__(self, cfg, model)")
    reseed(derive_seed(cfg.seed, f"callback.{name}"))
    callback = build(cfg, model)

    signatures = {method: f"{method}({', '.join(['self', *names])})" for method, names in METHODS.items()}
    present = [method for method in METHODS if hasattr(callback, method)]
    for method in present:
        if not accepts(getattr(callback, method), len(METHODS[method])):
            raise UserError(f"{label} has the wrong arguments in {method}: it needs {signatures[method]}")
    others = [name for name in dir(type(callback)) if not name.startswith("_") and name not in METHODS]
    for method in METHODS.keys() - present:
        if alike := difflib.get_close_matches(method, others, n=1, cutoff=0.9):
            raise UserError(f"{label} has {alike[0]}, which is never called: did you mean {method}?")
    if ("state_dict" in present) != ("load_state_dict" in present):
        raise UserError(f"{label} needs both state_dict(self) and load_state_dict(self, state), or neither")
    if not set(present) - {"state_dict", "load_state_dict"}:
        raise UserError(f"{label} needs at least one of {', '.join(list(signatures.values())[:3])}")
    return callback


def _as_numbers(returned: Any, origin: str) -> dict[str, float | None]:
    if returned is None:
        return {}
    if not isinstance(returned, Mapping):
        raise UserError(f"{origin} must return None or a dict of numbers, and returned a {type(returned).__name__}")
    numbers = {}
    for name, value in returned.items():
        try:
            number = float(full_tensor(value.detach()) if isinstance(value, Tensor) else value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{origin} must return a dict of numbers, and its {name} is not one number") from None
        numbers[str(name)] = number if math.isfinite(number) else None  # JSON has no NaN.
    return numbers
