"""An n-gram copy mechanism: find where the latest tokens occurred earlier in the document, and predict what came next.

Each earlier token gets 4^L - 1 votes, where L is how many of the tokens before it match the latest ones, up to ORDER.
Weighted by those votes, the tokens' embeddings are added to the model's input. Their rows of the head are added to the
head's input in the same way, which raises their logits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.layers.context import Context
from kilnlm.layers.roles import Linear
from kilnlm.layers.shifts import earlier
from kilnlm.settings import Settings

ORDER = 4  # The largest vote just fits a byte.
GATE_GAIN = 12


def so_far(x: Tensor, cache: dict[str, Any] | None, name: str) -> Tensor:
    """Return x, which is [B, T, ...]. While decoding, the x of the earlier calls is put in front of it."""
    if cache is not None:
        x = cache[name] = torch.cat((cache[name], x), dim=1) if name in cache else x
    return x


class FindMatches(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        self.lengths = nn.Embedding.from_pretrained(torch.zeros(ORDER + 1, cfg.d_model), freeze=False)
        self.lengths.peak_lr = cfg.table_lr
        self.proj = Linear(cfg.d_model, cfg.d_model)
        self.extra_flops = 4 * cfg.d_model * cfg.seq_len

    def forward(self, x: Tensor, context: Context) -> Tensor:
        ids = context.tokens.int() + 1
        before = earlier(ids, ORDER, context)  # 0 stands for what lies before a document's start, and matches nothing.
        # The latest tokens, with -1 in place of those zeros.
        latest = [ids, *(past - (past == 0).int() for past in before[:-1])]
        before = [so_far(past, context.cache, f"before {back}") for back, past in enumerate(before)]
        index = torch.arange(before[0].size(1), device=x.device)
        now = index[-x.size(1) :, None]
        matching = (index <= now) & (index >= now - context.positions[..., None])  # [B, T, T]
        votes, longest = torch.zeros_like(matching, dtype=torch.uint8), torch.zeros_like(ids)
        for back in range(ORDER):
            matching &= latest[back][:, :, None] == before[back][:, None]
            votes.add_(matching.view(torch.uint8), alpha=3 * 4**back)
            longest += matching.view(torch.uint8).amax(-1)
        shares = votes.float()
        shares /= shares.sum(-1, keepdim=True).clamp(min=1)
        context.shared |= {"votes": shares, "longest": longest}
        return x + self.lengths(longest) + self.proj(shares @ so_far(x, context.cache, "embeddings"))


class CopyMatches(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        self.by_length = nn.Parameter(0.1 * torch.arange(ORDER + 1.0))
        self.by_state, self.by_agreement = (nn.Parameter(torch.zeros(cfg.d_model)) for _ in range(2))
        self.extra_flops = 4 * cfg.d_model * cfg.seq_len

    def forward(self, x: Tensor, context: Context) -> Tensor:
        rows = F.rms_norm(F.embedding(context.tokens, context.head_weight), x.shape[-1:])
        copied = context.shared["votes"] @ so_far(rows, context.cache, "rows")
        gate = GATE_GAIN * (x * (self.by_state + self.by_agreement * copied)).mean(-1, keepdim=True)
        return x + (gate + F.embedding(context.shared["longest"], self.by_length[:, None])) * copied
