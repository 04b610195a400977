"""The language model: a pre-norm transformer with rotary positions and a SwiGLU MLP, as in Llama.

Shapes: B rows, T tokens in a row, D d_model, H heads, K head size, V vocabulary.

Every layer is called as `layer(x, context)`. The context holds what all layers share in one forward pass, such as the
positions and the attention mask. Three words that the settings use too:

- A *mixer* is the layer of a block that moves information between tokens. By default it is attention.
- An *addon* is an optional extra layer, such as a bigram embedding. The modules named `at_*` are the places where one
  can change a tensor on its way. By default there are none, and those modules return their input.
- `width_ratio` is d_model / mup_base_width, by which muP scales a wide model. It is 1 unless muP is on.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from fractions import Fraction
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from kilnlm.layers.attention_kernels import (
    FLEX_MIN_HEAD_DIM,
    banded_attention,
    document_mask,
    has_grouped_kernel,
    suits_bands,
)
from kilnlm.layers.compiling import compiled_in_groups, compiled_in_halves, suits_groups
from kilnlm.layers.context import Context, KVCache, Rotation
from kilnlm.layers.init import build_layer, init_weights, refuse_reused_parameters
from kilnlm.layers.language_model import LanguageModel
from kilnlm.layers.loss import product_dtype
from kilnlm.layers.roles import Linear, ResidualOutput, RMSNorm
from kilnlm.plugins import find, listed
from kilnlm.resolve import Resolved
from kilnlm.settings import Settings, is_whole_model
from kilnlm.state import checkpointed

NORM_EPS = 1e-6


def rotate(x: Tensor, rope: Rotation) -> Tensor:
    """Apply RoPE to [B, T, H, K]. Channel i pairs with channel i + K / 2, as in Hugging Face's Llama."""
    cos, sin = rope
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


