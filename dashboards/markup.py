"""Tables as Markdown and LaTeX, in which users' text stays text. The first line is the header."""

import re
from collections.abc import Sequence

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--", "…": r"\ldots{}"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$"}
)


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def markdown_table(lines: Sequence[Sequence[str]]) -> str:
    header, *body = ([markdown_text(cell) for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))


def latex_table(lines: Sequence[Sequence[str]]) -> str:
    """Needs the booktabs package."""
    header, *body = (" & ".join(" ".join(cell.split()).translate(_LATEX) for cell in line) + r" \\" for line in lines)
    begin = rf"\begin{{tabular}}{{{'l' * len(lines[0])}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])
