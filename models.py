"""The language model: a pre-norm transformer with rotary positions.

Shapes: B rows, T tokens in a row, D d_model, H heads, K head size, V vocabulary.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.layers.addons import Addons
from kilnlm.layers.attention import NORM_EPS, Mask, document_mask, rotation
from kilnlm.layers.context import Context, KVCache, LayerMetric, or_rope_and_mask
from kilnlm.layers.hf_config import read_config
from kilnlm.layers.huggingface import CausalLM
from kilnlm.layers.init import INIT_STD as INIT_STD, build_layer, init_weights
from kilnlm.layers.loss import head_loss
from kilnlm.layers.metrics import LayerMetrics, with_notes
from kilnlm.layers.roles import RMSNorm, idle_params
from kilnlm.layers.snapshot import checkpointed
from kilnlm.settings.keys import Settings
from kilnlm.settings.registry import listed
from kilnlm.settings.resolve import Resolved


def norm(cfg: Settings) -> nn.Module:
    return RMSNorm(cfg.d_model, NORM_EPS) if cfg.rms_norm else nn.LayerNorm(cfg.d_model, NORM_EPS, bias=False)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


class Block(nn.Module):
    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__()
        pattern = listed(cfg.mixers)
        self.names = {"attn": pattern[layer_index % len(pattern)], "mlp": cfg.mlp_class}
        self.attn_norm = norm(cfg)
        self.attn = build_layer("mixer", self.names["attn"], cfg, layer_index)
        self.mlp_norm = norm(cfg)
        self.mlp = build_layer("mlp", self.names["mlp"], cfg, layer_index)
        self.dropout = nn.Dropout(cfg.dropout)
        self.at_block, self.at_mixer, self.at_mlp = (Addons(at, cfg, layer_index) for at in ("block", "mixer", "mlp"))

    @or_rope_and_mask
    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = self.at_block(x, context)
        x = x + self.dropout(self.attn(self.at_mixer(self.attn_norm(x), context), context))
        return x + self.dropout(self.mlp(self.at_mlp(self.mlp_norm(x), context), context.for_part("mlp")))


class Transformer(nn.Module):
    def __init__(self, cfg: Resolved) -> None:
        super().__init__()
        self.cfg, self.head_dim = cfg, cfg.d_model // cfg.n_heads
        self.compiled = False
        self.labelled: Callable[..., Tensor] | None = None  # in place of head_loss: kilnlm/layers/labelled.py
        self.elementwise: set[tuple[str, str]] = (
            set()
        )  # what has two dimensions and is no matrix: kilnlm/layers/uses.py
        self.document_mask: Callable[[Tensor], Mask] = functools.partial(document_mask, block_sparse=False)
        list(self.build())

    def build(self) -> Iterator[Block]:
        """Make every weight anew. Each block is handed out before the next is made, so that it can be sharded."""
        cfg, shape = self.cfg, (self.cfg.vocab_size, self.cfg.d_model)
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(shape), freeze=False)
        self.dropout = nn.Dropout(cfg.dropout)
        self.at_embedding = Addons("embedding", cfg)
        self.layers = nn.ModuleList()
        for index in range(cfg.n_layers):
            self.layers.append(block := Block(cfg, index))
            yield block
        self.norm = norm(cfg)
        self.at_head = Addons("head", cfg)
        # A tied model has no second parameter, so nothing that moves or loads it can untie it.
        self.lm_head = None if cfg.tie_embeddings else nn.Linear(*shape[::-1], bias=False, device="meta")
        if self.lm_head:
            self.lm_head.weight = nn.Parameter(torch.empty(shape))
        init_weights(self, cfg, only={self.embed_tokens.weight, self.head_weight})

    def forward(
        self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None, tally: LayerMetrics | None = None
    ) -> Tensor:
        """The loss, summed over the scored targets. Where `positions` returns to 0, a new document starts."""
        notes: list[LayerMetric] = []
        hidden = self.hidden_states(inputs, positions, notes=notes)
        loss = (self.labelled or head_loss)(hidden, self.head_weight, targets, self.compiled)
        return with_notes(loss, notes, targets, tally) if notes and self.training else loss

    def logits(self, inputs: Tensor, positions: Tensor | None = None) -> Tensor:
        return F.linear(self.hidden_states(inputs, positions), self.head_weight)

    def next_logits(self, ids: Tensor, cache: list[KVCache] | None = None) -> tuple[Tensor, list[KVCache]]:
        """With a cache, of all ids but the last, only that one is run."""
        start = ids.size(1) - 1 if cache else 0
        cache = cache or [KVCache(self.cfg.seq_len) for _ in self.layers]
        return F.linear(self.hidden_states(ids[:, start:], None, cache, start)[:, -1], self.head_weight), cache

    def hidden_states(
        self,
        inputs: Tensor,
        positions: Tensor | None = None,
        cache: list[KVCache] | None = None,
        start: int = 0,
        notes: list[LayerMetric] | None = None,
    ) -> Tensor:
        masking = any(getattr(block.attn, "reads_mask", True) for block in self.layers)
        mask = self.document_mask(positions) if masking and positions is not None else None
        if positions is None:
            start = start or (cache[0].length if cache else 0)
            positions = torch.arange(start, start + inputs.size(1), device=inputs.device)[None]
        rope, positions = rotation(positions, self.head_dim, self.cfg.rope_theta), positions.expand_as(inputs)
        first = Context(inputs, positions.contiguous(), rope, mask, cache[0] if cache else None)
        x = self.dropout(self.at_embedding(scaled(self.embed_tokens(inputs), self.cfg.mup_input_mult), first))
        recompute = self.cfg.activation_checkpointing and self.training
        for block, past in zip_longest(self.layers, cache or ()):
            context = first.for_block(past)
            x = checkpointed(block, x, context) if recompute else block(x, context)
            first.notes += context.notes
            context.notes.clear()
        first.head = self.head_weight
        x = self.at_head(self.norm(x), first)
        if notes is not None:
            notes += first.notes
        return scaled(x, self.cfg.mup_output_mult / self.cfg.width_ratio)

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def compile_parts(self, device: torch.device | None = None) -> None:
        """Blocks of one kind share a compiled graph, so compiling takes no longer for a deep model."""
        limit = 8 * (2 + len(set(listed(self.cfg.mixers))))  # Past it, torch would go on eagerly.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, limit)
        for part in (*self.layers, self.norm):
            part.forward = torch.compile(part.forward, dynamic=False)  # FSDP2's hooks stay outside the graph.
        self.compiled = True
        # flex_attention skips the masked blocks, but only when compiled, and has no backward on a CPU.
        if (device or self.head_weight.device).type == "cuda" and self.head_dim >= 16:
            self.document_mask = torch.compile(functools.partial(document_mask, block_sparse=True), dynamic=False)

    def flops_per_token(self) -> int:
        """Forward and backward, as PaLM counts them: 6 for each matrix weight in use, plus what layers say they add."""
        body = nn.ModuleList([self.at_embedding, self.layers, self.at_head])
        tables = {module.weight for module in body.modules() if isinstance(module, nn.Embedding)}
        matrices = sum(param.numel() for param in body.parameters() if param.ndim > 1 and param not in tables)
        extra = sum(getattr(module, "extra_flops", 0) for module in body.modules())
        return 6 * (matrices - (idle_params(body) or 0) + self.head_weight.numel()) + extra


LanguageModel = Transformer | CausalLM


def construct_model(cfg: Resolved, meta: bool = False, hf_config: dict[str, Any] | None = None) -> LanguageModel:
    """With `meta`, kilnlm's own model has no memory yet, so that the engine can shard it first."""
    if hf_config or cfg.model != "transformer":
        return CausalLM(hf_config or read_config(cfg.model, cfg) | {"vocab_size": cfg.vocab_size}, cfg)
    with torch.device("meta") if meta else contextlib.nullcontext():
        return Transformer(cfg)
