"""A plan in words and tables. However large the plan, this stays a few screens long."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from graphmod.errors import count
from graphmod.planner.axes import in_words
from graphmod.planner.consistency import WITHIN_GROUPS
from graphmod.text import columns, format_bytes, printable

if TYPE_CHECKING:
    from graphmod.planner.plan import Forecast, NodePlan, Plan

_NODE_LINES, _LAYOUT_LINES, _WORKER_LINES, _TRANSFER_LINES = 60, 40, 16, 12
# For the kinds of transfer that many nodes make alike: its name, and what it carries.
_COLLECTIVES = {
    "broadcast": ("broadcast", "weights of"),
    "reduce": ("reduce", "gradients of"),
    "unshard": ("all-gather", "weights of"),
    "reduce-shard": ("reduce-scatter", "gradients of"),
} | {kind: (kind, "values in the groups of") for kind in WITHIN_GROUPS}


def format_seconds(seconds: float) -> str:
    scale, unit = (1.0, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.0009995 else (1e6, "us")
    return f"{seconds * scale:.0f} {unit}" if seconds * scale >= 99.95 else f"{seconds * scale:.3g} {unit}"


def format_ranges(numbers: Iterable[int]) -> str:
    """`0-3, 6` for 0, 1, 2, 3 and 6."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(texts if len(texts) <= 6 else [*texts[:4], "...", texts[-1]])


def describe_plan(plan: "Plan") -> str:
    sections = [_heading(plan), _nodes(plan), _layouts(plan), _workers(plan), _transfers(plan), _alternatives(plan)]
    return "\n\n".join(filter(None, sections))


def _heading(plan: "Plan") -> str:
    devices = plan.devices if len(plan.devices) <= 8 else (*plan.devices[:2], "...", plan.devices[-1])
    where = printable(", ".join(devices))
    if plan.ranks or len(plan.devices) > 8:
        where = f"{count(len(plan.devices), 'rank' if plan.ranks else 'device')} ({where})"
    batches = f", in {plan.microbatches} micro-batches" if plan.microbatches > 1 else ""
    if plan.schedule != "1f1b":
        batches += f', with the schedule "{plan.schedule}"'
    lines = [f'Plan: strategy "{plan.strategy}" on {where}{batches}']
    if len(mesh := plan.mesh) > 1 or plan.degree > 1 or "shard" in mesh:
        lines += [f"Mesh: {in_words(mesh)}." if mesh else f"Groups: {plan.parallelism} {plan.degree}."]
    if plan.reason:
        lines.append(f"Chosen because {printable(plan.reason)}.")
    if plan.step_time is not None:
        lines.append(f"Predicted step: {format_seconds(plan.step_time)}, from {plan.costs} costs.")
    return "\n".join([*lines, *map(printable, plan.notes)])


def _place(plan: "Plan", workers: Sequence[int]) -> str:
    if len(workers) == len(plan.devices) > 1:
        return "all"
    names = [plan.devices[worker] for worker in workers]
    if plan.ranks or len(workers) > 4 or any(plan.devices.count(name) > 1 for name in names):
        return f"{'rank' if plan.ranks else 'worker'}{'s' * (len(workers) > 1)} {format_ranges(workers)}"
    return ", ".join(names)


