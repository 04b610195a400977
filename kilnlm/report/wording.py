"""Comparisons in words: one sentence for each idea, and a statement of the method that a paper can quote."""

import math
import statistics

from kilnlm.report.comparisons import Cell, Comparison
from kilnlm.report.listing import Listing
from kilnlm.report.table import sign_of
from kilnlm.settings import spell

SIMILAR_COST = 1.05  # A saving in FLOPs is stated too if it differs from that in tokens by more than this.
# For an idea that is ahead of the baseline, and for one that is behind.
TRENDS = {
    "holds": ("the saving holds as the model grows", "it stays as far behind as the model grows"),
    "shrinks": ("the saving shrinks as the model grows", "it falls further behind as the model grows"),
    "grows": ("the saving grows with the model", "it catches up as the model grows"),
    "unknown": ("its trend with size is unknown",) * 2,
}
METHOD = (
    "Each variant is shown at its best setting for each size and budget. Where that setting has further seeds that "
    "tuning never saw, only those are reported. The gap is the variant's mean final loss minus the baseline's. Its 95% "
    "interval is Student's t interval, paired where seeds are shared and Welch's otherwise, with Bonferroni's "
    "correction for the number of variants. A study that adds seeds until it can tell divides the 5% among its looks. "
    "Each end is then moved out by what finer tuning could still gain for the "
    "side that it favors (a quarter of the mean rise in loss to the neighbors on the grid, and more at an edge or "
    "after a close choice), and by the expected luck of a setting that was chosen on the reported seeds. A variant is "
    "better or worse only if this interval excludes zero. The saving is the baseline's cost over the variant's for "
    "the same loss, read from finished runs of other budgets D along the curve a D^-b + c. The trend is the slope of "
    "the saving's logarithm against that of the number of parameters."
)


def sentences(comparisons: list[Comparison], trends: dict[str, str], metric: str, study: Listing) -> list[str]:
    """One for each idea, over all sizes, with the figures of the largest size and budget that it reached."""
    found = []
    for variant in dict.fromkeys([*trends, *study.stopped, *study.failures]):
        own = [one for one in comparisons if one.variant == variant]
        clauses = _clauses(own, trends[variant], metric) if own else []
        reason = ": ".join(filter(None, [study.stopped.get(variant), study.failures.get(variant, "").split("\n")[0]]))
        if reason:
            clauses.append(f"{'it' if own else variant} was stopped, because {reason.rstrip('.')}")
        found.append("; ".join(clauses) + ".")
    return found


def _clauses(own: list[Comparison], trend: str, metric: str) -> list[str]:
    name, last = own[0].variant, max(own, key=lambda one: (one.baseline.size, one.baseline.budget))
    if all(one.is_identical for one in own):
        return [f"{name} is identical to the baseline: every seed gives the same loss"]
    metric = last.judged_set if metric == "valid/loss" and last.judged_set else metric
    verdict = _verdict(last, "" if metric in ("loss", "valid/loss") else f" in {metric}")
    clauses = [f"{name} {verdict}"]
    if len(own) > 1:
        clauses = [f"{name} is {_over_all_sizes(own)}", f"at {size_of(last.idea)} it {verdict}"]
    if last.verdict != "worse" and (behind := _scores_behind(last)):
        clauses.append(f"it is behind in {' and '.join(behind)}")
    if differs(last.idea.trial.n_params, last.baseline.trial.n_params):
        counts = (short_count(side.trial.n_params or 0) for side in (last.idea, last.baseline))
        clauses.append("it has {} parameters to the baseline's {}".format(*counts))
    ours, theirs = last.idea.trial.scored_with, last.baseline.trial.scored_with
    if named := [key for key in ours if ours[key] != theirs[key]]:
        pairs = (key if key == "tokenizer" else f"{key} ({spell(ours[key])} and {spell(theirs[key])})" for key in named)
        clauses.append(f"both are scored on the same text, each with its own {' and '.join(pairs)}")
    loser = last.baseline if (last.gap or 0) < 0 else last.idea
    if loser.best and loser.best.edges and last.gap_low is not None:
        clauses.append(f"the best {loser.best.edges[0]} of {loser.variant} is at the edge of its grid")
    has_several_sizes = len({one.baseline.size for one in own}) > 1
    if has_several_sizes and (trend in ("shrinks", "grows") or any(one.verdict != "undecided" for one in own)):
        clauses.append(TRENDS[trend][(last.gap or 0) > 0])
    return clauses


def _scores_behind(one: Comparison) -> list[str]:
    """The other scores whose whole interval favors the baseline."""
    return [
        name
        for name, (_, low, high) in one.other_scores.items()
        if low is not None and min(sign_of(name) * low, sign_of(name) * high) > 0
    ]


