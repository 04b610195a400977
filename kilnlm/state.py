"""One walk finds all the state that training can change, in a model, its optimizers, callbacks and plugins' modules.

The walk visits each object that these can reach, gives it a path such as `callbacks.lookahead.slow.norm.weight`, and
notes its contents: its attributes, its items, or its values if it is a tensor. Comparing two walks shows what has
changed in between. `Snapshot` uses that to undo a validation or a trial. saved_state.py uses it to save what training
has changed, and to compare the ranks.
"""

import array
import contextlib
import functools
import gc
import inspect
import json
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, MutableMapping
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kilnlm import plugins
from kilnlm.layers.context import Context
from kilnlm.messages import UserError
from torch_utils import seeded, without_tf32

PLAIN = (type(None), bool, int, float, str, bytes, np.generic, torch.dtype, torch.device)  # compared by value
SEQUENCES = (list, deque, bytearray, array.array)
ABSENT = object()  # stands for an entry that was deleted
SUBMODULES = ("_modules", "_parameters", "_buffers")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")

# The walk doesn't look into files, threads, loggers, compilers, settings and the like.
ENTERED_STANDARD_MODULES = (
    "argparse", "array", "builtins", "collections", "functools", "itertools", "queue", "random", "types", "weakref",
)  # fmt: skip
CLOSED_MODULES = (
    "kilnlm.frozen_models", "kilnlm.resolve", "kilnlm.settings", "tensorboard", "torch._dynamo", "torch._inductor",
    "torch._ops", "torch.distributed", "torch.profiler", "torch.utils.hooks", "torch.utils.tensorboard", "tqdm",
    "transformers", "triton", "wandb",
)  # fmt: skip
# Nor does it look at the bookkeeping that Python and torch keep on classes, modules, tensors and optimizers.
BOOKKEEPING = (
    "__", "_abc_impl", "_compiled_call", "_dynamo", "_flat_weight", "_need_device_dtype", "_torchdynamo", "_warned_",
    "_zero_grad_profile",
)  # fmt: skip
MODULE_BOOKKEEPING = vars(nn.Module()).keys() - {"training", "_non_persistent_buffers_set", *SUBMODULES}

# For each kind of random generator, how to read its state as a plain value and how to write it.
GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (
        lambda generator: generator.get_state().numpy().tobytes(),
        lambda generator, state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    ),
    np.random.Generator: (
        lambda generator: json.dumps(generator.bit_generator.state, default=np.ndarray.tolist),
        lambda generator, state: setattr(generator.bit_generator, "state", json.loads(state)),
    ),
    np.random.RandomState: (
        lambda generator: json.dumps(generator.get_state(legacy=False), default=np.ndarray.tolist),
        lambda generator, state: generator.set_state(json.loads(state)),
    ),
}


class Unsavable(UserError):
    """Training has changed something that a checkpoint can't hold."""

    @classmethod
    def at(cls, path: str, reason: str) -> Self:
        return cls(
            f"training changes {path}, which a checkpoint can't hold, because {reason}. Create such objects in "
            "__init__, and keep what changes in tensors, numbers, text, lists, dicts and classes of your own."
        )


class Node(NamedTuple):
    """An object as a walk found it."""

    path: str
    value: Any
    contents: dict[Any, Any]
    data: Any  # For a tensor or an array, what the walk's `read` made of its values.


Nodes = dict[int, Node]  # by the id of the object


def walk(roots: dict[str, Any], read: Callable[[Any], Any] = lambda _: None, known: Nodes | None = None) -> Nodes:
    """Every object that the roots reach and that isn't `known`, under its shortest path from the first such root."""
    nodes: Nodes = {}
    known = known or {}
    paths = {node.path for node in known.values()}
    for root in roots.items():
        waiting = deque([root])
        while waiting:
            path, value = waiting.popleft()
            if id(value) in nodes or id(value) in known or _is_foreign_code(value):
                continue
            while path in paths:
                path += "'"
            paths.add(path)
            nodes[id(value)] = node = Node(path, value, contents_of(value), read(value) if is_array(value) else None)
            for index, (key, item) in enumerate(node.contents.items()):
                if not isinstance(item, PLAIN):
                    waiting.append((path_of(path, key, index), item))
                if not isinstance(key, PLAIN):
                    waiting.append((f"{path}.keys.{index}", key))
    return nodes


def path_of(parent: str, key: Any, index: int) -> str:
    """A key that is no text, such as a parameter or its id, stands in the path as its position."""
    owner, _, last = parent.rpartition(".")
    return f"{owner if last in SUBMODULES else parent}.{key if isinstance(key, str) else index}"


def plugin_roots() -> dict[str, Any]:
    """The modules of this process's plugins, and the parts that they have registered."""
    roots: dict[str, Any] = {}
    for plugin in plugins.LOADED.values():
        for name, file in plugin.files.items():
            path = f"plugins.{file.path.stem if name.startswith('kilnlm_plugin_') else name}"
            while path in roots and roots[path] is not sys.modules.get(name):
                path += "'"
            roots |= {path: sys.modules[name]} if name in sys.modules else {}
        parts = {key: part for key, part in plugin.registered.items() if isinstance(part, plugins.Part)}
        roots |= {f"plugins.{kind}.{name}": part for (kind, name), part in parts.items()}
    return roots


