"""What `compare` says about a study: its plan and cost, its progress, and its results."""

import math
from typing import Any

from kilnlm.compare.ladder import scaled_model
from kilnlm.compare.plan import SECOND_BUDGET, Losses, Plan, run_budgets
from kilnlm.compare.study import BASELINE, Run, Study
from kilnlm.messages import table
from kilnlm.settings import describe_values


def run_flops(study: Study, size: int, budget: int = 1) -> int:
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
                budgets = run_budgets(study, variant, size, worst_case=False)[planned:]
                left += [run_flops(study, size, budget) for budget in budgets]
    return (len(done) / len(done + left) + sum(done) / sum(done + left)) / 2 if done else 0.0


def size_rows(study: Study, losses: Losses) -> list[dict[str, Any]]:
    """Return the plan with its cost, one row for each size."""
    rows, cfg = [], study.baseline.cfg
    for index, size in enumerate(study.sizes):
        model = cfg.replace(**scaled_model(cfg, size.width_factor, size.depth_factor))
        row = {"size": index + 1, "d_model": model.d_model, "n_layers": model.n_layers}
        row |= {"n_params": size.n_params, "tokens": size.tokens, "runs_done": sum(run.size == index for run in losses)}
        for name, worst_case in (("usual", False), ("max", True)):
            budgets = [
                one for variant in study.variants.values() for one in run_budgets(study, variant, index, worst_case)
            ]
            row |= {f"{name}_runs": len(budgets), f"{name}_flops": run_flops(study, index, sum(budgets))}
        rows.append(row)
    return rows


def describe_plan(study: Study, losses: Losses) -> str:
    seeds = study.confirmation_seeds
    variants = [["variant", "tuning starts from"]]
    variants += [
        [name, describe_values(one.values(one.start)) or "(nothing to tune)"] for name, one in study.variants.items()
    ]
    rows, cfg = size_rows(study, losses), study.baseline.cfg
    sizes = [["size", "d_model", "n_layers", "parameters", "tokens", "epochs", "runs done", "usually", "at most"]]
    for row in rows:
        shape = [str(row[name]) if not study.data.hf_config else "-" for name in ("d_model", "n_layers")]
        epochs = f"{row['tokens'] / (study.data.n_rows * cfg.seq_len):.2g}"
        counts = [str(row[name]) for name in ("runs_done", "usual_runs", "max_runs")]
        sizes.append([str(row["size"]), *shape, f"{row['n_params']:,}", f"{row['tokens']:,}", epochs, *counts])

    def total(name: str) -> str:
        runs, flops = (sum(row[f"{name}_{part}"] for row in rows) for part in ("runs", "flops"))
        largest_runs = flops / run_flops(study, len(rows) - 1)
        return f"{runs} runs and {flops:.1e} FLOPs, as much as {largest_runs:.0f} runs of size {len(rows)}"

    fresh = f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}"
    method = (
        f"At each size, every variant is tuned on seed {study.tuning_seed} and confirmed on {fresh}.\n"
        f"The baseline also trains on {SECOND_BUDGET}x the tokens, to show what a gap in loss is worth."
    )
    cost = table([["usually", total("usual")], ["at most", total("max")], ["folder", str(study.folder)]])
    return "\n\n".join([table(variants), table(sizes), method, cost])


def introduction(study: Study, losses: Losses) -> str:
    rows = size_rows(study, losses)
    usual, most = (sum(row[name] for row in rows) for name in ("usual_runs", "max_runs"))
    done = f", of which {len(losses)} are done" if losses else ""
    return f"The study in {study.folder} takes about {usual} runs and at most {most}{done}."


def describe_run(study: Study, run: Run, loss: float) -> str:
    purpose = "tune" if run.seed == study.tuning_seed else "confirm"
    if run.budget > 1:
        purpose = f"{run.budget}x tokens"
    variant = study.variants[run.variant]
    settings = describe_values(variant.values(run.point) | {"seed": run.seed})
    name = run.variant.ljust(max(map(len, study.variants)))
    return f"size {run.size + 1}/{len(study.sizes)}  {name}  {purpose:<9}  {_loss(loss):<8}  {settings}"


def best_so_far(study: Study, losses: Losses) -> str:
    """Give each variant's best loss on the tuning seed, at the largest size that has any."""
    parts, size = [], max((run.size for run in losses), default=0)
    for name, variant in study.variants.items():
        tuned = [run for run in losses if (run.variant, run.size, run.seed) == (name, size, study.tuning_seed)]
        if tuned:
            best = min(tuned, key=losses.__getitem__)
            parts.append(f"{name} {_loss(losses[best])} ({describe_values(variant.values(best.point)) or 'untuned'})")
    return f"{len(losses)} runs, best at size {size + 1}/{len(study.sizes)}: {', '.join(parts) or 'none yet'}"


def describe_results(study: Study, plan: Plan, comparisons: list[dict[str, Any]]) -> str:
    """Return a table of each variant's confirmed loss at each size. `comparisons` are those of the report's JSON."""
    rows = [["size", "parameters", "variant", "tuned to", "loss", "gap (95% interval)", "token saving", "verdict"]]
    for (name, size), point in plan.winners.items():
        heading = [str(size + 1), f"{study.sizes[size].n_params:,}"] if name == BASELINE else ["", ""]
        row = [
            *heading,
            name,
            describe_values(study.variants[name].values(point)) or "-",
            _loss(plan.losses[name, size]),
        ]
        own = [one for one in comparisons if one["variant"] == name]
        if own:
            one = min(own, key=lambda one: abs(math.log(one["tokens"] / study.sizes[size].tokens)))
            rows.append([*row, _interval(one, "gap", "{:+.3f}"), _interval(one, "saving", "{:.2f}x"), one["verdict"]])
        else:
            rows.append([*row, "", "", ""])
    return table(rows)


def _interval(comparison: dict[str, Any], name: str, template: str) -> str:
    value, low, high = (comparison[name + end] for end in ("", "_low", "_high"))
    if value is None:
        return "-"
    if low is None and high is None:
        return f"{template.format(value)} (no interval)"
    if low is None or high is None:
        bound = f"at most {template.format(high)}" if low is None else f"at least {template.format(low)}"
        return f"{template.format(value)} ({bound})"
    return f"{template.format(value)} ({template.format(low)} to {template.format(high)})"


def _loss(loss: float) -> str:
    return f"{loss:.4f}" if math.isfinite(loss) else "diverged"