class Attention(nn.Module):
    """Causal self-attention, the default mixer. Several query heads may share one head of keys and values."""

    def __init__(self, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__()
        self.head_dim = cfg.d_model // cfg.n_heads
        kv_width = (cfg.n_kv_heads or cfg.n_heads) * self.head_dim
        self.grouped = kv_width != cfg.d_model
        self.causal_objective = find("objective", cfg.objective).causal
        self.q_proj = Linear(cfg.d_model, cfg.d_model)
        self.k_proj = Linear(cfg.d_model, kv_width)
        self.v_proj = Linear(cfg.d_model, kv_width)
        self.o_proj = ResidualOutput(cfg.d_model, cfg.d_model)
        self.at_keys = Addons("keys", cfg, layer_index)
        self.at_values = Addons("values", cfg, layer_index)
        self.q_norm = RMSNorm(self.head_dim, NORM_EPS) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_dim, NORM_EPS) if cfg.qk_norm else nn.Identity()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q = self.q_proj(x)
        k = self.at_keys(self.k_proj(x), context)
        v = self.at_values(self.v_proj(x), context)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in (q, k, v))  # [B, T, H, K]

        q = rotate(self.q_norm(q.float()), context.rope).type_as(v)
        k = rotate(self.k_norm(k.float()), context.rope).type_as(v)

        q, k, v = (part.transpose(1, 2) for part in (q, k, v))  # [B, H, T, K]
        y = self.attend(q, k, v, context)
        return self.o_proj(y.transpose(1, 2).flatten(2))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """softmax(q k^T / sqrt(K)) v under `context.mask`. Every branch is the fastest kernel for one case of this."""
        mask = context.mask
        if context.cache is not None:  # While decoding, q is either a whole prompt or the one latest token.
            k, v = context.cache.extend(k, v)
            return F.scaled_dot_product_attention(q, k, v, is_causal=q.size(2) > 1, enable_gqa=self.grouped)
        if isinstance(mask, BlockMask):
            return flex_attention(q, k, v, block_mask=mask, enable_gqa=self.grouped)
        if self.causal_objective and suits_bands(q, mask):
            return banded_attention(q, k, v, mask)
        if self.grouped and not has_grouped_kernel(q, mask):
            k, v = (part.repeat_interleave(q.size(1) // part.size(1), dim=1) for part in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=k.size(1) != q.size(1))


def mlp_width(cfg: Settings) -> int:
    """`expand` times `d_model`, rounded up to a multiple of `mlp_multiple`."""
    width = int(Fraction(cfg.expand) * cfg.d_model)  # Rounding down first makes 2.6667 give the same width as 8/3.
    return cfg.mlp_multiple * math.ceil(width / cfg.mlp_multiple)


class GLU(nn.Module):
    """SwiGLU, the default MLP."""

    def __init__(self, cfg: Settings, layer_index: int = 0, width: int | None = None) -> None:
        super().__init__()
        width = width or mlp_width(cfg)
        self.gate_proj = Linear(cfg.d_model, width)
        self.up_proj = Linear(cfg.d_model, width)
        self.down_proj = ResidualOutput(width, cfg.d_model)

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """Attention and an MLP, each after a norm and with a residual connection around it."""

    def __init__(self, cfg: Settings, layer_index: int) -> None:
        super().__init__()
        mixer, mlp, path = mixer_name(cfg, layer_index), cfg.mlp_class, f"layers.{layer_index}"
        mixer_class = Attention if mixer == "attention" else find("mixer", mixer).build
        mlp_class = GLU if mlp == "glu" else find("mlp", mlp).build
        # `build_layer` calls the class, and draws the initial weights under a seed that is made from the path.
        self.attn_norm = build_norm(cfg, f"{path}.attn_norm")
        self.attn = build_layer(mixer_class, f"mixer {mixer}", f"{path}.attn", cfg, layer_index)
        self.mlp_norm = build_norm(cfg, f"{path}.mlp_norm")
        self.mlp = build_layer(mlp_class, f"mlp {mlp}", f"{path}.mlp", cfg, layer_index)
        self.dropout = nn.Dropout(cfg.dropout)
        self.at_block = Addons("block", cfg, layer_index)
        self.at_mixer = Addons("mixer", cfg, layer_index)
        self.at_mlp = Addons("mlp", cfg, layer_index)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.add_mlp(self.add_mixer(x, context), context)

    def add_mixer(self, x: Tensor, context: Context) -> Tensor:
        x = self.at_block(x, context).type_as(x)
        h = self.at_mixer(self.attn_norm(x), context)
        return (x + self.dropout(self.attn(h, context))).type_as(x)

    def add_mlp(self, x: Tensor, context: Context) -> Tensor:
        h = self.at_mlp(self.mlp_norm(x), context)
        return (x + self.dropout(self.mlp(h, context.for_part("mlp")))).type_as(x)

    def share(self, earlier: nn.ModuleList) -> "Block | None":
        """A subclass can take over modules of the earlier blocks here, or return one of them to run in its place."""
        return None


class Transformer(LanguageModel):
    """It inherits `forward(inputs, targets)`, which applies the head to `hidden_states` and returns the summed loss."""

    def __init__(self, cfg: Resolved) -> None:
        super().__init__(cfg)
        self.head_dim = cfg.d_model // cfg.n_heads
        self.output_mult = cfg.mup_output_mult / cfg.width_ratio
        list(self.build())  # It is a generator, so this runs it to its end.

    def build(self) -> Iterator[Block]:
        """Create the weights. Each block is yielded before the next is made, so that FSDP2 can shard it at once."""
        cfg = self.cfg
        shape = (cfg.vocab_size, cfg.d_model)
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(shape), freeze=False)
        self.dropout = nn.Dropout(cfg.dropout)
        self.at_embedding = Addons("embedding", cfg)
        self.layers = nn.ModuleList()
        for index in range(cfg.n_layers):
            if cfg.block:  # A plugin's subclass of Block.
                block = build_layer(find("block", cfg.block).build, f"block {cfg.block}", f"layers.{index}", cfg, index)
            else:
                block = Block(cfg, index)
            if index > 0:
                block = block.share(self.layers) or block
            self.layers.append(block)
            yield block
        self.norm = build_norm(cfg, "norm")
        self.at_head = Addons("head", cfg)
        # A tied model has no second parameter, so moving or loading it can't untie it.
        self.lm_head: nn.Linear | None = None
        if not cfg.tie_embeddings:
            self.lm_head = nn.Linear(cfg.d_model, cfg.vocab_size, bias=False, device="meta")
            self.lm_head.weight = nn.Parameter(torch.empty(shape))  # This skips torch's own slow initialisation.
        self.objective = self.build_objective()  # By default this is the cross-entropy.
        self.reads_mask = bool(cfg.block) or any(getattr(block.attn, "reads_mask", True) for block in self.layers)
        init_weights(self, cfg, {self.embed_tokens.weight, self.head_weight})
        refuse_reused_parameters(self)

    @property
    def head_weight(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    def hidden_states(self, context: Context, caches: list[KVCache] | None = None) -> Tensor:
        """From `context.tokens`, [B, T], to the input of the head, [B, T, D]."""
        cfg = self.cfg
        x = scaled(self.embed_tokens(context.tokens), cfg.mup_input_mult)
        x = self.dropout(self.at_embedding(x, context))
        x = self.norm(self.run_blocks(list(self.layers), x, context, caches))
        if self.at_head:  # The addons there get the head with muP's scale, so that it gives them the true logits.
            context.head_weight = self.head_weight
            context.head = scaled(self.head_weight, self.output_mult)
        return scaled(self.at_head(x, context), self.output_mult)

    def run_blocks(self, blocks: list[Any], x: Tensor, context: Context, caches: list[KVCache] | None) -> Tensor:
        rounds_stream = self.cfg.bfloat16_residual and product_dtype(x) == torch.bfloat16
        for block, cache in zip_longest(blocks, caches or ()):
            x = x.bfloat16() if rounds_stream else x  # The norms still give the layers float32.
            block_context = context.for_block(cache)
            if self.cfg.activation_checkpointing and self.training:
                x = checkpointed(block, block, x, block_context)
            else:
                x = block(x, block_context)
            context.take_metrics(block_context)
        return x

    def next_logits(self, ids: Tensor, cache: list[KVCache] | None = None) -> tuple[Tensor, list[KVCache]]:
        start = ids.size(1) - 1 if cache else 0
        caches = cache or [KVCache(self.cfg.seq_len) for _ in self.layers]
        context = self.new_context(ids[:, start:], start=start)
        context.cache = caches[0]  # The addons outside the blocks keep their state with the first block's.
        return self.final_logits(F.linear(self.hidden_states(context, caches)[:, -1], self.head_weight)), caches

    def compile_parts(self, device: torch.device | None = None) -> None:
        """Blocks of one kind share a compiled graph, so a deep model compiles as fast as a shallow one."""
        device = device or self.head_weight.device
        on_cuda = device.type == "cuda"
        for part in {*self.layers, self.norm}:  # Only `forward` is compiled, so FSDP2's hooks stay outside the graphs.
            in_halves = on_cuda and getattr(part.forward, "__globals__", None) is globals()  # It is no plugin's.
            part.forward = compiled_in_halves(part) if in_halves else torch.compile(part.forward, dynamic=False)
        if suits_groups(self.cfg, device):
            self.run_blocks = compiled_in_groups(self.run_blocks)  # type: ignore[method-assign]
        self.compiled = True
        # flex_attention skips masked blocks, but only when compiled, and it has no backward pass on a CPU.
        if on_cuda and self.head_dim >= FLEX_MIN_HEAD_DIM:
            self.document_mask = torch.compile(functools.partial(document_mask, block_sparse=True), dynamic=False)


class Addons(nn.ModuleDict):
    """The layers of the setting `addons` that act at one place, in order. With none, it returns its input."""

    def __init__(self, place: str, cfg: Settings, layer_index: int = 0) -> None:
        super().__init__()
        self.place = place
        for name in listed(cfg.addons):
            if place in find("addon", name).places:
                addon_class, path = find("addon", name).places[place], f"layers.{layer_index}.{place}.{name}"
                self[name] = build_layer(addon_class, f"addon {name}", path, cfg, layer_index, place)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for name, addon in self.items():
            x = addon(x, context.for_part(f"{self.place}.{name}"))
        return x


def build_norm(cfg: Settings, path: str) -> nn.Module:
    if cfg.norm:
        return build_layer(find("norm", cfg.norm).build, f"norm {cfg.norm}", path, cfg)
    return RMSNorm(cfg.d_model, NORM_EPS) if cfg.rms_norm else nn.LayerNorm(cfg.d_model, NORM_EPS, bias=False)


def mixer_name(cfg: Settings, layer_index: int) -> str:
    """The list in `mixers` repeats over the layers."""
    pattern = listed(cfg.mixers)
    return pattern[layer_index % len(pattern)]


def scaled(x: Tensor, factor: float) -> Tensor:
    """Apply one of muP's multipliers. They are 1 by default, and then cost nothing."""
    return x if factor == 1 else x * factor


def construct_model(cfg: Resolved, meta: bool = False, hf_config: dict[str, Any] | None = None) -> LanguageModel:
    """Build the model that `cfg.model` names. With `meta`, a transformer has no weights until `build()` runs again."""
    if is_whole_model(cfg) and not hf_config:
        from kilnlm.layers.whole_model import WholeModel

        return WholeModel(cfg)
    if hf_config or cfg.model != "transformer":
        from kilnlm.layers.huggingface import CausalLM

        return CausalLM(cfg, hf_config)
    with torch.device("meta") if meta else contextlib.nullcontext():
        return Transformer(cfg)
