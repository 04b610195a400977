"""The language model: a pre-norm transformer with rotary positions.

Shapes: B rows, T tokens in a row, D d_model, H heads, K head size, V vocabulary.
"""

import functools
import math
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from experiment.resolve import Resolved
from experiment.settings import Settings
from layers.attention import NORM_EPS, Attention, KVCache, Mask, Rotation, document_mask, rotation
from layers.hf_config import read_config
from layers.huggingface import CausalLM
from layers.loss import head_loss
from layers.mlp import MLPS, mlp_width
from layers.roles import ResidualOutput, Role, parameter_roles
from optim.sharding import cut_like
from torch_utils import derive_seed

INIT_STD = 0.02


def norm(cfg: Settings) -> nn.Module:
    return nn.RMSNorm(cfg.d_model, NORM_EPS) if cfg.rms_norm else nn.LayerNorm(cfg.d_model, NORM_EPS, bias=False)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class Block(nn.Module):
    def __init__(self, cfg: Settings) -> None:
        super().__init__()
        self.attn_norm = norm(cfg)
        self.attn = Attention(cfg)
        self.mlp_norm = norm(cfg)
        self.mlp = MLPS[cfg.mlp_class](cfg.d_model, mlp_width(cfg))
        self.dropout = nn.Dropout(cfg.dropout)

    def forward(self, x: Tensor, rope: Rotation, mask: Mask, cache: KVCache | None = None) -> Tensor:
        x = x + self.dropout(self.attn(self.attn_norm(x), rope, mask, cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Transformer(nn.Module):
    def __init__(self, cfg: Resolved) -> None:
        super().__init__()
        self.cfg, self.head_dim = cfg, cfg.d_model // cfg.n_heads
        self.embed_tokens = nn.Embedding(cfg.vocab_size, cfg.d_model)
        self.dropout = nn.Dropout(cfg.dropout)
        self.layers = nn.ModuleList(Block(cfg) for _ in range(cfg.n_layers))
        self.norm = norm(cfg)
        # A tied model has no second parameter, so nothing that moves or loads it can untie it.
        self.lm_head = None if cfg.tie_embeddings else nn.Linear(cfg.d_model, cfg.vocab_size, bias=False)
        self.compiled = False
        self.document_mask: Callable[[Tensor], Mask] = functools.partial(document_mask, block_sparse=False)

    def forward(self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        """The loss, summed over the scored targets. Where `positions` returns to 0, a new document starts."""
        return head_loss(self.hidden_states(inputs, positions), self.head_weight, targets, self.compiled)

    def logits(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        return F.linear(self.hidden_states(inputs, positions), self.head_weight)

    def next_logits(self, ids: Tensor, cache: list[KVCache] | None = None) -> tuple[Tensor, list[KVCache]]:
        """With a cache, of all ids but the last, only that one is run."""
        cache = cache or [KVCache(self.cfg.seq_len) for _ in self.layers]
        return F.linear(self.hidden_states(ids[:, cache[0].length :], cache=cache)[:, -1], self.head_weight), cache

    def hidden_states(
        self, inputs: Tensor, positions: Tensor | None = None, cache: list[KVCache] | None = None
    ) -> Tensor:
        mask = None if positions is None else self.document_mask(positions)
        if positions is None:
            positions = torch.arange(inputs.size(1), device=inputs.device)[None] + (cache[0].length if cache else 0)
        rope = rotation(positions, self.head_dim, self.cfg.rope_theta)
        x = self.dropout(scaled(self.embed_tokens(inputs), self.cfg.mup_input_mult))
        recompute = self.cfg.activation_checkpointing and self.training
        for block, past in zip_longest(self.layers, cache or ()):
            x = checkpoint(block, x, rope, mask, use_reentrant=False) if recompute else block(x, rope, mask, past)
        return scaled(self.norm(x), self.cfg.mup_output_mult / self.cfg.width_ratio)

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def compile_parts(self) -> None:
        """All blocks share one compiled graph, so compiling takes no longer for a deep model."""
        for part in (*self.layers, self.norm):
            part.forward = torch.compile(part.forward, dynamic=False)  # FSDP2's hooks stay outside the graph.
        self.compiled = True
        # flex_attention skips the masked blocks, but only when compiled, and has no backward on a CPU.
        if self.head_weight.is_cuda and self.head_dim >= 16:
            self.document_mask = torch.compile(functools.partial(document_mask, block_sparse=True), dynamic=False)

    def flops_per_token(self) -> int:
        """Forward and backward, as PaLM counts them: 6 for each matrix weight, plus attention."""
        matrices = sum(param.numel() for param in self.layers.parameters() if param.ndim == 2)
        attention = 12 * self.cfg.n_layers * self.cfg.d_model * self.cfg.seq_len
        return 6 * (matrices + self.head_weight.numel()) + attention


LanguageModel = Transformer | CausalLM


def construct_model(cfg: Resolved, meta: bool = False, hf_config: dict[str, Any] | None = None) -> LanguageModel:
    """With `meta`, kilnlm's own model has no memory yet, so that the engine can shard it first."""
    if hf_config or cfg.model != "transformer":
        return CausalLM(hf_config or read_config(cfg.model, cfg) | {"vocab_size": cfg.vocab_size}, cfg)
    with torch.device("meta"):
        model = Transformer(cfg)
    if not meta:
        init_weights(model.to_empty(device="cpu"), cfg)
    return model


@torch.no_grad()
def init_weights(model: nn.Module, cfg: Settings) -> None:
    """Each tensor is drawn whole on the CPU from its own seed, so it is the same on every device and layout."""
    roles = parameter_roles(model)
    for name, param in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        if roles[name] is Role.VECTOR:
            param.fill_(0.0 if leaf == "bias" else 1.0)
            continue
        std = INIT_STD / math.sqrt(cfg.width_ratio) if roles[name] is Role.HIDDEN else INIT_STD
        if isinstance(model.get_submodule(owner), ResidualOutput):
            std /= math.sqrt(2 * cfg.n_layers)
        generator = torch.Generator().manual_seed(derive_seed(cfg.seed, name))
        param.copy_(cut_like(torch.empty(param.shape).normal_(std=std, generator=generator), param))