def is_array(value: Any) -> bool:
    """Whether it has values that can be changed in place."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biufc" and value.flags.writeable
    return isinstance(value, Tensor) and not value.is_meta


def is_users(code: Any) -> bool:
    """Whether a function, class or module was written in a plugin or in the user's script."""
    if isinstance(code, FunctionType):
        name = code.__globals__.get("__name__")
    else:
        name = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None)
    is_in_script = name == "__main__" and not isinstance(code, ModuleType)  # A notebook's variables are left alone.
    return is_in_script or any(name in plugin.files for plugin in plugins.LOADED.values())


def _is_foreign_code(value: Any) -> bool:
    """It gets no path, so a checkpoint can't refer to it."""
    is_code = isinstance(value, type | ModuleType | FunctionType) or inspect.isbuiltin(value)
    return is_code and not is_users(inspect.unwrap(value, stop=is_users) if callable(value) else value)


def contents_of(value: Any) -> dict[Any, Any]:
    """What an object holds, by attribute, key or index. A set's items are its keys."""
    if isinstance(value, nn.Module):
        own = {key: item for key, item in _attributes(value).items() if key not in MODULE_BOOKKEEPING}
        if any(kind.__module__.startswith("transformers") for kind in type(value).__mro__):
            own = {key: item for key, item in own.items() if key in SUBMODULES or not key.startswith("_")}
        return own | _users_hooks(value, HOOKS)
    if isinstance(value, Tensor):
        grad, requires_grad = (value.grad, value.requires_grad) if value.is_leaf else (None, False)
        return {"requires_grad": requires_grad, "grad": grad} | _attributes(value) | _users_hooks(value, TENSOR_HOOKS)
    if not isinstance(value, type) and _is_closed(type(value)):
        return {}
    if isinstance(value, (MutableMapping, set, frozenset, tuple, *SEQUENCES)):
        if isinstance(value, set | frozenset):
            return dict.fromkeys(value)
        items = dict(value.items() if isinstance(value, MutableMapping) else enumerate(value))
        has_attributes = is_users(type(value)) and hasattr(value, "__dict__") and vars(value) is not value
        return items | {"__dict__": vars(value)} if has_attributes else items
    for kind, (get_state, _) in GENERATORS.items():
        if isinstance(value, kind):
            return {"state": get_state(value)}
    if isinstance(value, FunctionType):
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        defaults = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
        return vars(value) | defaults | cells if is_users(value) else {"__wrapped__": vars(value).get("__wrapped__")}
    if isinstance(value, CellType):
        return dict(zip(["cell_contents"], gc.get_referents(value), strict=False))  # It may be empty.
    if _is_built_in_iterator(value):  # Python doesn't show its position, but one of these changes with it.
        position = repr(value), operator.length_hint(value), getattr(getattr(value, "gi_frame", None), "f_lasti", 0)
        return {"position": position} | dict(enumerate(gc.get_referents(value)))
    if isinstance(value, MethodType | staticmethod | classmethod):
        return {"__func__": value.__func__, "__self__": getattr(value, "__self__", None)}
    slots = {name: getattr(value, name) for name in _slots(value.__class__) if hasattr(value, name)}
    return _attributes(value) | slots


def _attributes(value: Any) -> dict[Any, Any]:
    return {key: item for key, item in getattr(value, "__dict__", {}).items() if not str(key).startswith(BOOKKEEPING)}


