"""Which stock architecture computes what one of kilnlm's models does, with its config and its names for the weights."""

from typing import Any

import torch
from torch import Tensor

from kilnlm.messages import UserError
from kilnlm.resolve import Resolved
from kilnlm.settings import mixer_of_each_layer
from models import NORM_EPS, mlp_width

Weights = dict[str, Tensor]

# The family of a dense model with full attention, by whether it has RMSNorm, a gated MLP and qk_norm.
FAMILIES = {
    (True, True, False): "llama",
    (True, True, True): "qwen3",
    (True, False, False): "arcee",
    (True, False, True): "apertus",
    (False, True, False): "stablelm",
}
LAYER_TYPES = {"attention": "full_attention", "window": "sliding_attention", "deltanet": "linear_attention"}
NAMES = {"attn": "self_attn", "attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm", "router": "gate"}
APERTUS_NAMES = NAMES | {"attn_norm": "attention_layernorm", "mlp_norm": "feedforward_layernorm"}


def family_of(cfg: Resolved) -> str:
    """The `model_type` in transformers that computes this model. Raises a UserError if there is none."""
    mixers, experts = set(mixer_of_each_layer(cfg)), cfg.mlp_class == "moe"

    def refuse(what: str) -> UserError:
        return UserError(f"no stock architecture has {what}, so this can't be exported")

    for key in ("block", "norm", "addons"):
        if getattr(cfg, key):
            raise UserError(f"no stock architecture computes {key}={getattr(cfg, key)}, so this can't be exported")
    if others := sorted(mixers - set(LAYER_TYPES) | {cfg.mlp_class} - {"glu", "mlp", "mlp_relu_sq", "moe"}):
        raise refuse(f"the layer {others[0]}")
    if mixers == {"attention"} and not experts:
        if not (family := FAMILIES.get((cfg.rms_norm, cfg.mlp_class == "glu", cfg.qk_norm))):
            other = "qk_norm=true" if cfg.qk_norm else f"mlp_class={cfg.mlp_class}"
            raise UserError(f"rms_norm=false with {other} has no stock architecture to export to")
        return family

    ours = f"mixers={cfg.mixers} and mlp_class={cfg.mlp_class}"
    if not cfg.rms_norm or cfg.mlp_class not in ("glu", "moe"):
        raise refuse(ours if cfg.rms_norm else f"{ours} with rms_norm=false")
    if "window" in mixers and ("deltanet" in mixers or (experts and "attention" in mixers)):
        raise refuse(ours)
    if "deltanet" in mixers:
        if "attention" in mixers and not cfg.qk_norm:
            raise refuse(f"{ours} with qk_norm=false")
        family = "qwen3_5_moe_text" if experts else "qwen3_5_text"
    elif experts:
        family = "qwen3_moe" if cfg.qk_norm else "mixtral"
    else:
        family = "qwen3" if cfg.qk_norm else "ministral"
    if experts and cfg.experts_per_token == 1 and family != "qwen3_moe":  # The others would rescale its weight to 1.
        beside = f"mixers={cfg.mixers}" if "deltanet" in mixers else "qk_norm=false"
        raise refuse(f"experts_per_token=1 with {beside}")
    return family


def config_of(cfg: Resolved, family: str) -> dict[str, Any]:
    mixers, head_dim = mixer_of_each_layer(cfg), cfg.d_model // cfg.n_heads
    config: dict[str, Any] = {
        "vocab_size": cfg.vocab_size,
        "hidden_size": cfg.d_model,
        "intermediate_size": mlp_width(cfg),
        "num_hidden_layers": cfg.n_layers,
        "num_attention_heads": cfg.n_heads,
        "num_key_value_heads": cfg.n_kv_heads,
        "head_dim": head_dim,
        "hidden_act": "relu2" if cfg.mlp_class == "mlp_relu_sq" else "silu",
        "max_position_embeddings": cfg.seq_len,
        "rope_parameters": {"rope_type": "default", "rope_theta": cfg.rope_theta, "partial_rotary_factor": 1.0},
        "tie_word_embeddings": cfg.tie_embeddings,
        "rms_norm_eps" if cfg.rms_norm else "layer_norm_eps": NORM_EPS,
    }
    if set(mixers) != {"attention"} and family not in ("qwen3_moe", "mixtral"):
        config["layer_types"] = [LAYER_TYPES[name] for name in mixers]
    if "window" in mixers:
        config |= {"sliding_window": cfg.attention_window} | ({"use_sliding_window": True} if cfg.qk_norm else {})
    if "deltanet" in mixers:
        config |= {"linear_num_key_heads": cfg.n_heads, "linear_num_value_heads": cfg.n_heads}
        config |= {"linear_key_head_dim": head_dim, "linear_value_head_dim": head_dim}
        config["use_cache"] = "attention" in mixers  # transformers' cache fails without an attention layer.
    if cfg.mlp_class == "moe":
        width = cfg.expert_width or mlp_width(cfg)
        config["num_experts_per_tok"] = cfg.experts_per_token
        # transformers' balance loss is experts_per_token times ours.
        config["router_aux_loss_coef"] = cfg.balance_weight / cfg.experts_per_token
        own: dict[str, dict[str, Any]] = {
            "mixtral": {"num_local_experts": cfg.n_experts, "intermediate_size": width},
            "qwen3_moe": {"norm_topk_prob": cfg.experts_per_token > 1},
            "qwen3_5_moe_text": {"shared_expert_intermediate_size": 8},  # It must have one, so that is zeros.
        }
        config |= own[family]
        if family != "mixtral":
            config |= {"num_experts": cfg.n_experts, "moe_intermediate_size": width}
    return config


