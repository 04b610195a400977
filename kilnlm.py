"""kilnlm's public names. Each is imported when it is first used, so `import kilnlm` needs no torch.

See docs/hacking.md. Installed from a wheel, this file is the package's __init__.py.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from commands.library import load, run
    from experiment.runs import Run, read_runs
    from layers.context import Context
    from layers.roles import Linear, ResidualOutput
    from settings.keys import setting
    from settings.registry import addon, mixer, mlp, optimizer, schedule
    from support.messages import Diverged, RunError, UserError

__all__ = [
    "Context",
    "Diverged",
    "Linear",
    "ResidualOutput",
    "Run",
    "RunError",
    "UserError",
    "addon",
    "load",
    "mixer",
    "mlp",
    "optimizer",
    "read_runs",
    "run",
    "schedule",
    "setting",
]
_HOMES = {
    "settings.keys": "setting",
    "settings.registry": "addon mixer mlp optimizer schedule",
    "layers.roles": "Linear ResidualOutput",
    "layers.context": "Context",
    "commands.library": "run load",
    "experiment.runs": "Run read_runs",
    "support.messages": "UserError RunError Diverged",
}
_ROOT = Path(__file__).resolve().parent
_FLAT = Path(__file__).name == "kilnlm.py"


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(module if _FLAT else f"kilnlm.{module}"), name)
    raise AttributeError(f"module 'kilnlm' has no attribute {name!r}")


def _enter_checkout() -> None:
    """In a checkout the modules are flat, so a file of the user's with one of their names would be taken for ours."""
    ours = [path.stem for path in _ROOT.glob("[a-z]*.py")] + [path.parent.name for path in _ROOT.glob("*/__init__.py")]
    for name in set(ours) - {"kilnlm", "hatch_build"}:
        origin = getattr(sys.modules.get(name), "__file__", None) or getattr(
            importlib.util.find_spec(name), "origin", ""
        )
        if origin and not Path(origin).resolve().is_relative_to(_ROOT):
            raise ImportError(f"{origin} hides kilnlm's own {name}: rename it, or `pip install {_ROOT}` without -e")
    importlib.import_module("support.moved").install()


def main() -> None:
    import runpy

    runpy.run_path(str(_ROOT / "__main__.py"))["main"]()


if __name__ == "__main__":
    main()
elif _FLAT:
    __path__ = [str(_ROOT)]  # `import kilnlm.engine` works here as it does when installed.
    if Path(sys.argv[0]).name == "kilnlm":  # For the command, no file of the user's counts.
        sys.path.insert(0, str(_ROOT))
    _enter_checkout()
