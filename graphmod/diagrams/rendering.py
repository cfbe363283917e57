"""From DOT to the bytes of a file, with the Graphviz that pygraphviz's wheels hold."""

import contextlib
import math
import os
import re
import secrets
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMATS = ("svg", "png", "pdf", "dot", "html")

_GRAPHVIZ = threading.Lock()  # It keeps global state.
_PNG_DPI, _MOST_PIXELS, _LONGEST_SIDE = 144, 100e6, 32_000
_PADDING = 0.5  # Inches, at most, on both sides together.
# Graphviz measures type at whole pixels. Viewers do not round, and their words would be off centre or overflow.
_TYPE = re.compile(rb'(<text [^>]*font-family="DejaVu[^>]*font-size=")(10|11)\.00')
_AS_MEASURED = {b"10": b"9.60", b"11": b"11.40"}
_PDF_DATE = re.compile(rb"/CreationDate \([^)]*\)")


@contextlib.contextmanager
def _laid_out(source: str) -> Iterator[Any]:
    import pygraphviz

    with _GRAPHVIZ:
        graph = pygraphviz.AGraph(string=source)
        try:
            graph.layout(prog=graph.graph_attr.get("layout") or "dot")
            yield graph
        finally:
            graph.close()


def sizes_of(source: str) -> list[complex]:
    """The width and height of each node, in points."""
    with _laid_out(source) as graph:
        return [complex(float(node.attr["width"]), float(node.attr["height"])) * 72 for node in graph.nodes()]


def render(source: str, format: str) -> bytes:
    """As SVG, PNG or PDF."""
    with _laid_out(source) as graph:
        graph.graph_attr["layout"] = "nop2"  # Everything stays where it now is.
        if format == "png":
            graph.graph_attr["dpi"] = f"{_dpi(graph.graph_attr['bb']):.2f}"
        data = graph.draw(format=format, prog="nop2")
    if format == "svg":
        return _TYPE.sub(lambda found: found[1] + _AS_MEASURED[found[2]], data)
    # Blanks of the same length keep the file's offsets right.
    return _PDF_DATE.sub(lambda date: b" " * len(date[0]), data) if format == "pdf" else data


def _dpi(bounds: str) -> float:
    """At the usual resolution, the bitmap of a very large picture would take gigabytes."""
    left, bottom, right, top = [float(points) / 72 for points in bounds.split(",")]
    width, height = right - left + _PADDING, top - bottom + _PADDING
    return min(_PNG_DPI, math.sqrt(_MOST_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))


def format_of(path: Path) -> str:
    """The format that a path asks for. Checked first, since a large drawing takes a while."""
    if (format := path.suffix.lower().removeprefix(".")) not in FORMATS:
        problem = f"the suffix {path.suffix!r} is unknown" if path.suffix else "it has no suffix"
        raise ValueError(f"cannot draw to {str(path)!r}: {problem}. Use .svg, .png, .pdf, .dot or .html.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot draw to {str(path)!r}: the folder {str(path.parent)!r} does not exist.")
    if path.is_dir():
        raise IsADirectoryError(f"cannot draw to {str(path)!r}: it is a folder.")
    return format


def write(path: Path, data: bytes) -> None:
    """All of it or nothing: a failure leaves what was there before."""
    path = path.resolve()  # A link stays a link.
    draft = path.with_name(f".graphmod-{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)
