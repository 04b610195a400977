"""Changed and new Python objects as JSON and tensors, and back.

Reading builds only tensors, arrays, the kinds of objects in MAKERS and instances of the classes that the loaded plugins
define. It calls no constructor of those, imports nothing, and so runs no code that a file names.
"""

import collections
import contextlib
import functools
import json
import random
import zlib
from collections.abc import Callable, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.state import (
    ABSENT,
    Node,
    Nodes,
    as_tensor,
    assign,
    can_assign,
    cannot_assign,
    contents_of,
    differences,
    is_users,
    path_of,
    write_values,
)
from torch_utils import World, is_sharded, shard_like

Tensors = dict[str, Tensor]
Json = dict[str, Any]
# These paths are needed to evaluate the model, and the others only to resume.
MODELS_OWN = ("model", "plugins")
DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float)}  # of a defaultdict

# The kinds of objects that training may create, besides tensors, arrays and instances of a plugin's own classes.
MAKERS: dict[str, Callable[..., Any]] = FACTORIES | {
    "OrderedDict": collections.OrderedDict,
    "Counter": collections.Counter,
    "defaultdict": lambda factory: collections.defaultdict(FACTORIES.get(factory, factory)),
    "deque": lambda maxlen: collections.deque(maxlen=maxlen),
    "SimpleNamespace": SimpleNamespace,
    "Random": random.Random,
    "RandomState": np.random.RandomState,
    "PCG64": np.random.default_rng,
    "Generator": lambda device: torch.Generator(device),
    "instance": object.__new__,
}


