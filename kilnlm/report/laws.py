"""Laws in both parameters N and tokens D: of the loss, of IsoFLOP minima, and of the best rate and batch.

Compute is 6 N D. Each law is fitted again without its largest runs, to show how well it would have predicted them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kilnlm.messages import UserError, import_extra

HUBER, RESAMPLES, HELD_OUT = 1e-3, 200, 0.2
MIN_RUNS, SAME_BUDGET = 7, 1.15
NAMES = ("E", "A", "B", "alpha", "beta")
Row = dict[str, float]  # n_params, tokens and loss, and perhaps lr and batch
Law = dict[str, Any]


@dataclass
class Laws:
    label: str = ""
    found: dict[str, Law] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)
    points: list[Row] = field(default_factory=list)  # the best at each size and length


def fit_laws(rows: list[Row], budgets: Sequence[float] = (), label: str = "") -> Laws:
    tuned = [key for key in ("lr", "batch") if len({row.get(key) for row in rows}) > 1]
    pairs = defaultdict(list)
    for row in rows:
        pairs[row["n_params"], row["tokens"]].append(row)
    laws = Laws(label, points=[min(same, key=lambda row: row["loss"]) for same in pairs.values()] if tuned else rows)
    fits: dict[str, Callable[[], Law]] = {
        "loss": lambda: loss_law(laws.points, budgets),
        "isoflop": lambda: isoflop_law(laws.points),
    }
    for name in (*fits, *tuned):
        try:
            laws.found[name] = fits[name]() if name in fits else best_setting_law(pairs.values(), name)
        except UserError as error:
            laws.refusals.append(f"no {name} law{f' for {label}' * bool(label)}: {error}")
    return laws


def predicted_loss(law: Law, n: Any, d: Any) -> Any:
    return law["E"] + law["A"] / n ** law["alpha"] + law["B"] / d ** law["beta"]


def optimal_size(law: Law, flops: float) -> float:
    alpha, beta = law["alpha"], law["beta"]
    return (alpha * law["A"] / (beta * law["B"]) * (flops / 6) ** beta) ** (1 / (alpha + beta))


def loss_law(rows: list[Row], budgets: Sequence[float] = (), resamples: int = RESAMPLES) -> Law:
    """E + A / N^alpha + B / D^beta, by a Huber loss on its logarithm. Intervals are 95% of fits to resampled runs."""
    n, d, loss = _columns(rows, "n_params", "tokens", "loss")
    law, rng = _fit_loss(n, d, loss), np.random.default_rng(0)
    samples = [_descend(n[i], d[i], loss[i], law)[1] for i in rng.integers(len(n), size=(resamples, len(n)))]
    intervals = {name: _interval(sample[name] for sample in samples) for name in NAMES}
    for name, more in (("alpha", "sizes"), ("beta", "budgets")):
        if intervals[name][1] - intervals[name][0] > 1:
            low, high = intervals[name]
            raise UserError(f"{name} could be anything from {low:.2g} to {high:.2g}: add {more}, further apart")
    optima: list[Law] = []
    for flops in budgets or [10 * float((6 * n * d).max())]:
        size = optimal_size(law, flops)
        optima.append({"flops": flops, "n_params": size, "tokens": flops / 6 / size})
        optima[-1] |= {"loss": predicted_loss(law, size, flops / 6 / size)}
        optima[-1] |= {"n_params_interval": _interval(optimal_size(sample, flops) for sample in samples)}
    held_out = _held_out(n * d, loss, lambda kept: predicted_loss(_fit_loss(n[kept], d[kept], loss[kept]), n, d))
    return law | {"intervals": intervals, "optimal": optima, "runs": len(n), "held_out": held_out}


def _fit_loss(n: np.ndarray, d: np.ndarray, loss: np.ndarray) -> Law:
    _require_spread(n, d, distinct=3, pairs=MIN_RUNS)
    middle, starts = float(np.median(loss)), []
    for share, alpha, beta in itertools.product((0.4, 0.8), (0.2, 0.6), (0.2, 0.6)):
        term = (1 - share) * middle / 2
        a, b = term * np.median(n) ** alpha, term * np.median(d) ** beta
        starts.append(dict(zip(NAMES, (share * middle, a, b, alpha, beta), strict=True)))
    law = min((_descend(n, d, loss, start) for start in starts), key=lambda pair: pair[0])[1]
    for x, factor, power, name in ((n, "A", "alpha", "parameters"), (d, "B", "beta", "tokens")):
        if np.ptp(law[factor] / x ** law[power]) < 1e-3 * middle:
            raise UserError(f"the loss doesn't fall with {name} here: add runs in which they are scarce")
    return law


def _descend(n: np.ndarray, d: np.ndarray, loss: np.ndarray, start: Law) -> tuple[float, Law]:
    """The unknowns are the logarithms of the three terms at the middle of the runs, and the two exponents."""
    optimize = import_extra("scipy.optimize", "fitting a scaling law", extra="report")
    centre_n, centre_d = np.log(n).mean(), np.log(d).mean()
    x, y = np.log(n) - centre_n, np.log(d) - centre_d

    def terms(p: np.ndarray) -> np.ndarray:
        return np.exp([np.full_like(x, p[0]), p[1] - p[3] * x, p[2] - p[4] * y])

    def slopes(p: np.ndarray) -> np.ndarray:
        shares = (parts := terms(p)) / parts.sum(0)
        return np.stack([*shares, -x * shares[1], -y * shares[2]], axis=1)

    e, a, b = np.log([start[name] for name in NAMES[:3]])
    limits = np.array([[-20, -20, -20, 0.005, 0.005], [20, 20, 20, 3, 3]])
    first = np.clip(
        [e, a - start["alpha"] * centre_n, b - start["beta"] * centre_d, start["alpha"], start["beta"]], *limits
    )
    residuals = lambda p: np.log(terms(p).sum(0) / loss)  # noqa: E731
    # Least squares first: far from its optimum a Huber loss this narrow has no curvature to go by.
    first = optimize.least_squares(residuals, first, slopes, limits, loss="soft_l1", f_scale=10 * HUBER, max_nfev=50).x
    found = optimize.least_squares(residuals, first, slopes, limits, loss="huber", f_scale=HUBER, max_nfev=300)
    e, a, b, alpha, beta = found.x.tolist()
    values = math.exp(e), math.exp(a + alpha * centre_n), math.exp(b + beta * centre_d), alpha, beta
    return found.cost, dict(zip(NAMES, values, strict=True))


def _same_budgets(rows: list[Row]) -> list[list[Row]]:
    """The fullest windows go first, so that a stray run just below a budget doesn't cut it in two."""
    flops, taken = np.array(list(map(_flops, rows))), np.zeros(len(rows), bool)
    ends, starts = flops.searchsorted(SAME_BUDGET * flops, "right"), []
    for start in (np.arange(len(rows)) - ends).argsort(kind="stable"):
        if not taken[start] and not taken[ends[start] - 1]:
            taken[start : ends[start]] = True
            starts.append(start)
    return [rows[start : ends[start]] for start in sorted(starts)]


