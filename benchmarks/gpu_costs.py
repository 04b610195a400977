"""The cost model of gpu_estimate.py. It replaces the pretend GPU's kernels by ones that only return the right shapes.

A kernel is charged the longest of three times: its FLOPs at the rate of its kind, the bytes of its arguments and
results at the memory's bandwidth, and the least time of a launch. Neither the host nor communication costs anything.
Tensors are allocated and never touched, so a model that fills the card takes about 1 GB here.

Import it after the pretend GPU is installed. It patches torch's internals, so a new release of torch may break it.
"""

import functools
import os
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import flop_registry

from kilnlm.messages import UserError, first_line

# What an H100 SXM sustains. These are assumed, and not measured.
FLOPS_PER_SECOND = {
    "16 bits": 650e12,
    "tf32": 320e12,
    "float32": 45e12,
    "attention": 330e12,
    "masked attention": 150e12,
}
BYTES_PER_SECOND = 2.8e12
LEAST_SECONDS = 2e-6

ALLOCATIONS = ("aten::empty.memory_format", "aten::empty_strided")
# The CPU wheel has no kernels for some of these, so the pretend GPU has none either.
CUDA_ONLY = ("aten::_scaled_dot_product_flash", "aten::_scaled_dot_product_efficient", "aten::_grouped_mm")
LOOKUPS = ("index", "index_select", "_index_put_impl_")  # They touch only a part of their first argument.
READ_BY_HOST = ("_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal", "unique", "repeat_interleave")

aten = torch.ops.aten


@dataclass
class Costs:
    by_kind: Any = field(default_factory=Counter)  # seconds
    by_kernel: Any = field(default_factory=Counter)  # seconds
    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)  # by the line at which the host waits for the device

    @property
    def seconds(self) -> float:
        return self.by_kind.total()


