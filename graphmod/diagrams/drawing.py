"""`draw`, and what it returns."""

import dataclasses
import functools
import math
import os
from pathlib import Path
from typing import Any

from graphmod.diagrams import dot, rendering, subjects, timeline, wording
from graphmod.diagrams.backward import Backward
from graphmod.diagrams.closing import collapse, fit, merge_lone_boxes
from graphmod.diagrams.compact import condensed, with_units_closed, without_wrappers
from graphmod.diagrams.fitting import PAGE, fit_most, fit_whole
from graphmod.diagrams.forward import Forward
from graphmod.diagrams.layout import Layout, Ruler
from graphmod.diagrams.model import Diagram, Part
from graphmod.diagrams.page import to_html
from graphmod.diagrams.plumbing import without_plumbing, without_repeated_forms
from graphmod.diagrams.regions import with_regions
from graphmod.diagrams.repeats import fold_repeats
from graphmod.diagrams.sheet import Sheet
from graphmod.diagrams.subjects import Subject
from graphmod.planner.plan import Plan

_VIEWS = {"forward": (Forward,), "backward": (Backward,), "both": (Forward, Backward), "timeline": ()}
_STYLES, _DIRECTIONS = ("detailed", "compact"), ("down", "right", "up")
_LEAN = "Nodes that only reshape, slice, unpack or make masks are left out."
_TERSE = "A shape is given only where it changes."


class Drawing:
    """A diagram of a subject as it was when `draw` was called. It shows inline in Jupyter."""

    def __init__(
        self,
        diagram: Diagram,
        plan: Plan | None,
        view: str,
        fold: bool,
        style: str = "detailed",
        direction: str = "down",
    ) -> None:
        self._diagram, self._plan, self._view, self._fold = diagram, plan, view, fold
        self._compact, self._direction, self._ruler = style == "compact", direction, Ruler()

    @functools.cached_property
    def source(self) -> str:
        """Its DOT."""
        return self._sheet.to_dot()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as SVG, PNG, PDF, DOT or HTML, by the suffix."""
        format = rendering.format_of(path := Path(path))
        if format == "html":
            if self._compact or self._direction != "down":
                raise ValueError(
                    f"cannot draw to {str(path)!r}: the HTML page has only style='detailed' and direction='down'."
                    " Leave those out, or use .svg, .png, .pdf or .dot."
                )
            data = to_html(self._diagram, self._plan, self._view, self._fold).encode()
        else:
            data = self.source.encode() if format == "dot" else rendering.render(self._positioned, format)
        rendering.write(path, data)

    @functools.cached_property
    def _sheet(self) -> Sheet:
        if self._view == "timeline":
            assert self._plan
            return timeline.to_sheet(self._plan, self._diagram.title)
        return self._layout.plain

    @functools.cached_property
    def _layout(self) -> Layout:
        diagram = without_plumbing(self._diagram, declared=True) if self._compact else self._diagram
        if self._compact and diagram.depth is None:
            diagram = dataclasses.replace(diagram, parts=with_units_closed(diagram.parts))
        diagram = dataclasses.replace(diagram, parts=collapse(diagram.parts))
        if not self._fold:
            return self._lay_out(diagram.parts)
        parts = (folded := fold_repeats(diagram, eager=self._compact)).parts
        if diagram.depth is not None:
            return self._lay_out(collapse(fit(folded).parts))
        on_page = functools.partial(self._lay_out, page=PAGE)
        if (whole := fit_whole(parts, on_page)) and whole.columns == 1:
            return whole
        # An imported model's layers say more than its bookkeeping, so that goes before a box is cut or closed.
        if not self._compact and (lean := without_plumbing(diagram, declared=False)) is not diagram:
            parts, on_page = fold_repeats(lean).parts, functools.partial(on_page, lean=True)
            whole = fit_whole(parts, on_page) or whole
        if not whole and not self._compact:
            on_page = functools.partial(on_page, terse=True)
            whole = fit_whole(parts, on_page, last_try=True)
        return whole or fit_most(parts, on_page)

    def _lay_out(self, parts: list[Part], page: float = math.inf, *, lean: bool = False, terse: bool = False) -> Layout:
        if self._compact:
            parts = merge_lone_boxes(parts)
            parts = without_wrappers(parts) if self._diagram.depth is None else parts
        diagram = dataclasses.replace(self._diagram, parts=parts if self._compact else with_regions(parts))
        notes = [wording.footnote(diagram), _LEAN if lean else None]
        if terse and (shorter := without_repeated_forms(diagram)).values != diagram.values:
            diagram, notes = shorter, [*notes, _TERSE]
        views = [view(diagram) for view in _VIEWS[self._view]]
        pictures = [condensed(view) if self._compact else view.picture for view in views]
        for picture in pictures if _TERSE in notes else ():
            picture.drop_repeated_labels()
        footer = diagram.title, wording.legend(diagram), "\n".join(filter(None, notes))
        sheet = dot.to_sheet(pictures, *footer, compact=self._compact, direction=self._direction)
        return Layout(sheet, self._ruler, page)

    @functools.cached_property
    def _positioned(self) -> str:
        return self.source if self._view == "timeline" else self._layout.positioned().to_dot()

    def _repr_svg_(self) -> str:
        return rendering.render(self._positioned, "svg").decode()

    def __repr__(self) -> str:
        return "<Drawing: use .save(path) for a file, or .source for the DOT>"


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
    style: str = "detailed",
    direction: str = "down",
) -> Drawing:
    """Draw a graph or other module, a model, a plan or a run. Changes no weight, buffer, gradient or random state.

    `path` ends in `.svg`, `.png`, `.pdf`, `.dot` or `.html`; without it, nothing is written. `view` is `"forward"`,
    `"backward"`, `"both"` or a plan's `"timeline"`. `depth` is how many levels of nested graphs and containers to open,
    by default as many as fit on a page. With `fold`, a repeated block is drawn once; without it, everything is drawn.
    With `plan`, a graph is drawn as that plan would run it, on devices that need not be here. `style` is `"detailed"`,
    or `"compact"` for a figure in a paper. `direction` is where the forward pass goes: `"down"`, `"right"` or `"up"`.
    """
    subjects.check(subject, depth, plan)
    if not isinstance(view, str) or view not in _VIEWS:
        raise ValueError(f"the view {view!r} is unknown. Use 'forward', 'backward', 'both' or 'timeline'.")
    if not isinstance(style, str) or style not in _STYLES:
        raise ValueError(f"the style {style!r} is unknown. Use 'detailed' or 'compact'.")
    if not isinstance(direction, str) or direction not in _DIRECTIONS:
        raise ValueError(f"the direction {direction!r} is unknown. Use 'down', 'right' or 'up'.")
    if not isinstance(fold, bool):
        raise ValueError(f"fold is True or False, not {fold!r}.")
    planned = plan or subjects.plan_of(subject)
    if view == "timeline":
        if (style, direction) != ("detailed", "down"):
            raise ValueError("a timeline has no style or direction to choose. Leave those out.")
        _check_timeline(subject, planned)
    if path is not None:
        rendering.format_of(Path(path))
    diagram = subjects.read(subject, depth, gradients=True, fusion=style == "detailed", plan=plan)
    drawing = Drawing(diagram, planned, view, fold, style, direction)
    if path is not None:
        drawing.save(path)
    return drawing