def weights_of(cfg: Resolved, family: str, weights: Weights) -> Weights:
    """Convert a model's state_dict to the family's names and layout. The dict that is passed in is modified."""
    weights["embed_tokens.weight"] = weights["embed_tokens.weight"] * cfg.mup_input_mult
    # The logits' multiplier goes into the last norm, so that a tied head stays tied.
    factor = cfg.mup_output_mult / cfg.width_ratio / (cfg.mup_input_mult if cfg.tie_embeddings else 1)
    weights["norm.weight"] = weights["norm.weight"] * factor
    head = weights.pop("lm_head.weight", weights["embed_tokens.weight"])
    for index, mixer in enumerate(mixer_of_each_layer(cfg)):
        if cfg.mlp_class == "moe":
            _stack_experts(weights, f"layers.{index}.mlp.experts", cfg.n_experts)
        if mixer == "deltanet":
            _fuse_deltanet(weights, f"layers.{index}")
        elif family.startswith("qwen3_5"):
            _add_open_gate(weights, f"layers.{index}.attn", cfg.n_heads)
    if family.startswith("qwen3_5"):  # Its norms, except DeltaNet's own, multiply by 1 + weight.
        weights |= {key: w - 1 for key, w in weights.items() if key.endswith("norm.weight") and "linear_" not in key}
    names = APERTUS_NAMES if family == "apertus" else NAMES
    state = {".".join(["model", *(names.get(part, part) for part in key.split("."))]): w for key, w in weights.items()}
    return state | {"lm_head.weight": head}


def _stack_experts(weights: Weights, path: str, n: int) -> None:
    gate, up, down = (
        torch.stack([weights.pop(f"{path}.{expert}.{name}_proj.weight") for expert in range(n)])
        for name in ("gate", "up", "down")
    )
    weights |= {f"{path}.gate_up_proj": torch.cat((gate, up), dim=1), f"{path}.down_proj": down}


def _fuse_deltanet(weights: Weights, layer: str) -> None:
    def take(name: str) -> Tensor:
        return weights.pop(f"{layer}.attn.{name}")

    taps = [torch.cat([take(f"{part}_conv.taps.{back}") for part in "qkv"]) for back in (3, 2, 1, 0)]
    projections = ("q_proj", "writer.k_proj", "writer.v_proj")
    theirs = {
        "in_proj_qkv.weight": torch.cat([take(f"{name}.weight") for name in projections]),
        "conv1d.weight": torch.stack(taps, dim=1)[:, None],
        "in_proj_z.weight": take("z_proj.weight"),
        "in_proj_b.weight": take("writer.b_proj.weight"),
        "in_proj_a.weight": take("writer.a_proj.weight"),
        "out_proj.weight": take("o_proj.weight"),
    } | {name: take(name) for name in ("A_log", "dt_bias", "norm.weight")}
    weights |= {f"{layer}.linear_attn.{name}": weight for name, weight in theirs.items()}


def _add_open_gate(weights: Weights, path: str, n_heads: int) -> None:
    """Qwen3.5 multiplies attention by a sigmoid gate. Zero weights make that a half, and o_proj makes up for it."""
    queries = weights[f"{path}.q_proj.weight"].unflatten(0, (n_heads, -1))
    weights[f"{path}.q_proj.weight"] = torch.cat((queries, torch.zeros_like(queries)), dim=1).flatten(0, 1)
    weights[f"{path}.o_proj.weight"] = 2 * weights[f"{path}.o_proj.weight"]
