"""Callbacks: code that runs at every update. A run without `callbacks`, `ema_decay` or `log_norms` has none.

A callback is a class with `__init__(cfg, model)` and any of the methods in METHODS. docs/hacking.md describes them.

A checkpoint holds the state of a plugin's callback as JSON, in bytes, under `callback.<name>`, and its tensors under
`callback.<name>.<n>`. That state is its `state_dict()` or, if it has none, the attributes that training has changed.
"""

from __future__ import annotations

import difflib
import json
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from kilnlm.messages import UserError
from kilnlm.optim.ema import EMA
from kilnlm.optim.norms import LogNorms
from kilnlm.optim.packing import Unpackable, fingerprint, pack, unpack
from kilnlm.optim.state import Unsavable
from kilnlm.plugins import accepts, describe, find, listed
from kilnlm.probes.unsaved_state import restore_attribute
from kilnlm.run_folder import UpdateStats
from torch_utils import all_gather, all_sum, derive_seed, full_tensor, is_sharded, reseed, shard_like

if TYPE_CHECKING:
    from engine import TorchEngine

METHODS = {
    "before_update": ("step", "optimizers"),
    "after_update": ("step", "optimizers"),
    "on_log": ("row",),
    "state_dict": (),
    "load_state_dict": ("state",),
}


class Callbacks:
    """All callbacks of a run. Those of plugins come first, so that kilnlm's own see what they have changed."""

    def __init__(self, engine: TorchEngine) -> None:
        self.engine, cfg = engine, engine.cfg
        self.of_plugins = [PluginCallback(name, engine) for name in listed(cfg.callbacks)]
        self.all: dict[str, Any] = {one.label: one.callback for one in self.of_plugins}
        if cfg.log_norms:
            self.all["log_norms"] = LogNorms(cfg, engine.model)
        self.ema = EMA(cfg, engine.model) if cfg.ema_decay else None
        if self.ema:
            self.all["ema_decay"] = self.ema
        self._has_updated = False

    def before_update(self, step: int, stats: UpdateStats) -> float:
        """Returns the gradient's norm, which a plugin's callback may have changed."""
        engine, grad_norm = self.engine, stats.grad_norm or 0.0
        editors = [one for one in self.of_plugins if hasattr(one.callback, "before_update")]
        try:
            self._call("before_update", step, stats)
        except BaseException:  # The last update can still be saved, unless a callback's state has moved on from it.
            engine.in_optimizer_step = any(one.state() for one in editors)
            raise
        if not editors:
            return grad_norm
        new_norm = math.sqrt(all_sum([engine.squared_grad_norm()], engine.world)[0])
        if engine.closure and not math.isclose(new_norm, grad_norm, rel_tol=1e-4):
            raise UserError(
                f"callbacks={engine.cfg.callbacks} changes the gradients, and the closure of optim={engine.cfg.optim} "
                "would compute them again without that change: make it in the optimizer"
            )
        return new_norm

    def after_update(self, step: int, stats: UpdateStats) -> None:
        self._call("after_update", step, stats)
        if not self._has_updated:
            for one in self.of_plugins:
                one.check_state()
            self._has_updated = True

    def on_log(self, row: dict[str, Any]) -> None:
        for one in self.of_plugins:
            one.on_log(row)

    def tensors(self, with_optimizer: bool) -> Iterator[tuple[str, Tensor]]:
        """Under FSDP2 every rank must call it. Like an optimizer's state, a plugin's is needed only to resume."""
        for one in self.of_plugins if with_optimizer else ():
            yield from ((key, full_tensor(tensor)) for key, tensor in one.tensors().items())
        if self.ema:  # `weights=ema` finds these by the parameters' names.
            yield from self.ema.tensors()

    def load(self, state: dict[str, Tensor]) -> None:
        for one in self.of_plugins:
            one.load(state)
        if self.ema:
            self.ema.load(state)

    def _call(self, method: str, step: int, stats: UpdateStats) -> None:
        """Call one method of each callback, and add the numbers that they return to `stats`."""
        reseed(derive_seed(self.engine.cfg.seed, method, step))  # Their random draws must agree on all ranks.
        for label, callback in self.all.items():
            returned = getattr(callback, method)(step, self.engine.optimizers) if hasattr(callback, method) else None
            for name, value in _as_numbers(returned, f"{method} of {label}").items():
                if name in (*stats.numbers, "loss", "ppl"):
                    raise UserError(f"{label} returns {name}, and train/{name} is logged already: choose another name")
                stats.numbers[name] = value


