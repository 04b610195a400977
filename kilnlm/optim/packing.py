"""Nested Python values as JSON and tensors, and back. Reading builds only the types listed here, and runs no code."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Unpackable(Exception):
    """Its text is the place and the type of the value."""


def pack(value: Any, place: str, keep: Callable[[Tensor], Any]) -> Any:
    """`keep` takes each tensor away, and returns what will find it again."""
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        return {"tensor": keep(value)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return {"array": keep(torch.from_numpy(np.array(value))), "scalar": isinstance(value, np.generic)}
    if isinstance(value, torch.dtype | torch.device):
        return {kind: str(value)}
    if isinstance(value, dict):
        return {"dict": [[pack(key, place, keep), pack(item, f"{place}.{key}", keep)] for key, item in value.items()]}
    if type(value) is deque:
        return {"deque": [pack(item, place, keep) for item in value], "maxlen": value.maxlen}
    if type(value) is SEQUENCES.get(kind):
        return {kind: [pack(item, place, keep) for item in value]}
    raise Unpackable(f"{place} is a {kind}")


def unpack(packed: Any, fetch: Callable[[Any], Tensor]) -> Any:
    if not isinstance(packed, Mapping):
        return packed
    kind, content = next(iter(packed.items()))
    if kind == "tensor":
        return fetch(content)
    if kind == "array":
        array = fetch(content).cpu().numpy()
        return array[()] if packed["scalar"] else array
    if kind in ("dtype", "device"):
        return DTYPES[content] if kind == "dtype" else torch.device(content)
    if kind == "dict":
        return {unpack(key, fetch): unpack(item, fetch) for key, item in content}
    items = [unpack(item, fetch) for item in content]
    return deque(items, packed["maxlen"]) if kind == "deque" else SEQUENCES[kind](items)


def fingerprint(value: Any, depth: int = 4) -> Any:
    """Something that compares unequal once `value` has been changed or replaced."""
    if isinstance(value, torch.nn.Parameter) or depth < 0:
        return id(value)
    if isinstance(value, Tensor):
        # A change through .data leaves the version as it was.
        plain = type(value) is Tensor and value.layout == torch.strided and not value.is_meta
        return id(value), value._version, plain and repr(value.detach().sum().item())
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if hasattr(value, "getstate"):  # random.Random
        return value.getstate()
    if isinstance(value, dict):
        return [(fingerprint(key, 0), fingerprint(item, depth - 1)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | deque):
        return [fingerprint(item, depth - 1) for item in value]
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    return fingerprint(vars(value), depth - 1) if hasattr(value, "__dict__") and not callable(value) else id(value)