class Card:
    """Creating it replaces the kernels, for as long as it lives. It then counts their costs and the memory in use."""

    def __init__(self, flex_keys: float, compiled: bool) -> None:
        self.flex_keys = flex_keys  # how many keys flex_attention computes for a query, on average
        self.costs = Costs()
        self.allocated_bytes = self.peak_bytes = 0

        self._library = torch.library.Library("aten", "IMPL")
        for name in torch._C._dispatch_get_all_op_names():
            if name in ALLOCATIONS:
                allocate = functools.partial(self._allocate, torch.library.get_kernel(name, "CUDA"))
                self._library.impl(name, allocate, "CUDA", with_keyset=True, allow_override=True)
            elif operation := computing_operation(name):
                self._library.impl(name, functools.partial(self._run, operation), "CUDA", allow_override=True)
        if compiled:
            generate_cuda_code(self._launch_triton)
        replace(F, scaled_dot_product_attention=attention)
        replace(Tensor, normal_=lambda self, *_, **__: self, uniform_=lambda self, *_, **__: self)  # These are slow.

    def costs_of(self, work: Callable[[], Any]) -> Costs:
        self.costs = Costs()
        work()
        return self.costs

    def _charge(self, kind: str, name: str, tensors: Any, flops: float = 0) -> None:
        # An expanded tensor is larger than its storage, and a slice is smaller.
        moved = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tree_leaves(tensors) if isinstance(x, Tensor))
        seconds = max(flops / FLOPS_PER_SECOND[kind] if flops else 0, moved / BYTES_PER_SECOND, LEAST_SECONDS)
        self.costs.by_kind[kind] += seconds
        self.costs.by_kernel[name] += seconds
        self.costs.launches[name] += 1

    def _allocate(self, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        tensor = kernel.call_boxed(keys, *args, **kwargs)
        storage = tensor.untyped_storage()
        self.allocated_bytes += storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        weakref.finalize(storage, self._free, storage.nbytes())
        return tensor

    def _free(self, n_bytes: int) -> None:
        self.allocated_bytes -= n_bytes

    def _launch_triton(self, name: str, arguments: Any) -> None:
        if name.startswith("triton_tem") and "flex" in name:  # It is charged as if each row were one document.
            flops_per_key = 10 if "backward" in name else 4
            self._charge("attention", name, arguments, flops_per_key * arguments[0].numel() * self.flex_keys)
        else:
            self._charge("triton", name, arguments)

    def _run(self, operation: Any, *args: Any, **kwargs: Any) -> Any:
        name = operation.overloadpacket.__name__
        if makes_host_wait(name, args, kwargs):
            self.costs.waits[f"{calling_line()} ({name})"] += 1

        # There are no values, so the host reads made-up ones.
        if name in ("_local_scalar_dense", "equal"):
            return True if name == "equal" else 1
        if name == "copy_" and args[0].is_cpu:
            return args[0].fill_(1)
        if name == "nonzero":  # Every entry counts, as every target of a pretraining batch does.
            return args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)
        if name == "bincount":  # Every bin gets the same share.
            counts = args[0].new_empty(args[2])
            counts.tolist = lambda: [len(args[0]) // args[2]] * args[2]
            return counts

        try:
            result, is_in_place = empty_result(operation, args, kwargs)
        except (NotImplementedError, RuntimeError) as error:
            problem = f"the shape of {name}'s result at {calling_line()} can't be found without values"
            raise UserError(f"{problem}: {first_line(error)}") from error
        kind, flops = kind_and_flops(name, args, kwargs, result)
        moved = args[1:] if name in LOOKUPS else args if is_in_place else (args, result)
        self._charge(kind, operation.name(), moved, flops)
        return result


def computing_operation(name: str) -> Any:
    """The operation of this name if it launches a kernel on CUDA, and otherwise None."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA") or name.startswith(CUDA_ONLY)
    if not name.startswith("aten::") or not has_kernel:
        return None
    base, _, overload = name.removeprefix("aten::").partition(".")
    operation = getattr(getattr(aten, base), overload or "default")
    return None if operation.is_view or base in ("set_", "resize_", "is_set_to") else operation


def empty_result(operation: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """A result of the right shapes and strides, and whether it is one of the positional arguments."""
    schema = operation._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [given[argument.name] for argument in schema.arguments if argument.is_write]
    is_in_place = bool(written) and "out" not in kwargs
    must_grow = "out" in kwargs and not written[0].numel()
    if written and all(returned.alias_info for returned in schema.returns) and not must_grow:
        return (None if not schema.returns else written[0] if len(schema.returns) == 1 else tuple(written)), is_in_place

    meta_args, meta_kwargs = tree_map(functools.partial(empty_on, "meta"), (args, kwargs))
    result = tree_map_only(Tensor, functools.partial(empty_on, "cuda"), operation(*meta_args, **meta_kwargs))
    return (written[0].set_(result) if written else result), is_in_place


def empty_on(device: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    return torch.device(device) if isinstance(value, torch.device) else value


def kind_and_flops(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> tuple[str, float]:
    if name == "_grouped_mm":
        return "16 bits", 2 * args[0].numel() * args[1].size(-1)
    formula = flop_registry.get(getattr(aten, name.rstrip("_"), None))
    if not formula:
        return "other eager", 0
    flops = formula(*args, **{key: value for key, value in kwargs.items() if key != "out"}, out_val=result)
    if "flash" in name:
        return "attention", flops / 2  # It skips the half that the causal mask hides.
    if "efficient" in name:
        return "masked attention", flops
    if args[0].element_size() == 2:
        return "16 bits", flops
    return "tf32" if torch.backends.cuda.matmul.allow_tf32 else "float32", flops


def makes_host_wait(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "copy_":
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
        return args[0].is_cpu != args[1].is_cpu and not non_blocking
    if name == "index" or "index_put" in name:
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    if name == "repeat_interleave" and kwargs.get("output_size") is not None:
        return False
    return any(part in name for part in READ_BY_HOST) and "nonzero_static" not in name


def calling_line() -> str:
    """The innermost line on the stack that is neither torch's nor this file's."""
    for frame in reversed(traceback.extract_stack()):
        if frame.filename != __file__ and not Path(frame.filename).is_relative_to(Path(torch.__file__).parent):
            return f"{os.path.relpath(frame.filename)}:{frame.lineno}"
    return "the backward pass"


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Choose the kernel as torch would on an H100. torch's own choice asks the card."""
    q, k, v = query, key, value
    if attn_mask is None and q.dtype != torch.float32:
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[0]
    if attn_mask is not None:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype).expand(*q.shape[:3], -1)
    return aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, True, 0.0, is_causal)[0]


def generate_cuda_code(launch: Callable[[str, Any], None]) -> None:
    """Let Inductor write its real code for an H100, and call `launch` in place of each of its Triton kernels."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver

    replace(
        CudaDriver,
        __init__=lambda self: None,
        is_active=staticmethod(lambda: True),
        get_current_device=staticmethod(torch.cuda.current_device),
        get_current_stream=staticmethod(lambda _: 0),
        get_current_target=staticmethod(lambda: GPUTarget("cuda", 90, 32)),
    )
    triton.runtime.driver.set_active(CudaDriver())
    replace(torch._C, _cuda_getCurrentRawStream=lambda _: 0)
    replace(
        torch._C._dynamo.guards,
        _empty_strided_cuda=lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device="cuda"),
    )
    # These need a real device.
    replace(torch._inductor.config, shape_padding=False, use_static_cuda_launcher=False, fx_graph_cache=False)
    replace(torch._inductor.config, compile_threads=1)
    replace(torch._functorch.config, enable_autograd_cache=False)
    replace(
        CachingAutotuner,
        precompile=lambda *_, **__: None,
        run=lambda self, *arguments, **_: launch(self.fn.__name__, arguments),
    )


def replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)
