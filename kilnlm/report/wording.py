"""Comparisons in words: one sentence for each idea, and a statement of the method that a paper can quote."""

import math

from kilnlm.report.comparisons import Cell, Comparison

TRENDS = {
    "holds": "the saving holds as the model grows",
    "shrinks": "the saving shrinks as the model grows",
    "grows": "the saving grows with the model",
    "unknown": "its trend with size is unknown",
}
METHOD = (
    "Each variant is shown at its best setting for each size and budget. Where that setting has further seeds that "
    "tuning never saw, only those are reported. The gap is the variant's mean final loss minus the baseline's. Its 95% "
    "interval is Student's t interval, paired where seeds are shared and Welch's otherwise, with Bonferroni's "
    "correction for the number of variants. Each end is then moved out by what finer tuning could still gain for the "
    "side that it favors (a quarter of the mean rise in loss to the neighbors on the grid, and more at an edge or "
    "after a close choice), and by the expected luck of a setting that was chosen on the reported seeds. A variant is "
    "better or worse only if this interval excludes zero. The saving is the baseline's cost over the variant's for "
    "the same loss, read from finished runs of other budgets D along the curve a D^-b + c. The trend is the slope of "
    "the saving's logarithm against that of the number of parameters."
)


def sentences(comparisons: list[Comparison], trends: dict[str, str]) -> list[str]:
    """For each idea, the result at the largest size and budget that it reached."""
    return [
        _sentence([one for one in comparisons if one.variant == variant], trend) for variant, trend in trends.items()
    ]


def _sentence(own: list[Comparison], trend: str) -> str:
    if all(one.measured and one.measured.paired and one.gap == 0 and not one.measured.error for one in own):
        return f"{own[0].variant} is identical to the baseline: every seed gives the same loss."
    last = max(own, key=lambda one: (one.baseline.size, one.baseline.budget))
    clauses = [_verdict(last)]
    if len(own) > 1:
        clauses[0] = f"At {size_of(last.baseline)}, {clauses[0]}"
    loser = last.baseline if (last.gap or 0) < 0 else last.idea
    if loser.best and loser.best.edges and last.gap_low is not None:
        clauses.append(f"the best {loser.best.edges[0]} of {loser.variant} is at the edge of its grid")
    others = [one.verdict for one in own if one is not last]
    for verdict in ("better", "worse"):
        if verdict in others and verdict != last.verdict:
            clauses.append(f"it is {verdict} in {others.count(verdict)} of the {len(own)} comparisons")
    has_several_sizes = len({one.baseline.size for one in own}) > 1
    if has_several_sizes and (trend in ("shrinks", "grows") or any(one.verdict != "undecided" for one in own)):
        clauses.append(TRENDS[trend])
    return "; ".join(clauses) + "."


def _verdict(one: Comparison) -> str:
    name, gap, low, high = one.variant, one.gap, one.gap_low, one.gap_high
    if gap is None:
        if one.verdict == "worse":
            return f"{name} is worse: all its runs diverged"
        whose = "the baseline's" if one.idea.best else "its"
        return f"{name} is undecided: each of {whose} settings diverged on some seed"
    if low is None or high is None:
        gap_alone = f"its gap is {gap:+.4f}{_saving(one, ', as if it needed')}"
        return f"{name} is undecided, since one seed gives no interval: {gap_alone}"
    form = f".{decimals(high - low)}f"
    if one.verdict == "undecided":
        return f"{name} is undecided, with a gap of {gap_text(gap, low, high, form)}: {_remedy(one)}"
    near, far = sorted([abs(low), abs(high)])
    return f"{name} is {one.verdict} by {abs(gap):{form}} ({near:{form}} to {far:{form}}){_saving(one, ' and needs')}"


def _saving(one: Comparison, lead: str) -> str:
    saving, direction = one.savings.get("tokens"), "fewer"
    if saving is None:
        return ""
    if saving.log < 0:
        saving, direction = saving.inverse(), "more"
    ratio, low, high = saving.ratios()
    text = saving_text(ratio, low, high, f"x {direction} tokens")
    return f"{lead} {text}" if text else ""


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
