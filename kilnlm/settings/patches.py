"""Find what a plugin has replaced in kilnlm or torch. Unlike what it registers, a patch affects the whole process.

An attribute counts as patched if its value changed while the plugin ran, or if it holds a function or class from the
plugin's files. The first test can't cover all of torch, which patches itself as more of it is imported.
"""

import functools
import sys
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from kilnlm.settings.registry import OF_PLUGIN, SHARED
from kilnlm.settings.user_code import is_ours

ABSENT = object()
Namespaces = dict[str, Mapping[Any, Any]]  # the contents of modules, classes and dicts, by their dotted names


@dataclass(frozen=True, eq=False)
class Patch:
    name: str
    namespace: Mapping[Any, Any]
    key: Any
    original: Any  # ABSENT if there was none, or if it isn't known

    @property
    def in_place(self) -> bool:
        return ACTIVE.get(self.name) is self and self.namespace.get(self.key, ABSENT) is not self.original


# One Patch for each replaced attribute. Plugins that replace the same one share it, and so the first original.
ACTIVE: dict[str, Patch] = {}


def snapshot() -> Namespaces:
    """Copy the watched namespaces before a plugin runs, and forget the patches that have been undone."""
    for patch in [patch for patch in ACTIVE.values() if not patch.in_place]:
        del ACTIVE[patch.name]
    return {name: dict(namespace) for name, namespace in _watched().items()}


def made_since(before: Namespaces, paths: Collection[str], used: Iterable[Any]) -> list[Patch]:
    """The patches of a plugin that has just run. Its files are at `paths`, and `used` are the values of its globals."""
    torch = sys.modules.get("torch")
    prefixes = ("torch.nn.", "torch.optim.")
    parts_of_torch = [module for name, module in list(sys.modules.items()) if f"{name}.".startswith(prefixes)]
    others = [torch, getattr(torch, "Tensor", None), *parts_of_torch, *used]
    found = _changed_since(before) + holding_code_of(paths, others)
    return list(dict.fromkeys(ACTIVE.setdefault(patch.name, patch) for patch in found))


def holding_code_of(paths: Collection[str], others: Iterable[Any] = ()) -> list[Patch]:
    """The attributes that hold code from these files, in the watched namespaces and in `others`."""
    if not paths:
        return []
    namespaces = _watched()
    for owner in others:
        if _file_of(owner) not in paths:
            namespaces |= _namespaces_of(owner)
    return [
        Patch(f"{name}.{key}", namespace, key, ABSENT)
        for name, namespace in namespaces.items()
        for key, value in list(namespace.items())
        # torch.compile leaves the modules that it has traced into in the globals of the compiled function.
        if _file_of(value) in paths and not str(key).startswith("__import_")
    ]


def _changed_since(before: Namespaces) -> list[Patch]:
    patches = []
    for name, namespace in _watched().items():
        if name not in before:
            continue
        for key in before[name].keys() | namespace.keys():
            old, new = before[name].get(key, ABSENT), namespace.get(key, ABSENT)
            # Python adds these itself: a package's submodules, and caches such as __annotations__.
            incidental = old is ABSENT and (type(new) is ModuleType or str(key).startswith("__"))
            if old is not new and not incidental:
                patches.append(Patch(f"{name}.{key}", namespace, key, old))
    return patches


def _watched() -> Namespaces:
    namespaces: Namespaces = {}
    for name, module in list(sys.modules.items()):
        if name in ("torch.nn", "torch.nn.functional") or is_ours(name):
            namespaces |= _namespaces_of(module)
    return namespaces


def _namespaces_of(owner: Any) -> Namespaces:
    """Of a class, its attributes. Of a module, also the classes and dicts in it. Of anything else, nothing."""
    if issubclass(type(owner), type):
        return {f"{owner.__module__}.{owner.__qualname__}": vars(owner)}
    if not issubclass(type(owner), ModuleType):
        return {}
    name = owner.__name__
    namespaces: Namespaces = {name: vars(owner)}
    registry = [SHARED, OF_PLUGIN, *SHARED.values()]  # Registering is not patching.
    for key, value in list(vars(owner).items()):
        if issubclass(type(value), type) and value.__module__ == owner.__name__:
            namespaces |= _namespaces_of(value)
        elif issubclass(type(value), dict) and not key.startswith("__") and not any(value is one for one in registry):
            namespaces[f"{name}.{key}"] = value
    return namespaces


def _file_of(value: Any) -> str | None:
    """The file that defines a function, class or module. This avoids isinstance, which can load a lazy object."""
    kind = type(value)
    if kind is FunctionType:
        # A library's decorator, such as torch.no_grad, hides the user's function in __wrapped__.
        inner = vars(value).get("__wrapped__")
        own = value.__code__.co_filename
        return _file_of(inner) if inner and "site-packages" in own else own
    if kind in (staticmethod, classmethod):
        return _file_of(value.__func__)
    if kind in (functools.partial, functools.partialmethod):
        return _file_of(value.func)
    if kind is property:
        return _file_of(value.fget)
    if issubclass(kind, type):
        return _file_of(sys.modules.get(str(value.__module__)))
    return vars(value).get("__file__") if kind is ModuleType else None
