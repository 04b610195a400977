"""A model and its tokenizer as stock transformers has them."""

from collections.abc import Iterable
from typing import Any, cast

import torch

from corpus.tokenizers import BUILT_IN, GPT2_NAME, Vocabulary, byte_letters
from layers.attention import NORM_EPS, Attention
from layers.hf_config import load_transformers
from layers.huggingface import CausalLM
from layers.mlp import GLU, MLP, mlp_width
from models import Block, LanguageModel, Transformer
from support.messages import UserError, first_line, import_extra

# By rms_norm, a gated MLP, and qk_norm.
FAMILIES = {
    (True, True, False): "llama",
    (True, True, True): "qwen3",
    (True, False, False): "arcee",
    (True, False, True): "apertus",
    (False, True, False): "stablelm",
}
NAMES = {"attn": "self_attn", "attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
APERTUS_NAMES = NAMES | {"attn_norm": "attention_layernorm", "mlp_norm": "feedforward_layernorm"}


@torch.no_grad()
def stock_model(model: LanguageModel, eot_id: int | None) -> Any:
    if isinstance(model, CausalLM):
        if not type(model.lm).__module__.startswith("transformers.models."):
            raise UserError(f"model={model.cfg.model} needs code that stock transformers doesn't have")
        return model.lm
    stock = _convert(model, eot_id).eval()
    ids = torch.arange(min(model.cfg.seq_len, 32))[None] % model.cfg.vocab_size
    if not torch.allclose(stock(ids).logits, model.logits(ids), rtol=1e-3, atol=1e-3):
        raise UserError(f"as a {stock.config.model_type}, this model gives other logits. Has models.py been edited?")
    return stock


def _convert(model: Transformer, eot_id: int | None) -> Any:
    cfg, transformers = model.cfg, load_transformers(model.cfg)
    if cfg.addons:
        raise UserError(f"no stock architecture computes addons={cfg.addons}, so this can't be exported")
    for block in cast(Iterable[Block], model.layers):
        for part, kinds in (("attn", (Attention,)), ("mlp", (GLU, MLP))):
            if type(getattr(block, part)) not in kinds:
                raise UserError(f"no stock architecture has the layer {block.names[part]}, so this can't be exported")
    if not (family := FAMILIES.get((cfg.rms_norm, cfg.mlp_class == "glu", cfg.qk_norm))):
        other = "qk_norm=true" if cfg.qk_norm else f"mlp_class={cfg.mlp_class}"
        raise UserError(f"rms_norm=false with {other} has no stock architecture to export to")
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=cfg.vocab_size,
        hidden_size=cfg.d_model,
        intermediate_size=mlp_width(cfg),
        num_hidden_layers=cfg.n_layers,
        num_attention_heads=cfg.n_heads,
        num_key_value_heads=cfg.n_kv_heads,
        head_dim=model.head_dim,
        hidden_act="relu2" if cfg.mlp_class == "mlp_relu_sq" else "silu",
        max_position_embeddings=cfg.seq_len,
        rope_parameters={"rope_type": "default", "rope_theta": cfg.rope_theta, "partial_rotary_factor": 1.0},
        tie_word_embeddings=cfg.tie_embeddings,
        bos_token_id=eot_id,
        eos_token_id=eot_id,
        pad_token_id=None,
        **{"rms_norm_eps" if cfg.rms_norm else "layer_norm_eps": NORM_EPS},
    )
    weights = model.state_dict()
    weights["embed_tokens.weight"] = weights["embed_tokens.weight"] * cfg.mup_input_mult
    # The logits' multiplier goes into the last norm, so that a tied head stays tied.
    factor = cfg.mup_output_mult / cfg.width_ratio / (cfg.mup_input_mult if cfg.tie_embeddings else 1)
    weights["norm.weight"] = weights["norm.weight"] * factor
    head = weights.pop("lm_head.weight", weights["embed_tokens.weight"])
    names = APERTUS_NAMES if family == "apertus" else NAMES
    state = {".".join(["model", *(names.get(part, part) for part in key.split("."))]): w for key, w in weights.items()}
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    biases = {key: torch.zeros_like(value) for key, value in stock.state_dict().items() if key.endswith(".bias")}
    stock.load_state_dict(state | biases | {"lm_head.weight": head})
    return stock


def stock_tokenizer(vocabulary: Vocabulary) -> Any:
    """Like prepare, it adds no token but the start token, and takes text that spells a special token for text."""
    transformers, tokenizers = (import_extra(name, "export") for name in ("transformers", "tokenizers"))
    if vocabulary.identity == BUILT_IN["bytes"].identity:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(byte_letters(), []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|endoftext|>"])
    elif vocabulary.digest or vocabulary.name == "gpt2":
        name = GPT2_NAME if vocabulary.identity == "gpt2" else vocabulary.name
        try:
            backend = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
        except Exception as error:
            raise UserError(
                f"cannot load the tokenizer {name}; tokenizer= may name a copy: {first_line(error)}"
            ) from None
        backend.post_processor = None
    else:
        return None
    eot = start = backend.id_to_token(vocabulary.eot_id)
    if vocabulary.start_id is not None:
        start = backend.id_to_token(vocabulary.start_id)
        template = {"single": f"{start} $A", "special_tokens": [(start, vocabulary.start_id)]}
        backend.post_processor = tokenizers.processors.TemplateProcessing(**template)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=start, eos_token=eot, split_special_tokens=True
    )
