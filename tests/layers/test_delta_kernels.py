"""flash-linear-attention is compared with our own delta rule before it is used. test_gpu.py trains with it."""

import pytest
import torch
from fla_stand_in import installed, token_by_token

from kilnlm.layers.delta_kernels import outputs
from kilnlm.messages import UserError


def run_a_token(dtype=torch.bfloat16):
    vector, number = torch.full((1, 1, 2, 16), 0.25, dtype=dtype), torch.full((1, 1, 2), 0.5)
    return outputs(vector, vector, vector, number, -number)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_right_kernel_is_compared_once_and_then_used(dtype):
    with installed() as calls, torch.inference_mode():  # The comparison needs gradients all the same.
        assert run_a_token(dtype).eq(0.125).all() and run_a_token(dtype).eq(0.125).all()
    assert calls == [(2, 150, 2, 16), (1, 1, 2, 16), (1, 1, 2, 16)]


def ignores_the_scale(q, k, v, g, beta, scale):
    return token_by_token(q, k, v, g, beta)


def loses_the_state_between_chunks(q, k, v, g, beta, scale):
    return token_by_token(q, k, v, g.index_fill(1, torch.tensor([64, 128]), -60), beta, scale)


def limits_the_decay(q, k, v, g, beta, scale):
    return token_by_token(q, k, v, g.clamp(min=-1), beta, scale)


def has_a_wrong_gradient(q, k, v, g, beta, scale):
    return token_by_token(q, k, v, g + 0.1 * (g - g.detach()), beta, scale)


def gives_nan(q, k, v, g, beta, scale):
    return token_by_token(q, k, v * torch.nan, g, beta, scale)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (ignores_the_scale, "on one document, its outputs are off by 75%"),
        (loses_the_state_between_chunks, "on one document, its outputs are off"),
        (limits_the_decay, "on packed documents, its outputs are off"),
        (has_a_wrong_gradient, "its gradients of g are off by 10%"),
        (gives_nan, "its outputs are off by nan"),
    ],
)
def test_a_wrong_kernel_is_refused(rule, message):
    with installed(rule) as calls, pytest.raises(UserError, match=f"{message}.*uninstall fla-core"):
        run_a_token()
    assert len(calls) == 1
