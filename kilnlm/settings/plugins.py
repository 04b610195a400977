"""Load the plugins that the command line or the config names. A name in a checkpoint never causes an import.

A plugin is a file or a module, together with the user's modules that it imports (user_code.py). Loading it runs that
code (importer.py), and keeps what it registered (registry.py) and what it replaced in kilnlm or torch (patches.py).
"""

import contextlib
import hashlib
import importlib
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from kilnlm.messages import UserError, did_you_mean
from kilnlm.settings import patches, user_code
from kilnlm.settings.importer import IMPORTER, make_importable
from kilnlm.settings.registry import OF_PLUGIN, TABLES_NAME, Tables, listed
from kilnlm.settings.user_code import SourceFile, imported_files, imports_of


@dataclass(eq=False)
class Plugin:
    """The result of running a plugin's code once."""

    file: SourceFile
    modules: dict[str, SourceFile]  # the user's modules that it imports, including itself if it is a module
    tables: Tables  # what all of them registered
    patches: list[patches.Patch]

    @property
    def files(self) -> list[SourceFile]:
        return [self.file, *(file for file in self.modules.values() if file.path != self.file.path)]

    @property
    def checksum(self) -> str:
        return user_code.checksum(self.files)


LOADED: dict[str, Plugin] = {}  # the current version, by its name in `plugins` or by an optimizer's module
HISTORY: list[Plugin] = []  # every version that has run in this process


def load_plugins(plugins: str | None) -> None:
    for name in listed(plugins):
        _load(name, "plugins")


def check_distinct(plugins: str | None) -> None:
    """Refuse plugins that give one name to different parts, settings or modules."""
    owners: dict[str, object] = {}
    for plugin in (LOADED[name] for name in listed(plugins) if name in LOADED):
        claims: dict[str, object] = {f"module {name}": file.path for name, file in plugin.modules.items()}
        claims |= {f"{kind} {name}": id(part) for kind, table in plugin.tables.items() for name, part in table.items()}
        for what, owner in claims.items():
            if owners.setdefault(what, owner) != owner:
                raise UserError(f"two of the plugins ({plugins}) have the {what}: rename one")


def code_of(cfg: Any) -> dict[str, Plugin]:
    """All of the user's code that these settings name, under labels such as `plugins=idea.py`."""
    found = {f"plugins={name}": LOADED[name] for name in listed(cfg.plugins) if name in LOADED}
    modules = [("import_packages", name) for name in listed(cfg.import_packages)]
    modules += [("optim", name.rpartition(".")[0]) for name in (cfg.optim, cfg.rest_optim) if name and "." in name]
    for key, name in modules:
        if _is_users_module(name):
            found[f"{key}={name}"] = LOADED.get(name) or _load(name, key)
    return found


def refuse_others_patches(cfg: Any) -> None:
    """Refuse a process that a plugin of other settings has patched, because a patch can't be undone safely."""
    own = list(code_of(cfg).values())
    others = [plugin for plugin in HISTORY if plugin not in own]
    # A layer may have replaced something later, when it was built. The search is slow, so first ask for all at once.
    any_replaced_later = patches.holding_code_of(_paths(others) - _paths(own))
    for plugin in others:
        found = [patch for patch in plugin.patches if patch.in_place]
        if any_replaced_later:
            found += patches.holding_code_of(_paths([plugin]) - _paths(own))
        if found:
            raise UserError(
                f"the plugin {plugin.file.path} has replaced {found[0].name} in this process, and these settings "
                "don't have that code: start a new process, or restart the notebook's kernel"
            )


def installed_class(name: str) -> Any:
    """Import the optimizer that `optim=package.Class` names."""
    package, _, attribute = name.rpartition(".")
    if _is_users_module(package):
        _load(package, f"optim={name}")
    module = _import(package, f"optim={name}")
    if not hasattr(module, attribute):
        raise UserError(f"optim={name}: {package} has no {attribute}; {did_you_mean(attribute, dir(module))}")
    return getattr(module, attribute)


def passes_through_a_plugin(error: BaseException) -> bool:
    paths = _paths(LOADED.values())
    return any(frame.f_code.co_filename in paths for frame, _ in traceback.walk_tb(error.__traceback__))


def their_traceback(error: BaseException) -> str:
    """The traceback from the point where kilnlm called the user's code."""
    start, paths = error.__traceback__, _paths(LOADED.values())
    while start and start.tb_frame.f_code.co_filename not in paths:
        start = start.tb_next
    below = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, start or below)).rstrip()


def _paths(plugins: Iterable[Plugin]) -> set[str]:
    return {str(file.path) for plugin in plugins for file in plugin.files}


