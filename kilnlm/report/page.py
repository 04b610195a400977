"""report.html: one file with no scripts, whose pictures are images, so that no run's name can become markup."""

import base64
import html
import io
from collections.abc import Iterable
from pathlib import Path

from matplotlib import rc_context

from kilnlm import files
from kilnlm.messages import notice
from kilnlm.report.figures import RC, Named

LONG_TABLE = 25  # rows, above which the figures come first
STYLE = """body { font: 15px/1.5 system-ui, sans-serif; margin: 2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
img { width: 23.5em; max-width: 100%; vertical-align: top; margin: 1em 0 } p { margin: 0; white-space: pre-wrap }
th, td { white-space: nowrap;
  padding: .15em .8em; text-align: left; border-bottom: 1px solid #ddd } div { overflow-x: auto }"""


def page(title: str, rows: list[list[str]], notes: list[str], pictures: Iterable[Named], pdf_folder: Path) -> str:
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
