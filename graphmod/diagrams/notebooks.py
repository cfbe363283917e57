"""Showing graphs, models, plans and runs inline in Jupyter. Their own packages may not import this one."""

from typing import Any

from graphmod.diagrams.drawing import draw
from graphmod.diagrams.measuring import RunReader
from graphmod.graph.graph import Graph
from graphmod.parallel.model import ParallelModel
from graphmod.planner.plan import Plan
from graphmod.runtime.run import Run


def _repr_svg_(subject: Any) -> str:
    both = isinstance(subject, Run) and RunReader(subject).differentiated
    return draw(subject, view="both" if both else "forward")._repr_svg_()


def show_inline() -> None:
    for kind in (Graph, ParallelModel, Plan, Run):
        setattr(kind, _repr_svg_.__name__, _repr_svg_)
