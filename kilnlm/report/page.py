"""Writes a report's files. report.html has no scripts and embeds its figures as images, so no name becomes markup."""

import base64
import html
import io
from collections.abc import Iterable
from pathlib import Path

from matplotlib import rc_context

from kilnlm import files
from kilnlm.messages import notice
from kilnlm.report import formats
from kilnlm.report.figures import RC, Named, figures
from kilnlm.report.findings import Findings

CSV, PAGE, MARKDOWN, LATEX, FIGURES = "report.csv", "report.html", "report.md", "report.tex", "report_figures"
LONG_TABLE = 25  # rows, above which the figures come first
STYLE = """body { font: 15px/1.5 system-ui, sans-serif; margin: 2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
img { width: 23.5em; max-width: 100%; vertical-align: top; margin: 1em 0 } p { margin: 0; white-space: pre-wrap }
th, td { white-space: nowrap;
  padding: .15em .8em; text-align: left; border-bottom: 1px solid #ddd } div { overflow-x: auto }"""


def write_report(found: Findings, folder: Path) -> None:
    rounded = found.cells(rounded=True)
    for_paper = [row[:-1] for row in rounded]  # without the runs' names
    files.write_text(folder / CSV, formats.as_csv(found.cells(rounded=False)))
    files.write_text(folder / MARKDOWN, formats.as_markdown(for_paper))
    files.write_text(folder / LATEX, formats.as_latex(for_paper))
    notes = found.notes + [f"warning: {warning}" for warning in found.warnings]
    pictures = figures(found.results, found.power_laws, found.shown, found.laws)
    files.write_text(folder / PAGE, _page(folder.resolve().name, rounded, notes, pictures, folder / FIGURES))
    notice(f"wrote {folder / PAGE}, {CSV}, {MARKDOWN}, {LATEX} and {FIGURES}/")


def _page(title: str, rows: list[list[str]], notes: list[str], pictures: Iterable[Named], pdf_folder: Path) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    images, stale = [], set(pdf_folder.glob("*.pdf"))
    with rc_context(RC):
        for name, figure in pictures:
            figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
            source = base64.b64encode(file.getvalue()).decode()
            images.append(f'<img alt="{name}" title="{name}" src="data:image/svg+xml;base64,{source}">')
            pdf_folder.mkdir(exist_ok=True)
            figure.savefig(file := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
            files.write_bytes(pdf_folder / f"{name}.pdf", file.getvalue())
            stale.discard(pdf_folder / f"{name}.pdf")
    if stale:
        notice(f"note: not part of this report, and left as they were: {', '.join(sorted(map(str, stale)))}")
    table = f"<tr>{cells('th', rows[0])}</tr>" + "".join(f"<tr>{cells('td', row)}</tr>\n" for row in rows[1:])
    head = f'<!doctype html><html lang="en"><meta charset="utf-8">{cells("title", [title])}<style>{STYLE}</style>'
    parts = [f"<div><table>{table}</table></div>", *images]
    if len(rows) > LONG_TABLE:
        parts.append(parts.pop(0))
    return "\n".join([head, cells("h1", [title]), cells("p", notes), *parts, "</html>"])
