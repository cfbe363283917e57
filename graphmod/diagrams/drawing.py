"""`draw`, and what it returns."""

import os
from dataclasses import dataclass
from pathlib import Path

from graphmod.diagrams import rendering
from graphmod.diagrams.backward import backward_view
from graphmod.diagrams.forward import forward_view
from graphmod.diagrams.subjects import Subject, read

_VIEWS = {"forward": (forward_view,), "backward": (backward_view,), "both": (forward_view, backward_view)}


@dataclass(frozen=True, repr=False)
class Drawing:
    """A diagram. It shows inline in Jupyter, and `source` is its DOT."""

    source: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as SVG, PNG, PDF or DOT, by the suffix."""
        format = rendering.format_of(path := Path(path))
        rendering.write(path, rendering.render(self.source, format))

    def _repr_svg_(self) -> str:
        return rendering.render(self.source, "svg").decode()

    def __repr__(self) -> str:
        return "<Drawing: use .save(path) for a file, or .source for the DOT>"


def draw(
    subject: Subject, path: str | os.PathLike[str] | None = None, *, view: str = "forward", depth: int | None = None
) -> Drawing:
    """Draw a graph or other module, a model, a plan or a run. Changes no weight, buffer, gradient or random state.

    `path` ends in `.svg`, `.png`, `.pdf` or `.dot`; without it, nothing is written. `view` is `"forward"`,
    `"backward"` or `"both"`. `depth` is how many levels of nested graphs and containers to open, by default all.
    """
    if not isinstance(view, str) or view not in _VIEWS:
        problem = "is not available in this release" if view == "timeline" else "is unknown"
        raise ValueError(f"the view {view!r} {problem}. Use 'forward', 'backward' or 'both'.")
    if path is not None:
        rendering.format_of(Path(path))
    from graphmod.diagrams.dot import to_dot  # This imports graphviz.

    diagram = read(subject, depth, gradients=view != "forward")
    drawing = Drawing(to_dot([each(diagram) for each in _VIEWS[view]], diagram.title, diagram.workers))
    if path is not None:
        drawing.save(path)
    return drawing
