"""How tests compare numbers, so that they pass on any CPU.

Two computations that should be the same are compared `in_float64`, where rounding is far below any fault. Where that
can't be done (compiled code, 16-bit runs, numbers stored by a release), the tolerance comes from the dtype.
As a script, this file is train.py in float64.
"""

import contextlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

# The error allowed, in units of the dtype's epsilon. Kernels add in different orders, and layers and updates pass the
# differences on. Products of 16-bit numbers are added in float32, so their errors don't pile up in the same way.
EPSILONS = {torch.float64: 2**20, torch.float32: 2**8, torch.bfloat16: 1, torch.float16: 1}


def tolerance(dtype=None):
    """2e-10 in float64, 3e-5 in float32, 1e-3 in float16 and 8e-3 in bfloat16. The default is torch's default dtype."""
    dtype = dtype or torch.get_default_dtype()
    return EPSILONS[dtype] * torch.finfo(dtype).eps


def close(expected, dtype=None):
    """For `==` and `!=` on numbers and their lists and dicts. The tolerance is relative above 1 and absolute below."""
    return pytest.approx(expected, rel=tolerance(dtype), abs=tolerance(dtype))


def assert_close(found, expected, dtype=None):
    """For tensors and their lists and dicts. An entry's rounding error goes with its tensor's largest entry."""
    torch.testing.assert_close(tree_map(torch.Tensor.size, found), tree_map(torch.Tensor.size, expected))
    if isinstance(expected, dict):
        found = {key: found[key] for key in expected}
    for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        largest = max(other.abs().max().item(), 1)
        torch.testing.assert_close(one, other, rtol=0, atol=tolerance(dtype) * largest)


def assert_apart(found, expected, dtype=None):
    """For a tensor computed with the fault that a test guards against: `assert_close` would see it, with room."""
    assert (found - expected).abs().max() > 10 * tolerance(dtype) * max(expected.abs().max().item(), 1)


def _widened(value):
    return torch.float64 if value is torch.float32 else value


def _grouped_mm(rows, weights, offs, **_):
    """The product that transformers' experts use. Torch's own takes no float64."""
    groups = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ weight for group, weight in zip(groups, weights, strict=True)])


class _Float32AsFloat64(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            with self:  # A mode is off while it handles a call, but checkpointing and FSDP run Python in this one.
                return torch.overrides.redispatch_function(function, types, arguments, options or {})
        if function in (torch.Tensor.view, torch.frombuffer):  # These read bytes, such as those of a float32 file.
            return function(*arguments, **options or {})
        function = {torch.Tensor.float: torch.Tensor.double, torch._grouped_mm: _grouped_mm}.get(function, function)
        return function(*map(_widened, arguments), **{key: _widened(value) for key, value in (options or {}).items()})


@contextlib.contextmanager
def in_float64():
    """A block or a decorator, in which code that asks for float32 gets float64. It covers `lab.run`."""
    before, set_default_dtype = torch.get_default_dtype(), torch.set_default_dtype
    set_default_dtype(torch.float64)
    try:
        with (
            # This is how transformers builds a model in a dtype.
            mock.patch.object(torch, "set_default_dtype", lambda dtype: set_default_dtype(_widened(dtype))),
            # Muon and dtype=auto would take bfloat16 on a CPU that has it.
            mock.patch.object(torch.cpu, "get_capabilities", dict),
            _Float32AsFloat64(),
        ):
            yield
    finally:
        set_default_dtype(before)


def launch_in_float64(lab, name="a", ranks=1, **changes):
    """`lab.launch` for a test that runs `in_float64`."""
    from helpers import call  # As a script, this file can import the project only after it has set the path.

    result = call(__file__, *lab.arguments(name, **changes), ranks=ranks)
    assert result.returncode == 0, result.stderr
    return result


if __name__ == "__main__":
    root = Path(__file__).parent.parent
    sys.path.insert(0, str(root))
    with in_float64():
        runpy.run_path(str(root / "train.py"), run_name="__main__")
