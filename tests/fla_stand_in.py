"""Stands in for flash-linear-attention, whose kernels need a card. It can be given a fault."""

import contextlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest
import torch

from kilnlm.layers.delta_kernels import relative_errors


def token_by_token(q, k, v, g, beta, scale=None):
    """The package's arguments, layout and default scale. All are [B, T, H, ...]."""
    assert q.dtype == k.dtype == v.dtype != torch.float32 and q.shape == k.shape == v.shape == (*g.shape, q.size(3))
    dtype, scale = q.dtype, q.size(3) ** -0.5 if scale is None else scale
    state, outputs = 0, []
    for query, key, value, decay, strength in zip(*(x.float().unbind(1) for x in (q, k, v, g, beta)), strict=True):
        state = state * decay.exp()[..., None, None]
        error = value - (key[..., None] * state).sum(-2)
        state = state + key[..., None] * (strength[..., None] * error)[..., None, :]
        outputs.append((scale * query[..., None] * state).sum(-2))
    return torch.stack(outputs, dim=1).to(dtype), None


@contextlib.contextmanager
def installed(rule=token_by_token):
    """Yields a list, which gets the shape of q in each call."""
    calls = []

    def chunk_gated_delta_rule(q, k, v, g, beta, scale=None):
        calls.append(tuple(q.shape))
        return rule(q, k, v, g, beta, scale)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
            patch.setitem(sys.modules, name, module := module_from_spec(ModuleSpec(name, None, is_package=True)))
        module.chunk_gated_delta_rule = chunk_gated_delta_rule
        relative_errors.cache_clear()
        try:
            yield calls
        finally:
            relative_errors.cache_clear()
