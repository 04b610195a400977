"""report.html: one file with no scripts, whose pictures are images, so that no run's name can become markup."""

import base64
import html
import io
from collections.abc import Iterable
from pathlib import Path

from matplotlib import rc_context

from report.curves import MAX_POINTS as MAX_POINTS
from report.figures import MAX_LEGEND as MAX_LEGEND, RC, Named, figures
from report.results import Results
from report.scaling import Fit
from support import files
from support.messages import notice

LONG_TABLE = 25  # rows, above which the figures come first
STYLE = """body { font: 15px/1.5 system-ui, sans-serif; margin: 2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
img { width: 23.5em; max-width: 100%; vertical-align: top; margin: 1em 0 } p { margin: 0; white-space: pre-wrap }
th, td { white-space: nowrap;
  padding: .15em .8em; text-align: left; border-bottom: 1px solid #ddd } div { overflow-x: auto }"""


def page(
    title: str,
    rows: list[list[str]],
    notes: list[str],
    results: Results | None,
    fits: list[tuple[Fit, list[float]]],
    pictures: Iterable[Named] | None = None,
    pdf_folder: Path | None = None,
) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    images, stale = [], set(pdf_folder.glob("*.pdf") if pdf_folder else ())
    with rc_context(RC):
        for name, figure in pictures or figures(results, fits):
            figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
            source = base64.b64encode(file.getvalue()).decode()
            images.append(f'<img alt="{name}" title="{name}" src="data:image/svg+xml;base64,{source}">')
            if pdf_folder:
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
