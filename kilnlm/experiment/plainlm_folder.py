"""A run folder as plainLM writes it: config.yaml, ckpt_step_<N>.pth and metrics.json."""

import json
import re
from pathlib import Path

from kilnlm.messages import UserError
from kilnlm.settings.keys import Settings
from kilnlm.settings.reading import Reader, file_entries
from kilnlm.shapes import fits

# All that its config may decide. None of these can cause an import.
KEYS = """seq_len vocab_size sampler sampler_seed intra_doc_masking model d_model n_layers n_heads expand mlp_class
tie_embeddings steps_budget micro_batch_size grad_accumulation_steps optim lr weight_decay beta1 beta2 eps dampening
grad_clip scheduler warmup_steps cooldown_steps lr_start lr_end lr_end_pct seed resume_step"""
NEEDED = "seq_len vocab_size d_model n_layers n_heads expand mlp_class"


def pth_steps(run: Path) -> list[int]:
    matches = (re.fullmatch(r"ckpt_step_([1-9][0-9]*)\.pth", path.name) for path in run.glob("ckpt_step_*.pth"))
    return sorted(int(match[1]) for match in matches if match)


def pth_path(run: Path, step: int) -> Path:
    return run / f"ckpt_step_{step}.pth"


def read_settings(run: Path) -> Settings:
    """rms_norm is left out, because plainLM's models have RMSNorm whatever it says."""
    if not (run / "config.yaml").is_file():
        raise UserError(f"plainLM's checkpoints don't say their number of heads: put the run's config.yaml into {run}")
    values = Reader().read(entry for entry in file_entries(run / "config.yaml") if entry[0] in KEYS.split())
    if odd := [name for name in NEEDED.split() if name not in values] + [k for k, v in values.items() if len(v) > 1]:
        raise UserError(f"{run / 'config.yaml'} needs one value of {odd[0]}, as the file that plainLM saves has")
    cfg = Settings(**{name: value for name, (value,) in values.items()})
    if cfg.model != "transformer":
        raise UserError(f"{run} is plainLM's model={cfg.model}, and kilnlm reads only its model=transformer")
    return cfg


def count_processes(run: Path, cfg: Settings) -> int | None:
    """Its config doesn't say, but the tokens in its log do."""
    try:
        metrics = json.loads((run / "metrics.json").read_bytes())
    except (OSError, ValueError):
        return None
    if not fits(metrics, {"tokens": list[int], "micro_step": list[int]}) or not any(metrics["micro_step"][-1:]):
        return None
    return sum(metrics["tokens"][-1:]) // (metrics["micro_step"][-1] * cfg.micro_batch_size * cfg.seq_len) or None