def _shortened(rows: list[tuple[str, ...]], limit: int, noun: str) -> list[tuple[str, ...]]:
    if len(rows) <= limit:
        return rows
    gap = (f"... {len(rows) - limit + 1} more {noun}", *[""] * (len(rows[0]) - 1))
    return [*rows[: limit - limit // 4 - 1], gap, *rows[-(limit // 4) :]]


def _table(heading: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    """Without the columns that are empty."""
    kept = [place for place in range(len(heading)) if any(row[place] for row in rows)]
    return columns([[row[place] for place in kept] for row in (heading, *rows)]) if rows else ""


def _nodes(plan: "Plan") -> str:
    def cells(node: "NodePlan") -> tuple[str, ...]:
        by_group = node.rows if len(node.rows) % plan.degree else node.rows[:: plan.degree]
        rows = "+".join(map(str, by_group))
        if len(by_group) > 4:
            rows = " or ".join(map(str, sorted(set(node.rows)))) + " each"
        gathered = f"weights in {node.shards} shards" if node.shards else "weights sharded"
        sharded = {"gathered": gathered, None: ""}.get(node.sharding, f"weights by {node.sharding}")
        if node.sharding == "experts":
            sharded = f"experts spread over {node.shards or len(node.workers)}"
        piped = plan.microbatches > 1 and node.placement == "whole" and node.reason in (None, "is pinned")
        how = ", ".join(
            filter(
                None, ["in micro-batches" if piped else node.placement, sharded, "recomputed" * (node.span is not None)]
            )
        )
        where = _place(plan, node.workers) if node.workers else ", ".join(node.devices)
        return how, where, rows, node.reason or ""

    rows: list[tuple[str, ...]] = []
    for rest, group in itertools.groupby(plan.nodes, cells):
        run = list(group)
        if len(plan.nodes) > _NODE_LINES and len(run) > 2:
            rows.append((f"{run[0].name} ... {run[-1].name}", count(len(run), "node"), *rest))
        else:
            rows += [(node.name, node.layer, *rest) for node in run]
    return _table(("node", "layer", "runs", "on", "rows", "because it"), _shortened(rows, _NODE_LINES, "lines"))


def _layouts(plan: "Plan") -> str:
    """What groups divide, and how. Names that differ only in their first number share a line."""
    lines: dict[tuple[str, str, str], list[str]] = {}
    parts = [(each.name, "weight", f"Shard({each.dim})") for each in plan.slices]
    parts += [(node.name, "value", node.layout) for node in plan.nodes if node.layout not in (None, "Replicate")]
    for name, kind, layout in parts:
        lines.setdefault((re.sub(r"(?<![^.])\d+(?![^.])", "*", name, count=1), kind, layout or ""), []).append(name)
    rows: list[tuple[str, ...]] = [
        (names[0] if len(names) == 1 else f"{pattern} ({len(names)})", *rest)
        for (pattern, *rest), names in lines.items()
    ]
    return _table(("within a group", "", "placement"), _shortened(rows, _LAYOUT_LINES, "lines"))


def _workers(plan: "Plan") -> str:
    if not plan.forecasts:
        owned = ", ".join(f"{printable(device)} {format_bytes(size)}" for device, size in plan.owned_bytes[:16])
        return f"Weights, gradients and optimizer state: {owned}"
    seated: list[list[str]] = [[] for _ in plan.devices]
    for node in plan.nodes:
        for worker in node.workers:
            seated[worker].append(node.name)

    def cells(forecast: "Forecast") -> tuple[str, ...]:
        names = seated[forecast.worker]
        nodes = ", ".join(names) if len(names) <= 3 else f"{names[0]} ... {names[-1]} ({len(names)})"
        limit = "" if forecast.capacity is None else f" of {format_bytes(forecast.capacity)}"
        return format_seconds(forecast.busy), format_bytes(forecast.peak_bytes) + limit, nodes or "none"

    rows: list[tuple[str, ...]] = []
    for rest, group in itertools.groupby(plan.forecasts, cells):
        run = list(group)
        if len(plan.forecasts) > _WORKER_LINES and len(run) > 1:
            rows.append((format_ranges(each.worker for each in run), f"{run[0].device} ...", *rest))
        else:
            rows += [(str(each.worker), each.device, *rest) for each in run]
    heading = ("rank" if plan.ranks else "worker", "device", "busy", "peak memory", "nodes")
    return _table(heading, _shortened(rows, _WORKER_LINES, "lines"))


def _transfers(plan: "Plan") -> str:
    """Collectives of one kind share a line. Of many lines, the largest are shown."""
    lines: dict[tuple[object, ...], list[int]] = {}
    by_workers = plan.degree == 1 and "shard" not in plan.mesh
    for index, each in enumerate(plan.transfers):
        ends = (each.targets if each.kind == "broadcast" else each.sources) if by_workers else ()
        lines.setdefault((each.kind, ends) if each.kind in _COLLECTIVES else (index,), []).append(index)
    rows = []
    for group in [[plan.transfers[index] for index in indices] for indices in lines.values()]:
        first, size = group[0], sum(each.bytes for each in group)
        what = first.value if len(group) == 1 else count(len(group), "node")
        kind, carried = _COLLECTIVES.get(first.kind, (first.kind, "within" * (first.kind == "exchange")))
        kind = "all-reduce" if kind == "reduce" and plan.ranks else kind
        subject = f"{carried} {what}" if carried else f"{what} to {first.reader or 'the output'}"
        sources, targets = (sorted({w for each in group for w in getattr(each, end)}) for end in ("sources", "targets"))
        rows.append((size, (kind, subject, _place(plan, sources) if sources else "caller", _place(plan, targets))))
    order = sorted(range(len(rows)), key=lambda index: -rows[index][0])
    shown = [(*rows[index][1], format_bytes(rows[index][0])) for index in sorted(order[:_TRANSFER_LINES])]
    if rest := order[_TRANSFER_LINES:]:
        shown.append(("", f"{len(rest)} smaller", "", "", format_bytes(sum(rows[index][0] for index in rest))))
    return _table(("transfer", "of", "from", "to", "bytes a step"), shown)


def _alternatives(plan: "Plan") -> str:
    rows: list[tuple[str, ...]] = [
        (each.strategy, each.description, format_seconds(each.step_time), format_bytes(each.peak_bytes), each.reason)
        for each in plan.alternatives
    ]
    return _table(("alternative", "with", "step", "peak memory", "lost because it"), rows)
