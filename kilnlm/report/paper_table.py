"""The narrow table for a paper: in LaTeX for report.tex, and as text for the terminal and the page."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

from kilnlm import messages
from kilnlm.report.comparisons import Cell, Comparison
from kilnlm.report.findings import Findings
from kilnlm.report.formats import latex_text
from kilnlm.report.wording import decimals, differs, gap_text, has_own_flops, saving_text, short_count, size_of
from kilnlm.settings import describe_values, spell

OTHER_SCORES = "These scores were not tuned, and their intervals allow only for the noise of the seeds."


class Entry(NamedTuple):
    text: str
    latex: str


@dataclass(frozen=True)
class PaperTable:
    header: list[str]
    sections: list[tuple[str, list[list[Entry]]]]  # each with its heading, which may be empty
    names: int  # how many of the first columns say which row it is; the others are results
    caption: str
    only_text: tuple[str, ...] = ()  # the columns for which a paper's column has no room
    sentences: tuple[str, ...] = ()
    footnotes: tuple[str, ...] = ()  # what the rows don't show

    def as_text(self) -> list[list[str]]:
        """The headings go into a first column."""
        rows = [["at", *self.header]]
        for heading, own in self.sections:
            rows += [["" if index else heading, *(entry.text for entry in row)] for index, row in enumerate(own)]
        return rows if any(heading for heading, _ in self.sections) else [row[1:] for row in rows]

    def as_latex(self) -> str:
        """A tabular that needs no package, below its caption and the report's sentences as comments."""
        kept = [name not in self.only_text for name in self.header]
        alignment = "l" * self.names + "c" * (sum(kept) - self.names)
        lines = [f"% {latex_text(text)}" for text in (self.caption, *self.sentences)]
        lines += [f"\\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", "\\hline"]
        lines += [" & ".join(map(latex_text, compress(self.header, kept))) + " \\\\", "\\hline"]
        for heading, rows in self.sections:
            if heading:
                lines.append(f"\\multicolumn{{{sum(kept)}}}{{@{{}}l}}{{\\emph{{{latex_text(heading)}}}}} \\\\")
            # The extra space keeps one row's subscripts from the next row's superscripts.
            lines += [" & ".join(entry.latex for entry in compress(row, kept)) + " \\\\[2pt]" for row in rows]
            lines.append("\\hline")
        for note in self.footnotes:
            lines.append(f"\\multicolumn{{{sum(kept)}}}{{@{{}}p{{0.9\\linewidth}}@{{}}}}{{{latex_text(note)}}} \\\\")
        return "\n".join([*lines, "\\end{tabular}\n"])


def paper_table(found: Findings) -> PaperTable:
    table = _of_comparisons(found) if found.comparisons else _of_settings(found)
    footnotes = tuple(f"{name} was stopped, because {reason}." for name, reason in found.study.stopped.items())
    return replace(table, sentences=tuple(found.sentences), footnotes=footnotes)


def as_text(found: Findings) -> str:
    """The comparisons as the terminal shows them."""
    parts = [messages.table(paper_table(found).as_text())] if found.comparisons else []
    if scores := other_scores(found):
        parts.append(f"{messages.table(scores)}\n{OTHER_SCORES}")
    return "\n\n".join(filter(None, [*parts, "\n".join(found.sentences)]))


def other_scores(found: Findings) -> list[list[str]]:
    """The gaps in the scores that are not judged, at each idea's largest size and budget. It may have no rows."""
    rows = []
    for one in {one.variant: one for one in found.comparisons}.values():
        for name, gap in one.other_scores.items():
            rows.append([one.variant, size_of(one.idea), name, gap_text(*gap, ".4f")])
    return [["variant", "at", "score", "gap"], *rows] if rows else []


