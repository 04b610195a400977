"""The delta rule through the Triton kernels of flash-linear-attention, where that optional package is installed.

CI can't run them. So before a process first uses them, it compares them with delta_rule.py on a few tokens. If they
fail to run, delta_rule.py takes their place. If they give other values, the run is refused.
"""

import functools
import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.layers.delta_rule import CHUNK, ERASE, in_chunks
from kilnlm.messages import UserError, first_line, notice

# The error allowed, relative to a tensor's norm. The package's own tests allow up to 0.02 in the gates' gradients.
TOLERANCE = 0.04
COMPARED = ("outputs", *(f"gradients of {name}" for name in ("q", "k", "v", "beta", "g")))
ADVICE = "Install another version of it, or run without it: uninstall fla-core, or set deterministic=true"


def are_installed() -> bool:
    return importlib.util.find_spec("fla") is not None


def suit(device: torch.device, n_heads: int, head_dim: int) -> bool:
    """They are for 16 bits. They tune themselves by timing, so another process may not round in the same way."""
    return (
        device.type == "cuda"
        and torch.is_autocast_enabled("cuda")
        and not torch.are_deterministic_algorithms_enabled()
        and torch.cuda.get_device_capability()[0] >= 8
        and 16 <= head_dim <= 256
        and head_dim % 2 == 0
        and can_run(device, torch.get_autocast_dtype("cuda"), n_heads, head_dim)
    )


@torch.compiler.assume_constant_result
def can_run(device: torch.device, dtype: torch.dtype, n_heads: int, head_dim: int) -> bool:
    return relative_errors(device, dtype, n_heads, head_dim) is not None


@torch.compiler.disable  # The package keeps its kernels out of compiled graphs too.
def outputs(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    """q, k and v are [B, T, H, K] in 16 bits, and beta and g are [B, T, H] in float32."""
    for what, gap in (relative_errors(q.device, q.dtype, *q.shape[2:]) or {}).items():
        if not gap <= TOLERANCE:  # NaN is refused too.
            raise UserError(
                f"flash-linear-attention's delta rule disagrees with kilnlm's: on {what} are off by {gap:.0%}. {ADVICE}"
            )
    return _theirs(q, k, v, beta, g)


def _theirs(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # g erases the state where a document starts. With cu_seqlens, the host would have to wait for their lengths.
    return chunk_gated_delta_rule(q=q, k=k, v=v, g=g, beta=beta, scale=1.0)[0]


def _ours(*inputs: Tensor) -> Tensor:
    q, k, v, beta, g = (x.float().transpose(1, 2) for x in inputs)
    return in_chunks(q, k, v, beta, g)[0].transpose(1, 2)


@functools.cache
def relative_errors(device: torch.device, dtype: torch.dtype, n_heads: int, head_dim: int) -> dict[str, float] | None:
    """Each result's relative error, or None if the kernels fail. They differ by dtype and shape of heads."""
    # This runs inside a forward pass, which may have gradients off, or be under activation checkpointing.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.autocast(device.type, enabled=False),
    ):
        *inputs, direction = (x.to(device) for x in _sample(dtype, n_heads, head_dim))
        expected = _with_gradients(_ours, inputs, direction)
        try:
            found = _with_gradients(_theirs, inputs, direction)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            notice(
                f"note: flash-linear-attention fails here, so DeltaNet uses kilnlm's slower code ({first_line(error)})"
            )
            return None

    return {
        f"{layout}, its {name}": ((theirs[row] - ours[row]).norm() / ours[row].norm()).item()
        for row, layout in enumerate(("one document", "packed documents"))
        for name, theirs, ours in zip(COMPARED, found, expected, strict=True)
    }


def _sample(dtype: torch.dtype, n_heads: int, head_dim: int) -> tuple[Tensor, ...]:
    """The five inputs and a gradient of the outputs, for two rows that end within their third chunk.

    The decay is slow, so that a state which is lost between chunks or kept between documents shows.
    """
    generator, shape = torch.Generator().manual_seed(0), (2, 2 * CHUNK + 22, n_heads)
    q, k, v, direction = torch.randn(4, *shape, head_dim, generator=generator)
    beta, decay = torch.rand(2, *shape, generator=generator)
    g = -0.05 * decay
    g[1, [0, 23, 24, CHUNK, CHUNK + 37]] = ERASE
    return F.normalize(q, dim=-1).to(dtype), F.normalize(k, dim=-1).to(dtype), v.to(dtype), beta, g, direction.to(dtype)


def _with_gradients(rule: Callable[..., Tensor], inputs: list[Tensor], direction: Tensor) -> list[Tensor]:
    inputs = [x.clone().requires_grad_() for x in inputs]
    y = rule(*inputs)
    return [x.float() for x in (y.detach(), *torch.autograd.grad(y, inputs, direction.to(y.dtype)))]
