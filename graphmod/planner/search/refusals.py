"""What to say when nothing fits."""

import math
from collections.abc import Hashable, Sequence

from graphmod.errors import PlanError, count
from graphmod.planner.search.merging import condense
from graphmod.planner.search.problem import Problem
from graphmod.text import format_bytes


def check_room(grouped: Problem, nodes: Sequence[Hashable], devices: int, memory: float, contiguous: bool) -> None:
    """Refuse what arithmetic alone shows cannot fit."""
    total = sum(grouped.memory)
    _check_units(grouped, nodes, devices, memory, "share a group", "or split it")
    if total > devices * grouped.capacity:
        raise PlanError(
            f"{_heading(devices, memory, proved=True)}\n"
            f"  The nodes need {_size(total)} in all, and the devices hold {_size(devices * memory)}.\n"
            f"  It takes at least {math.ceil(total / grouped.capacity)} such devices, "
            f"or at least {_size(total / devices)} on each."
        )
    if contiguous and total:
        reason = "must share a device, as forward edges lead from group to group and back"
        _check_units(condense(grouped), nodes, devices, memory, reason, "or pass contiguous=False")


def _check_units(
    problem: Problem, nodes: Sequence[Hashable], devices: int, memory: float, reason: str, remedy: str
) -> None:
    if (need := max(problem.memory)) <= problem.capacity:
        return
    largest = problem.memory.index(need)
    names = [repr(node) for node, unit in zip(nodes, problem.unit_of, strict=True) if unit == largest]
    listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
    subject = f"Node {listed} needs" if len(names) == 1 else f"Nodes {listed} {reason}, and need"
    raise PlanError(
        f"{_heading(devices, memory, proved=True)}\n"
        f"  {subject} {_size(need)}.\n"
        f"  More devices will not help. Give each at least that much, {remedy}."
    )


def no_fit(usage: Sequence[float], devices: int, memory: float, *, proved: bool, contiguous: bool) -> PlanError:
    """The error for a search whose closest placement fills the devices to `usage`."""
    return PlanError(
        f"{_heading(devices, memory, proved=proved, kind='contiguous placement' if contiguous else 'placement')}\n"
        f"  The nodes need {_size(sum(usage))} in all, of {_size(devices * memory)}, but do not divide evenly enough.\n"
        f"  {_size(max(usage))} on each device would be enough. "
        f"More devices{' or contiguous=False' if contiguous else ''} may also help."
    )


def _heading(devices: int, memory: float, *, proved: bool, kind: str = "placement") -> str:
    where = f"{count(devices, 'device')} of {_size(memory)}"
    if proved:
        return f"no {kind} fits on {where} (proved)."
    return f"no {kind} that fits on {where} was found within the search's budget; one may still exist."


def _size(size: float) -> str:
    """Exact as well as readable: a need and a limit may round to the same figure."""
    exact = f"{int(size) if size == int(size) else size:,} B"
    return exact if size < 1024 else f"{format_bytes(size)} ({exact})"
