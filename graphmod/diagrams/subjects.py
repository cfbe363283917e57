"""Reading whatever can be drawn or summarised."""

from typing import Any

from torch import nn

from graphmod.diagrams.measuring import RunReader
from graphmod.diagrams.model import Diagram
from graphmod.diagrams.modules import read_module
from graphmod.diagrams.plans import placements_of, read_plan
from graphmod.graph.node import Node
from graphmod.parallel.model import ParallelModel
from graphmod.planner.plan import Plan
from graphmod.runtime.run import Run

Subject = nn.Module | Plan | Run


def read(subject: Any, depth: int | None, *, gradients: bool) -> Diagram:
    """With `gradients`, also find out which operands each gradient reaches."""
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"depth is the number of levels to open, 0 or more, or None for all; not {depth!r}.")
    if isinstance(subject, Run):
        run = RunReader(subject)
        diagram = read_module(run.module, depth, gradients=gradients, run=run, placements=run.placements())
        diagram.workers = run.workers
        return diagram
    if isinstance(subject, Plan):
        plan, diagram = subject, read_plan(subject, depth)
    elif isinstance(subject, ParallelModel):
        plan = subject.plan
        diagram = read_module(subject.module, depth, gradients=gradients, placements=placements_of(plan))
    elif isinstance(subject, nn.Module):
        return read_module(subject, depth, gradients=gradients)
    else:
        hint = " Make a graph of it first: gm.Graph(inputs, node)." if isinstance(subject, Node) else ""
        raise TypeError(f"expected a Graph or other module, a Plan or a Run, received {type(subject).__name__}.{hint}")
    diagram.workers, diagram.owned_bytes = plan.devices, plan.owned_bytes
    return diagram