class Changes:
    """Changed and new objects as records by path, which can be written as JSON, and their tensors.

    A record has `entries`, the assignments that give the object its contents. That of a tensor or an array names its
    `values`, and that of a new object says how to `make` an empty one.
    """

    def __init__(self, first: Nodes, keys: dict[int, str], world: World) -> None:
        self.first, self.keys, self.world = first, keys, world
        self.records: dict[str, Json] = {}
        self.tensors: Tensors = {}
        self.problems: dict[str, str] = {}  # Each path that can't be saved, and the reason.
        self.paths: dict[int, str] = {}  # of the objects that have changed or are new
        self._made: list[tuple[str, Any]] = []
        self._taken = {node.path for node in first.values()}
        self._addresses = {
            _address(node.value): node for node in first.values() if isinstance(node.value, nn.Parameter)
        }

    def add(self, node: Node, entries: list[tuple[Any, Any]], has_new_values: bool = False) -> None:
        """Record how an object of the first walk has changed. Entries that can't be saved go to `problems`."""
        record: Json = {"entries": []}
        for index, (key, item) in enumerate(entries):
            path, made = path_of(node.path, key, key if type(key) is int and key < 1 << 20 else index), len(self._made)
            try:
                if not can_assign(node.value, key):
                    raise TypeError(cannot_assign(node.value))
                record["entries"].append([self._pack(key, f"{path}.key"), self._pack(item, path)])
            except TypeError as error:
                for new_path, value in self._made[made:]:
                    del self.records[new_path], self.paths[id(value)]
                del self._made[made:]
                if not (path.startswith("plugins") and node.contents.get(key) is None and _is_compiled(item)):
                    self.problems[path] = str(error)
        if has_new_values:
            record["values"] = self._keep(node.path, node.value)
        self.paths[id(node.value)] = node.path
        if any(record.values()):
            self.records[node.path] = record

    def _pack(self, value: Any, path: str) -> Any:
        if type(value) is int and (value in self.first or value in self._addresses):  # Code may use these as keys.
            return {"id": self.first[value].path} if value in self.first else {"address": self._addresses[value].path}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if value is ABSENT:
            return {"absent": True}
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return {"number": value.item(), "of": value.dtype.name}
        if isinstance(value, bytes | torch.dtype | torch.device):
            text = value.hex() if isinstance(value, bytes) else str(getattr(value, "type", value))
            return {type(value).__name__: text}
        if id(value) in self.first:
            reference = {"at": self.first[id(value)].path}
            if path.startswith(MODELS_OWN) and not reference["at"].startswith(MODELS_OWN):
                # A model that is only evaluated has no callbacks to share it with.
                with contextlib.suppress(TypeError):
                    reference["or"] = self._pack_new(value, path)
            return reference
        if isinstance(value, tuple | frozenset):
            items = [self._pack(item, f"{path}.{index}") for index, item in enumerate(value)]
            is_usual = type(value) in (tuple, frozenset, torch.Size)
            return {"items": items, "in": type(value).__name__ if is_usual else self._class_of(value)}
        return {"at": self.paths.get(id(value)) or self._pack_new(value, path)}

    def _pack_new(self, value: Any, path: str) -> str:
        record: Json = {"make": self._recipe(value)}
        while path in self._taken:
            path += "'"
        self._taken.add(path)
        self.records[path], self.paths[id(value)] = record, path
        self._made.append((path, value))
        contents, entries = contents_of(value), []
        if isinstance(value, Tensor):
            contents = dict(differences(value, {"requires_grad": False, "grad": None}, contents))
        for index, (key, item) in enumerate(contents.items()):
            place = path_of(path, key, index)
            try:
                if not can_assign(value, key):
                    raise TypeError(f"it is a {type(value).__name__} with a {key}")
                entries.append([self._pack(key, f"{place}.key"), self._pack(item, place)])
            except TypeError as error:
                raise TypeError(
                    str(error).replace("it is", f"{place} is", 1) if str(error)[:2] == "it" else error
                ) from None
        record |= {"entries": entries} if entries else {}
        return path

    def _recipe(self, value: Any) -> list[Any]:
        """The name in MAKERS, and the maker's argument."""
        kind = type(value)
        if kind in (Tensor, nn.Parameter) or is_sharded(value):
            # Products round differently in another memory layout, such as that of a QR decomposition's result.
            layout = None if value.is_sparse or value.is_contiguous() else value.dim_order()
            if value.layout == torch.strided:
                return ["Parameter" if isinstance(value, nn.Parameter) else "Tensor", layout]
        elif kind is np.ndarray and value.dtype.kind in "biuf":
            return ["ndarray", None]
        elif kind is collections.defaultdict:
            names = [name for name, factory in FACTORIES.items() if factory is value.default_factory]
            return ["defaultdict", names[0] if names else self._pack(value.default_factory, "")]
        elif kind in (collections.deque, torch.Generator):
            return [kind.__name__, value.maxlen if kind is collections.deque else self._pack(value.device, "")]
        elif kind is np.random.Generator and isinstance(value.bit_generator, np.random.PCG64):
            return ["PCG64"]
        elif kind in MAKERS.values():
            return [kind.__name__]
        if isinstance(value, nn.Module | MutableMapping) or kind.__new__ is not object.__new__:
            raise TypeError(f"it is a new {kind.__name__}")
        return ["instance", self._class_of(value)]

    def _class_of(self, value: Any) -> Json:
        if not is_users(type(value)) or id(type(value)) not in self.first:
            raise TypeError(f"it is a new {type(value).__name__}")
        return {"at": self.first[id(type(value))].path}

    def add_tensors(self) -> None:
        """Give each new tensor its values. One that is a view of another's memory must be that again after a resume."""
        everything = [*((node.path, node.value) for node in self.first.values()), *self._made]
        wholes = {_memory(value): (path, value) for path, value in reversed(everything) if _fills_its_memory(value)}
        for path, value in self._made:
            whole_path, whole = wholes.get(_memory(value), (path, value))
            if whole is not value and id(value) not in self.first:
                self.records[path]["make"] = [
                    "view",
                    {"at": whole_path},
                    value.shape,
                    value.stride(),
                    value.storage_offset(),
                ]
            elif isinstance(value, Tensor | np.ndarray):
                self.records[path]["values"] = self._keep(path, value)

    @functools.cached_property
    def _is_sharded_now(self) -> bool:
        return any(is_sharded(node.value) for node in self._addresses.values())

    def _keep(self, path: str, value: Any) -> Json:
        key, tensor = self.keys.setdefault(id(value), f"state.{path}"), as_tensor(value)
        self.tensors[key] = tensor
        # A run may move to FSDP2 later. An optimizer's or a callback's tensor is then sharded like a parameter.
        may_shard = is_sharded(tensor) or not (self._is_sharded_now or path.startswith(MODELS_OWN))
        return {"key": key, "may_shard": may_shard, "on_host": tensor.device.type != self.world.device.type}

    def digests(self) -> dict[str, Any]:
        """For comparing the ranks: each entry as text, and each tensor's checksum, which is a tuple."""
        digests: dict[str, Any] = {}
        for path, record in self.records.items():
            for key, item in record.get("entries", ()):
                digests[path_of(path, key if isinstance(key, str) else json.dumps(key), 0)] = json.dumps(item)
            key = record.get("values", {}).get("key", "optim.")
            if not key.startswith("optim."):  # The weights would show a difference in the moments.
                digests[path] = tensor_checksum(self.tensors[key])
        return digests


