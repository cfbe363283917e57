"""Making any text safe for Graphviz, which would otherwise read tags, entities and escapes such as `\\N` in it."""

import html
import textwrap

from graphmod.text import printable

_JOINERS = "\u200c\u200d"  # Invisible, but part of the spelling in several scripts.
_MOST_LINES = 24
_LONGEST_ATTRIBUTE = 1000  # Graphviz refuses a string of more than 16 KiB, escapes included.


def _visible(line: str) -> str:
    return "".join(each if each in _JOINERS else printable(each) for each in line)


def lines_of(text: str, width: int) -> list[str]:
    """The text as escaped lines for an HTML-like label, wrapped where they are longer than `width`."""
    lines = []
    for line in map(_visible, text.replace("\r\n", "\n").split("\n")):
        lines += [line] if len(line) <= width else textwrap.wrap(line, width, break_on_hyphens=False) or [""]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES - 1 :] = ["..."]
    # Graphviz takes an element with nothing in it for a syntax error.
    return [html.escape(line, quote=False).replace("\\", "\\\\").replace("]]", "]&#93;") or " " for line in lines]


def attribute(key: str, text: str) -> str:
    """The text as the value of an attribute."""
    backslash = "\\" * (4 if key.endswith("tooltip") else 2)  # A tooltip is unescaped twice.
    lines = [_visible(line).replace("\\", backslash) for line in text[:_LONGEST_ATTRIBUTE].split("\n")]
    return html.escape("\\n".join(lines), quote=False)