class PluginCallback:
    """One callback of a plugin, and the saving and loading of its state."""

    def __init__(self, name: str, engine: TorchEngine) -> None:
        self.engine, self.key, cfg = engine, f"callback.{name}", engine.cfg
        build = find("callback", name).build
        self.label = describe("callback", name, build)
        if not accepts(build, 2):
            raise UserError(f"{self.label} needs __init__(self, cfg, model)")
        reseed(derive_seed(cfg.seed, self.key))
        self.callback = build(cfg, engine.model)
        self._check_methods()

        self._has_state_dict = hasattr(self.callback, "state_dict")
        self._changed_by_on_log: set[str] = set()  # That runs on rank 0 only, so these are not part of the training.
        self._first = self._fingerprints()
        if cfg.init_from:  # A resumed run no longer has those weights, so what was computed from them must be saved.
            self._first = {key: one for key, one in self._first.items() if not _has_tensors(vars(self.callback)[key])}

    def on_log(self, row: dict[str, Any]) -> None:
        if hasattr(self.callback, "on_log"):
            before = self._fingerprints()
            self.callback.on_log(dict(row))
            self._changed_by_on_log.update(key for key, now in self._fingerprints().items() if now != before.get(key))

    def state(self) -> Any:
        if self._has_state_dict:
            return self.callback.state_dict()
        changed = (key for key, now in self._fingerprints().items() if now != self._first.get(key))
        return {key: vars(self.callback)[key] for key in changed}

    def tensors(self) -> dict[str, Tensor]:
        """The state as a checkpoint's entries. Nothing is copied or gathered."""
        engine = self.engine
        tensors: dict[str, Tensor] = {}
        names: dict[Tensor, str] = {param: name for name, param in engine.params.items()}

        def keep(tensor: Tensor) -> dict[str, Any]:
            if tensor in names:
                return {"parameter": names[tensor]}
            key = f"{self.key}.{len(tensors)}"
            tensors[key] = tensor.detach()
            # A run may move to FSDP2 later. A tensor that has a parameter's shape is then sharded like that parameter.
            may_shard = is_sharded(tensor) or not engine.sharded
            return {"key": key, "may_shard": may_shard, "on_host": tensor.device.type != engine.world.device.type}

        try:
            text = json.dumps(pack(self.state(), "its state", keep))
        except Unpackable as error:
            raise Unsavable(
                f"{self.label} can't be saved: {error}. Give it a state_dict() of only tensors, numbers, text, lists "
                "and dicts, and a load_state_dict()."
            ) from None
        return tensors | {self.key: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}

    def load(self, state: dict[str, Tensor]) -> None:
        if self.key not in state:  # A branch has added this callback.
            return
        params = self.engine.params
        by_shape = {param.shape: param for param in params.values()}

        def fetch(found: dict[str, Any]) -> Tensor:
            if "parameter" in found:
                return params[found["parameter"]]
            tensor = state[found["key"]].to("cpu" if found["on_host"] else self.engine.world.device, copy=True)
            return shard_like(tensor, by_shape.get(tensor.shape)) if found["may_shard"] else tensor

        saved = unpack(json.loads(state[self.key].numpy().tobytes()), fetch)
        if self._has_state_dict:
            self.callback.load_state_dict(saved)
        else:
            for key, value in saved.items():
                restore_attribute(self.callback, key, value)

    def check_state(self) -> None:
        """Refuse state that can't be saved, or of which rank 0's copy would not do for all. Every rank must call it."""
        tensors = [tensor for key, tensor in self.tensors().items() if key != self.key and not is_sharded(tensor)]
        own = repr([(tensor.shape, tensor.double().sum().item()) for tensor in tensors])
        if len(set(all_gather(own, self.engine.world))) > 1:
            raise UserError(
                f"{self.label} keeps tensors that differ between the ranks, so it can't be resumed. Sum them over the "
                "ranks with torch.distributed.all_reduce, or use one process."
            )

    def _fingerprints(self) -> dict[str, Any]:
        attributes = {} if self._has_state_dict else getattr(self.callback, "__dict__", {})
        return {key: fingerprint(value) for key, value in attributes.items() if key not in self._changed_by_on_log}

    def _check_methods(self) -> None:
        signatures = {method: f"{method}({', '.join(['self', *names])})" for method, names in METHODS.items()}
        present = [method for method in METHODS if hasattr(self.callback, method)]
        for method in present:
            if not accepts(getattr(self.callback, method), len(METHODS[method])):
                raise UserError(f"{self.label} has the wrong arguments in {method}: it needs {signatures[method]}")
        for method in METHODS.keys() - present:
            public = [name for name in dir(type(self.callback)) if not name.startswith("_") and name not in METHODS]
            if alike := difflib.get_close_matches(method, public, n=1, cutoff=0.9):
                raise UserError(f"{self.label} has {alike[0]}, which is never called: did you mean {method}?")
        if ("state_dict" in present) != ("load_state_dict" in present):
            raise UserError(f"{self.label} needs both state_dict(self) and load_state_dict(self, state), or neither")
        if not set(present) - {"state_dict", "load_state_dict"}:
            raise UserError(f"{self.label} needs at least one of {', '.join(list(signatures.values())[:3])}")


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


def _has_tensors(value: Any) -> bool:
    """Whether a value is or contains a tensor other than a parameter."""
    if isinstance(value, dict | list | tuple):
        return any(map(_has_tensors, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
