"""What a run says about itself: before its first step, after its last, and when it runs out of memory."""

import math
import os
import sys
from pathlib import Path

from engine import TorchEngine
from kilnlm.identity import SPOKEN
from kilnlm.layers.roles import Role, idle_params, parameter_roles
from kilnlm.log import RunFacts
from kilnlm.messages import is_rank_zero, notice, say, table
from kilnlm.plugins import find
from kilnlm.resolve import global_batch
from kilnlm.resume import Start
from kilnlm.run_folder import PLOT, run_path
from kilnlm.settings import PART_KEYS, Settings, default_of, describe_values, spell
from kilnlm.settings_checks import note_unused, unused_settings
from torch_utils import full_tensor


def model_facts(engine: TorchEngine) -> RunFacts:
    world, params = engine.world, engine.params
    roles, idle = parameter_roles(engine.model), idle_params(engine.model)
    n_params = sum(param.numel() for param in params.values()) + getattr(engine.model, "n_frozen_params", 0)
    return RunFacts(
        hardware={
            "device": world.device_name,
            "processes": world.size,
            "parallel": engine.cfg.parallel if world.size > 1 else None,
            "dtype": world.dtype_name,
            "compiled": engine.compiled,
        },
        n_params=n_params,
        n_trainable_params=sum(param.numel() for param in params.values() if param.requires_grad),
        n_body_params=sum(p.numel() for name, p in params.items() if roles[name] in (Role.HIDDEN, Role.VECTOR)),
        n_active_params=None if idle is None else n_params - idle,
        peak_flops=world.peak_flops,
    )


def _parameter_table(engine: TorchEngine) -> str:
    groups = [group for optimizer in engine.optimizers for group in optimizer.param_groups]
    peak_lrs = {param: engine.cfg.lr * group["lr_scale"] for group in groups for param in group["params"]}
    rows = [["parameter", "shape", "role", "mean", "std", "peak lr"]]
    for name, role in parameter_roles(engine.model).items():
        weight = full_tensor(engine.params[name].detach()).float()
        figures = (weight.mean(), weight.std() if weight.numel() > 1 else 0, peak_lrs.get(engine.params[name], 0))
        rows.append([name, " x ".join(map(str, weight.shape)), role.value, *(f"{x:.3g}" for x in figures)])
    return table(rows)


def note_unused_settings(given: Settings, start: Start) -> None:
    """Besides what the settings alone show, a phase may come to no steps, or be over before a branch starts."""
    record, cfg, reasons = start.record, start.record.settings, {}
    for name in ("warmup_steps", "cooldown_steps", "cooldown_ratio"):
        if not getattr(cfg, name.replace("ratio", "steps")):
            reasons[name] = f"in {cfg.steps_budget} steps, where it rounds to 0"
    if record.parent and cfg.warmup_steps <= record.parent.step:
        changed = [name for name in ("warmup_steps", "lr_start") if name in start.changes]
        reasons |= dict.fromkeys(changed, f"on a branch at step {record.parent.step}, since warm-up counts from step 0")
    schedule = find("schedule", cfg.scheduler)
    # A user's schedule may have a warm-up of its own, which would change its first learning rate.
    is_own = cfg.warmup_steps and not schedule.warm_up
    if is_own and schedule.build(cfg, 0) == schedule.build(cfg.replace(warmup_steps=0), 0):
        reasons["warmup_steps"] = f"with scheduler={cfg.scheduler}"
    note_unused(
        given, reasons | unused_settings(given, hugging_face=bool(record.data.hf_config) and cfg.mode == "pretrain")
    )


def print_overview(start: Start, engine: TorchEngine, facts: RunFacts, data_lines: list[tuple[str, str]]) -> None:
    """Every rank must call it."""
    cfg, hardware = start.record.settings, facts.hardware
    parameters = (
        f"{facts.n_params:,} ({facts.n_body_params:,} without embeddings), {facts.n_trainable_params:,} trainable"
    )
    if facts.n_active_params not in (None, facts.n_params):
        parameters += f", {facts.n_active_params:,} active for a token"
    device = f"{hardware['processes']} x {hardware['device']}"
    parts = {name: getattr(cfg, name) for name in PART_KEYS if getattr(cfg, name) != default_of(name)}
    lines = [
        ("run", str(run_path(cfg))),
        ("device", f"{device}, sharded" if hardware["parallel"] == "fsdp" else device),
        ("precision", f"{hardware['dtype']}, {'compiled' if hardware['compiled'] else 'eager'}"),
        ("parts", describe_values(parts)),
        ("parameters", parameters),
        ("budget", f"{cfg.steps_budget:,} steps"),
        *data_lines,
    ]
    if start.checkpoint:
        lines.append(("resuming", f"at step {start.progress.step}, from {start.checkpoint.path}"))
    if start.changes:
        changes = (
            f"{SPOKEN.get(name, name)} {spell(old)} -> {spell(new)}" for name, (old, new) in start.changes.items()
        )
        lines.append(("changed", ", ".join(changes)))
    notice("\n".join(f"{label:<12}{text}" for label, text in lines if text))
    if cfg.print_parameters:
        notice(_parameter_table(engine))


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
