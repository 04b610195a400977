"""Write the files of an export, in a form that transformers 4 and 5 both read correctly."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from kilnlm import plugins
from kilnlm.layers.hf_config import GENERATION, ORIGIN, load_transformers
from kilnlm.layers.hf_experts import N_EXPERTS
from kilnlm.messages import UserError, first_line, notice
from kilnlm.tokenization import load_tokenizer
from kilnlm.transfer.load import Source, computes_in_new_process, sample_logits
from kilnlm.transfer.stock import stock_model, stock_tokenizer

# Architectures with an activation that isn't their usual one, which only transformers reads from the config.
FOR_TRANSFORMERS_ALONE = {("arcee", "silu"), ("apertus", "silu"), ("apertus", "relu2")}
SAMPLE = "In 2024 it's 12,345.67 °C: naïve  Zwölf\n\n\tHE'LL say x_1==y[20] 東京!  \n"


def write_export(source: Source, folder: Path, architecture: str | None = None) -> tuple[Any, bool]:
    """Returns the model, and whether a tokenizer was written. `architecture` is the one that the user has named."""
    vocabulary = source.vocabulary
    ours = _with_balance_weight(source).load()
    expected = sample_logits(ours) if plugins.IMPORTED else None
    model = stock_model(ours, vocabulary.eot_id if vocabulary else None)
    family, activation = model.config.model_type, getattr(model.config, "hidden_act", None)
    if architecture and architecture.strip().lower() != family.lower():
        raise UserError(f"--architecture is {architecture}, but this model can only be exported as {family}")

    def only_if_named(risk: str) -> None:
        if not architecture:
            raise UserError(f"as {family}, {risk}. To export it even so, give --architecture {family}")
        notice(f"note: as {family}, {risk}")

    if not source.hf_config and (family, activation) in FOR_TRANSFORMERS_ALONE:
        only_if_named(f"only transformers runs this model with {activation}: llama.cpp and vLLM are wrong or refuse")
    if vocabulary and vocabulary.start_id is not None:
        for config in (model.config.get_text_config(), model.generation_config):
            config.bos_token_id = vocabulary.start_id
    tokenizer = _pretrained_tokenizer(source)
    if tokenizer is None and vocabulary:
        tokenizer = stock_tokenizer(vocabulary)

    model.save_pretrained(folder)
    more: dict[str, Any] = _expert_aliases(model.config)
    if tokenizer is None:  # This class fails without its files. Some families' own would turn every text into no ids.
        more["tokenizer_class"] = "PreTrainedTokenizerFast"
    _rewrite(folder / "config.json", lambda config: _for_version_4(config) | more)
    if generation := (source.hf_config or {}).get(GENERATION):
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
        _rewrite(folder / "tokenizer_config.json", _tokenizer_for_version_4)
        loaded = load_transformers(source.settings).AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if loaded(SAMPLE).input_ids != tokenizer(SAMPLE).input_ids:
            only_if_named(
                f"AutoTokenizer takes {type(loaded).__name__}, whose ids are not those of training; "
                "only PreTrainedTokenizerFast.from_pretrained loads the tokenizer correctly"
            )
    if expected is not None and not computes_in_new_process(expected, str(folder), _without_plugins(source)):
        raise UserError(
            "a plugin replaces a part of this model, which an export can't take along. "
            "`kilnlm eval`, `generate` and kilnlm.load run it with its plugins"
        )
    return model, tokenizer is not None


def _without_plugins(source: Source) -> dict[str, Any]:
    return {key: getattr(source.settings, key) for key in ("trust_remote_code", "import_packages")}


def _with_balance_weight(source: Source) -> Source:
    """Training settings aren't loaded with a model, but the exported config needs this one for further training."""
    if not source.checkpoint:
        return source
    weight = source.checkpoint.record.settings.balance_weight
    return dataclasses.replace(source, settings=source.settings.replace(balance_weight=weight))


def _pretrained_tokenizer(source: Source) -> Any:
    """The original tokenizer of a pretrained model, which has its chat template and its special tokens."""
    origin = source.pretrained_from
    if not source.vocabulary or not origin:
        return None
    failure = None
    for name in (origin, source.vocabulary.name):
        try:
            own = load_tokenizer(name).vocabulary
        except UserError as error:
            failure = failure or first_line(error)
            continue
        if own.digest and own.matches(source.vocabulary) and own.start_id == source.vocabulary.start_id:
            return load_transformers(source.settings).AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if failure and ORIGIN in (source.hf_config or {}):
        notice(f"warning: the export has the tokenizer of training, without any chat template of {origin}: {failure}")
    return None


def _expert_aliases(config: Any) -> dict[str, int]:
    """Older transformers read the number of experts under a name that is now only an alias, and so isn't saved."""
    return {name: getattr(config, name) for name in config.attribute_map if N_EXPERTS.fullmatch(name)}


def _rewrite(path: Path, change: Any) -> None:
    path.write_text(json.dumps(change(json.loads(path.read_bytes())), indent=2) + "\n")


def _for_version_4(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 ignores rope_parameters, and would silently use the family's default RoPE base."""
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
