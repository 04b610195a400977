"""Scaling laws: the loss in one variable, and laws in both parameters N and tokens D.

Those in both are of the loss, of the IsoFLOP minima, and of the best learning rate and batch size. Compute is 6 N D.
Each of them is fitted again without its largest runs, to show how well it would have predicted those.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy  # It loads each submodule on first use.

from kilnlm.messages import UserError

MIN_SIZES = 3  # for a law in one variable
MIN_RUNS = 7  # for the loss law in both variables
HUBER_DELTA = 1e-3
RESAMPLES = 200
HELD_OUT_SHARE = 0.2
SAME_BUDGET = 1.15  # Runs whose FLOPs are within this factor lie on one IsoFLOP curve.
NAMES = ("E", "A", "B", "alpha", "beta")
Row = dict[str, float]  # n_params, tokens and loss, and perhaps lr and batch
Law = dict[str, Any]  # as it appears in the report's JSON


@dataclass(frozen=True)
class Points:
    """Losses at several values of one variable, which `unit` names."""

    unit: str
    sizes: list[float]
    losses: list[float]
    variant: str = ""


@dataclass(frozen=True)
class PowerLaw:
    """loss = a N^b + c, and the points that it was fitted to."""

    points: Points
    a: float
    b: float
    c: float

    def loss(self, sizes: Any) -> Any:
        return self.a * sizes**self.b + self.c

    def predict(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The losses, and the half widths of 95% intervals for one new run, from the fit linearized at its optimum."""
        known, degrees = np.array(self.points.sizes), len(self.points.sizes) - 3
        if degrees == 0:
            return self.loss(sizes), None
        variance = np.square(self.loss(known) - self.points.losses).sum() / degrees
        leverage = np.square(self._jacobian(sizes) @ np.linalg.pinv(self._jacobian(known))).sum(axis=1)
        return self.loss(sizes), scipy.stats.t.ppf(0.975, degrees) * np.sqrt(variance * (1 + leverage))

    def _jacobian(self, sizes: np.ndarray) -> np.ndarray:
        term = self.a * sizes**self.b
        return np.stack([term, term * np.log(sizes / min(self.points.sizes)), np.ones_like(term)], axis=1)


@dataclass
class Laws:
    """One variant's laws in both variables, and why each of the others could not be fitted."""

    label: str = ""
    found: dict[str, Law] = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)
    points: list[Row] = field(default_factory=list)  # the best run at each size and budget


def fit_power_law(points: Points) -> PowerLaw:
    if len(set(points.sizes)) < MIN_SIZES:
        raise UserError(f"a fit needs at least {MIN_SIZES} different sizes")
    smallest, losses = min(points.sizes), np.array(points.losses)
    relative = np.array(points.sizes) / smallest

    def residuals(unknowns: np.ndarray) -> np.ndarray:
        a, b, c = unknowns
        return a * relative**b + c - losses

    with np.errstate(all="ignore"):
        a, b, c = scipy.optimize.least_squares(residuals, (np.ptp(losses), -0.5, losses.min()), max_nfev=2000).x
    if not (a > 0 and -10 < b < -0.01 and c > -losses.min()):
        raise UserError(f"the losses don't level off with {points.unit} as a N^b + c does, so there is no fit")
    return PowerLaw(points, a / smallest**b, b, c)


def fit_laws(rows: list[Row], budgets: Sequence[float] = (), label: str = "") -> Laws:
    """Every law in both variables that the rows determine. `budgets` are the FLOPs to give the best size for."""
    tuned = [key for key in ("lr", "batch") if len({row.get(key) for row in rows}) > 1]
    grids = defaultdict(list)
    for row in rows:
        grids[row["n_params"], row["tokens"]].append(row)
    laws = Laws(label, points=[_best(grid) for grid in grids.values()] if tuned else rows)
    for name in ("loss", "isoflop", *tuned):
        try:
            if name == "loss":
                laws.found[name] = loss_law(laws.points, budgets)
            elif name == "isoflop":
                laws.found[name] = isoflop_law(laws.points)
            else:
                laws.found[name] = best_setting_law(list(grids.values()), name)
        except UserError as error:
            whose = f" for {label}" if label else ""
            laws.refusals.append(f"no {name} law{whose}: {error}")
    return laws


