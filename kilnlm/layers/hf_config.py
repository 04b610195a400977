"""Converts between a Hugging Face config and the plain dict that runs and checkpoints store."""

import copy
import importlib
import json
from typing import Any

from kilnlm import files
from kilnlm.messages import UserError, first_line, import_extra
from kilnlm.settings import Settings

# The width, layers and heads of each size. All other values are GPT-NeoX's defaults.
PYTHIA = {
    "pythia-14m": (128, 6, 4),
    "pythia-31m": (256, 6, 8),
    "pythia-70m": (512, 6, 8),
    "pythia-160m": (768, 12, 12),
    "pythia-410m": (1024, 24, 16),
    "pythia-1b": (2048, 16, 8),
    "pythia-1.4b": (2048, 24, 16),
    "pythia-2.8b": (2560, 32, 32),
    "pythia-6.9b": (4096, 32, 32),
    "pythia-12b": (5120, 36, 40),
}
GENERATION, ORIGIN = "_generation_config", "_pretrained_from"  # keys that kilnlm adds for a pretrained model
REMEDY = "If it needs code of its own, and you trust that, set import_packages or trust_remote_code=true"


def load_transformers(cfg: Settings) -> Any:
    """Import transformers, and the packages in `import_packages`, which may register architectures with it."""
    transformers = import_extra("transformers", "a Hugging Face model")
    transformers.logging.disable_progress_bar()
    for name in filter(None, (cfg.import_packages or "").split(",")):
        try:
            importlib.import_module(name.strip())
        except ImportError as error:
            raise UserError(f"import_packages: {error}") from None
    return transformers


def read_config(name: str, cfg: Settings) -> dict[str, Any]:
    """The architecture of a Pythia size, a config file, a model's folder or a model on the Hub."""
    transformers, path = load_transformers(cfg), files.user_path(name)
    if name.lower() in PYTHIA:
        width, layers, heads = PYTHIA[name.lower()]
        config = transformers.GPTNeoXConfig(
            hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, num_attention_heads=heads
        )
    else:
        try:
            source = str(path.resolve()) if path.exists() else name
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=cfg.trust_remote_code)
        except Exception as error:
            reason = first_line(error)
            hint = f" {REMEDY}." if "custom code" in reason or "not recognize" in reason else ""
            raise UserError(f"{name} is no run, checkpoint or Hugging Face model that loads: {reason}{hint}") from None
    return _without_kernels(json.loads(config.to_json_string(use_diff=False))) | {"_name_or_path": config.name_or_path}


def read_generation(name: str, cfg: Settings) -> dict[str, Any]:
    """A pretrained model's default settings for generation, if it has any."""
    try:
        return json.loads(load_transformers(cfg).GenerationConfig.from_pretrained(name).to_json_string())
    except (OSError, ValueError):
        return {}


def build_config(values: dict[str, Any], cfg: Settings) -> Any:
    """`values` may come from someone else's checkpoint, so only `cfg` can allow code to be fetched or imported."""
    transformers, values = load_transformers(cfg), _without_kernels(copy.deepcopy(values))
    values = {key: value for key, value in values.items() if key not in (GENERATION, ORIGIN)}
    if cfg.trust_remote_code and "auto_map" in values:
        kind = type(transformers.AutoConfig.from_pretrained(values["_name_or_path"], trust_remote_code=True))
    elif values["model_type"] in transformers.CONFIG_MAPPING:
        kind = transformers.CONFIG_MAPPING[values["model_type"]]
    else:
        raise UserError(f"transformers has no architecture {values['model_type']}. {REMEDY}")
    return kind.from_dict(kind._decode_special_floats(values))


def _without_kernels(values: Any) -> Any:
    """Drop the version, and the keys that name a kernel, which transformers would fetch from the Hub and run."""
    if not isinstance(values, dict):
        return values
    return {
        k: _without_kernels(v) for k, v in values.items() if "_implementation" not in k and k != "transformers_version"
    }
