"""What a plugin has replaced in kilnlm or torch. Unlike what it registers, that holds for the whole process."""

import functools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from kilnlm.settings.registry import OF_PLUGIN, SHARED
from kilnlm.settings.user_code import is_ours

ABSENT = object()
TORCH_FUNCTIONS = ("torch.nn", "torch.nn.functional")
Namespaces = dict[str, Mapping[Any, Any]]  # the attributes of modules and classes, and dicts, by their dotted names


@dataclass(frozen=True, eq=False)
class Patch:
    name: str
    namespace: Mapping[Any, Any]
    key: Any
    original: Any  # ABSENT if there was none, or if it isn't known

    @property
    def in_place(self) -> bool:
        return self.namespace.get(self.key, ABSENT) is not self.original


def snapshot() -> Namespaces:
    return {name: dict(namespace) for name, namespace in _watched().items()}


def changed_since(before: Namespaces) -> list[Patch]:
    patches = []
    for name, namespace in _watched().items():
        for key in (before[name].keys() | namespace.keys()) if name in before else ():
            old, new = before[name].get(key, ABSENT), namespace.get(key, ABSENT)
            # Python adds these itself: a package's submodules, and caches such as __annotations__.
            incidental = old is ABSENT and (type(new) is ModuleType or str(key).startswith("__"))
            if old is not new and not incidental:
                patches.append(Patch(f"{name}.{key}", namespace, key, old))
    return patches


def holding_code_of(paths: Collection[str], also: Iterable[Any] | None = None) -> list[Patch]:
    """Where a function or class of these files has been put. This needs no snapshot, so it can look further:
    with `also`, into those modules and classes, and into all of torch that a model or an optimizer is made of."""
    namespaces = _watched()
    if also is not None:
        prefixes = ("torch.nn.", "torch.optim.")
        of_torch = [module for name, module in list(sys.modules.items()) if f"{name}.".startswith(prefixes)]
        for owner in (*of_torch, sys.modules.get("torch"), getattr(sys.modules.get("torch"), "Tensor", None), *also):
            if _file_of(owner) not in paths:
                namespaces |= _namespaces_of(owner)
    return [
        Patch(f"{name}.{key}", namespace, key, ABSENT)
        for name, namespace in namespaces.items()
        for key, value in list(namespace.items())
        if _file_of(value) in paths
    ]


def _watched() -> Namespaces:
    """Not torch's classes, which torch itself patches as more of it is imported."""
    namespaces: Namespaces = {}
    for name, module in list(sys.modules.items()):
        if name in TORCH_FUNCTIONS or is_ours(name):
            namespaces |= _namespaces_of(module)
    return namespaces


def _namespaces_of(owner: Any) -> Namespaces:
    if issubclass(type(owner), type):
        return {f"{owner.__module__}.{owner.__qualname__}".removeprefix("kilnlm."): vars(owner)}
    if not issubclass(type(owner), ModuleType):
        return {}
    return {owner.__name__.removeprefix("kilnlm."): vars(owner)} | dict(_inside(owner))


def _inside(module: ModuleType) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    registers = [SHARED, OF_PLUGIN, *SHARED.values()]
    for key, value in list(vars(module).items()):
        is_table = issubclass(type(value), dict) and not key.startswith("__")
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            yield from _namespaces_of(value).items()
        elif is_table and not any(value is one for one in registers):
            yield f"{module.__name__.removeprefix('kilnlm.')}.{key}", value


def _file_of(value: Any) -> str | None:
    """By its type alone, since isinstance and getattr can wake a lazy object."""
    kind = type(value)
    if kind is FunctionType:
        inner = vars(value).get("__wrapped__")  # Under a decorator such as torch.no_grad, or around the original.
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
