"""Import what the command line or the config names. No name from a checkpoint or a run folder gets here."""

import hashlib
import importlib
import os
import re
import sys
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from settings.registry import OF_PLUGIN, TABLES_NAME, listed
from support.messages import UserError, did_you_mean
from support.moved import PREFIX, ROOT

MODULE_PREFIX = "kilnlm_plugin_"


@dataclass(frozen=True)
class Plugin:
    path: Path
    source: bytes  # as it was run, whatever has become of the file since

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()


LOADED: dict[str, Plugin] = {}  # by the name in `plugins`


def load_plugins(plugins: str | None) -> None:
    """A file is run again only if it has changed."""
    for name in listed(plugins):
        if name.lower().endswith(".py") or os.sep in name:
            _load_file(name)
        elif name not in LOADED:
            path = Path(getattr(_import(name, "plugins"), "__file__", None) or name)
            LOADED[name] = Plugin(path, path.read_bytes() if path.is_file() else b"")


def check_distinct(plugins: str | None) -> None:
    files = {LOADED[name].path: OF_PLUGIN[name] for name in listed(plugins) if name in OF_PLUGIN}
    counts = Counter((kind, name) for tables in files.values() for kind in tables for name in tables[kind])
    if twice := [f"{kind} {name}" for (kind, name), count in counts.items() if count > 1]:
        raise UserError(f"two of the plugins ({plugins}) have the {twice[0]}: rename one")


def installed_class(name: str) -> Any:
    package, _, attribute = name.rpartition(".")
    module = _import(package, f"optim={name}")
    if not hasattr(module, attribute):
        raise UserError(f"optim={name}: {package} has no {attribute}; {did_you_mean(attribute, dir(module))}")
    return getattr(module, attribute)


def passes_through_a_plugin(error: BaseException) -> bool:
    paths = {str(plugin.path) for plugin in LOADED.values()}
    return any(frame.f_code.co_filename in paths for frame, _ in traceback.walk_tb(error.__traceback__))


def their_traceback(error: BaseException) -> str:
    """From where kilnlm called the user's code."""
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename not in {str(plugin.path) for plugin in LOADED.values()}:
        start = start.tb_next
    below = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, start or below)).rstrip()


def _load_file(name: str) -> None:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    try:
        plugin = Plugin(path, path.read_bytes())
    except OSError as error:
        raise UserError(f"plugins: cannot read {name}: {error.strerror}") from None
    if LOADED.get(name) == plugin:
        return
    identity = hashlib.sha256(os.fsencode(path) + plugin.source).hexdigest()[:8]
    module = ModuleType(re.sub(r"\W", "_", f"{MODULE_PREFIX}{path.stem}_{identity}"))
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    vars(module).update({"__file__": str(path), TABLES_NAME: tables})
    sys.modules[module.__name__] = module  # dataclasses and torch.compile look a class's module up.
    _make_importable(path.parent)
    try:
        exec(compile(plugin.source, str(path), "exec"), vars(module))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except Exception as error:
        raise UserError(f"the plugin {name} failed:\n{their_traceback(error)}") from None
    LOADED[name], OF_PLUGIN[name] = plugin, tables


def _import(name: str, key: str) -> ModuleType:
    _make_importable(Path.cwd())
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{key}: {name} is not a module's name, and a file's name ends in .py")
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UserError(f"{key}: there is no module {error.name} here: install it, or check its name") from None
        raise UserError(f"{key}: importing {name} failed:\n{their_traceback(error)}") from None


def _make_importable(folder: Path) -> None:
    if PREFIX and str(ROOT) in sys.path:  # An installed train.py was run as a script, and would hide a user's data.py.
        sys.path.remove(str(ROOT))
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
