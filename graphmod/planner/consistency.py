"""Refusing a plan that contradicts itself, whether it was read from a file or edited by hand."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from graphmod.errors import PlanError, count
from graphmod.planner.axes import PARALLELISMS
from graphmod.planner.schedule import SCHEDULES

if TYPE_CHECKING:
    from graphmod.planner.plan import NodePlan, Plan

STRATEGIES = ("single", "data", "model", "pipeline", "mixed", "sharded", "expert", *PARALLELISMS)
SHARDINGS = ("columns", "rows", "gathered", "experts")
PLACEMENTS = ("split", "copied", "whole", "undecided")
ACTIVITIES = ("forward", "backward", "weights", "recompute", "transfer", "reduce", "optimizer")
WITHIN_NODES = ("broadcast", "reduce", "exchange", "unshard", "reduce-shard")
WITHIN_GROUPS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all")
TRANSFERS = ("scatter", "gather", "send", *WITHIN_NODES, *WITHIN_GROUPS)


def check(plan: "Plan") -> None:
    if problem := next(_problems(plan), None):
        raise PlanError(f"this plan is damaged: {problem}.")


def _is_whole(number: Any, least: int) -> bool:
    return isinstance(number, int) and not isinstance(number, bool) and number >= least


def _among(subject: str, values: Collection[Any], allowed: Collection[Any]) -> Iterator[str]:
    for value in values:
        if value not in allowed:
            listed = [*map(repr, list(allowed)[:8]), *["..."] * (len(allowed) > 8)]
            yield f"{subject} {value!r}, which is none of {', '.join(listed)}"


def _problems(plan: "Plan") -> Iterator[str]:
    if not plan.devices:
        yield "it has no devices"
    yield from _among("it has the strategy", [plan.strategy], STRATEGIES)
    yield from _among("it has the schedule", [plan.schedule], SCHEDULES)
    if not _is_whole(plan.microbatches, 1):
        yield f"it has {plan.microbatches!r} micro-batches"
    if plan.shares and len(plan.shares) != len(plan.devices):
        yield f"it has {count(len(plan.shares), 'share')} for {count(len(plan.devices), 'device')}"
    for share in plan.shares:
        if isinstance(share, bool) or not isinstance(share, int | float) or not 1e-9 <= share <= 1e9:
            yield f"it has the share {share!r}, which is no number from 1e-9 to 1e9"
    yield from _group_problems(plan)
    devices, scheduled = dict.fromkeys(plan.devices), plan.scheduled
    for node in plan.nodes:
        yield from _among(f"node {node.name!r} has the placement", [node.placement], PLACEMENTS)
        yield from _among(f"node {node.name!r} is on", dict.fromkeys(node.devices), devices)
        yield from _seat_problems(node, plan, scheduled)
    for each in plan.slices:
        yield from _among(f"{each.name!r} has a slice for place", dict(each.runs), range(plan.degree))
        if not all(_is_whole(length, 0) for _, length in each.runs):
            yield f"{each.name!r} has a slice of a negative length"
    for path, device in plan.owners:
        yield from _among(f"the weights of {path!r} are on", [device], devices)
    yield from _among("it counts weights on", [device for device, _ in plan.owned_bytes], devices)
    yield from _account_problems(plan)


def _group_problems(plan: "Plan") -> Iterator[str]:
    if not _is_whole(plan.degree, 1) or plan.degree > len(plan.devices):
        yield f"it has groups of {plan.degree!r} workers, and {count(len(plan.devices), 'device')}"
    yield from _among(
        f"its groups of {plan.degree} have the parallelism",
        [plan.parallelism],
        PARALLELISMS if plan.degree > 1 else [None],
    )
    if plan.degree == 1:
        return
    for node in plan.nodes:
        if len(node.workers) > 1 and len(node.workers) % plan.degree:
            yield f"node {node.name!r} has {len(node.workers)} workers, which are no groups of {plan.degree}"
    if not plan.ranks and (plan.slices or plan.microbatches != 1 or any(node.span is not None for node in plan.nodes)):
        yield "its groups have sliced weights, micro-batches or spans, which only a plan for several processes can have"


def _seat_problems(node: "NodePlan", plan: "Plan", scheduled: bool) -> Iterator[str]:
    title, workers = f"node {node.name!r}", list(node.workers)
    if scheduled and not workers:
        yield f"{title} has no worker"
    if workers and not (set(map(type, workers)) == {int} and 0 <= min(workers) <= max(workers) < len(plan.devices)):
        yield f"{title} has the workers {workers[:16]}, and the plan has {count(len(plan.devices), 'device')}"
    if workers != sorted(set(workers)):
        yield f"{title} has the workers {workers[:16]}, which are not in rising order"
    if node.span is not None and not _is_whole(node.span, 0):
        yield f"{title} has the span {node.span!r}"
    if node.sharding is not None:
        yield from _among(f"{title} has the sharding", [node.sharding], SHARDINGS)
        if node.shards is not None and (not _is_whole(node.shards, 1) or len(workers) % node.shards):
            yield f"{title} has {node.shards!r} shards, which do not divide its {count(len(workers), 'worker')}"
        if not plan.ranks:
            yield f"{title} has sharded weights, which only a plan for several processes can have"


def _account_problems(plan: "Plan") -> Iterator[str]:
    workers = range(len(plan.devices))
    yield from _among("it has the costs", [plan.costs], ("estimated", "measured", None))
    yield from _among("it has a forecast for worker", [each.worker for each in plan.forecasts], workers)
    yield from _among("its timeline has worker", [each.worker for each in plan.timeline], workers)
    yield from _among("its timeline has the activity", [each.kind for each in plan.timeline], ACTIVITIES)
    if any(not 0 <= each.start <= each.stop for each in plan.timeline):
        yield "its timeline has an activity that stops before it starts"
    for transfer in plan.transfers:
        subject = f"the transfer of {transfer.value!r} has"
        yield from _among(f"{subject} the kind", [transfer.kind], TRANSFERS)
        yield from _among(f"{subject} worker", {*transfer.sources, *transfer.targets}.difference(workers), workers)
        if not 0 <= transfer.backward <= max(transfer.bytes, 0):
            yield f"{subject} {transfer.backward} of its {transfer.bytes} bytes in backward"
    sizes = [plan.step_time or 0, *[each.bytes for each in plan.transfers], *[size for _, size in plan.owned_bytes]]
    if min([*sizes, *[min(each.busy, each.peak_bytes) for each in plan.forecasts]]) < 0:
        yield "it has a negative time or size"