def _of_comparisons(found: Findings) -> PaperTable:
    by_baseline: dict[Cell, list[Comparison]] = {}
    for one in found.comparisons:
        by_baseline.setdefault(one.baseline, []).append(one)
    # If all variants are values of one key, that key heads their column.
    names = {cell.variant: cell.variant for cell in found.cells}
    assert found.results
    by = found.results.by
    key = by[0] if len(by) == 1 and all(name.startswith(f"{by[0]}=") for name in names) else ""
    if key:
        names = {name: name.partition("=")[2] for name in names}
    names[found.baseline] += " (baseline)"
    if found.baseline in ("baseline", f"{key}=null"):
        names[found.baseline] = "baseline"

    widths = [one.gap_high - one.gap_low for one in found.comparisons if one.gap_high and one.gap_low]
    form = f".{decimals(statistics.median(widths))}f" if widths else ".4f"
    sizes = [size_of(cell) for cell in by_baseline]

    def entries(cell: Cell, one: Comparison | None) -> dict[str, Entry]:
        name, best = names[cell.variant], cell.best
        if one and differs(cell.trial.n_params, one.baseline.trial.n_params):
            name += f" ({short_count(cell.trial.n_params or 0)} parameters)"
        row = {first: _text(name), "Tuned to": _text(describe_values(cell.trial.tuned) if best else "")}
        row |= {"Seeds": _text(str(len(best.losses)) if best else ""), metric: _loss_of(cell, form)}
        if one:
            verdict = "identical" if one.is_identical else one.verdict
            row |= {"Gap": _gap(one, form), "Saving": _saving(one, "tokens"), "Verdict": _text(verdict)}
            row |= {"In FLOPs": _saving(one, "flops")} if any(map(has_own_flops, found.comparisons)) else {}
        return row

    first, metric = key or "Variant", "Loss" if found.metric in ("loss", "valid/loss") else found.metric
    sections = []
    for size, (baseline, own) in zip(sizes, by_baseline.items(), strict=True):
        heading = f"{size}, {baseline.shape}" if sizes.count(size) > 1 else size
        sections.append((heading, [entries(baseline, None), *(entries(one.idea, one) for one in own)]))
    filled = {name for _, rows in sections for row in rows for name, entry in row.items() if entry.text}
    header = [
        name for name in (first, "Tuned to", "Seeds", metric, "Gap", "Saving", "In FLOPs", "Verdict") if name in filled
    ]
    caption = (
        f"Each variant at its best setting. Its {found.metric} is the mean and standard deviation over seeds. "
        "The gap to the baseline is taken on the seeds that both have. It and any saving in tokens have 95% intervals."
    )
    lists = [(size, [[row.get(name, _text("")) for name in header] for row in rows]) for size, rows in sections]
    return PaperTable(header, lists, 1, caption, only_text=("Tuned to", "Seeds"))


def _of_settings(found: Findings) -> PaperTable:
    assert found.results, "a CSV table only has a table of comparisons"
    results, sections = found.results, []
    best = {cell.trial: cell.best.losses for cell in found.cells if cell.best}
    for part in results.parts:
        rows = []
        for setting in (setting for setting in part.ranked if setting in best or not results.by):
            names = [spell(setting.values[axis]) for axis in results.free_axes] or [setting.runs[0].name]
            losses = best.get(setting, setting.losses)
            row = [*map(_text, names), _mean_and_spread(results.sign * loss for loss in losses.values())]
            for name in results.score_names:
                scores = [value for seed, value in setting.scores.get(name, {}).items() if seed in losses]
                row.append(_text(f"{statistics.fmean(scores):.4f}" if scores else ""))
            rows.append(row)
        sections.append((part.label, rows))
    names = results.free_axes or ["Run"]
    caption = f"The final {results.metric} of each setting, as the mean and standard deviation over its seeds."
    return PaperTable([*names, results.metric, *results.score_names], sections, len(names), caption)


def _text(text: str) -> Entry:
    return Entry(text, latex_text(text))


def _loss_of(cell: Cell, form: str) -> Entry:
    if not cell.best:
        return _text("diverged")
    return _mean_and_spread((cell.trial.sign * loss for loss in cell.best.losses.values()), form)


def _mean_and_spread(values: Iterable[float], form: str = ".4f") -> Entry:
    losses = list(values)
    if len(losses) == 1:
        return Entry(format(losses[0], form), f"${losses[0]:{form}}$")
    mean, spread = format(statistics.fmean(losses), form), format(statistics.stdev(losses), form)
    return Entry(f"{mean} +- {spread}", f"${mean} \\pm {spread}$")


def _gap(one: Comparison, form: str) -> Entry:
    gap, low, high = one.gap_in_metric
    if gap is None:
        return _text("")
    errors = "" if low is None else _errors(gap, low, high, form)
    return Entry(gap_text(gap, low, high, form), f"${gap:+{form}}{errors}$")


def _saving(one: Comparison, cost: str) -> Entry:
    ratio, low, high = one.saving(cost)
    text = saving_text(ratio, low, high)
    if ratio is None:
        return _text(text)
    errors = _errors(ratio, low, high, ".2f") if low or high else ""
    return Entry(text, f"${ratio:.2f}{errors}$")


def _errors(value: float, low: float | None, high: float | None, form: str) -> str:
    """The distances to an interval's ends, in LaTeX. An unknown end is 0 below and infinity above."""
    below = format(value - (low or 0), form)
    above = "\\infty" if high is None else format(high - value, form)
    return f" \\pm {above}" if above == below else f"^{{+{above}}}_{{-{below}}}"
