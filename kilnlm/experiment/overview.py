"""What a run prints before its first step and after its last."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.experiment.resume import Start
from kilnlm.experiment.run_files import PLOT, run_path
from kilnlm.messages import is_rank_zero, notice, say
from kilnlm.settings.checks import note_idle_keys
from kilnlm.settings.effects import Circumstances
from kilnlm.settings.keys import Settings, spell


@dataclass(frozen=True)
class RunFacts:
    hardware: dict[str, Any]
    n_params: int
    n_trainable_params: int
    n_body_params: int
    peak_tokens_per_s: float | None  # at an MFU of 1
    n_idle_params: int | None = 0  # that a token doesn't use; None where they can't be counted
    flops_per_token: int | None = None


def note_circumstances(given: Settings, start: Start, device: str, processes: int, dtypes: Collection[str]) -> None:
    record, data = start.record, start.record.data
    step = record.parent.step if record.parent else 0
    has = (data.hf_config is not None, data.tokenizer is not None)
    note_idle_keys(
        given, Circumstances(record.settings, device == "cuda", processes, *has, dtypes, step, start.changes)
    )


def print_overview(start: Start, facts: RunFacts, data_lines: list[tuple[str, str]]) -> None:
    cfg, hardware = start.record.settings, facts.hardware
    parameters = (
        f"{facts.n_params:,} ({facts.n_body_params:,} without embeddings), {facts.n_trainable_params:,} trainable"
    )
    if facts.n_idle_params:
        parameters += f", {facts.n_params - facts.n_idle_params:,} active for a token"
    lines = [
        ("run", str(run_path(cfg))),
        ("device", f"{hardware['processes']} x {hardware['device']}" + ", sharded" * (hardware["parallel"] == "fsdp")),
        ("precision", f"{hardware['dtype']}, {'compiled' if hardware['compiled'] else 'eager'}"),
        ("parameters", parameters),
        ("budget", f"{cfg.steps_budget:,} steps"),
        *data_lines,
    ]
    if start.checkpoint:
        lines.append(("resuming", f"at step {start.progress.step}, from {start.checkpoint.path}"))
    if start.changes:
        changes = (f"{name} {spell(old)} -> {spell(new)}" for name, (old, new) in start.changes.items())
        lines.append(("changed", ", ".join(changes)))
    notice("\n".join(f"{label:<12}{text}" for label, text in lines))


def print_ending(given: Settings, log: Any, folder: Path) -> None:
    if not is_rank_zero():
        return
    if log.finished:
        say(f"finished at step {log.progress.step}. The loss curves are in {folder / PLOT}", sys.stdout)
        return
    advice = "Run the same command" if log.stop_reason else "Raise stop_at_step or leave it out"
    if given.over_write and not given.resume:
        advice = (
            "over_write would start afresh, so add resume=true"
            if log.stop_reason
            else f"{advice}, and add resume=true,"
        )
    if folder != run_path(given):
        advice = f"It is saved in {folder}: point out_dir and exp_name there, with resume=true,"
    notice(f"stopped at step {log.progress.step} ({log.stop_reason or 'stop_at_step'}). {advice} to go on.")
