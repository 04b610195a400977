"""What a study takes: its runs, FLOPs, hours and disk space."""

import math
from typing import Any

from kilnlm.capacity import largest_micro_batch, measure, usable_memory
from kilnlm.compare import MAX_WINNERS, Losses, Plan
from kilnlm.identity import Record
from kilnlm.messages import collect_notices, table
from kilnlm.pretraining import TextData
from kilnlm.report.listing import BASELINE
from kilnlm.resolve import resolve
from kilnlm.settings import Settings, describe_values
from kilnlm.study.folder import CURVE_EVERY
from kilnlm.study.tuner import TUNING_SEEDS, max_further_runs, max_runs
from kilnlm.study.variants import Run, Study, Variant
from torch_utils import pytorch_setup

# A micro-batch that is timed on a CPU has about this many FLOPs, or one row. A larger size is then not timed again.
CPU_TRIAL_FLOPS = 1e11
START_SECONDS, LOG_BYTES = 0.5, 100_000  # What any run takes, besides its steps and its weights.


def run_budgets(study: Study, variant: Variant, size: int, worst_case: bool) -> list[float]:
    """Return the budget of each run that a variant needs at a size, either usually or in the worst case."""
    n_keys = len(variant.grids)
    if worst_case:
        each_winner = max_further_runs(n_keys) + study.max_seeds
        count = max_runs(n_keys, not size) + (MAX_WINNERS if n_keys else 1) * each_winner
    else:
        count = 1 + n_keys * (3 if size else 6) + 2 * TUNING_SEEDS * bool(n_keys) + study.max_seeds
    second = study.second_budget(size) if variant.name == BASELINE else None
    return [1] * count + ([second] * study.n_seeds if second else [])


def run_flops(study: Study, size: int, budget: float = 1) -> float:
    """Every variant is taken to cost what the baseline does."""
    one = study.sizes[size]
    return (one.flops_per_token or 6 * one.n_params) * one.tokens * budget


def share_done(study: Study, plan: Plan, losses: Losses) -> float:
    """Estimate the share of the time that has passed. It depends on both the number of runs and their FLOPs."""
    done = [run_flops(study, run.size, run.budget) for run in plan.runs if run in losses]
    left = [run_flops(study, run.size, run.budget) for run in plan.runs if run not in losses]
    for size in range(plan.size, len(study.sizes)):
        for name, variant in study.variants.items():
            if name not in plan.stopped and (name, size) not in plan.winners:
                planned = sum((run.variant, run.size) == (name, size) for run in plan.runs)
                left += [run_flops(study, size, one) for one in run_budgets(study, variant, size, False)[planned:]]
    return (len(done) / len(done + left) + sum(done) / sum(done + left)) / 2 if done else 0.0


def _all_budgets(study: Study, size: int, worst_case: bool) -> list[float]:
    return [one for variant in study.variants.values() for one in run_budgets(study, variant, size, worst_case)]


def introduction(study: Study, losses: Losses) -> str:
    sizes = range(len(study.sizes))
    usual, most = (sum(len(_all_budgets(study, size, worst)) for size in sizes) for worst in (False, True))
    done = f", of which {len(losses)} are done" if losses else ""
    return f"The study in {study.folder} takes about {usual} runs and at most {most}{done}."


def size_rows(study: Study, losses: Losses) -> list[dict[str, Any]]:
    """Return the plan with its cost, one row for each size. The hours are None for a size that doesn't fit."""
    rows, baseline = list[dict[str, Any]](), study.baseline
    for index, size in enumerate(study.sizes):
        cfg = study.settings(Run(BASELINE, index, baseline.start, study.tuning_seeds[0]))
        row: dict[str, Any] = {"size": index + 1, "d_model": cfg.d_model, "n_layers": cfg.n_layers}
        row |= {"n_params": size.n_params, "tokens": size.tokens, "epochs": size.epochs}
        row["runs_done"] = sum(run.size == index for run in losses)
        row_flops = run_flops(study, index) / size.tokens * cfg.seq_len
        if rows and rows[-1]["device"].startswith("cpu") and row_flops > CPU_TRIAL_FLOPS:
            earlier, growth = rows[-1]["run_seconds"], run_flops(study, index) / run_flops(study, index - 1)
            row |= {"device": rows[-1]["device"], "run_seconds": earlier and earlier * growth}
        else:
            row |= baseline.call(_time_run, cfg, row_flops)
        for name, worst_case in (("usual", False), ("max", True)):
            budgets = _all_budgets(study, index, worst_case)
            row |= {f"{name}_runs": len(budgets), f"{name}_flops": run_flops(study, index, sum(budgets))}
            row[f"{name}_hours"] = row["run_seconds"] and row["run_seconds"] * sum(budgets) / 3600
            row[f"{name}_bytes"] = len(budgets) * (size.n_stored * _bytes_per_weight(cfg) + LOG_BYTES)
        rows.append(row)
    return rows