@functools.cache
def _slots(kind: Any) -> list[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [one.__name__ for one in members if isinstance(one, MemberDescriptorType) and one.__name__[:2] != "__"]


def _is_closed(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package not in ENTERED_STANDARD_MODULES
    return (is_standard or kind.__module__.startswith(CLOSED_MODULES)) and not is_users(kind)


def _is_built_in_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def _users_hooks(owner: Any, kinds: tuple[str, ...]) -> dict[str, Any]:
    hooks = (hook for kind in kinds for hook in (getattr(owner, kind) or {}).values())
    own = (hook for hook in hooks if is_users(getattr(hook, "func", hook)))
    return {f"hook {number}": hook for number, hook in enumerate(own)}


# Comparing and changing contents


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, PLAIN) and repr(a) == repr(b)  # Unlike ==, this knows NaN and the sign of 0.


def differences(owner: Any, before: dict[Any, Any], after: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The assignments, in order, that turn an object's contents from `before` into `after`."""
    kept = {key: item for key, item in before.items() if key in after}
    if isinstance(owner, MutableMapping) and not all(map(same, kept, (key for key in after if key in kept))):
        kept = {}  # Its order has changed, so it is filled anew.
    deletions = [(key, ABSENT) for key in reversed(before) if key not in kept]
    return deletions + [(key, item) for key, item in after.items() if not same(kept.get(key, ABSENT), item)]


def can_assign(owner: Any, key: Any) -> bool:
    if isinstance(owner, (MutableMapping, set, *SEQUENCES)):
        return key != "__dict__" if isinstance(key, str) else True
    return str(key).isidentifier() and not key.startswith("__") and not _is_built_in_iterator(owner)


def cannot_assign(owner: Any) -> str:
    is_hook = isinstance(owner, nn.Module | Tensor)
    return "a hook can't be saved" if is_hook else f"a {type(owner).__name__} can't be put back as it was"


def assign(owner: Any, key: Any, item: Any) -> None:
    """Set one entry of an object's contents, or delete it if `item` is ABSENT."""
    generator = next((kind for kind in GENERATORS if isinstance(owner, kind)), None)
    if generator:
        GENERATORS[generator][1](owner, item)
    elif isinstance(owner, set):
        (owner.discard if item is ABSENT else owner.add)(key)
    elif isinstance(owner, SEQUENCES) and key >= len(owner):
        owner.extend([] if item is ABSENT else [item])
    elif isinstance(owner, (MutableMapping, *SEQUENCES)):
        with contextlib.suppress(KeyError):
            owner.__delitem__(key) if item is ABSENT else owner.__setitem__(key, item)
    else:
        # A class's own __setattr__ may refuse, as that of a frozen dataclass does, or register a submodule.
        base: Any = type if isinstance(owner, type) else object
        if item is not ABSENT:
            base.__setattr__(owner, key, item)
        elif hasattr(owner, key):
            base.__delattr__(owner, key)


def write_values(target: Any, values: Tensor) -> None:
    """Overwrite a tensor or an array in place, without autograd noticing."""
    if isinstance(target, np.ndarray):
        target[...] = values.numpy()
    elif (target.shape, target.dtype) == (values.shape, values.dtype):
        target.data.copy_(values)
    else:
        target.data = values.to(target.device, copy=True)


def as_tensor(values: Any) -> Tensor:
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


# Undoing


class Snapshot:
    """A model, its callbacks and the plugins' modules as they are now. As a context manager, it undoes its block.

    The values of parameters are left out, since only an optimizer should change them and they are too large to copy.
    """

    def __init__(self, model: Any = None, callbacks: Any = None, context: Context | None = None) -> None:
        # A context's tensors are as large as activations, so they are only watched.
        self._watched = walk({"context": context}, lambda values: values._version if type(values) is Tensor else None)
        roots = {"model": model} | (callbacks or {}) | plugin_roots()
        self._copied = walk(roots, _copy_unless_parameter, known=self._watched)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()

    def restore(self) -> None:
        self.undoing()()

    def undoing(self, strict: bool = False) -> Callable[[], None]:
        """A function that undoes what has changed up to now. With `strict`, a change that it can't undo is refused."""
        if any(node.data is not None and node.data != node.value._version for node in self._watched.values()):
            raise UserError(
                "a layer changes a tensor of context.shared in place, so activation_checkpointing can't run its "
                "block again. Assign a new tensor, as in shared[name] = shared[name] + x."
            )
        entries, arrays = [], []
        for node in (self._watched | self._copied).values():
            # FSDP2 exchanges a module's parameters as it gathers them, and their gradients must go on accumulating.
            if node.path.endswith("._parameters"):
                continue
            for key, item in differences(node.value, contents_of(node.value), node.contents):
                if strict and not can_assign(node.value, key):
                    raise Unsavable.at(path_of(node.path, key, 0), cannot_assign(node.value))
                if can_assign(node.value, key) and not (isinstance(node.value, nn.Parameter) and key == "grad"):
                    entries.append((node.value, key, item))
            if isinstance(node.data, Tensor) and not torch.equal(as_tensor(node.value), node.data):
                arrays.append(node)

        def undo() -> None:
            for entry in entries:
                assign(*entry)
            for node in arrays:
                write_values(node.value, node.data)

        return undo


@contextlib.contextmanager
def trial(model: Any = None, callbacks: Any = None) -> Iterator[None]:
    """Run code that must leave no trace in these or the plugins. It is seeded, eager and without TF32."""
    before = Snapshot(model, callbacks)
    try:
        with seeded(0), without_tf32(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        before.undoing(strict=True)()


def _copy_unless_parameter(values: Any) -> Tensor | None:
    is_ordinary = type(values) is np.ndarray or (type(values) is Tensor and not values.is_sparse)
    return as_tensor(values).clone() if is_ordinary else None


def checkpointed(block: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call `forward`, which runs `block`, with activation checkpointing.

    The backward pass runs it again, and it must then find context.shared and its own state as they were the first time.
    """
    context = next((value for value in (*arguments, *options.values()) if isinstance(value, Context)), None)
    before = Snapshot(block, context=context)
    has_run = False

    def run(*arguments: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return forward(*arguments, **options)
        with Snapshot(block, context=context):
            before.restore()
            return forward(*arguments, **options)

    return checkpoint(run, *arguments, use_reentrant=False)
