"""Import what the command line or the config names. No name from a checkpoint or a run folder gets here."""

import contextlib
import dataclasses
import hashlib
import importlib
import os
import re
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from kilnlm.files import IN_CHECKOUT, ROOT
from kilnlm.messages import UserError, did_you_mean
from kilnlm.settings import patches, user_code
from kilnlm.settings.patches import Patch
from kilnlm.settings.registry import OF_PLUGIN, TABLES_NAME, Tables, listed
from kilnlm.settings.user_code import SourceFile, imported_files, imports_of

MODULE_PREFIX = "kilnlm_plugin_"
STARTED = time.time()


@dataclass(frozen=True)
class Plugin(SourceFile):
    modules: dict[str, SourceFile]  # the user's modules that it imports, and itself if it is one
    tables: Tables  # what it and they registered
    patches: list[Patch]

    @property
    def files(self) -> list[SourceFile]:
        return [self, *(file for file in self.modules.values() if file.path != self.path)]

    @property
    def checksum(self) -> str:
        return user_code.checksum(self.files)


LOADED: dict[str, Plugin] = {}  # by the name in `plugins`, or that of an optimizer's module
EARLIER: list[Plugin] = []  # versions that have run and were replaced in LOADED
FOLDERS: list[str] = []  # that were put on sys.path for plugins


class Importer:
    """Runs the user's modules from the bytes that were checksummed: never from a .pyc, nor after a later edit."""

    def __init__(self) -> None:
        self.files: dict[str, SourceFile] = {}  # by module name
        self.recording: dict[str, SourceFile] | None = None  # what the plugin that is being run has imported

    def find_spec(self, name: str, folders: Sequence[str] | None = None, _: object = None) -> ModuleSpec | None:
        if name not in self.files and self.recording is None:
            return None
        spec = user_code.find_spec(name, (finder for finder in sys.meta_path if finder is not self), folders)
        if not spec or not (file := user_code.users_file(spec)):
            return None
        if name in self.files and self.files[name].path == file.path:
            file = self.files[name]
        spec.loader = Loader(name, file)
        return spec


class Loader(SourceFileLoader):
    def __init__(self, name: str, file: SourceFile) -> None:
        super().__init__(name, str(file.path))
        self.file = file

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.file.source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        if IMPORTER.recording is not None:
            IMPORTER.recording[self.name] = self.file
            vars(module)[TABLES_NAME] = defaultdict(dict)
        super().exec_module(module)


IMPORTER = Importer()


def load_plugins(plugins: str | None) -> None:
    """A plugin is run again only if its code, or that of a module that it imports, has changed."""
    for name in listed(plugins):
        _load(name, "plugins")


def check_distinct(plugins: str | None) -> None:
    owners: dict[str, object] = {}
    for plugin in {LOADED[name].path: LOADED[name] for name in listed(plugins) if name in LOADED}.values():
        claims: dict[str, object] = {f"module {name}": file.path for name, file in plugin.modules.items()}
        claims |= {f"{kind} {name}": id(part) for kind, table in plugin.tables.items() for name, part in table.items()}
        for what, owner in claims.items():
            if owners.setdefault(what, owner) != owner:
                raise UserError(f"two of the plugins ({plugins}) have the {what}: rename one")


def code_of(cfg: Any) -> dict[str, Plugin]:
    """All the user's code that these settings name, under `key=name`."""
    found = {f"plugins={name}": LOADED[name] for name in listed(cfg.plugins) if name in LOADED}
    modules = [("import_packages", name) for name in listed(cfg.import_packages)]
    modules += [("optim", name.rpartition(".")[0]) for name in (cfg.optim, cfg.rest_optim) if name and "." in name]
    for key, name in modules:
        _make_importable(Path.cwd())
        if name in imported_files([name]):
            found[f"{key}={name}"] = LOADED.get(name) or _load(name, key)
    return found


