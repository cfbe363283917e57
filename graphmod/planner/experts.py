"""The price of putting a layer's experts on different ranks. Every expert is taken to get equally many tokens."""

from collections.abc import Sequence

from graphmod.errors import PlanError
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Cost, Job, Task, Workers


def expert_shards(task: Task, workers: int) -> int:
    """How many workers hold one copy: the most that divide all, and each get an expert. Failing that, all."""
    return next((shards for shards in range(min(task.experts, workers), 1, -1) if workers % shards == 0), workers)


def largest_share(task: Task, workers: int) -> float:
    """Of the experts, on one worker."""
    return -(-task.experts // expert_shards(task, workers)) / task.experts


def routed_bytes(task: Task, workers: int, microbatches: int) -> tuple[float, float]:
    """What one worker sends to the experts for a micro-batch, and what it gets back."""
    return task.routed[0] / workers / microbatches, task.routed[1] / workers / microbatches


def expert_cost(task: Task, own: Cost, together: Cost, workers: int, microbatches: int, swaps: list[float]) -> Cost:
    """From the layer's costs for a worker's `own` rows, and for those of a copy's workers `together`.

    `swaps` are the seconds of the all-to-alls: of the counts, the tokens and the results.
    """
    share, (out, back) = largest_share(task, workers), routed_bytes(task, workers, microbatches)
    busiest = Cost(*[each * share for each in together])
    buffers = (out + back) * (1 + share * expert_shards(task, workers))
    return own._replace(
        forward=busiest.forward + sum(swaps),
        backward=(busiest.backward + sum(swaps[1:])) * bool(own.backward),
        saved=busiest.saved,
        forward_peak=busiest.forward_peak + buffers,
        backward_peak=busiest.backward_peak + buffers,
        lean_peak=busiest.lean_peak + buffers,
    )


def may_place(job: Job, index: int, workers: int) -> bool:
    task = job.tasks[index]
    return task.experts > 1 and not (task.reason or task.copied or task.entangled) and 1 < workers <= task.rows


def placeable(job: Job, meshes: Sequence[Workers]) -> dict[int, str]:
    """The shardings of all the layers whose experts can be spread."""
    return {at: "experts" for at in job.nodes if may_place(job, at, len(job.tasks[at].mesh or meshes[at]))}


def demanded(job: Job, cluster: Cluster, meshes: Sequence[Workers]) -> dict[int, str]:
    """The same for the strategy `"expert"`, which must find some."""
    if not cluster.ranks:
        raise PlanError("strategy='expert' puts experts in different processes.\n  Run under launch or torchrun.")
    if placed := placeable(job, meshes):
        return placed
    if task := next((each for each in job.tasks if each.experts > 1), None):
        why = task.reason or f"has no batch of at least {len(cluster.devices)} rows to split over the ranks"
        raise PlanError(
            f"strategy='expert' cannot place the experts of node {task.name!r}, which {why}.\n"
            "  Change that, or use strategy='auto'."
        )
    raise PlanError(
        "strategy='expert' found no node that is a layer of several experts: graphmod.Experts or Hugging Face's,"
        " with no hook, and not inside a module that stays closed, as one under gradient checkpointing does.\n"
        "  Give an example if there is none, leave recomputation to the planner, or use strategy='auto'."
    )
