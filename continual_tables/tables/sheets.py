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


def _is_number(cell: str) -> bool:
    return bool(re.match(r"-?\d[\d.e+-]*( [±(]|$)|-( \(|$)", cell))


def tabulated(table: Sheet, form: str, escape: Callable[[str], str]) -> str:
    marked = any(row[-1] for row in table.cells)  # The last column holds the notes' marks.
    keep = len(table.headers) if marked else len(table.headers) - 1
    cells = [[escape(cell) for cell in row[:keep]] for row in table.cells]
    numbers = [n > 0 and form == "pipe" and all(_is_number(row[n]) for row in table.cells) for n in range(keep)]
    sides = ["right" if right else "left" for right in numbers]
    return tabulate(cells, list(map(escape, table.headers[:keep])), form, disable_numparse=True, colalign=sides)


def markdown(table: Sheet) -> str:
    lines = "\n".join(f"- {escape_markdown(line)}" for line in table.lines)
    return f"{tabulated(table, 'pipe', escape_markdown)}\n\n{lines}".strip()


def _latex_column(table: Sheet, column: int) -> list[str]:
    """Numbers are set flush right, and padded so that their means and their ± stand below one another."""
    texts = [row[column] for row in table.cells]
    if column == 0 or not all(map(_is_number, texts)):
        return ["l", *map(escape_latex, [table.headers[column], *texts])]
    widest, cells = max((text.partition(" ± ")[2] for text in texts), key=len), []
    for line, text in enumerate(texts):
        mean, _, spread = text.partition(" ± ")
        cell = mean.replace("-", "$-$") if mean != "-" else "--"
        if (line, column) in table.bold:
            cell = rf"\textbf{{{cell}}}"
        if spread:
            cell += r" $\pm$ " + r"\phantom{0}" * (len(widest) - len(spread)) + spread
        elif widest:
            cell += rf"\phantom{{ $\pm$ {widest}}}"
        cells.append(cell)
    return ["r", escape_latex(table.headers[column]), *cells]


def latex(tables: Sequence[Sheet]) -> str:
    """The tables alone, with no notes."""
    parts = [r"% \usepackage{booktabs}"]
    for table in tables:
        sides, *rows = zip(*(_latex_column(table, n) for n in range(len(table.headers) - 1)), strict=True)
        header, *body = (" & ".join(row) + r" \\" for row in rows)
        parts += [rf"\begin{{tabular}}{{{''.join(sides)}}}", r"\toprule", header, r"\midrule", *body]
        parts += [r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(parts)


def as_csv(headers: list[str], cells: Sequence[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    for row in [headers, *cells]:
        csv.writer(text).writerow("'" + c if isinstance(c, str) and re.match(r"\s*[=+\-@]", c) else c for c in row)
    return text.getvalue()
