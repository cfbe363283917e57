"""`draw`, and what it returns."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any

from graphmod.diagrams import dot, rendering, subjects, timeline, wording
from graphmod.diagrams.backward import Backward
from graphmod.diagrams.closing import collapse, fit
from graphmod.diagrams.forward import Forward
from graphmod.diagrams.layout import laid_out
from graphmod.diagrams.model import Diagram
from graphmod.diagrams.page import to_html
from graphmod.diagrams.regions import with_regions
from graphmod.diagrams.repeats import fold_repeats
from graphmod.diagrams.sheet import Sheet
from graphmod.diagrams.subjects import Subject
from graphmod.planner.plan import Plan

_VIEWS = {"forward": (Forward,), "backward": (Backward,), "both": (Forward, Backward), "timeline": ()}


class Drawing:
    """A diagram of a subject as it was when `draw` was called. It shows inline in Jupyter."""

    def __init__(self, diagram: Diagram, plan: Plan | None, view: str, fold: bool) -> None:
        self._diagram, self._plan, self._view, self._fold = diagram, plan, view, fold

    @functools.cached_property
    def source(self) -> str:
        """Its DOT."""
        return self._sheet.to_dot()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as SVG, PNG, PDF, DOT or HTML, by the suffix."""
        format = rendering.format_of(path := Path(path))
        if format == "html":
            data = to_html(self._diagram, self._plan, self._view, self._fold).encode()
        else:
            data = self.source.encode() if format == "dot" else rendering.render(self._positioned, format)
        rendering.write(path, data)

    @functools.cached_property
    def _sheet(self) -> Sheet:
        if self._view == "timeline":
            assert self._plan
            return timeline.to_sheet(self._plan, self._diagram.title)
        diagram = _collapsed(self._diagram)
        if self._fold:
            diagram = _collapsed(fit(fold_repeats(diagram)))
        diagram = dataclasses.replace(diagram, parts=with_regions(diagram.parts))
        pictures = [view(diagram).picture for view in _VIEWS[self._view]]
        return dot.to_sheet(pictures, diagram.title, wording.legend(diagram), wording.footnote(diagram))

    @functools.cached_property
    def _positioned(self) -> str:
        return self.source if self._view == "timeline" else laid_out(self._sheet).to_dot()

    def _repr_svg_(self) -> str:
        return rendering.render(self._positioned, "svg").decode()

    def __repr__(self) -> str:
        return "<Drawing: use .save(path) for a file, or .source for the DOT>"


def _collapsed(diagram: Diagram) -> Diagram:
    return dataclasses.replace(diagram, parts=collapse(diagram.parts))


def _check_timeline(subject: Any, plan: Plan | None) -> None:
    if plan is None:
        raise ValueError(
            f"a timeline shows a plan's step, and this {type(subject).__name__} has no plan."
            " Draw gm.plan(graph, example), or a model from gm.parallelize."
        )
    if not plan.timeline:
        raise ValueError("this plan has no timeline, as no shape was known. Give gm.plan an example.")


def draw(
    subject: Subject,
    path: str | os.PathLike[str] | None = None,
    *,
    view: str = "forward",
    depth: int | None = None,
    fold: bool = True,
    plan: Plan | None = None,
) -> Drawing:
    """Draw a graph or other module, a model, a plan or a run. Changes no weight, buffer, gradient or random state.

    `path` ends in `.svg`, `.png`, `.pdf`, `.dot` or `.html`; without it, nothing is written. `view` is `"forward"`,
    `"backward"`, `"both"` or a plan's `"timeline"`. `depth` is how many levels of nested graphs and containers to open,
    by default all. With `fold`, a repeated block is drawn once, and boxes close until a large graph can be read.
    With `plan`, a graph is drawn as that plan would run it, on devices that need not be here.
    """
    subjects.check(subject, depth, plan)
    if not isinstance(view, str) or view not in _VIEWS:
        raise ValueError(f"the view {view!r} is unknown. Use 'forward', 'backward', 'both' or 'timeline'.")
    if not isinstance(fold, bool):
        raise ValueError(f"fold is True or False, not {fold!r}.")
    planned = plan or subjects.plan_of(subject)
    if view == "timeline":
        _check_timeline(subject, planned)
    if path is not None:
        rendering.format_of(Path(path))
    drawing = Drawing(subjects.read(subject, depth, gradients=True, plan=plan), planned, view, fold)
    if path is not None:
        drawing.save(path)
    return drawing
