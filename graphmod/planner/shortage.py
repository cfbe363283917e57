"""The error for a job that does not fit: the numbers, and what would help."""

from collections.abc import Iterator

from graphmod.errors import PlanError, count
from graphmod.planner.account import describe
from graphmod.planner.axes import in_words
from graphmod.planner.job import Task
from graphmod.planner.meshes import MeshSearch
from graphmod.planner.simulator import Outcome
from graphmod.text import format_bytes


def no_room(search: MeshSearch) -> PlanError:
    nearest = min(search.outcomes, key=lambda each: each.load)
    cluster, worker = search.cluster, nearest.fullest
    usage, device = nearest.usage[worker], cluster.devices[worker]
    place = f"rank {worker} ({device})" if cluster.ranks else device
    subject = f"no plan on the mesh {in_words(search.fixed)}" if search.fixed else "no plan"
    subject = subject if search.asked == "auto" else f"no {search.asked!r} plan"
    lines = [
        f"{subject} that fits was found for {count(len(cluster.devices), 'device')}.",
        f"  nearest: {nearest.candidate.strategy!r}, with {describe(nearest.candidate)}",
        f"  {place} would own {format_bytes(usage.owned)} of weights, gradients and optimizer state, needs"
        f" {format_bytes(nearest.needed)} at its peak with a margin of {nearest.margin - 1:.0%},"
        f" and has {format_bytes(cluster.capacities[worker] or 0)}.",
        *_largest(nearest),
        "  What would help:",
        *[f"  - {remedy}" for remedy in _remedies(search, nearest)],
    ]
    return PlanError("\n".join(lines))


def _activation(task: Task) -> float:
    return task.whole.output + task.whole.saved


def _largest(nearest: Outcome) -> Iterator[str]:
    job, meshes = nearest.program.job, nearest.program.meshes
    if here := [index for index in job.nodes if nearest.fullest in meshes[index]]:
        heavy = max(here, key=job.lasting_bytes.__getitem__)
        wide = max(job.nodes, key=lambda index: _activation(job.tasks[index]) / nearest.program.homes[index].shards)
        task = job.tasks[wide]
        if job.lasting_bytes[heavy]:
            size = format_bytes(job.lasting_bytes[heavy])
            yield f"  largest weights: node {job.tasks[heavy].name!r} ({job.tasks[heavy].layer}), {size} with state"
        size, rows = format_bytes(_activation(task)), min(task.rows, job.rows // job.degree)
        whole = f"; it needs the whole batch, because it {task.reason}" if task.reason else ""
        yield f"  largest activation: node {task.name!r} ({task.layer}), {size} for {count(rows, 'row')}{whole}"


def _remedies(search: MeshSearch, nearest: Outcome) -> Iterator[str]:
    job, cluster = search.job, search.cluster
    usage, capacity = nearest.usage[nearest.fullest], cluster.capacities[nearest.fullest] or 0
    if search.asked != "auto" or search.microbatches or search.fixed:
        freer = MeshSearch(job, cluster, "auto", None, divide=search.divide).run()
        if freer:
            option = "mesh" if search.fixed else "microbatches"
            change = "strategy='auto'" if search.asked != "auto" else f"leaving `{option}` to the planner"
            yield f"{change}, which fits in {format_bytes(freer.needed)} with {describe(freer.candidate)}"
    yield f"{format_bytes(nearest.needed)} of memory a device (memory={int(nearest.needed) + 1})"
    if usage.lasting < 0.9 * capacity and job.rows > len(cluster.devices):
        yield f"a smaller batch than {job.rows}, adding up the gradients of several steps"
        if job.training and not job.streams:
            yield "a standard loss as `loss=`, so that `step` can finish each micro-batch before the next"
    if cluster.ranks and job.rows < len(cluster.devices):
        yield f"a batch of at least {len(cluster.devices)} rows: weights are sharded only over ranks that get a row"
    elif (heaviest := max(job.lasting_bytes, default=0)) < capacity:
        yield "more devices"
    elif not cluster.ranks:
        yield f"graphmod.launch, where a layer of {format_bytes(heaviest)} can be sharded; or smaller layers"
    else:
        yield "more ranks, or smaller layers"
    if state := sum(weight.state for weight in job.weights):
        yield f"an optimizer with less state, which is {format_bytes(state)} in all; or optimizer=None, for inference"
    if any(task.mesh and nearest.fullest in task.mesh for task in job.tasks):
        yield f"fewer pins and data-parallel tables on {cluster.devices[nearest.fullest]}"
