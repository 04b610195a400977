"""Imitates three ways in which a real card rounds differently from a CPU.

- Where TF32 is allowed, the factors of a float32 matrix product keep only 10 bits of their mantissas.
- The order of a product's sums depends on its shape, since cuBLAS chooses its kernel by the shape.
- Attention's backward pass adds up blocks of keys in any order, unless deterministic algorithms are on.
"""

import functools
import os

import torch

MAX_ORDERED_KEYS = 256  # That is two blocks, whose sum is the same in either order.
LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    kernels = dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), product) | {"_softmax_backward_data": softmax_backward}
    for name, kernel in kernels.items():
        exact = torch.library.get_kernel(f"aten::{name}", "CUDA")
        LIBRARY.impl(name, functools.partial(kernel, exact), "CUDA", with_keyset=True, allow_override=True)


def product(exact, keys, *arguments, **options):
    *added, left, right = arguments
    if torch.backends.cuda.matmul.allow_tf32 and left.dtype == torch.float32:
        left, right = to_tf32(left), to_tf32(right)
    shift = left.size(-2) // 64
    if shift:
        left, right = left.roll(shift, -1), right.roll(shift, -2)
    return exact.call_boxed(keys, *added, left, right, **options)


def to_tf32(x):
    """Round away the last 13 bits."""
    return ((x.contiguous().view(torch.int32) + (1 << 12)) >> 13 << 13).view(torch.float32)


def softmax_backward(exact, keys, *arguments):
    """On the pretend device attention is made of plain operations, and this one gives the gradient of its scores."""
    grad = exact.call_boxed(keys, *arguments)
    is_long_attention = grad.ndim == 4 and grad.size(-1) > MAX_ORDERED_KEYS
    if is_long_attention and not torch.are_deterministic_algorithms_enabled():
        generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
        last_bits = torch.randint(2, (grad.size(-1),), generator=generator).to(grad)
        grad *= 1 + torch.finfo(grad.dtype).eps * last_bits
    return grad
