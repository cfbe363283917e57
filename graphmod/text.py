"""Plain-text tables and sizes."""

from collections.abc import Sequence


def format_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def printable(text: str) -> str:
    """With line breaks and control characters spelled out, so that a name cannot break a table."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the heading."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
