"""Fit loss = a N^b + c, to a folder's runs or to a table of sizes and losses."""

import warnings
from dataclasses import dataclass

import numpy as np

from kilnlm.messages import UserError, import_extra
from kilnlm.report.laws import Row
from kilnlm.report.results import Results, decayed
from kilnlm.report.table_file import SIZES, Column
from kilnlm.sweeps.jobs import describe

MIN_SIZES = 3


@dataclass(frozen=True)
class Points:
    unit: str
    sizes: list[float]
    losses: list[float]


@dataclass(frozen=True)
class Fit:
    points: Points
    a: float
    b: float
    c: float

    def predict(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The losses, and half of a 95% interval for one new run, from the fit linearised at its optimum."""
        known, degrees = np.array(self.points.sizes), len(self.points.sizes) - 3
        if degrees == 0:
            return self._curve(sizes), None
        variance = np.square(self._curve(known) - self.points.losses).sum() / degrees
        leverage = np.square(self._slopes(sizes) @ np.linalg.pinv(self._slopes(known))).sum(axis=1)
        t = import_extra("scipy.stats", "fitting a scaling law", extra="report").t.ppf(0.975, degrees)
        return self._curve(sizes), t * np.sqrt(variance * (1 + leverage))

    def describe(self, sizes: list[float]) -> list[str]:
        lines = [f"loss = a N^b + c with a = {self.a:.4g}, b = {self.b:.3f}, c = {self.c:.3f}; N is {self.points.unit}"]
        losses, halves = self.predict(np.array(sizes))
        for index, size in enumerate(sizes):
            interval = "no interval from 3 points" if halves is None else f"+- {halves[index]:.4f} at 95%"
            lines.append(f"predicted at N = {size:,.10g}: {losses[index]:.4f} ({interval})")
        return lines

    def _curve(self, sizes: np.ndarray) -> np.ndarray:
        return self.a * sizes**self.b + self.c

    def _slopes(self, sizes: np.ndarray) -> np.ndarray:
        term = self.a * sizes**self.b
        return np.stack([term, term * np.log(sizes / min(self.points.sizes)), np.ones_like(term)], axis=1)


def fit(points: Points) -> Fit:
    optimize = import_extra("scipy.optimize", "fitting a scaling law", extra="report")
    if len(set(points.sizes)) < MIN_SIZES:
        raise UserError(f"a fit needs at least {MIN_SIZES} different sizes")
    smallest, losses = min(points.sizes), np.array(points.losses)
    relative = np.array(points.sizes) / smallest
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        start = (np.ptp(losses), -0.5, losses.min())
        a, b, c = optimize.least_squares(lambda p: p[0] * relative ** p[1] + p[2] - losses, start, max_nfev=2000).x
    if not (a > 0 and -10 < b < -0.01 and c > -losses.min()):
        raise UserError(f"the losses don't level off with {points.unit} as a N^b + c does, so there is no fit")
    return Fit(points, a / smallest**b, b, c)


def series(results: Results) -> list[Points]:
    """The best setting at each size: over parameters at one budget, over tokens at one size, or over both in step."""
    best = Results(results.metric, results.axes, decayed(results.ranked)).best_by_size()
    lines: dict[tuple[int, str], list[tuple[int, int]]] = {}
    for n_params, tokens in best:
        lines.setdefault((0, f"parameters, at {tokens:,} tokens"), []).append((n_params, tokens))
        lines.setdefault((1, f"tokens, at {n_params:,} parameters"), []).append((n_params, tokens))
    if len(lines) == 2 * len(best):
        lines = {(0, "parameters, each with its own budget"): list(best)}
    found = []
    for (index, unit), sizes in lines.items():
        if len(sizes) >= MIN_SIZES:
            pairs = [(size[index], loss) for size in sizes for loss in best[size].losses]
            name = ", ".join(filter(None, [unit, results.label]))
            found.append(Points(name, [float(size) for size, _ in pairs], [loss for _, loss in pairs]))
    return found


def rows_of_each_variant(results: Results, by: list[str]) -> dict[str, list[Row]]:
    """For the laws in both size and tokens. Of settings that differ in anything but rate and batch, the best counts."""
    found: dict[str, dict[str, Row]] = {}
    for group in decayed(results.ranked):
        summary, settings = group.runs[0].summary, group.runs[0].summary["settings"]
        row = {"n_params": summary.get("n_active_params", summary["n_params"]), "tokens": group.size[1]}
        if row["n_params"] is None:  # Its experts couldn't be counted.
            continue
        row |= {"lr": settings.get("lr"), "batch": settings["batch_size"] * settings.get("seq_len", 1)}
        label = ", ".join(filter(None, [describe(results.variant(group, by)), results.label]))
        found.setdefault(label, {}).setdefault(repr(row), row | {"loss": group.loss})
    return {label: list(rows.values()) for label, rows in found.items()}


def points_of(columns: dict[str, Column], rows: list[Row]) -> Points:
    """Along the size that varies, in its column's own unit, with the best rate and batch at each."""
    roles = ["size"] if "size" in columns else [role for role in SIZES if role in columns]
    size = max(roles, key=lambda role: len({row[role] for row in rows}))
    if any(len({row.get(role) for row in rows}) > 1 for role in ("lr", "batch")):
        rows = list({row[size]: row for row in sorted(rows, key=lambda row: -row["loss"])}.values())
    return Points(columns[size].name, [row[size] / columns[size].unit for row in rows], [row["loss"] for row in rows])