def predicted_loss(law: Law, n: Any, d: Any) -> Any:
    return law["E"] + law["A"] / n ** law["alpha"] + law["B"] / d ** law["beta"]


def optimal_size(law: Law, flops: float) -> float:
    alpha, beta = law["alpha"], law["beta"]
    return (alpha * law["A"] / (beta * law["B"]) * (flops / 6) ** beta) ** (1 / (alpha + beta))


def loss_law(rows: list[Row], budgets: Sequence[float] = (), resamples: int = RESAMPLES) -> Law:
    """E + A / N^alpha + B / D^beta, by a Huber loss on its logarithm, with 95% bootstrap intervals."""
    n, d, loss = _columns(rows, "n_params", "tokens", "loss")
    law = _fit_loss(n, d, loss)
    resampled = np.random.default_rng(0).integers(len(n), size=(resamples, len(n)))
    samples = [_fit_loss_from(law, n[i], d[i], loss[i])[1] for i in resampled]
    intervals = {name: _interval(sample[name] for sample in samples) for name in NAMES}
    for name, remedy in (("alpha", "sizes"), ("beta", "budgets")):
        low, high = intervals[name]
        if high - low > 1:
            raise UserError(f"{name} could be anything from {low:.2g} to {high:.2g}: add {remedy}, further apart")
    optima = []
    for flops in budgets or [10 * float((6 * n * d).max())]:
        size = optimal_size(law, flops)
        tokens = flops / 6 / size
        optimum = {"flops": flops, "n_params": size, "tokens": tokens, "loss": predicted_loss(law, size, tokens)}
        optima.append(optimum | {"n_params_interval": _interval(optimal_size(sample, flops) for sample in samples)})
    held_out = _held_out(n * d, loss, lambda kept: predicted_loss(_fit_loss(n[kept], d[kept], loss[kept]), n, d))
    return law | {"intervals": intervals, "optimal": optima, "runs": len(n), "held_out": held_out}


def _fit_loss(n: np.ndarray, d: np.ndarray, loss: np.ndarray) -> Law:
    """The best of the fits from eight starting points."""
    _require_spread(n, d, distinct=3, pairs=MIN_RUNS)
    middle, fits = float(np.median(loss)), []
    for share, alpha, beta in itertools.product((0.4, 0.8), (0.2, 0.6), (0.2, 0.6)):
        term = (1 - share) * middle / 2
        start = (share * middle, term * np.median(n) ** alpha, term * np.median(d) ** beta, alpha, beta)
        fits.append(_fit_loss_from(dict(zip(NAMES, start, strict=True)), n, d, loss))
    _, law = min(fits, key=lambda fit: fit[0])
    for x, factor, power, name in ((n, "A", "alpha", "parameters"), (d, "B", "beta", "tokens")):
        if np.ptp(law[factor] / x ** law[power]) < 1e-3 * middle:
            raise UserError(f"the loss doesn't fall with {name} here: add runs in which they are scarce")
    return law


def _fit_loss_from(start: Law, n: np.ndarray, d: np.ndarray, loss: np.ndarray) -> tuple[float, Law]:
    """The fit's cost and law. The unknowns are the three terms' logarithms at the runs' center, and the exponents."""
    center_n, center_d = np.log(n).mean(), np.log(d).mean()
    x, y = np.log(n) - center_n, np.log(d) - center_d

    def terms(p: np.ndarray) -> np.ndarray:
        return np.exp([np.full_like(x, p[0]), p[1] - p[3] * x, p[2] - p[4] * y])

    def residuals(p: np.ndarray) -> np.ndarray:
        return np.log(terms(p).sum(0) / loss)

    def jacobian(p: np.ndarray) -> np.ndarray:
        parts = terms(p)
        shares = parts / parts.sum(0)
        return np.stack([*shares, -x * shares[1], -y * shares[2]], axis=1)

    e, a, b = np.log([start["E"], start["A"], start["B"]])
    alpha, beta = start["alpha"], start["beta"]
    bounds = np.array([[-20, -20, -20, 0.005, 0.005], [20, 20, 20, 3, 3]])
    guess = np.clip([e, a - alpha * center_n, b - beta * center_d, alpha, beta], *bounds)
    # A smoother loss goes first, since a Huber loss this narrow has no curvature far from its optimum.
    least_squares = scipy.optimize.least_squares
    rough = least_squares(residuals, guess, jacobian, bounds, loss="soft_l1", f_scale=10 * HUBER_DELTA, max_nfev=50)
    fit = least_squares(residuals, rough.x, jacobian, bounds, loss="huber", f_scale=HUBER_DELTA, max_nfev=300)
    e, a, b, alpha, beta = fit.x.tolist()
    values = math.exp(e), math.exp(a + alpha * center_n), math.exp(b + beta * center_d), alpha, beta
    return fit.cost, dict(zip(NAMES, values, strict=True))


