"""Writes a report's files. report.html has no scripts and embeds its figures as images, so no name becomes markup."""

import base64
import html
import io
from pathlib import Path

from matplotlib import rc_context

from kilnlm import files
from kilnlm.messages import notice
from kilnlm.report import formats
from kilnlm.report.drawing import RC
from kilnlm.report.figures import figures
from kilnlm.report.findings import Findings
from kilnlm.report.paper_table import OTHER_SCORES, other_scores, paper_table
from kilnlm.report.wording import METHOD

CSV, PAGE, MARKDOWN, LATEX, FIGURES = "report.csv", "report.html", "report.md", "report.tex", "report_figures"
LONG_TABLE = 25  # rows, above which the figures come first
STYLE = """body { font: 15px/1.5 system-ui, sans-serif; margin: 2em }
p { margin: .3em 0; max-width: 60em; white-space: pre-wrap } div { overflow-x: auto; margin: 1em 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { white-space: nowrap; padding: .15em .8em; text-align: left; border-bottom: 1px solid #ddd }
figure { display: inline-block; width: 23.5em; max-width: 100%; vertical-align: top; margin: 1em 1em 1em 0 }
img { width: 100% } figcaption { font-size: 85% }"""


def write_report(found: Findings, folder: Path) -> None:
    rounded, narrow = found.text_rows(rounded=True), paper_table(found)
    files.write_text(folder / CSV, formats.as_csv(found.text_rows(rounded=False)))
    remarks = [*found.notes, *(f"warning: {warning}" for warning in found.warnings)]
    paragraphs = "".join(f"\n{formats.markdown_text(text)}\n" for text in (*found.sentences, *remarks))
    without_names = [row[:-1] for row in rounded]
    files.write_text(folder / MARKDOWN, formats.as_markdown(without_names) + paragraphs)
    files.write_text(folder / LATEX, narrow.as_latex())

    title = folder.resolve().name
    parts = [f'<!doctype html><html lang="en"><meta charset="utf-8">{_tags("title", [title])}<style>{STYLE}</style>']
    parts.append(_tags("h1", [title]))
    parts.append(_tags("p", found.sentences))
    if found.comparisons:
        parts += [_table(narrow.as_text()), _tags("p", [narrow.caption])]
        parts += [_table(scores), _tags("p", [OTHER_SCORES])] if (scores := other_scores(found)) else []
        parts += [_tags("h2", ["Method"]), _tags("p", [METHOD]), _tags("h2", ["Details"])]
    failures = [f"{name} failed: {error}" for name, error in found.study.failures.items()]
    versions = "; ".join(f"{name}: {', '.join(values)}" for name, values in found.versions.items())
    parts.append(_tags("p", [*failures, *remarks, *filter(None, [found.study.command, versions])]))
    pictures = _write_figures(found, folder / FIGURES)
    parts += [*pictures, _table(rounded)] if len(rounded) > LONG_TABLE else [_table(rounded), *pictures]
    files.write_text(folder / PAGE, "\n".join([*parts, "</html>"]))
    notice(f"wrote {folder / PAGE}, {CSV}, {MARKDOWN}, {LATEX} and {FIGURES}/")


def _write_figures(found: Findings, folder: Path) -> list[str]:
    """Save each figure as a PDF and an SVG, and return it with its caption as HTML."""
    pictures, stale = [], set(folder.glob("*.pdf"))
    with rc_context(RC):
        for name, figure, caption in figures(found):
            pdf, svg = io.BytesIO(), io.BytesIO()
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            figure.set_layout_engine("none")  # Laying it out again would take as long as drawing it.
            figure.savefig(svg, format="svg", metadata={"Date": None})
            folder.mkdir(exist_ok=True)
            files.write_bytes(folder / f"{name}.pdf", pdf.getvalue())
            files.write_bytes(folder / f"{name}.svg", svg.getvalue())
            stale.discard(folder / f"{name}.pdf")
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
            image = f'<img alt="{name}" title="{name}" src="{source}">'
            pictures.append(f"<figure>{image}{_tags('figcaption', [caption])}</figure>")
    if stale:
        notice(f"note: not part of this report, and left as they were: {', '.join(sorted(map(str, stale)))}")
    return pictures


def _table(rows: list[list[str]]) -> str:
    body = "".join(f"<tr>{_tags('td', row)}</tr>\n" for row in rows[1:])
    return f"<div><table><tr>{_tags('th', rows[0])}</tr>{body}</table></div>"


def _tags(tag: str, texts: list[str]) -> str:
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
