"""Tables as Markdown and as LaTeX, in which every text stays text."""

import re
from collections.abc import Sequence

from mpdl_jax.evaluation.summary import Table
from mpdl_jax.terminal import printable

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    '"': "''",
    "±": r"$\pm$",
    "<": "$<$",
    ">": "$>$",
    "[": "{[}",
    "*": "{*}",
}


def markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_<>\[\]|&$~#])", r"\\\1", printable(text).strip())

    lines = []
    for table in tables:
        rule = ["---"] + ["---:"] * (len(table.header) - 1)
        rows = [[("&emsp;" if cell.startswith("  ") else "") + escape(cell) for cell in row] for row in table.rows]
        body = [f"| {' | '.join(row)} |" for row in (list(map(escape, table.header)), rule, *rows)]
        lines += [f"**{escape(table.title)}**", "", *body, ""]
    return "\n".join([*lines, *(f"- {escape(line)}" for line in notes), ""])


def latex(table: Table, notes: Sequence[str]) -> str:
    """It needs no package. With graphicx, a table that is too wide shrinks to fit."""

    def escape(text: str) -> str:
        return re.sub(r'[\\~^|"±<>\[*&%$#_{}]', lambda sign: _LATEX.get(sign[0], f"\\{sign[0]}"), printable(text))

    def line(label: str, *cells: str) -> str:
        figures = (escape(cell).replace("-", "$-$") for cell in cells)
        return " & ".join([(r"\quad" if label.startswith("  ") else "") + escape(label), *figures]) + r" \\"

    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{escape(table.title)}.}}",
            r"\setbox0\hbox{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"\hline",
            " & ".join(map(escape, table.header)) + r" \\",
            r"\hline",
            *(line(*row) for row in table.rows),
            r"\hline",
            r"\end{tabular}}%",
            r"\ifdim\wd0>\linewidth\ifdefined\resizebox\setbox0\hbox{\resizebox{\linewidth}{!}{\box0}}\fi\fi",
            r"\leavevmode\box0",
            r"\par\smallskip\raggedright",
            *map(escape, notes),
            r"\end{table}",
            "",
        ]
    )