def isoflop_law(rows: list[Row]) -> Law:
    """N = c C^exponent, through the lowest point of a parabola in log N at each compute budget C."""
    curves = _group_by_flops(rows)
    n_sizes = [len({row["n_params"] for row in curve}) for curve in curves]
    minima: list[Law] = []
    for curve, count in zip(curves, n_sizes, strict=True):
        if count < max(3, max(n_sizes) / 2):  # A few runs can share a budget by chance.
            continue
        n, loss = _columns(curve, "n_params", "loss")
        parabola = np.polyfit(np.log(n), loss, 2)
        if parabola[0] <= 0:
            continue
        lowest = -parabola[1] / 2 / parabola[0]
        if math.log(n.min()) < lowest < math.log(n.max()):
            minimum = {"flops": float(np.median([_flops(row) for row in curve])), "n_params": math.exp(lowest)}
            minimum["loss"] = float(np.polyval(parabola, lowest))
            minima.append(minimum | {"parabola": parabola.tolist(), "runs": curve})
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


def _group_by_flops(rows: list[Row]) -> list[list[Row]]:
    """The fullest groups are taken first, so that a stray run just below a budget doesn't cut that budget in two."""
    rows = sorted(rows, key=_flops)
    flops, taken = np.array([_flops(row) for row in rows]), np.zeros(len(rows), bool)
    ends, starts = flops.searchsorted(SAME_BUDGET * flops, "right"), []
    for start in (np.arange(len(rows)) - ends).argsort(kind="stable"):
        if not taken[start] and not taken[ends[start] - 1]:
            taken[start : ends[start]] = True
            starts.append(start)
    return [rows[start : ends[start]] for start in sorted(starts)]


def best_setting_law(grids: list[list[Row]], key: str) -> Law:
    """The best `key` as c N^n D^d, through the best run of each grid unless that run is at the grid's edge."""
    inside = []
    for grid in grids:
        tried = [row[key] for row in grid]
        if min(tried) < _best(grid)[key] < max(tried):
            inside.append(_best(grid))
    at_the_edge = len(grids) - len(inside)
    n, d, value = _columns(inside, "n_params", "tokens", key)

    def log_law(sizes: Any, log_c: float, n_exponent: float, d_exponent: float) -> np.ndarray:
        return log_c + n_exponent * np.log(sizes[0]) + d_exponent * np.log(sizes[1])

    def fit(kept: Any) -> tuple[np.ndarray, np.ndarray]:
        _require_spread(n[kept], d[kept], distinct=2, pairs=4)
        return scipy.optimize.curve_fit(log_law, (n[kept], d[kept]), np.log(value[kept]), method="trf")

    try:
        found, covariance = fit(slice(None))
    except UserError as error:
        if at_the_edge:
            raise UserError(f"{error}, not counting {at_the_edge} whose best {key} is at the grid's edge") from None
        raise
    halves = scipy.stats.t.ppf(0.975, len(n) - 3) * np.sqrt(covariance.diagonal())
    exponents = {"n_exponent": 1, "d_exponent": 2}
    return {
        "c": math.exp(found[0]),
        **{name: float(found[i]) for name, i in exponents.items()},
        "intervals": {name: [found[i] - halves[i], found[i] + halves[i]] for name, i in exponents.items()},
        "best_runs": inside,
        "at_the_edge": at_the_edge,
        "held_out": _held_out(n * d, value, lambda kept: np.exp(log_law((n, d), *fit(kept)[0]))),
    }


