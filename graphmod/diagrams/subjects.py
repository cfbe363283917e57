"""Reading whatever can be drawn or summarised."""

from typing import Any

from torch import nn

from graphmod.diagrams import placing
from graphmod.diagrams.closing import limit_depth
from graphmod.diagrams.flaws import mark_flaws
from graphmod.diagrams.fusing import mark_fusion
from graphmod.diagrams.gradients import trace_gradients
from graphmod.diagrams.measuring import RunReader
from graphmod.diagrams.model import Diagram, blocks_in
from graphmod.diagrams.modules import read_module
from graphmod.diagrams.nesting import nest
from graphmod.diagrams.plans import read_plan
from graphmod.graph.node import Node
from graphmod.parallel.fingerprints import check_plan
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.opening import is_for_opened
from graphmod.planner.plan import Plan
from graphmod.runtime.run import Run

Subject = nn.Module | Plan | Run


def check(subject: Any, depth: Any, plan: Any = None) -> None:
    if not isinstance(subject, Subject):
        hint = " Make a graph of it first: gm.Graph(inputs, node)." if isinstance(subject, Node) else ""
        raise TypeError(f"expected a Graph or other module, a Plan or a Run, received {type(subject).__name__}.{hint}")
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"depth is the number of levels to open, 0 or more, or None for all; not {depth!r}.")
    if plan is not None:
        if not isinstance(plan, Plan):
            raise TypeError(f"`plan` is what graphmod.plan returns, not {type(plan).__name__}.")
        if not isinstance(subject, nn.Module) or isinstance(subject, ParallelModel):
            raise TypeError(f"`plan` goes with a graph or plain module, not with a {type(subject).__name__}.")
        check_plan(plan, subject)


def plan_of(subject: Subject) -> Plan | None:
    if isinstance(subject, Run):
        return RunReader(subject).plan
    return subject if isinstance(subject, Plan) else subject.plan if isinstance(subject, ParallelModel) else None


def _as_planned(model: ParallelModel) -> nn.Module:
    """The graph of its latest call, if it was opened."""
    return model._own_executor().module if is_for_opened(model.plan, model.module) else model.module


def read(
    subject: Subject, depth: int | None, *, gradients: bool, fusion: bool = False, plan: Plan | None = None
) -> Diagram:
    """Boxes below `depth` are marked as closed. It can also find where `gradients` go, and what `fusion` would join."""
    if isinstance(subject, Run):
        run = RunReader(subject)
        placing.apply_run(diagram := read_module(run.module, gradients=gradients, run=run), run)
    elif isinstance(subject, Plan):
        placing.apply_plan(diagram := read_plan(subject), subject)
    else:
        module = (plan and plan.opened) or subject
        if isinstance(subject, ParallelModel):
            module, plan, fusion = _as_planned(subject), subject.plan, fusion and subject._compile is None
        diagram = read_module(module, gradients=gradients, plan=plan)
        if plan:
            placing.apply_plan(diagram, plan)
        if fusion:
            mark_fusion(diagram, module, plan)
    placing.hoist_gathers(diagram)
    for block in blocks_in(diagram.parts):  # Reading a size is worth an edge only where it moves bytes.
        block.operands = tuple(port for port in block.operands if port.moves or not port.measured)
    if gradients:
        trace_gradients(diagram)
    mark_flaws(diagram)
    parts, diagram.depth = nest(diagram.parts, diagram.modules), depth
    diagram.parts = parts if depth is None else limit_depth(parts, depth)
    return diagram