def _is_users_module(name: str) -> bool:
    make_importable(Path.cwd())
    return name in imported_files([name])


def _load(name: str, key: str) -> Plugin:
    """Run a plugin, unless the same code has run already. Error messages name the setting `key`."""
    if name.lower().endswith(".py") or os.sep in name:
        file = _read(name)
        make_importable(file.path.parent)
        previous = next((plugin for plugin in reversed(HISTORY) if plugin.file.path == file.path), None)
    else:
        file, previous = None, LOADED.get(name)
        make_importable(Path.cwd())
    imports = imports_of(file.source) if file else [name]
    modules = imported_files([*imports, *(previous.modules if previous else ())])

    plugin = previous and _reuse(previous, file or modules.get(name, previous.file), modules)
    if not plugin:
        IMPORTER.pin(modules)
        _import_what_may_be_patched([file, *modules.values()] if file else modules.values())
        plugin = _run(name, key, file, imports)
        HISTORY.append(plugin)
    IMPORTER.pinned |= plugin.modules
    LOADED[name], OF_PLUGIN[name] = plugin, plugin.tables
    return plugin


def _reuse(plugin: Plugin, file: SourceFile, modules: dict[str, SourceFile]) -> Plugin | None:
    """The plugin with its files as they are now, or None if it has to run again."""
    now = Plugin(file, modules, plugin.tables, plugin.patches)
    same_paths = [one.path for one in now.files] == [one.path for one in plugin.files]
    # Another plugin may have imported modules of the same names since.
    displaced = any(IMPORTER.pinned.get(name, one) != one for name, one in plugin.modules.items())
    undone = any(not patch.in_place for patch in plugin.patches)
    if not same_paths or now.checksum != plugin.checksum or displaced or undone:
        return None
    plugin.file, plugin.modules = file, modules  # Their comments may have changed.
    return plugin


def _run(name: str, key: str, file: SourceFile | None, imports: list[str]) -> Plugin:
    importlib.invalidate_caches()
    before = patches.snapshot()
    with IMPORTER.recording() as imported:
        module = _execute(name, file) if file else _import(name, key)
    # Look for its modules again, since it may have changed sys.path or computed a module's name.
    modules = imported_files([*imports, *imported]) | imported
    file = file or modules.get(name)
    if not file:  # It is an installed module.
        path = Path(getattr(module, "__file__", None) or name)
        file = SourceFile(path, path.read_bytes() if path.is_file() else b"")

    plugin = Plugin(file, modules, defaultdict(dict), [])
    all_globals = [*(vars(sys.modules[one]) for one in modules if one in sys.modules), vars(module)]
    for names in all_globals:
        for kind, table in names.get(TABLES_NAME, {}).items():
            plugin.tables[kind] |= table
    used = [value for names in all_globals for value in names.values()]
    plugin.patches = patches.made_since(before, _paths([plugin]), used)
    return plugin


def _import_what_may_be_patched(files: Iterable[SourceFile]) -> None:
    """Import the parts of kilnlm and torch that these files import, so that the snapshot has their original state."""
    for name in (name for file in files for name in imports_of(file.source, in_functions=False)):
        if user_code.is_ours(name) or name.partition(".")[0] == "torch":
            with contextlib.suppress(ImportError):  # If the last part is a class, its module still gets imported.
                importlib.import_module(name)


def _read(name: str) -> SourceFile:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    try:
        return SourceFile(path, path.read_bytes())
    except OSError as error:
        raise UserError(f"plugins: cannot read {name}: {error.strerror}") from None


def _execute(name: str, file: SourceFile) -> ModuleType:
    """Run a file as a module with a name of its own, so that it collides with no other file or version."""
    suffix = hashlib.sha256(os.fsencode(file.path) + file.source).hexdigest()[:8]
    module = ModuleType(re.sub(r"\W", "_", f"kilnlm_plugin_{file.path.stem}_{suffix}"))
    vars(module).update({"__file__": str(file.path), TABLES_NAME: defaultdict(dict)})
    sys.modules[module.__name__] = module  # dataclasses and torch.compile look up the module of a class.
    try:
        exec(compile(file.source, str(file.path), "exec"), vars(module))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except Exception as error:
        raise UserError(f"the plugin {name} failed:\n{their_traceback(error)}") from None
    return module


def _import(name: str, key: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{key}: {name} is not a module's name, and a file's name ends in .py")
    try:
        return importlib.import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UserError(f"{key}: there is no module {error.name} here: install it, or check its name") from None
        raise UserError(f"{key}: importing {name} failed:\n{their_traceback(error)}") from None
