"""Find the user's own Python files that a plugin imports, and checksum them regardless of comments and formatting."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

from kilnlm.files import IN_CHECKOUT, MAIN_MODULES

# Fields of the syntax tree that follow from the others, or from how the text is written.
IGNORED_FIELDS = ("ctx", "kind", "type_comment", "type_ignores")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    source: bytes  # as it was read, whatever has become of the file since

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.source).hexdigest()


def is_ours(module: str) -> bool:
    top = module.partition(".")[0]
    return top == "kilnlm" or (IN_CHECKOUT and top in MAIN_MODULES)


def users_file(spec: ModuleSpec | None) -> SourceFile | None:
    """Read a module's file. Returns None if it belongs to kilnlm, to Python or to an installed package."""
    if not spec or is_ours(spec.name) or not spec.origin or not spec.origin.endswith(".py"):
        return None
    path = Path(spec.origin)
    if _is_installed(path) or not path.is_file():
        return None
    return SourceFile(path.absolute(), path.read_bytes())


@functools.cache
def _is_installed(path: Path) -> bool:
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    in_a_folder = any(path.is_relative_to(folder) for folder in folders)
    return in_a_folder or bool({"site-packages", "dist-packages"} & set(path.parts))


def find_spec(name: str, finders: Iterable[object], folders: Sequence[str] | None) -> ModuleSpec | None:
    """What `import` would find on disk now. This runs no code, and ignores sys.modules."""
    specs = (finder.find_spec(name, folders) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def imported_files(names: Iterable[str]) -> dict[str, SourceFile]:
    """The user's modules among `names` and all that they import in turn, in an order that depends only on the code."""
    found: dict[str, SourceFile] = {}
    folders: dict[str, Sequence[str] | None] = {"": None}  # of each package's modules
    waiting, seen = list(names), set()
    while waiting:
        parts = waiting.pop(0).split(".")
        for name in (".".join(parts[: length + 1]) for length in range(len(parts))):
            package = name.rpartition(".")[0]
            if name in seen or package not in folders or is_ours(name) or name == "__main__":
                continue
            seen.add(name)
            spec = _spec_in(name, folders[package])
            file = users_file(spec)
            if spec and spec.submodule_search_locations and (file or spec.origin is None):
                folders[name] = list(spec.submodule_search_locations)
            if file:
                found[name] = file
                waiting += imports_of(file.source, name if name in folders else package)
    return found


def _spec_in(name: str, folders: Sequence[str] | None) -> ModuleSpec | None:
    # Under its whole name, a folder with no __init__.py is found only once its parent has been imported.
    spec = find_spec(name.rpartition(".")[2], [importlib.machinery.PathFinder] if folders else sys.meta_path, folders)
    if spec:
        spec.name = name
    return spec


@functools.cache
def imports_of(source: bytes, package: str = "", in_functions: bool = True) -> list[str]:
    """The names in a file's imports that may be modules: `from a import b` gives a.b, whatever b is."""
    names, waiting = [], [_parse(source)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and (name := _imported_by(node)):
            with contextlib.suppress(ImportError):
                names.append(importlib.util.resolve_name(name, package))
        if in_functions or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            waiting += reversed(list(ast.iter_child_nodes(node)))
    return names


def _imported_by(call: ast.Call) -> str | None:
    """The name in a call such as `importlib.import_module("name")`."""
    function = getattr(call.func, "attr", getattr(call.func, "id", None))
    if function in ("import_module", "__import__") and call.args and isinstance(call.args[0], ast.Constant):
        return str(call.args[0].value)
    return None


def checksum(files: Iterable[SourceFile]) -> str:
    """A checksum of the files' syntax trees. File names, comments, docstrings and formatting don't affect it."""
    trees = [_tree_checksum(file.source) for file in files]
    return hashlib.sha256(" ".join(tree for tree in trees if tree != _tree_checksum(b"")).encode()).hexdigest()[:16]


@functools.cache
def _tree_checksum(source: bytes) -> str:
    return hashlib.sha256("\n".join(_words(_parse(source))).encode()).hexdigest()


def _parse(source: bytes) -> ast.AST:
    """A file that isn't Python counts by its bytes. Whatever imports it will show the mistake."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Constant(source)


def _words(tree: ast.AST) -> Iterator[str]:
    """Serialize a syntax tree. Unlike ast.dump, this skips empty fields, so it is the same in every Python version."""
    waiting: list[object] = [tree]
    while waiting:
        item = waiting.pop()
        if not isinstance(item, ast.AST):
            yield ascii(item)
            continue
        yield type(item).__name__
        for name, value in sorted(ast.iter_fields(item)):
            children = [child for child in value if _has_effect(child, item)] if isinstance(value, list) else [value]
            if name not in IGNORED_FIELDS and value is not None and children:
                yield f".{name} {len(children)}"
                waiting += children
        yield "."


def _has_effect(node: object, parent: ast.AST) -> bool:
    if isinstance(parent, ast.JoinedStr):  # Some versions leave empty pieces in an f-string.
        return not (isinstance(node, ast.Constant) and node.value == "")
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return not is_docstring and not isinstance(node, ast.Pass)