def isoflop_law(rows: list[Row]) -> Law:
    """At each budget, the lowest point of a parabola in log N; through those, N = c C^exponent."""
    budgets = _same_budgets(sorted(rows, key=_flops))
    # A few runs that share a budget by chance are no curve beside those that were meant as one.
    sizes = [len({row["n_params"] for row in same}) for same in budgets]
    minima: list[Law] = []
    for same in (same for same, count in zip(budgets, sizes, strict=True) if count >= max(3, max(sizes) / 2)):
        n, loss = _columns(same, "n_params", "loss")
        curve = np.polyfit(np.log(n), loss, 2)
        if curve[0] > 0 and math.log(n.min()) < (low := -curve[1] / 2 / curve[0]) < math.log(n.max()):
            minima.append({"flops": float(np.median(list(map(_flops, same)))), "n_params": math.exp(low)})
            minima[-1] |= {"loss": float(np.polyval(curve, low)), "parabola": curve.tolist(), "runs": same}
    if len(minima) < 2:
        raise UserError(
            f"it takes 2 budgets of 6 N D, each with 3 sizes on both sides of its best; there are {len(minima)}"
        )
    flops, n = _columns(minima, "flops", "n_params")

    def line(kept: Any) -> np.ndarray:
        if len(flops[kept]) < 2:
            raise UserError("one budget gives no line")
        return np.polyfit(np.log(flops[kept]), np.log(n[kept]), 1)

    exponent, offset = line(slice(None)).tolist()
    held_out = _held_out(flops, n, lambda kept: np.exp(np.polyval(line(kept), np.log(flops))))
    return {"c": math.exp(offset), "exponent": exponent, "minima": minima, "held_out": held_out}


