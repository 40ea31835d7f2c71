"""The full table in Markdown and LaTeX. Users' names stay text in each."""

import re

from pylatexenc.latexencode import unicode_to_latex

from ..plain_text import one_line
from ..results import Results
from ._layout import TEXT_COLUMNS, lay_out
from ._reading import findings


def _markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", one_line(text))
    return re.sub(r"(:(?=//)|(?<=www)\.)", r"\\\1", escaped)  # Or it would become a link.


def markdown_table(results: Results) -> str:
    layout = lay_out(results)
    lines = []
    for block in layout.blocks:
        rule = ["---" if at < TEXT_COLUMNS else "---:" for at in range(len(block.header))]
        header, *rows = ([_markdown(cell) for cell in row] for row in (block.header, *block.cells))
        lines += [f"# {_markdown(block.title)}", ""]
        lines += [*(f"| {' | '.join(row)} |" for row in (header, rule, *rows)), ""]
    lines += [_markdown(" ".join(findings(results))), ""]
    lines += [f"- {_markdown(text)}" for text in (*layout.marks, *layout.footer)]
    lines += ["", "Made by:", "", *(f"    {one_line(line)}" for line in results.commands), ""]
    return "\n".join(lines)


def _latex(text: str) -> str:
    # The braces stop a leading [ or * from being read as an argument of the \\ before it.
    return "{" + unicode_to_latex(one_line(text), unknown_char_policy="unihex") + "}"


def latex_table(results: Results) -> str:
    layout = lay_out(results)
    notes = "\n".join(_latex(text) for text in (*layout.marks, *layout.footer))
    lines = [r"% Needs \usepackage[T1]{fontenc} and \usepackage{booktabs,graphicx}."]
    for block in layout.blocks:
        columns = "l" * TEXT_COLUMNS + "r" * (len(block.header) - TEXT_COLUMNS)
        header, *rows = (
            " & ".join(map(_latex, row)) + r" \\" for row in (block.header, *block.cells)
        )
        lines += [
            r"\begin{table*}",
            rf"\caption{_latex(block.title)}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            *[rf"\par\smallskip{{\footnotesize {notes}\par}}"] * (block is layout.blocks[-1]),
            r"\end{table*}",
        ]
    return "\n".join([*lines, ""])