def describe_power_law(law: PowerLaw, sizes: list[float]) -> list[str]:
    """The law in words, with its predictions at `sizes`."""
    lines = [f"loss = a N^b + c with a = {law.a:.4g}, b = {law.b:.3f}, c = {law.c:.3f}; N is {law.points.unit}"]
    if law.points.variant:
        lines[0] = f"{law.points.variant}: {lines[0]}"
    losses, halves = law.predict(np.array(sizes))
    for index, size in enumerate(sizes):
        interval = "no interval from 3 points" if halves is None else f"+- {halves[index]:.4f} at 95%"
        lines.append(f"predicted at N = {size:,.12g}: {losses[index]:.4f} ({interval})")
    return lines


def describe_laws(laws: Laws) -> list[str]:
    lines = [f"laws for {laws.label}:"] if laws.found and laws.label else []
    for name, law in laws.found.items():
        if name == "loss":
            lines.append(
                "loss = {E:.4g} + {A:.4g} / N^{alpha:.3f} + {B:.4g} / D^{beta:.3f}, from {runs} runs".format(**law)
            )
        elif name == "isoflop":
            lines.append(
                f"IsoFLOP: the best N = {law['c']:.3g} C^{law['exponent']:.3f}, from {len(law['minima'])} budgets"
            )
        else:
            formula = "{c:.3g} N^{n_exponent:.3f} D^{d_exponent:.3f}".format(**law)
            lines.append(f"the best {name} = {formula}, from {len(law['best_runs'])} pairs")
            if law["at_the_edge"]:
                lines[-1] += f", without {law['at_the_edge']} at the grid's edge"
        if "intervals" in law:
            spans = (f"{key} {low:.3g} to {high:.3g}" for key, (low, high) in law["intervals"].items())
            lines.append(f"  at 95%: {', '.join(spans)}")
        for best in law.get("optimal", []):
            form = "  for {flops:.3g} FLOPs: N = {n_params:.3g} ({:.3g} to {:.3g}), D = {tokens:.3g}, loss {loss:.4f}"
            lines.append(form.format(*best["n_params_interval"], **best))
        form = "  fitted without the largest {left_out}, it misses them by {mean_error:.1%} (worst {worst_error:.1%})"
        lines.append(form.format(**law["held_out"]) if law["held_out"] else "  too few runs to try it on the largest")
    return lines


def _held_out(size: np.ndarray, measured: np.ndarray, predict: Callable[[np.ndarray], np.ndarray]) -> Law | None:
    """The relative errors on the largest points. `predict` fits the points of a mask, and predicts all of them."""
    kept = size < np.sort(size)[-max(int(HELD_OUT_SHARE * len(size)), 1)]
    try:
        errors = np.abs(predict(kept) / measured - 1)[~kept]
    except UserError:
        return None
    return {"left_out": len(errors), "mean_error": float(errors.mean()), "worst_error": float(errors.max())}


def _require_spread(n: np.ndarray, d: np.ndarray, distinct: int, pairs: int) -> None:
    n_sizes, n_budgets, n_pairs = len(set(n)), len(set(d)), len(set(zip(n, d, strict=True)))
    if n_sizes < distinct or n_budgets < distinct or n_pairs < pairs:
        raise UserError(
            f"it takes {distinct} sizes, {distinct} token budgets and {pairs} pairs of them; "
            f"there are {n_sizes}, {n_budgets} and {n_pairs}"
        )
    if np.corrcoef(np.log(n), np.log(d))[0, 1] ** 2 > 0.98:
        raise UserError("size and tokens move in step, so their parts can't be told apart: add a size's other budgets")


def _best(rows: list[Row]) -> Row:
    return min(rows, key=lambda row: row["loss"])


def _columns(rows: list[Any], *keys: str) -> list[np.ndarray]:
    return [np.array([row[key] for row in rows], float) for key in keys]


def _flops(row: Row) -> float:
    return 6 * row["n_params"] * row["tokens"]


def _interval(values: Iterable[float]) -> list[float]:
    return np.quantile(list(values), [0.025, 0.975]).tolist()