class Reader:
    """Turns the records of `Changes` into objects again."""

    def __init__(self, records: dict[str, Json], tensors: Tensors, first: Nodes, params: dict[str, Any], world: World):
        self.records, self.tensors, self.device = records, tensors, world.device
        self._objects = {node.path: node.value for node in first.values()}
        self._by_shape = {param.shape: param for param in params.values()}

    def find(self, path: str) -> Any:
        if path not in self._objects:
            record = self.records.get(path, {})
            if "make" not in record:
                raise LookupError(path)
            self._objects[path] = self._make(record)
            self.apply({"entries": record.get("entries", ())}, self._objects[path])
        return self._objects[path]

    def apply(self, record: Json, owner: Any) -> None:
        entries = [(self.unpack(key), self.unpack(item)) for key, item in record["entries"]]
        if record.get("values"):
            write_values(owner, shard_like(self.tensors[record["values"]["key"]], owner))
        for key, item in entries:
            if can_assign(owner, key):
                assign(owner, key, item)

    def unpack(self, packed: Any) -> Any:
        match packed:
            case {"at": path, "or": copy}:
                return self.find(path if path in self._objects else copy)
            case {"at": path}:
                return self.find(path)
            case {"id": path}:
                return id(self.find(path))
            case {"address": path}:
                return _address(self.find(path))
            case {"absent": _}:
                return ABSENT
            case {"number": number, "of": dtype}:
                return np.array(number).astype(dtype)[()]
            case {"bytes": text}:
                return bytes.fromhex(text)
            case {"dtype": text}:
                return DTYPES[text]
            case {"device": kind}:
                return self.device if kind == self.device.type else torch.device(kind)
            case {"items": items, "in": str(kind)}:
                return {"tuple": tuple, "frozenset": frozenset, "Size": torch.Size}[kind](map(self.unpack, items))
            case {"items": items, "in": kind}:
                return tuple.__new__(self.unpack(kind), map(self.unpack, items))
        return packed

    def _make(self, record: Json) -> Any:
        kind, *arguments = map(self.unpack, record["make"])
        if kind == "view":
            return arguments[0].detach().as_strided(*arguments[1:])
        if "values" not in record:
            return MAKERS[kind](*arguments)
        values, (layout,) = record["values"], arguments
        tensor = self.tensors[values["key"]]
        if kind == "ndarray":
            return tensor.numpy().copy()
        if layout:
            tensor = torch.empty_permuted(tensor.shape, layout, dtype=tensor.dtype).copy_(tensor)
        tensor = tensor.to("cpu" if values["on_host"] else self.device, copy=True)
        tensor = shard_like(tensor, self._by_shape.get(tensor.shape)) if values["may_shard"] else tensor
        return nn.Parameter(tensor, requires_grad=False) if kind == "Parameter" else tensor


def tensor_checksum(values: Any) -> tuple[Any, ...]:
    """It is made of sums over the rows and the columns of the tensor's bits, so that little leaves the device."""
    if is_sharded(values):
        return ()
    tensor, width = as_tensor(values).to_dense(), 1021
    data = tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    words = F.pad(data, (0, -len(data) % (4 * width))).view(torch.int32).view(-1, width)
    sums = torch.cat([words.sum(0, dtype=torch.int32), words.sum(1, dtype=torch.int32)])
    return tuple(tensor.shape), str(tensor.dtype), zlib.crc32(sums.cpu().numpy().data)


def _address(param: Any) -> int:
    return id(param) if is_sharded(param) else param.data_ptr()


def _memory(value: Any) -> Any:
    is_ordinary = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and value.numel()
    return (value.untyped_storage().data_ptr(), value.dtype) if is_ordinary else None


def _fills_its_memory(value: Any) -> bool:
    return bool(_memory(value)) and value.is_contiguous() and value.nbytes == value.untyped_storage().nbytes()


def _is_compiled(value: Any) -> bool:
    """A plugin may keep a compiled function or a block mask in a global variable, and make it when it is missing."""
    return hasattr(value, "_torchdynamo_orig_callable") or type(value).__name__ == "BlockMask"