def refuse_others_patches(cfg: Any) -> None:
    """A patch can't be taken back safely, so it must be one that these settings would have made themselves."""
    own = code_of(cfg).values()
    others = [plugin for plugin in (*EARLIER, *LOADED.values()) if not any(plugin.patches is o.patches for o in own)]
    found = [patch for plugin in others for patch in plugin.patches if patch.in_place]
    if paths := _paths(others) - _paths(own):  # A layer may have patched something when it was built.
        found += patches.holding_code_of(paths)
    if found:
        culprit = next((f"the plugin {one.path}" for one in others if found[0] in one.patches), "another plugin")
        raise UserError(
            f"{culprit} has replaced {found[0].name} in this process, and these settings don't have that code: "
            "start a new process, or restart the notebook's kernel"
        )


def installed_class(name: str) -> Any:
    package, _, attribute = name.rpartition(".")
    _make_importable(Path.cwd())
    if package in imported_files([package]):
        _load(package, f"optim={name}")
    module = _import(package, f"optim={name}")
    if not hasattr(module, attribute):
        raise UserError(f"optim={name}: {package} has no {attribute}; {did_you_mean(attribute, dir(module))}")
    return getattr(module, attribute)


def passes_through_a_plugin(error: BaseException) -> bool:
    paths = _paths(LOADED.values())
    return any(frame.f_code.co_filename in paths for frame, _ in traceback.walk_tb(error.__traceback__))


def their_traceback(error: BaseException) -> str:
    """From where kilnlm called the user's code."""
    start, paths = error.__traceback__, _paths(LOADED.values())
    while start and start.tb_frame.f_code.co_filename not in paths:
        start = start.tb_next
    below = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, start or below)).rstrip()


def _paths(plugins: Iterable[Plugin]) -> set[str]:
    return {str(file.path) for plugin in plugins for file in plugin.files}


def _load(name: str, key: str) -> Plugin:
    file = _read(name) if name.lower().endswith(".py") or os.sep in name else None
    _make_importable(file.path.parent if file else Path.cwd())
    names = imports_of(file.source) if file else [name]
    plugin = _unchanged(name, file, names) or _run(name, key, file, names)
    if name in LOADED and LOADED[name].patches is not plugin.patches:
        EARLIER.append(LOADED[name])
    LOADED[name], OF_PLUGIN[name] = plugin, plugin.tables
    return plugin


def _read(name: str) -> SourceFile:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    try:
        return SourceFile(path, path.read_bytes())
    except OSError as error:
        raise UserError(f"plugins: cannot read {name}: {error.strerror}") from None


def _unchanged(name: str, file: SourceFile | None, names: list[str]) -> Plugin | None:
    """The plugin as it ran before, under any name, if all that it did still holds."""
    old = next((one for one in LOADED.values() if one.path == file.path), None) if file else LOADED.get(name)
    if not old or not all(patch.in_place for patch in old.patches):
        return None
    modules = imported_files([*names, *old.modules])
    new = dataclasses.replace(old, source=(file or modules.get(name, old)).source, modules=modules)
    same_files = [one.path for one in new.files] == [one.path for one in old.files]
    in_use = all(IMPORTER.files.get(module, one) == one for module, one in old.modules.items())
    if not (same_files and in_use and new.checksum == old.checksum):
        return None
    IMPORTER.files |= modules
    return new


