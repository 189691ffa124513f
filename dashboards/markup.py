"""Tables as Markdown and LaTeX, in which users' text stays text. The first line is the header."""

import re
import unicodedata
from collections.abc import Sequence

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--", "—": "---", "…": r"\ldots{}"}
    | {"↑": r"$\uparrow$", "↓": r"$\downarrow$", "±": r"$\pm$", "\u2018": "`", "\u2019": "'", "“": "``", "”": "''"}
    | {letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστφχψω", _GREEK.split(), strict=True)}
)
# pdfLaTeX, with no package, stops at any character but ASCII and most of the Latin letters.
_BEYOND_PDFLATEX = re.compile("[^ -~À-ž]|[ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def markdown_table(lines: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    header, *body = ([markdown_text(cell) for cell in line] for line in lines)
    table = "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))
    return table + "".join(f"\n{markdown_text(note)}\n" for note in notes)


def latex_table(lines: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> str:
    """Needs the booktabs package."""
    header, *body = (" & ".join(map(_latex_text, line)) + r" \\" for line in lines)
    width = len(lines[0])
    below = [rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {_latex_text(note)}}} \\" for note in notes]
    begin = rf"\begin{{tabular}}{{{'l' * width}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", *below, r"\end{tabular}", ""])


def _latex_text(text: str) -> str:
    """A character that pdfLaTeX cannot set is its code point there, and itself in XeLaTeX and LuaLaTeX."""
    escaped = " ".join(_CONTROL.sub(" ", unicodedata.normalize("NFC", text)).split()).translate(_LATEX)
    return _BEYOND_PDFLATEX.sub(lambda m: rf"{{\ifdefined\Umathchar {m[0]}\else[U+{ord(m[0]):04X}]\fi}}", escaped)
