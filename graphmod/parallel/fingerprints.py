"""Telling whether a plan was made for a graph, and naming the first part that differs."""

from collections.abc import Iterator

from torch import nn

from graphmod import internals
from graphmod.calls.owners import own_tensors
from graphmod.errors import PlanError
from graphmod.graph.core import GraphCore
from graphmod.graph.data_parallel import DataParallelTable
from graphmod.ir.labels import label_of
from graphmod.ir.structure import Held, Ref
from graphmod.planner import consistency
from graphmod.planner.plan import Plan
from graphmod.tables import leaves

_LAZY = "lazy"  # It takes another class and its shapes at the first call, so it matches anything.


def fingerprint(graph: nn.Module) -> tuple[tuple[str, str], ...]:
    """Each module and node, with what a plan depends on. Dtypes, modes and the weights' values may change."""
    parts: list[tuple[str, str]] = []
    for path, module in graph.named_modules():
        parts.append((f"module {path!r}" if path else "the model", _describe(module)))
        if isinstance(module, GraphCore):
            parts += _nodes(module, f"{path}." if path else "")
    return tuple(parts)


def _describe(module: nn.Module) -> str:
    if internals.is_lazy(module):
        return _LAZY
    if isinstance(module, DataParallelTable):
        return f"DataParallelTable on {module.devices}"
    weights = internals.parameters_of(module).items()
    shapes = [
        f"{name}{list(each.shape)}" for name, each in weights if each is not None and not nn.parameter.is_lazy(each)
    ]
    return " ".join([label_of(module), *shapes])


def _nodes(graph: GraphCore, prefix: str) -> Iterator[tuple[str, str]]:
    entries = graph._structure.entries
    for entry in entries:
        callee = entry.target.key if isinstance(entry.target, Held) else label_of(entry.target)
        operands = ", ".join(entries[ref.index].name for ref in leaves((entry.args, entry.kwargs), Ref))
        pin = f" on {entry.marks.device}" if entry.marks.device else ""
        yield f"node {prefix + entry.name!r}", f"{callee}({operands}){pin}"


def check_plan(plan: Plan, graph: nn.Module) -> None:
    """Raise `PlanError` for a plan that contradicts itself, or that was made for another graph."""
    consistency.check(plan)
    if problem := next(_differences(plan, graph), None):
        raise PlanError(f"the plan was made for another graph: {problem}. Make a new one with graphmod.plan.")


def _differences(plan: Plan, graph: nn.Module) -> Iterator[str]:
    if plan.fingerprint:
        planned, found = dict(plan.fingerprint), dict(fingerprint(graph))
        for part, was in planned.items():
            if part not in found:
                yield f"{part} ({was}) is in the plan, but not in the graph"
            elif was != found[part] and _LAZY not in (was, found[part]):
                yield f"{part} is {was} in the plan, and {found[part]} in the graph"
        yield from (
            f"{part} ({now}) is in the graph, but not in the plan" for part, now in found.items() if part not in planned
        )
    holders, owners = {path for path, module in graph.named_modules() if own_tensors(module)}, dict(plan.owners)
    for path in sorted(holders ^ owners.keys()):
        where = "the graph, but not in the plan" if path in holders else "the plan, but not in the graph"
        yield f"the weights of {path!r} are in {where}"
    yield from _strangers(plan, graph)


def _strangers(plan: Plan, graph: nn.Module) -> Iterator[str]:
    """The plan's nodes that the graph has not got. Below the top, names depend on how the inputs are nested."""
    if isinstance(graph, GraphCore):
        known = {entry.name for entry in graph._structure.entries}
    elif type(graph) is nn.Sequential:
        known = set(internals.children_of(graph))
    else:
        return
    for node in plan.nodes:
        parts = node.name.split(".")
        stems = {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
        closed = node.layer == label_of(graph)  # A hook makes the whole graph one step.
        if known.isdisjoint(stems) and parts[0].rstrip("_") != "loss" and not closed:
            yield f"node {node.name!r} ({node.layer}) is in the plan, but not in the graph"
