"""Text for CSV, Markdown and LaTeX, escaped so that a user's text stays text."""

import csv
import io
import re

LATEX = {char: f"\\{char}" for char in "#$%&_{}"} | {"[": "{[}", "]": "{]}", "*": "{*}", "`": "\\textasciigrave{}"}
LATEX |= {"\\": "\\textbackslash{}", "~": "\\textasciitilde{}", "^": "\\textasciicircum{}", "|": "\\textbar{}"}
LATEX |= {"<": "\\textless{}", ">": "\\textgreater{}"}


def as_csv(rows: list[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([[_not_a_formula(cell) for cell in row] for row in rows])
    return text.getvalue()


def as_markdown(rows: list[list[str]]) -> str:
    lines = [" | ".join(map(markdown_text, row)) for row in rows]
    lines.insert(1, " | ".join(["---"] * len(rows[0])))
    return "".join(f"| {line} |\n" for line in lines)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~!#])", r"\\\1", _one_line(text))


def latex_text(text: str) -> str:
    """pdflatex stops at most characters outside ASCII, so all except the accented letters are spelled as escapes."""
    plain = re.sub(r"[^ -~À-ÏÑ-ÖÙ-Ýà-ïñ-öù-ý]", lambda match: ascii(match[0])[1:-1], _one_line(text))
    return plain.translate(str.maketrans(LATEX))


def _not_a_formula(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. A negative number is safe, and stays a number."""
    if cell.lstrip().startswith(tuple("=+-@")) and not re.fullmatch(r"-\d+(\.\d+)?(e[+-]\d+)?", cell):
        return f"'{cell}"
    return cell


def _one_line(cell: str) -> str:
    return "".join(char if char.isprintable() else " " for char in cell)