def best_setting_law(pairs: Iterable[list[Row]], key: str) -> Law:
    """c N^n D^d by least squares in logarithms, through each pair's best run unless that is at its grid's edge."""
    bests = [(min(same, key=lambda row: row["loss"]), [row[key] for row in same]) for same in pairs]
    inside = [best for best, tried in bests if min(tried) < best[key] < max(tried)]
    n, d, value = _columns(inside, "n_params", "tokens", key)
    design = np.stack([np.ones_like(n), np.log(n), np.log(d)], axis=1)

    def powers(kept: Any) -> np.ndarray:
        _require_spread(n[kept], d[kept], distinct=2, pairs=4)
        return import_extra("scipy.linalg", "fitting a scaling law", "report").lstsq(design[kept], np.log(value[kept]))[
            0
        ]

    try:
        found = powers(slice(None))
    except UserError as error:
        edge = f", not counting {len(bests) - len(inside)} whose best {key} is at the grid's edge"
        raise UserError(f"{error}{edge * (len(inside) < len(bests))}") from None
    variance = np.square(design @ found - np.log(value)).sum() / (len(n) - 3)
    t = import_extra("scipy.stats", "fitting a scaling law", "report").t.ppf(0.975, len(n) - 3)
    halves = t * np.sqrt(variance * np.linalg.inv(design.T @ design).diagonal())
    exponents = {"n_exponent": 1, "d_exponent": 2}
    return {
        "c": math.exp(found[0]),
        **{name: float(found[i]) for name, i in exponents.items()},
        "intervals": {name: [found[i] - halves[i], found[i] + halves[i]] for name, i in exponents.items()},
        "best_runs": inside,
        "at_the_edge": len(bests) - len(inside),
        "held_out": _held_out(n * d, value, lambda kept: np.exp(design @ powers(kept))),
    }


def describe_laws(laws: Laws) -> list[str]:
    lines = []
    for name, law in laws.found.items():
        spans = ", ".join(f"{key} {low:.3g} to {high:.3g}" for key, (low, high) in law.get("intervals", {}).items())
        if name == "loss":
            formula = "{E:.4g} + {A:.4g} / N^{alpha:.3f} + {B:.4g} / D^{beta:.3f}, from {runs} runs".format(**law)
            lines += [f"loss = {formula}", f"  at 95%: {spans}"]
            form = "  for {flops:.3g} FLOPs: N = {n_params:.3g} ({:.3g} to {:.3g}), D = {tokens:.3g}, loss {loss:.4f}"
            lines += [form.format(*best["n_params_interval"], **best) for best in law["optimal"]]
        elif name == "isoflop":
            lines.append(
                f"IsoFLOP: the best N = {law['c']:.3g} C^{law['exponent']:.3f}, from {len(law['minima'])} budgets"
            )
        else:
            formula = "{c:.3g} N^{n_exponent:.3f} D^{d_exponent:.3f}".format(**law)
            edge = f", without {law['at_the_edge']} at the grid's edge" * bool(law["at_the_edge"])
            lines += [f"the best {name} = {formula}, from {len(law['best_runs'])} pairs{edge}", f"  at 95%: {spans}"]
        form = "  fitted without the largest {left_out}, it misses them by {mean_error:.1%} (worst {worst_error:.1%})"
        lines.append(form.format(**law["held_out"]) if law["held_out"] else "  too few runs to try it on the largest")
    return [f"laws for {laws.label}:", *lines] if lines and laws.label else lines


def _held_out(size: np.ndarray, measured: np.ndarray, predict: Callable[[np.ndarray], np.ndarray]) -> Law | None:
    kept = size < np.sort(size)[-max(int(HELD_OUT * len(size)), 1)]
    try:
        errors = np.abs(predict(kept) / measured - 1)[~kept]
    except UserError:
        return None
    return {"left_out": len(errors), "mean_error": float(errors.mean()), "worst_error": float(errors.max())}


def _require_spread(n: np.ndarray, d: np.ndarray, distinct: int, pairs: int) -> None:
    counts = len(set(n)), len(set(d)), len(set(zip(n, d, strict=True)))
    if counts[0] < distinct or counts[1] < distinct or counts[2] < pairs:
        raise UserError(
            f"it takes {distinct} sizes, {distinct} token budgets and {pairs} pairs of them; "
            "there are {}, {} and {}".format(*counts)
        )
    if np.corrcoef(np.log(n), np.log(d))[0, 1] ** 2 > 0.98:
        raise UserError("size and tokens move in step, so their parts can't be told apart: add a size's other budgets")


def _columns(rows: list[Any], *keys: str) -> list[np.ndarray]:
    return [np.array([row[key] for row in rows], float) for key in keys]


def _flops(row: Row) -> float:
    return 6 * row["n_params"] * row["tokens"]


def _interval(values: Iterable[float]) -> list[float]:
    return np.quantile(list(values), [0.025, 0.975]).tolist()
