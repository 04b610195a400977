"""Results as one table, with a row for each run. runs.py fills it from run folders, and table_file.py from a CSV file.

Comparisons, laws, figures and printing take this table, and know nothing of where it came from.
"""

import functools
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from kilnlm.messages import UserError, did_you_mean
from kilnlm.report.listing import Listing
from kilnlm.report.statistics import FALSE_ALARMS, Trial

SCORED_ON = "scored on"  # the axis of what the ranked loss was measured on
SHAPE = ("d_model", "n_layers", "n_heads", "n_kv_heads")
SIZES = (*SHAPE, "steps_budget", "tokens_budget", "tokens_per_param", "epochs", "resume_step")
HIGHER_IS_BETTER = re.compile(r"acc|match|f1|rouge|bleu|chrf|mcc|precision|recall|mrr|score")


def sign_of(metric: str) -> int:
    """The factor that makes lower better."""
    return -1 if HIGHER_IS_BETTER.search(metric.rpartition("/")[2]) else 1


@dataclass(frozen=True)
class Row:
    """The table's columns. A seed that a setting still lacks has a row too, without a name."""

    setting: str  # The same for runs that differ only in their seeds.
    values: dict[str, Any]  # Of the axes, and of anything else that --baseline may name.
    variant: str = ""
    tuned: dict[str, Any] = field(default_factory=dict)
    shape: str = ""
    name: str = ""
    status: str = "finished"
    seed: Hashable = None
    # The metric times its sign. It is infinite if the run diverged, and NaN if it doesn't count.
    loss: float = math.nan
    scores: dict[str, float | None] = field(default_factory=dict)
    n_params: float | None = None
    n_active_params: float | None = None
    tokens: float | None = None
    flops: float | None = None
    seconds: float | None = None
    lr: float | None = None
    batch_tokens: float | None = None
    decayed: bool = True
    repeats_data: bool = False
    held_out: bool | None = None
    false_alarms: float = FALSE_ALARMS
    scored_with: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    # It reads them only when it is called, so that those of many runs needn't fit in memory.
    curves: Callable[[], dict[str, np.ndarray]] = dict


def table_of(rows: Iterable[Row]) -> pd.DataFrame:
    """The columns hold Python's own objects, or else pandas would turn None into NaN and whole numbers into floats."""
    return pd.DataFrame(map(vars, rows), columns=[column.name for column in fields(Row)], dtype=object)


@dataclass(frozen=True, eq=False)
class Setting(Trial):
    """The rows that differ only in their seeds."""

    values: dict[str, Any] = field(default_factory=dict)  # of the axes
    runs: Sequence[Row] = ()  # those that have started
    statuses: Counter[str] = field(default_factory=Counter)

    @property
    def complete(self) -> bool:
        """Whether it can be ranked. A mean over just the seeds that didn't diverge would be too good."""
        return bool(self.losses) and set(self.statuses) == {"finished"} and not self.diverged

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses.values()) if self.complete else math.inf

    @property
    def names(self) -> str:
        return " ".join(run.name for run in self.runs)


@dataclass(frozen=True, eq=False)
class Results:
    """The table, with the metric that ranks its settings and the axes that they differ in."""

    runs: pd.DataFrame
    metric: str
    axes: list[str]
    free_axes: list[str]  # those that don't just follow the others
    by: Sequence[str]  # the axes that the user has named as the variants
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    study: Listing | None = None
    kinds: Sequence[str] = ()  # the axes that make a variant: `by`, or else those that name something, such as `optim`
    label: str = ""  # of a part, where there are several

    @property
    def sign(self) -> int:
        return sign_of(self.metric)

    @functools.cached_property
    def settings(self) -> list[Setting]:
        """By what they were scored on, and there the best first and incomplete ones last."""
        found = [self._setting(list(rows.itertuples())) for _, rows in self.runs.groupby("setting", sort=False)]
        sizes = Counter(run.values.get(SCORED_ON) for setting in found for run in setting.runs)
        order = sorted(sizes, key=lambda label: (label is None, -sizes[label]))
        return sorted(found, key=lambda setting: (order.index(setting.runs[0].values.get(SCORED_ON)), setting.loss))

    @property
    def ranked(self) -> list[Setting]:
        return [setting for setting in self.settings if setting.complete]

    @functools.cached_property
    def score_names(self) -> list[str]:
        return list(dict.fromkeys(name for setting in self.ranked for name in setting.scores))

    @functools.cached_property
    def parts(self) -> list["Results"]:
        """The results, divided by what they were scored on. Each part is ranked, fitted and drawn separately."""
        if SCORED_ON not in self.axes:
            return [self]
        parts = []
        for label in dict.fromkeys(setting.values[SCORED_ON] for setting in self.settings):
            own = [setting for setting in self.settings if setting.values[SCORED_ON] == label]
            free = [axis for axis in self.free_axes if len({repr(setting.values[axis]) for setting in own}) > 1]
            rows = self.runs[self.runs["setting"].isin([setting.runs[0].setting for setting in own])]
            parts.append(replace(self, runs=rows, free_axes=free, label=f"{SCORED_ON} {label or 'nothing'}"))
            vars(parts[-1])["settings"] = own  # The same objects, since comparisons refer to them.
        return parts

    def sizes(self, setting: Setting) -> dict[str, Any]:
        return {axis: setting.values[axis] for axis in self.free_axes if axis in (*SIZES, "mup_base_width")}

    def _setting(self, rows: list[Row]) -> Setting:
        first, counted = rows[0], {row.seed: row for row in rows if not math.isnan(row.loss)}
        costs = {cost: {seed: getattr(row, cost) for seed, row in counted.items()} for cost in ("flops", "seconds")}
        scores: dict[str, Any] = {}
        for name in dict.fromkeys(name for row in counted.values() for name in row.scores):
            values = {seed: row.scores[name] for seed, row in counted.items() if name in row.scores}
            # If the seeds were scored on different items, each version is the mean of those that have it.
            is_everywhere = all(plain(name) in map(plain, row.scores) for row in counted.values())
            scores[name] = values if is_everywhere and None not in values.values() else {}
        return Setting(
            first.variant,
            first.tuned,
            {seed: row.loss for seed, row in counted.items()},
            first.shape,
            first.n_params,
            max((row.tokens for row in rows if row.tokens is not None), default=None),
            costs={cost: values for cost, values in costs.items() if all(values.values())},
            decayed=first.decayed,
            repeats_data=first.repeats_data,
            held_out=None if first.held_out is None else frozenset(row.seed for row in rows if row.held_out),
            false_alarms=min(row.false_alarms for row in rows),
            sign=self.sign,
            scores=scores,
            scored_with=first.scored_with,
            values={axis: first.values[axis] for axis in self.axes},
            runs=[row for row in rows if row.name],
            statuses=Counter(row.status for row in rows),
        )


def plain(score: str) -> str:
    """A score's name without the label of the version of its items."""
    return score.partition(" @")[0]


def require_known(keys: Sequence[str], known: list[str], problem: str) -> None:
    for key in keys:
        if key not in known:
            hint = did_you_mean(key, known) if known else "they differ in their seeds at most"
            raise UserError(f"{problem} {key}; {hint}")
