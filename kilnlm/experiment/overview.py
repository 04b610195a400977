"""What a run prints before its first step, after its last, and when it runs out of memory."""

import math
import os
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.experiment.resume import Start
from kilnlm.experiment.run_files import PLOT, run_path
from kilnlm.messages import is_rank_zero, notice, say
from kilnlm.settings.checks import PART_KEYS, note_idle_keys
from kilnlm.settings.effects import Circumstances
from kilnlm.settings.keys import KEYS, Settings, spell
from kilnlm.settings.resolve import global_batch


@dataclass(frozen=True)
class RunFacts:
    """The size of the model, and the hardware that it trains on."""

    hardware: dict[str, Any]
    n_params: int
    n_trainable_params: int
    n_body_params: int  # without the embeddings and the head
    peak_tokens_per_s: float | None  # at an MFU of 1
    n_idle_params: int | None = 0  # those that a token doesn't use, or None if they can't be counted
    flops_per_token: int | None = None


def note_unused_settings(given: Settings, start: Start, device: str, processes: int, dtypes: Collection[str]) -> None:
    """Print a note for each setting that has no effect with this hardware, data and model."""
    record = start.record
    circumstances = Circumstances(
        record.settings,
        cuda=device == "cuda",
        processes=processes,
        hugging_face=record.data.hf_config is not None,
        has_tokenizer=record.data.tokenizer is not None,
        token_dtypes=dtypes,
        branch_step=record.parent.step if record.parent else 0,
        changed=start.changes,
    )
    note_idle_keys(given, circumstances)


def print_overview(start: Start, facts: RunFacts, data_lines: list[tuple[str, str]]) -> None:
    cfg, hardware = start.record.settings, facts.hardware
    parameters = (
        f"{facts.n_params:,} ({facts.n_body_params:,} without embeddings), {facts.n_trainable_params:,} trainable"
    )
    if facts.n_idle_params:
        parameters += f", {facts.n_params - facts.n_idle_params:,} active for a token"
    device = f"{hardware['processes']} x {hardware['device']}"
    parts = [f"{name}={spell(getattr(cfg, name))}" for name in PART_KEYS if getattr(cfg, name) != KEYS[name].default]
    lines = [
        ("run", str(run_path(cfg))),
        ("device", f"{device}, sharded" if hardware["parallel"] == "fsdp" else device),
        ("precision", f"{hardware['dtype']}, {'compiled' if hardware['compiled'] else 'eager'}"),
        ("parts", " ".join(parts)),
        ("parameters", parameters),
        ("budget", f"{cfg.steps_budget:,} steps"),
        *data_lines,
    ]
    if start.checkpoint:
        lines.append(("resuming", f"at step {start.progress.step}, from {start.checkpoint.path}"))
    if start.changes:
        changes = (f"{name} {spell(old)} -> {spell(new)}" for name, (old, new) in start.changes.items())
        lines.append(("changed", ", ".join(changes)))
    notice("\n".join(f"{label:<12}{text}" for label, text in lines if text))


def print_ending(given: Settings, step: int, finished: bool, stop_reason: str | None, folder: Path) -> None:
    """Say how the run ended and, if it only stopped, how to continue it."""
    if not is_rank_zero():
        return
    if finished:
        say(f"finished at step {step}. The loss curves are in {folder / PLOT}", sys.stdout)
        return
    would_start_afresh = given.over_write and not given.resume
    if folder != run_path(given):
        advice = f"It is saved in {folder}: point out_dir and exp_name there, with resume=true,"
    elif stop_reason:
        advice = "over_write would start afresh, so add resume=true" if would_start_afresh else "Run the same command"
    elif would_start_afresh:
        advice = "Raise stop_at_step or leave it out, and add resume=true,"
    else:
        advice = "Raise stop_at_step or leave it out"
    notice(f"stopped at step {step} ({stop_reason or 'stop_at_step'}). {advice} to go on.")


def memory_advice(cfg: Settings) -> str:
    """What to change if these settings need too much memory. Remedies that leave the results as they are come first."""
    processes = int(os.environ.get("WORLD_SIZE", 1))
    batch_size = global_batch(cfg, processes)
    remedies = []
    if cfg.micro_batch_size == "auto":
        remedies.append("set micro_batch_size to fewer rows than auto chose")
    elif (rows := min(cfg.micro_batch_size, math.ceil(batch_size / processes))) > 1:
        remedy = f"lower micro_batch_size from {cfg.micro_batch_size}"
        remedy += f" to below {rows}" if rows < cfg.micro_batch_size else ""
        remedy += ", or set it to auto" if cfg.mode == "pretrain" else ""
        remedies.append(remedy + ("" if cfg.batch_size else f" (with batch_size={batch_size}, to keep the batch)"))
    at_one_row = "If one row is too much," if remedies else "a micro-batch is already 1 row, so"

    others = []
    if cfg.mode == "pretrain" and not cfg.activation_checkpointing:
        others.append("set activation_checkpointing=true")
    if cfg.mode == "pretrain" and (cfg.parallel != "fsdp" or processes == 1):
        others.append("shard the model over several devices with parallel=fsdp")
    elif cfg.mode == "pretrain":
        others.append("set fsdp_keep_gathered=false" if cfg.fsdp_keep_gathered else "shard over more devices")
    sizes = ["seq_len", "bank_size", "document_tokens"] if cfg.mode == "amortize" else ["seq_len"]
    if cfg.mode == "pretrain" and cfg.model == "transformer":
        sizes += ["d_model", "n_layers", *(["vocab_size"] if cfg.vocab_size else [])]
    others.append(f"lower one of {', '.join(f'{name}={getattr(cfg, name)}' for name in sizes)}")
    return ". ".join([*remedies, f"{at_one_row} {', or '.join(others)}"])
