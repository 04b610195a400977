"""The narrow table for a paper: in LaTeX for report.tex, and as text for the terminal and the page."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kilnlm.report.comparisons import Cell, Comparison
from kilnlm.report.findings import Findings
from kilnlm.report.formats import latex_text
from kilnlm.report.wording import decimals, gap_text, saving_text, size_of
from kilnlm.settings import spell


class Entry(NamedTuple):
    text: str
    latex: str


@dataclass(frozen=True)
class PaperTable:
    header: list[str]
    sections: list[tuple[str, list[list[Entry]]]]  # each with its heading, which may be empty
    names: int  # how many of the first columns say which row it is; the others are results
    caption: str

    def as_text(self) -> list[list[str]]:
        """The headings go into a first column."""
        rows = [["at", *self.header]]
        for heading, own in self.sections:
            rows += [["" if index else heading, *(entry.text for entry in row)] for index, row in enumerate(own)]
        return rows if any(heading for heading, _ in self.sections) else [row[1:] for row in rows]

    def as_latex(self) -> str:
        """A tabular that needs no package, below its caption as a comment."""
        alignment = "l" * self.names + "c" * (len(self.header) - self.names)
        lines = [f"% {latex_text(self.caption)}", f"\\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", "\\hline"]
        lines += [" & ".join(map(latex_text, self.header)) + " \\\\", "\\hline"]
        for heading, rows in self.sections:
            if heading:
                lines.append(f"\\multicolumn{{{len(self.header)}}}{{@{{}}l}}{{\\emph{{{latex_text(heading)}}}}} \\\\")
            # The extra space keeps one row's subscripts from the next row's superscripts.
            lines += [" & ".join(entry.latex for entry in row) + " \\\\[2pt]" for row in rows]
            lines.append("\\hline")
        return "\n".join([*lines, "\\end{tabular}\n"])


def paper_table(found: Findings) -> PaperTable:
    return _of_comparisons(found) if found.comparisons else _of_settings(found)


def _of_comparisons(found: Findings) -> PaperTable:
    by_baseline: dict[Cell, list[Comparison]] = {}
    for one in found.comparisons:
        by_baseline.setdefault(one.baseline, []).append(one)
    # If all variants are values of one key, that key heads their column.
    names = {cell.variant: cell.variant for cell in found.cells}
    key = found.by[0] if all(name.startswith(f"{found.by[0]}=") for name in names) and len(found.by) == 1 else ""
    if key:
        names = {name: name.partition("=")[2] for name in names}
    names[found.baseline] += " (baseline)"
    if found.baseline in ("baseline", f"{key}=null"):
        names[found.baseline] = "baseline"

    has_savings = any(one.savings for one in found.comparisons)
    widths = [one.gap_high - one.gap_low for one in found.comparisons if one.gap_high and one.gap_low]
    form = f".{decimals(statistics.median(widths))}f" if widths else ".4f"
    sizes = [size_of(cell) for cell in by_baseline]
    sections = []
    for size, (baseline, own) in zip(sizes, by_baseline.items(), strict=True):
        rows = [[_text(names[baseline.variant]), _loss_of(baseline, form), _text(""), _text(""), _text("")]]
        for one in own:
            results = [_loss_of(one.idea, form), _gap(one, form), _saving(one), _text(one.verdict)]
            rows.append([_text(names[one.variant]), *results])
        if not has_savings:
            rows = [row[:3] + row[4:] for row in rows]
        sections.append((f"{size}, {baseline.shape}" if sizes.count(size) > 1 else size, rows))
    header = [key or "Variant", "Loss", "Gap", "Saving", "Verdict"]
    caption = (
        "Each variant at its best setting. The loss is the mean and standard deviation over seeds. "
        "The gap to the baseline and any saving in tokens come with 95% intervals."
    )
    return PaperTable(header if has_savings else header[:3] + header[4:], sections, 1, caption)


def _of_settings(found: Findings) -> PaperTable:
    assert found.results, "a CSV table only has a table of comparisons"
    results, sections = found.results, []
    best = {id(found.groups[cell.trial]): cell.best.losses for cell in found.cells if cell.best}
    for part in results.parts:
        rows = []
        for group in part.ranked:
            if found.by and id(group) not in best:
                continue
            names = [spell(group.values[axis]) for axis in results.free_axes] or [group.runs[0].name]
            scores = [group.score(key) for key in results.score_keys]
            loss = _mean_and_spread(best[id(group)].values() if found.by else group.losses)
            rows.append([*map(_text, names), loss, *(_text("" if x is None else f"{x:.4f}") for x in scores)])
        sections.append((part.label, rows))
    names = results.free_axes or ["Run"]
    caption = "The final loss of each setting, as the mean and standard deviation over its seeds."
    return PaperTable([*names, results.metric, *results.score_keys], sections, len(names), caption)


def _text(text: str) -> Entry:
    return Entry(text, latex_text(text))


def _loss_of(cell: Cell, form: str) -> Entry:
    return _mean_and_spread(cell.best.losses.values(), form) if cell.best else _text("diverged")


def _mean_and_spread(values: Iterable[float], form: str = ".4f") -> Entry:
    losses = list(values)
    if len(losses) == 1:
        return Entry(format(losses[0], form), f"${losses[0]:{form}}$")
    mean, spread = format(statistics.fmean(losses), form), format(statistics.stdev(losses), form)
    return Entry(f"{mean} +- {spread}", f"${mean} \\pm {spread}$")


def _gap(one: Comparison, form: str) -> Entry:
    gap, low, high = one.gap, one.gap_low, one.gap_high
    if gap is None:
        return _text("")
    errors = "" if low is None else _errors(gap, low, high, form)
    return Entry(gap_text(gap, low, high, form), f"${gap:+{form}}{errors}$")


def _saving(one: Comparison) -> Entry:
    ratio, low, high = one.saving()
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
