"""Making any text safe for Graphviz, which would otherwise read tags, entities and escapes such as `\\N` in it."""

import html
import re
import textwrap
from collections.abc import Iterable

from graphmod.text import printable

_RUNS_CODE = re.compile(r"\s*(javascript|vbscript|data):", re.IGNORECASE)
_MOST_LINES = 24
_LONGEST_ATTRIBUTE = 1000  # Graphviz refuses a string of more than 16 KiB, escapes included.


def visible(words: str) -> str:
    """With control characters spelled out, but for line breaks."""
    return "\n".join(map(printable, words.replace("\r\n", "\n").split("\n")))


def lines_of(words: str, width: int) -> list[str]:
    """The text as escaped lines for an HTML-like label, wrapped where they are longer than `width`."""
    lines = []
    for line in visible(words).split("\n"):
        lines += [line] if len(line) <= width else textwrap.wrap(line, width, break_on_hyphens=False) or [""]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = ["..."]
    # Graphviz takes an element with nothing in it for a syntax error.
    return [html.escape(line, quote=False).replace("\\", "\\\\").replace("]]", "]&#93;") or " " for line in lines]


def attribute(key: str, words: str) -> str:
    """The text as the value of an attribute."""
    if key.lower().endswith(("url", "href")):
        words = "" if _RUNS_CODE.match(words) else words
    elif not key.endswith(("label", "tooltip")):  # Graphviz copies some, such as a font's name, into an SVG unescaped.
        words = words.replace('"', "")
    backslash = "\\" * (4 if key.endswith("tooltip") else 2)  # A tooltip is unescaped twice.
    lines = visible(words[:_LONGEST_ATTRIBUTE]).replace("\\", backslash).split("\n")
    return html.escape("\\n".join(lines), quote=False)


def text(words: str, size: int, colour: str | None = None, style: str = "", width: int = 60) -> str:
    """Words in an HTML-like label. `style` is a tag: `b` or `i`."""
    opening, closing = (f"<{style}>", f"</{style}>") if style else ("", "")
    body = "<br/>".join(opening + line + closing for line in lines_of(words, width))
    ink = f' color="{colour}"' if colour else ""
    return f'<font point-size="{size}"{ink}>{body}</font>'


def cell(content: str, **attributes: object) -> str:
    spelled = "".join(f' {key}="{value}"' for key, value in attributes.items() if value is not None)
    return f"<td{spelled}>{content}</td>"


def table(rows: Iterable[Iterable[str]], spacing: int = 0, padding: int = 1) -> str:
    """Each row is of cells."""
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<table border="0" cellborder="0" cellspacing="{spacing}" cellpadding="{padding}">{body}</table>'