def _bytes_per_weight(cfg: Settings) -> int:
    """An optimizer is taken to have two moments."""
    every = cfg.save_every_steps if cfg.save_intermediate_checkpoints else None
    n_checkpoints = (
        1 + cfg.save_optim + (min(int(1 / every), cfg.keep_checkpoints or 1000) if every and every < 1 else 0)
    )
    return 4 * (1 + bool(cfg.ema_decay) + 2 * cfg.save_optim) * n_checkpoints


def _time_run(given: Settings, row_flops: float) -> dict[str, Any]:
    """Time a few real updates on this machine's device."""
    with collect_notices():
        data, world = TextData(given), pytorch_setup(given)
        cfg = resolve(given, data.facts.vocab_size, data.facts.n_rows, world_size=1).replace(callbacks=None)
        record = Record.new(given, cfg, data.facts)
        if world.device.type == "cpu":
            rows = min(max(int(CPU_TRIAL_FLOPS / row_flops), 1), cfg.micro_batch_size)
            cfg = cfg.replace(micro_batch_size=rows, torch_compile=False)  # Compiling would take minutes.
        elif given.micro_batch_size == "auto":
            cfg = cfg.replace(micro_batch_size=largest_micro_batch(record, data.datasets, world) or 1)
        found = measure(record.replace(settings=cfg), data.datasets, world, usable_memory(cfg, world))
    if not found:
        return {"device": world.device_name, "run_seconds": None}
    updates = cfg.tokens_in(0, cfg.steps_budget) / (cfg.batch_size * cfg.seq_len)
    # Without an interval of the config's, about half of the runs are validated for the curves.
    validations = math.ceil(cfg.steps_budget / cfg.eval_every_steps) if cfg.eval_every_steps else 0.5 / CURVE_EVERY
    valid_batches = data.datasets.n_valid_targets(cfg) / (cfg.micro_batch_size * cfg.seq_len)
    seconds = updates * found.step_seconds + validations * valid_batches * found.validation_seconds
    return {"device": world.device_name, "run_seconds": START_SECONDS + seconds}


def describe_plan(study: Study, rows: list[dict[str, Any]]) -> str:
    variants = [["variant", "tuning starts from"]]
    for name, variant in study.variants.items():
        variants.append([name, describe_values(variant.values(variant.start)) or "(nothing to tune)"])
    sizes = [["size", "d_model", "n_layers", "parameters", "tokens", "epochs", "second budget", "runs done"]]
    for index, row in enumerate(rows):
        shape = [str(row[name]) if not study.data.hf_config else "-" for name in ("size", "d_model", "n_layers")]
        counts, second = [f"{row[name]:,}" for name in ("n_params", "tokens")], study.second_budget(index)
        sizes.append(
            [*shape, *counts, f"{row['epochs']:.2g}", f"{second}x" if second else "none", str(row["runs_done"])]
        )

    totals = [["", "runs", "FLOPs", "hours", "disk"]]
    for name, heading in (("usual", "usually"), ("max", "at most")):
        runs, flops, n_bytes = (sum(row[f"{name}_{part}"] for row in rows) for part in ("runs", "flops", "bytes"))
        hours = [row[f"{name}_hours"] for row in rows]
        time = "does not fit" if None in hours else f"{float(f'{sum(hours):.2g}'):,g}"
        disk = f"{n_bytes / 1e9:,.1f} GB" if n_bytes >= 1e9 else f"{n_bytes / 1e6:.0f} MB"
        totals.append([heading, str(runs), f"{flops:.1e}", time, disk])
    seeds = f"{study.n_seeds}" + (f" to {study.max_seeds}" if study.max_seeds > study.n_seeds else "")
    lines = [
        f"The hours are for one run at a time on {rows[0]['device']}, if every variant is as fast as the baseline.",
        f"At each size, every variant is tuned and then confirmed on {seeds} fresh seed(s). {study.metric} is judged.",
        "The baseline's second budget shows what a gap is worth. A size that repeats its data gets none.",
        f"The folder is {study.folder}",
    ]
    return "\n\n".join([table(variants), table(sizes), table(totals), "\n".join(lines)])
