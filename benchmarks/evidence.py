"""`make paper`: rewrites the marked tables of docs/evidence from the figures that are kept there. It trains nothing.

Arguments name studies to run first, whose figures then replace the kept ones: a suite of benchmarks/suites, such as
paper-sst2, or one of `_STUDIES`.
"""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks import combining, dac_plus, paper, traffic
from benchmarks.kept import FOLDER, kept_studies
from benchmarks.study import SUITES, of_suite

PAGES = {"paper.md": paper, "dac-plus.md": dac_plus, "traffic.md": traffic, "combining.md": combining}
_STUDIES = traffic.STUDIES | combining.STUDIES
NAMES = [*sorted(path.stem for path in SUITES.glob("*.yaml")), *_STUDIES]


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in NAMES]:
        sys.exit(f"there is no study {unknown[0]}; choose among {', '.join(NAMES)}")
    for name in names:
        _STUDIES.get(name, of_suite)(name).save()
    if lacking := sorted(set(NAMES) - {study.name for study in kept_studies()}):
        sys.exit(
            f"no figures are kept of {', '.join(lacking)}, so no table was rewritten; `make paper RUN=NAME` runs one"
        )
    for page, text in rewritten_pages().items():
        page.write_text(text, "utf-8")


def rewritten_pages() -> dict[Path, str]:
    studies = {study.name: study for study in kept_studies()}
    pages = {FOLDER.parent / name: module.tables(studies) for name, module in PAGES.items()}
    return {page: with_tables(page.read_text("utf-8"), tables) for page, tables in pages.items()}


def with_tables(text: str, tables: Mapping[str, str]) -> str:
    """Replaces what stands between `<!-- name -->` and `<!-- end -->`, for the names given."""

    def replaced(marked: re.Match[str]) -> str:
        return f"{marked[1]}\n{tables[marked[2]]}\n{marked[3]}" if marked[2] in tables else marked[0]

    return re.sub(r"(<!-- ([\w-]+) -->\n).*?(<!-- end -->)", replaced, text, flags=re.DOTALL)


if __name__ == "__main__":
    main(sys.argv[1:])
