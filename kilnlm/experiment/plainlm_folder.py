"""Read the settings of a run folder that plainLM wrote. plainlm_checkpoint.py reads its weights."""

import json
from pathlib import Path

from typing_extensions import TypedDict

from kilnlm.messages import UserError
from kilnlm.schemas import fits_schema
from kilnlm.settings.keys import Settings
from kilnlm.settings.reading import file_entries, read_entries

# The only settings that are taken from its config.yaml. None of them can cause an import.
KEYS = """seq_len vocab_size sampler sampler_seed intra_doc_masking model d_model n_layers n_heads expand mlp_class
tie_embeddings steps_budget micro_batch_size grad_accumulation_steps optim lr weight_decay beta1 beta2 eps dampening
grad_clip scheduler warmup_steps cooldown_steps lr_start lr_end lr_end_pct seed resume_step"""
NEEDED = "seq_len vocab_size d_model n_layers n_heads expand mlp_class"


class PlainlmMetrics(TypedDict):
    tokens: list[int]
    micro_step: list[int]


def read_settings(run: Path) -> Settings:
    """rms_norm is left out, because plainLM's models have RMSNorm whatever it says."""
    if not (run / "config.yaml").is_file():
        raise UserError(f"plainLM's checkpoints don't say their number of heads: put the run's config.yaml into {run}")
    values = read_entries(entry for entry in file_entries(run / "config.yaml") if entry[0] in KEYS.split())
    missing = [name for name in NEEDED.split() if name not in values]
    swept = [name for name, choices in values.items() if len(choices) > 1]
    if missing or swept:
        name = (missing + swept)[0]
        raise UserError(f"{run / 'config.yaml'} needs one value of {name}, as the file that plainLM saves has")
    cfg = Settings(**{name: value for name, (value,) in values.items()})
    if cfg.model != "transformer":
        raise UserError(f"{run} is plainLM's model={cfg.model}, and kilnlm reads only its model=transformer")
    return cfg


def count_processes(run: Path, cfg: Settings) -> int | None:
    """How many processes the run used. Its config doesn't say, but the tokens in its metrics.json do."""
    try:
        metrics = json.loads((run / "metrics.json").read_bytes())
    except (OSError, ValueError):
        return None
    if not fits_schema(metrics, PlainlmMetrics) or not any(metrics["micro_step"][-1:]):
        return None
    return sum(metrics["tokens"][-1:]) // (metrics["micro_step"][-1] * cfg.micro_batch_size * cfg.seq_len) or None
