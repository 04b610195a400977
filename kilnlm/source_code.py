"""Find the Python files that a run's numbers depend on, and checksum them regardless of comments and formatting."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from kilnlm import files
from kilnlm.files import IN_CHECKOUT, MAIN_MODULES, PACKAGE, ROOT

# These parts of the package start runs or read their results, and compute none of a run's numbers.
NOT_TRAINING = ("commands", "jobs", "report", "study", "sweep.py", "compare.py")
# Fields of the syntax tree that follow from the others, or from how the text is written.
IGNORED_FIELDS = ("ctx", "kind", "type_comment", "type_ignores")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    source: bytes  # As it was read, whatever has become of the file since.

    @classmethod
    def read(cls, path: Path) -> "SourceFile":
        return cls(path.absolute(), path.read_bytes())

    def is_outdated(self) -> bool:
        return self.path.is_file() and self.path.read_bytes() != self.source


def training_files() -> list[Path]:
    """kilnlm's own training code. Researchers edit it, and so does `git pull`."""
    paths = {path for path in PACKAGE.rglob("[!.]*.py") if path.relative_to(PACKAGE).parts[0] not in NOT_TRAINING}
    return sorted(paths | {ROOT / f"{name}.py" for name in MAIN_MODULES})


@functools.cache
def kilnlm_checksum() -> str:
    """The checksum of `training_files`. Parsing them all takes a while, so the result is kept in the cache folder."""
    sources = [SourceFile.read(path) for path in training_files()]
    memo = files.cache_folder() / "code" / hashlib.sha256(b"\0".join(file.source for file in sources)).hexdigest()
    with contextlib.suppress(OSError):
        return os.readlink(memo)  # A link is written in one step, so jobs that start together can't see half of it.
    checksum = checksum_of(sources)
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.symlink_to(checksum)
    return checksum


def _is_users(module: str, origin: str | None) -> bool:
    """Whether a module's file belongs neither to kilnlm, nor to Python, nor to an installed package."""
    top = module.partition(".")[0]
    if top in ("kilnlm", "__main__") or (IN_CHECKOUT and top in MAIN_MODULES) or not str(origin).endswith(".py"):
        return False
    return not str(origin).startswith(_installed_folders()) and "-packages/" not in str(origin)


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def users_modules() -> dict[str, Path]:
    """The files of the user's modules that this process has imported."""
    origins = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {name: Path(str(origin)) for name, origin in origins.items() if _is_users(name, origin)}


def imported_files(names: Iterable[str]) -> dict[str, SourceFile]:
    """The user's modules among `names` and all that they import in turn, even inside a function. None of them is run.

    Their order depends only on the code.
    """
    found: dict[str, SourceFile] = {}
    folders: dict[str, Sequence[str] | None] = {"": None}  # Where each package's modules are.
    waiting, seen = list(names), set()
    while waiting:
        parts = waiting.pop(0).split(".")
        for length, last in enumerate(parts):
            name, package = ".".join(parts[: length + 1]), ".".join(parts[:length])
            if name in seen or package not in folders:
                continue
            seen.add(name)
            finders = [PathFinder] if package else sys.meta_path
            spec = next(filter(None, (finder.find_spec(last, folders[package]) for finder in finders)), None)
            if not spec or (spec.origin and not _is_users(name, spec.origin)):
                continue
            if spec.submodule_search_locations:
                folders[name] = list(spec.submodule_search_locations)
            if spec.origin:
                found[name] = SourceFile.read(Path(spec.origin))
                waiting += imports_of(found[name].source, name if name in folders else package)
    return found


@functools.cache
def imports_of(source: bytes, package: str = "") -> list[str]:
    """The names in a file's imports that may be modules: `from a import b` gives a.b, whatever b is."""
    names, waiting = [], [_parse(source)]
    while waiting:
        node = waiting.pop()
        waiting += reversed(list(ast.iter_child_nodes(node)))
        with contextlib.suppress(ImportError):  # A relative import may lead nowhere.
            match node:
                case ast.Import(aliases):
                    names += [alias.name for alias in aliases]
                case ast.ImportFrom(module, aliases, level):
                    parent = importlib.util.resolve_name("." * level + (module or ""), package)
                    names += [f"{parent}.{alias.name}" for alias in aliases]
                case ast.Call(function, [ast.Constant(str(name)), *_]):
                    if ast.unparse(function).endswith(("import_module", "__import__")):
                        names.append(importlib.util.resolve_name(name, package))
    return names


def checksum_of(sources: Iterable[SourceFile]) -> str:
    """A checksum of the files' syntax trees. File names, comments, docstrings and formatting don't affect it."""
    trees = [_tree_checksum(file.source) for file in sources]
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
    match node:
        case ast.Pass() | ast.Expr(ast.Constant()):  # The second is a docstring.
            return False
        case ast.Constant(""):  # Some versions leave empty pieces in an f-string.
            return not isinstance(parent, ast.JoinedStr)
    return True
