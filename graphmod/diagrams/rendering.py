"""From DOT to the bytes of a file, with the Graphviz that pygraphviz's wheels hold."""

import math
import os
import re
import secrets
import threading
from pathlib import Path

FORMATS = ("svg", "png", "pdf", "dot")

_GRAPHVIZ = threading.Lock()  # It keeps global state.
_PNG_DPI, _MOST_PIXELS, _LONGEST_SIDE = 144, 100e6, 32_000
_SVG_SIZE = re.compile(rb'<svg width="(\d+)pt" height="(\d+)pt"')
_PDF_DATE = re.compile(rb"/CreationDate \([^)]*\)")


def render(source: str, format: str) -> bytes:
    if format == "dot":
        return source.encode()
    import pygraphviz

    dpi = _dpi(render(source, "svg")) if format == "png" else None
    with _GRAPHVIZ:
        graph = pygraphviz.AGraph(string=source)
        try:
            if dpi:
                graph.graph_attr["dpi"] = f"{dpi:.2f}"
            data = graph.draw(format=format, prog="dot")
        finally:
            graph.close()
    # Blanks of the same length keep the file's offsets right.
    return _PDF_DATE.sub(lambda date: b" " * len(date[0]), data) if format == "pdf" else data


def _dpi(svg: bytes) -> float:
    """At the usual resolution, the bitmap of a very large picture would take gigabytes."""
    width, height = [int(points) / 72 for points in _SVG_SIZE.findall(svg)[0]]
    return min(_PNG_DPI, math.sqrt(_MOST_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))


def format_of(path: Path) -> str:
    """The format that a path asks for. Checked first, since a large drawing takes a while."""
    if (format := path.suffix.lower().removeprefix(".")) not in FORMATS:
        problem = f"the suffix {path.suffix!r} is unknown" if path.suffix else "it has no suffix"
        raise ValueError(f"cannot draw to {str(path)!r}: {problem}. Use .svg, .png, .pdf or .dot.")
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
