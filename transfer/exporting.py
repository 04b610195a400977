"""The files of an export, in a form that transformers 4 and 5 both read as it was meant."""

import json
from pathlib import Path
from typing import Any

from corpus.tokenizers import load_tokenizer
from layers.hf_config import GENERATION, ORIGIN, load_transformers
from support.messages import UserError, first_line, notice
from transfer.source import Source
from transfer.stock import stock_model, stock_tokenizer

FOR_TRANSFORMERS_ALONE = {("arcee", "silu"), ("apertus", "silu"), ("apertus", "relu2")}
SAMPLE = "In 2024 it's 12,345.67 °C: naïve  Zwölf\n\n\tHE'LL say x_1==y[20] 東京!  \n"


def write_export(source: Source, folder: Path, architecture: str | None = None) -> tuple[Any, bool]:
    """Returns the model, and whether a tokenizer was written."""
    transformers, vocabulary = load_transformers(source.settings), source.vocabulary
    model = stock_model(source.load(), vocabulary.eot_id if vocabulary else None)
    if (tokenizer := _pretrained_tokenizer(source)) is None and vocabulary:
        tokenizer = stock_tokenizer(vocabulary)
    model.save_pretrained(folder)
    _rewrite(folder / "config.json", _for_version_4)
    if generation := (source.hf_config or {}).get(GENERATION):
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    if not source.hf_config and (model.config.model_type, model.config.hidden_act) in FOR_TRANSFORMERS_ALONE:
        notice(
            f"warning: only transformers computes this {model.config.model_type} with {model.config.hidden_act}. "
            "llama.cpp and vLLM take the architecture's own activation, and are wrong or refuse."
        )
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        _rewrite(folder / "tokenizer_config.json", _tokenizer_for_version_4)
        loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if loaded(SAMPLE).input_ids != tokenizer(SAMPLE).input_ids:
            notice(
                f"warning: for a {model.config.model_type}, AutoTokenizer takes {type(loaded).__name__}, "
                "whose ids are not those of training. Load the tokenizer with PreTrainedTokenizerFast.from_pretrained."
            )
    return model, tokenizer is not None


def _pretrained_tokenizer(source: Source) -> Any:
    """A model that came with a tokenizer leaves with it: its chat template, its special tokens and its habits."""
    if not source.vocabulary or not (origin := source.pretrained_from):
        return None
    for name in (origin, source.vocabulary.name):
        try:
            own = load_tokenizer(name).vocabulary
            if (own.identity, own.start_id) == (source.vocabulary.identity, source.vocabulary.start_id) and own.digest:
                return load_transformers(source.settings).AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except UserError as error:
            if ORIGIN in (source.hf_config or {}):
                notice(f"warning: the chat template and special tokens of {name} are lost: {first_line(error)}")
    return None


def _rewrite(path: Path, change: Any) -> None:
    path.write_text(json.dumps(change(json.loads(path.read_bytes())), indent=2) + "\n")


def _for_version_4(config: dict[str, Any]) -> dict[str, Any]:
    """It ignores rope_parameters, and would take each family's default base without a word."""
    config = {key: _for_version_4(value) if key == "text_config" else value for key, value in config.items()}
    config.pop("quantization_config", None)  # The weights are float32.
    rope = dict(config.get("rope_parameters") or {})
    if "full_attention" in rope:
        config["rope_local_base_freq"] = (rope.get("sliding_attention") or {}).get("rope_theta")
        rope = dict(rope["full_attention"] or {})
    if "rope_theta" in rope:
        config["rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        if config.get("model_type") == "gpt_neox":
            config |= {"rotary_emb_base": config["rope_theta"], "rotary_pct": config.get("partial_rotary_factor", 0.25)}
        if "full_attention" not in config["rope_parameters"]:
            config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return config


def _tokenizer_for_version_4(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return {"model_input_names": ["input_ids", "attention_mask"]} | config