def _over_all_sizes(own: list[Comparison]) -> str:
    by_verdict = {verdict: [one for one in own if one.verdict == verdict] for verdict in (one.verdict for one in own)}
    are_sizes = len({one.baseline.size for one in own}) == len(own)
    if len(by_verdict) == 1:
        count = "both" if len(own) == 2 else f"all {len(own)}"
        return f"{own[0].verdict} at {count} sizes" if are_sizes else f"{own[0].verdict} in {count} comparisons"
    if not are_sizes:
        return " and ".join(f"{verdict} in {len(some)}" for verdict, some in by_verdict.items()) + " comparisons"
    sizes = {verdict: ", ".join(short_count(one.idea.size) for one in some) for verdict, some in by_verdict.items()}
    return " and ".join(f"{verdict} at {counts}" for verdict, counts in sizes.items()) + " parameters"


def _verdict(one: Comparison, metric: str) -> str:
    gap, low, high = one.gap_in_metric
    if gap is None:
        if one.verdict == "worse":
            return "is worse: all its runs diverged"
        whose = "the baseline's" if one.idea.best else "its"
        return f"is undecided: each of {whose} settings diverged on some seed"
    if low is None:
        gap_alone = f"its gap{metric} is {gap:+.4f}{_savings(one, ', as if it needed')}"
        return f"is undecided, since one seed gives no interval: {gap_alone}"
    form = f".{decimals(high - low)}f"
    if one.verdict == "undecided":
        return f"is undecided, with a gap{metric} of {gap_text(gap, low, high, form)}: {_remedy(one)}"
    near, far = sorted([abs(low), abs(high)])
    return f"is {one.verdict}{metric} by {abs(gap):{form}} ({near:{form}} to {far:{form}}){_savings(one, ' and needs')}"


def _savings(one: Comparison, lead: str) -> str:
    texts = []
    for cost, unit in {"tokens": "tokens", "flops": "FLOPs"}.items():
        if (saving := one.savings.get(cost)) and (cost == "tokens" or has_own_flops(one)):
            direction = "more" if saving.log < 0 else "fewer"
            ratio, low, high = (saving.inverse() if saving.log < 0 else saving).ratios()
            texts.append(saving_text(ratio, low, high, f"x {direction} {unit}"))
    return f"{lead} {' and '.join(filter(None, texts))}" if any(texts) else ""


def has_own_flops(one: Comparison) -> bool:
    """Whether a token costs the idea other FLOPs than it costs the baseline."""
    costs = (side.trial.costs.get("flops", {}).values() for side in (one.idea, one.baseline))
    return differs(*(statistics.fmean(flops) if flops else None for flops in costs))


def differs(one: float | None, other: float | None) -> bool:
    return bool(one and other and max(one / other, other / one) > SIMILAR_COST)


def _remedy(one: Comparison) -> str:
    if one.seeds_needed is None:
        if len(one.idea.trials) > 1 or len(one.baseline.trials) > 1:
            return "finer tuning could close that gap, so more seeds would not tell"
        return "no number of seeds would tell"
    if one.seeds_needed > 1000:
        return "it would take over 1,000 seeds to tell"
    return f"about {one.seeds_needed} seeds would tell"


def gap_text(gap: float, low: float | None, high: float | None, form: str) -> str:
    return f"{gap:+{form}}" if low is None else f"{gap:+{form}} ({low:+{form}} to {high:+{form}})"


def saving_text(ratio: float | None, low: float | None, high: float | None, unit: str = "x") -> str:
    """A ratio with what is known of its interval, or only a bound if the ratio itself is out of reach."""
    if ratio is None:
        return f"at least {low:.2f}{unit}" if low else ""
    if low and high:
        return f"{ratio:.2f}{unit} ({low:.2f} to {high:.2f})"
    if low or high:
        return f"{ratio:.2f}{unit} ({'at least' if low else 'at most'} {low or high:.2f})"
    is_the_baseline = ratio == 1
    return f"{ratio:.2f}{unit}" if is_the_baseline else f"{ratio:.2f}{unit} (no interval)"


def size_of(cell: Cell) -> str:
    counts = {"parameters": cell.trial.n_params, "tokens": cell.trial.tokens}
    return " and ".join(f"{short_count(count)} {name}" for name, count in counts.items() if count) or cell.shape


def short_count(count: float) -> str:
    """134217728 as 134M."""
    count = float(f"{count:.3g}")
    for unit, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if unit <= count < 1000 * unit:
            return f"{count / unit:g}{letter}"
    return f"{count:g}"


def decimals(width: float) -> int:
    """Enough decimals to show two digits of an interval's width."""
    return min(max(1 - math.floor(math.log10(width)), 3), 6) if width > 0 else 3
