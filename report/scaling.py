"""Fit loss = a N^b + c, to a folder's runs or to a table of sizes and losses."""

import csv
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from report.results import Results
from support.messages import UserError, import_extra

MIN_SIZES, MAX_CSV_BYTES = 3, 1 << 24
SIZE_WORDS = ("param", "token", "size", "flop", "compute")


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
    decayed = [g for g in results.ranked if g.runs[0].summary["settings"]["scheduler"] not in (None, "warmup_constant")]
    # A run that never cooled down is not on the curve of those that did.
    best = Results(results.metric, results.axes, decayed or results.ranked).best_by_size()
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
            found.append(Points(unit, [float(size) for size, _ in pairs], [loss for _, loss in pairs]))
    return found


def read_csv(path: Path) -> Points:
    if path.stat().st_size > MAX_CSV_BYTES:
        raise UserError(f"{path} is over 16 MB, which is too large for a table of sizes and losses")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        first = next((index for index, line in enumerate(lines) if "loss" in line.lower()), 0)
        delimiter = max(",;\t", key="".join(lines[first : first + 1]).count)
        rows = list(enumerate(csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True), first + 1))
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(f"{path} is not a CSV file in UTF-8 ({error})") from None
    header = [cell.strip().lower() for cell in rows[0][1]] if rows else []
    losses = [index for index, name in enumerate(header) if "loss" in name]
    others = [index for index, name in enumerate(header) if name and index not in losses]
    sizes = [index for index in others if header[index] == "n" or any(w in header[index] for w in SIZE_WORDS)] or others
    if len(losses) != 1 or len(sizes) != 1:
        raise UserError(f"{path} needs one column named like loss and one like params, tokens or size; it has {header}")

    points = Points(header[sizes[0]], [], [])
    for line, row in (entry for entry in rows[1:] if any(map(str.strip, entry[1]))):
        if any(map(str.strip, row[len(header) :])):
            raise UserError(f"{path}, line {line}: more cells than the header has; is there a comma in a number?")
        for column, values in ((sizes[0], points.sizes), (losses[0], points.losses)):
            cell = "".join(row[column : column + 1])
            try:
                values.append(float(cell))
            except ValueError:
                values.append(math.nan)
            if not 0 < values[-1] < math.inf:
                raise UserError(f"{path}, line {line}: {header[column]} is {cell!r}, not a positive number like 1234.5")
    return points
