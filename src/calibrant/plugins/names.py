"""How a part is named. A suite says `mine.py:Shrink` or `base_rate`, and reading it pins the name to that code.

A pinned name, as in `/study/mine.py:Shrink@FINGERPRINT`, is what steps and records hold. Built-in names stay bare.
"""

import re
from typing import NamedTuple, Self

_FORM = re.compile(r"(?:(.+\.py):)?(.*?)(?:@([0-9a-f]{24}))?", re.DOTALL)


class PartName(NamedTuple):
    file: str | None
    short: str
    fingerprint: str | None = None

    @classmethod
    def parse(cls, name: str) -> Self:
        match = _FORM.fullmatch(name)
        assert match is not None
        return cls(*match.groups())

    @property
    def unpinned(self) -> str:
        """As a suite in any folder would say it."""
        return f"{self.file}:{self.short}" if self.file else self.short

    def __str__(self) -> str:
        return f"{self.unpinned}@{self.fingerprint}" if self.fingerprint else self.unpinned


def short_name(name: str) -> str:
    """What results and messages call the part: its name without file or fingerprint."""
    return PartName.parse(name).short
