"""Import the user's modules from the very bytes that were checksummed.

Python's own import could run other code than a run records: a stale .pyc, a file that was edited after the run
started, or a module of the same name that another plugin's folder supplied earlier in this process.
"""

import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from kilnlm.files import IN_CHECKOUT, ROOT
from kilnlm.settings import user_code
from kilnlm.settings.registry import TABLES_NAME
from kilnlm.settings.user_code import SourceFile

STARTED = time.time()
FOLDERS: list[str] = []  # those that make_importable has put on sys.path


class Importer:
    """A finder for sys.meta_path."""

    def __init__(self) -> None:
        self.pinned: dict[str, SourceFile] = {}  # what importing each of these module names will run
        self.imported: dict[str, SourceFile] | None = None  # while a plugin runs, the user's modules that it imports

    def find_spec(self, name: str, folders: Sequence[str] | None = None, _: object = None) -> ModuleSpec | None:
        if name not in self.pinned and self.imported is None:
            return None
        spec = user_code.find_spec(name, (finder for finder in sys.meta_path if finder is not self), folders)
        file = user_code.users_file(spec)
        if not spec or not file:
            return None
        if name in self.pinned and self.pinned[name].path == file.path:
            file = self.pinned[name]
        if self.imported is not None:
            self.imported[name] = file
        spec.loader = Loader(name, file)
        return spec

    @contextlib.contextmanager
    def recording(self) -> Iterator[dict[str, SourceFile]]:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        outer, self.imported = self.imported, {}
        try:
            yield self.imported
        finally:
            self.imported = outer

    def pin(self, modules: dict[str, SourceFile]) -> None:
        """Make imports give these files. If one is outdated, all run again, since they hold each other's functions."""
        if any(_is_outdated(sys.modules[name], file) for name, file in modules.items() if name in sys.modules):
            for name in modules:
                sys.modules.pop(name, None)
        self.pinned |= modules


IMPORTER = Importer()


class Loader(SourceFileLoader):
    def __init__(self, name: str, file: SourceFile) -> None:
        super().__init__(name, str(file.path))
        self.file = file

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.file.source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        if IMPORTER.imported is not None:  # It is part of a plugin, so what it registers belongs to that plugin.
            vars(module)[TABLES_NAME] = defaultdict(dict)
        super().exec_module(module)


def _is_outdated(module: ModuleType, file: SourceFile) -> bool:
    loader = getattr(module, "__loader__", None)
    if isinstance(loader, Loader):
        return loader.file != file
    # The user's script imported it, so only the file's time can tell whether that was this version.
    return getattr(module, "__file__", None) != str(file.path) or file.path.stat().st_mtime > STARTED


def make_importable(folder: Path) -> None:
    """Put a folder on sys.path: after the installed packages, but before the folders of other plugins."""
    # If an installed train.py was run as a script, its folder would hide a user's own data.py.
    if not IN_CHECKOUT and str(ROOT) in sys.path:
        sys.path.remove(str(ROOT))
    if str(folder) in sys.path and str(folder) not in FOLDERS:
        return
    FOLDERS[:] = [str(folder), *(other for other in FOLDERS if other != str(folder))]
    sys.path[:] = [*(entry for entry in sys.path if entry not in FOLDERS), *FOLDERS]
