"""A table of text as the terminal, Markdown, LaTeX and CSV want it. A user's words stay words in each."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

from continual_tables.messages import printable

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "λ": r"$\lambda$"}
LATEX |= {c: "\\" + c for c in "&%$#_{}"} | {c: "{" + c + "}" for c in "[]*"}
LATEX |= {"≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$", "∞": r"$\infty$", "→": r"$\to$", "µ": r"$\mu$"}
LATEX |= {c: f"$\\{unicodedata.name(c).split()[-1].lower()}$" for c in "αβγδεζηθικμνξπρστυφχψω"}
LATEX |= {c: f"$\\{unicodedata.name(c).split()[-1].title()}$" for c in "ΓΔΘΞΠΣΥΦΨΩ"}
LATEX |= {"Λ": r"$\Lambda$", "ς": r"$\varsigma$", "ϵ": r"$\epsilon$", "ϕ": r"$\phi$", "ϑ": r"$\vartheta$"}
LATEX |= dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧο", "ABEZHIKMNOPTXo", strict=True))  # TeX has no commands for those that look Latin


class Sheet(NamedTuple):
    """A table as text, and the lines below it."""

    headers: list[str]
    cells: list[list[str]]
    lines: list[str]
    bold: frozenset[tuple[int, int]] = frozenset()  # the line and column of each best value


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~#])", r"\\\1", printable(text))


def escape_latex(text: str) -> str:
    return "".join(LATEX.get(c, c) for c in printable(text))


def tabulated(table: Sheet, form: str, escape: Callable[[str], str]) -> str:
    keep = len(table.headers) - (not any(row[-1] for row in table.cells))  # the last column holds the notes' marks
    cells = [[escape(cell) for cell in row[:keep]] for row in table.cells]
    return tabulate(cells, [escape(header) for header in table.headers[:keep]], form, disable_numparse=True)


def markdown(table: Sheet) -> str:
    lines = [f"- {escape_markdown(line)}" for line in table.lines]
    return "\n".join([tabulated(table, "github", escape_markdown), "", *lines])


def latex(table: Sheet) -> str:
    cells = [[escape_latex(cell) for cell in row] for row in table.cells]
    for line, column in table.bold:
        cells[line][column] = re.sub(r"^\S+", lambda mean: rf"\textbf{{{mean[0]}}}", cells[line][column])
    body = tabulated(Sheet([escape_latex(header) for header in table.headers], cells, []), "latex_raw", str)
    for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
        body = body.replace(r"\hline", rule, 1)
    lines = [rf"\par {{\footnotesize {escape_latex(line)}}}" for line in table.lines]
    return "\n".join([r"% Needs \usepackage{booktabs}.", body, *lines])


def as_csv(headers: list[str], cells: Sequence[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    safe = [
        ["'" + c if isinstance(c, str) and re.match(r"\s*[=+\-@]", c) else c for c in row] for row in [headers, *cells]
    ]
    csv.writer(text).writerows(safe)
    return text.getvalue()
