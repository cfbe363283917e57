"""Plain-text tables and sizes."""

import unicodedata
from collections.abc import Sequence

# Joiners, direction marks and the like are invisible, but part of the spelling in many scripts.
_SPELLING = "\xad\u061c\u180e\u200b\u200c\u200d\u200e\u200f\u2060"
_TAGS = range(0xE0020, 0xE0080)  # They spell some flags.


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def printable(text: str) -> str:
    """With line breaks and control characters spelled out, so that a name cannot break a table."""
    if text.isprintable():
        return text
    return "".join(each if _is_spelling(each) else each.encode("unicode_escape").decode() for each in text)


def _is_spelling(character: str) -> bool:
    """`isprintable` refuses every space but ASCII's, and characters that a font's maker has defined."""
    if character.isprintable() or character in _SPELLING or ord(character) in _TAGS:
        return True
    return unicodedata.category(character) in ("Zs", "Co")


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
