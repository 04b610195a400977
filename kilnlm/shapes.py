"""Whether parsed JSON has the shape that its reader relies on.

A shape is a type annotation, or a dict from keys to shapes, in which a key that ends in ? may be missing.
"""

import types
import typing
from typing import Any


def check_shape(value: Any, shape: Any, place: str) -> None:
    """Raises ValueError with the place of the first thing that doesn't fit."""
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    if isinstance(shape, dict):
        check_shape(value, dict, place)
        for key, part in shape.items():
            if (name := key.rstrip("?")) in value:
                check_shape(value[name], part, f"{place}: {name}")
            elif name == key:
                raise ValueError(f"{place} has no {name}")
    elif isinstance(shape, Nullable):
        if value is not None:
            check_shape(value, shape.shape, place)
    elif origin in (list, dict):
        check_shape(value, origin, place)
        for item in value.values() if origin is dict else value:
            check_shape(item, arguments[-1], place)
    elif origin in (typing.Union, types.UnionType):
        if not any(fits(value, part) for part in arguments):
            raise ValueError(f"{place} can't be {value!r:.40}")
    elif hasattr(shape, "__supertype__"):
        check_shape(value, shape.__supertype__, place)
    elif not (
        shape is Any or (value in arguments if origin else type(value) in (shape, int if shape is float else shape))
    ):
        raise ValueError(f"{place} can't be {value!r:.40}")


def fits(value: Any, shape: Any) -> bool:
    try:
        check_shape(value, shape, "")
    except ValueError:
        return False
    return True


class Nullable(typing.NamedTuple):
    shape: Any


def list_of(shape: Any) -> Any:
    return types.GenericAlias(list, (shape,))


def dict_of(shape: Any) -> Any:
    return types.GenericAlias(dict, (str, shape))
