"""kilnlm's public names. Each is imported when it is first used, so `import kilnlm` needs no torch.

See docs/hacking.md.
"""

import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnlm.files import IN_CHECKOUT, MAIN_MODULES, ROOT

if TYPE_CHECKING:
    from kilnlm.frozen_models import frozen
    from kilnlm.layers.context import Context
    from kilnlm.layers.roles import Linear, ResidualOutput
    from kilnlm.library import load, run
    from kilnlm.messages import Diverged, RunError, UserError
    from kilnlm.plugins import addon, block, callback, mixer, mlp, model, norm, objective, optimizer, schedule
    from kilnlm.run_folder import Run, read_runs
    from kilnlm.settings import setting
    from models import Attention, Block

__all__ = [
    "Attention",
    "Block",
    "Context",
    "Diverged",
    "Linear",
    "ResidualOutput",
    "Run",
    "RunError",
    "UserError",
    "addon",
    "block",
    "callback",
    "frozen",
    "load",
    "mixer",
    "mlp",
    "model",
    "norm",
    "objective",
    "optimizer",
    "read_runs",
    "run",
    "schedule",
    "setting",
]
_HOMES = {
    "kilnlm.settings": "setting",
    "kilnlm.plugins": "addon block callback mixer mlp model norm objective optimizer schedule",
    "models" if IN_CHECKOUT else "kilnlm.models": "Attention Block",
    "kilnlm.layers.roles": "Linear ResidualOutput",
    "kilnlm.layers.context": "Context",
    "kilnlm.frozen_models": "frozen",
    "kilnlm.library": "run load",
    "kilnlm.run_folder": "Run read_runs",
    "kilnlm.messages": "UserError RunError Diverged",
}
_NEED_THE_TRAINER = ("run", "load", "frozen", "Attention", "Block")


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            if name in _NEED_THE_TRAINER:
                _refuse_hidden_modules()
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'kilnlm' has no attribute {name!r}")


def _refuse_hidden_modules() -> None:
    """In a checkout the six main files are top-level modules, so a user's own data.py would be taken for ours."""
    if not IN_CHECKOUT:
        return
    for name in MAIN_MODULES:
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != ROOT:
            raise ImportError(f"{spec.origin} hides kilnlm's own {name}: rename it, or `pip install {ROOT}` without -e")