def _run(name: str, key: str, file: SourceFile | None, names: list[str]) -> Plugin:
    importlib.invalidate_caches()
    for plugin in (*EARLIER, *LOADED.values()):
        plugin.patches[:] = [patch for patch in plugin.patches if patch.in_place]
    modules = imported_files([*names, *(LOADED[name].modules if name in LOADED else ())])
    _forget_outdated(modules)
    _import_what_may_be_patched([*filter(None, [file]), *modules.values()])
    before = patches.snapshot()
    with _recording() as imported:
        module = _execute(name, file) if file else _import(name, key)
    # It may have changed sys.path, or computed a module's name.
    modules = imported_files([*names, *imported]) | imported
    IMPORTER.files |= modules
    if not file:
        path = Path(getattr(module, "__file__", None) or name)
        file = modules.get(name) or SourceFile(path, path.read_bytes() if path.is_file() else b"")

    ran = [*(sys.modules[one] for one in modules if one in sys.modules), module]
    tables: Tables = defaultdict(dict)
    for one in ran:
        for kind, table in vars(one).get(TABLES_NAME, {}).items():
            tables[kind] |= table
    # A patch on top of another one is gone once what they both replaced is back.
    first = {patch.name: patch.original for one in (*EARLIER, *LOADED.values()) for patch in one.patches}
    made = patches.changed_since(before)
    made = [dataclasses.replace(patch, original=first.get(patch.name, patch.original)) for patch in made]
    plugin = Plugin(file.path, file.source, modules, tables, made)
    named = {patch.name for patch in plugin.patches}
    used = [value for one in ran for value in vars(one).values()]
    plugin.patches.extend(one for one in patches.holding_code_of(_paths([plugin]), used) if one.name not in named)
    return plugin


def _forget_outdated(modules: dict[str, SourceFile]) -> None:
    """They hold each other's functions, so if one has been edited, or is another folder's, all run again."""

    def is_outdated(name: str, file: SourceFile) -> bool:
        loader = getattr(sys.modules[name], "__loader__", None)
        if isinstance(loader, Loader):
            return loader.file != file
        # The user's script imported it, and only the file's time can tell whether that was this version.
        return getattr(sys.modules[name], "__file__", None) != str(file.path) or file.path.stat().st_mtime > STARTED

    if any(is_outdated(name, file) for name, file in modules.items() if name in sys.modules):
        for name in modules:
            sys.modules.pop(name, None)
    IMPORTER.files |= modules


def _import_what_may_be_patched(files: list[SourceFile]) -> None:
    """A snapshot holds only modules that are imported already."""
    for name in (name for file in files for name in imports_of(file.source, in_functions=False)):
        if user_code.is_ours(name) or name.partition(".")[0] == "torch":
            with contextlib.suppress(ImportError):  # Its last part may be a class, and then the rest is imported.
                importlib.import_module(name)


@contextlib.contextmanager
def _recording() -> Iterator[dict[str, SourceFile]]:
    if IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, IMPORTER)
    outer, IMPORTER.recording = IMPORTER.recording, {}
    try:
        yield IMPORTER.recording
    finally:
        IMPORTER.recording = outer


def _execute(name: str, file: SourceFile) -> ModuleType:
    identity = hashlib.sha256(os.fsencode(file.path) + file.source).hexdigest()[:8]
    module = ModuleType(re.sub(r"\W", "_", f"{MODULE_PREFIX}{file.path.stem}_{identity}"))
    vars(module).update({"__file__": str(file.path), TABLES_NAME: defaultdict(dict)})
    sys.modules[module.__name__] = module  # dataclasses and torch.compile look a class's module up.
    try:
        exec(compile(file.source, str(file.path), "exec"), vars(module))
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except Exception as error:
        trace = traceback.format_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
        raise UserError(f"the plugin {name} failed:\n{''.join(trace).rstrip()}") from None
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


def _make_importable(folder: Path) -> None:
    """It goes behind the installed packages, and in front of other plugins' folders, which may have a helper.py too."""
    # An installed train.py was run as a script, and its folder would hide a user's data.py.
    if not IN_CHECKOUT and str(ROOT) in sys.path:
        sys.path.remove(str(ROOT))
    if str(folder) in sys.path and str(folder) not in FOLDERS:
        return
    FOLDERS[:] = [str(folder), *(other for other in FOLDERS if other != str(folder))]
    sys.path[:] = [*(entry for entry in sys.path if entry not in FOLDERS), *FOLDERS]
