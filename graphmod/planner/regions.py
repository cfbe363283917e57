"""Data-parallel regions: which nodes are worth splitting, and which layers' weights are better sharded."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from graphmod.planner import experts
from graphmod.planner.gathering import gathering, peers
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Job, Workers
from graphmod.planner.owners import balance
from graphmod.planner.program import NODE_SECONDS, REGION_SECONDS, SEND_SECONDS, shard_cost


def _shardings(job: Job, index: int, workers: int) -> list[str]:
    """The ways in which a task's weights can be divided."""
    task = job.tasks[index]
    placed = ["experts"] * experts.may_place(job, index, workers)
    if task.reason or task.copied or task.entangled or not 1 < workers <= task.rows:
        return placed
    alone = not task.recomputed and all(len(job.users[weight]) == 1 for weight in task.weights)
    features = task.features if alone and task.features else (0, 0)
    ways = [way for way, size in zip(("rows", "columns"), features, strict=True) if size >= workers]
    return [*placed, *reversed(ways), *["gathered"] * (task.gatherable >= workers)]


def _split_seconds(job: Job, cluster: Cluster, index: int, workers: Workers, sharding: str | None) -> float:
    """What a task adds to a step on these workers, with the sum of its gradients and their update."""
    cost, count = shard_cost(job, cluster, index, workers, sharding, 1), len(workers)
    seconds = cost.forward + cost.backward + NODE_SECONDS * (1 if cluster.ranks else count)
    pace = cluster.link(workers)[1]
    if sharding == "gathered":
        own = gathering(job, cluster, [index], workers, None)
        traffic = own.gather * (1 + job.training) + own.scatter
        seconds += traffic - cluster.overlap * min(traffic, seconds) + own.packing * (1 + 2 * job.training)
    for each in job.tasks[index].weights:
        weight, users = job.weights[each], len(job.users[each])
        seconds += weight.update / users / (1 if cluster.ranks and not sharding else count)
        if not cluster.ranks:
            seconds += (weight.size * pace + count * SEND_SECONDS) * (1 + weight.trained) / users
        elif weight.trained and not sharding:
            seconds += (2 * weight.size * pace * (1 - 1 / count) + cluster.bucketing(weight.size)) / users
    return seconds


def _cheapest(
    job: Job, meshes: Sequence[Workers], ways: dict[int, list[Any]], price: Callable[[int, Any], float]
) -> dict[int, Any]:
    """The best of each task's ways. Tasks that share a curve do the same work, and are priced once."""
    known: dict[object, Any] = {}
    for index, each in ways.items():
        if (key := (job.tasks[index].curve, meshes[index], *each)) not in known:
            known[key] = min(each, key=functools.partial(price, index))
    return {index: known[job.tasks[index].curve, meshes[index], *each] for index, each in ways.items()}


def fastest_shardings(job: Job, cluster: Cluster, meshes: Sequence[Workers]) -> dict[int, str]:
    """The layers for which exchanging activations takes less time than summing gradients."""
    nodes = job.nodes if cluster.ranks else ()
    ways = {index: [None, *each] for index in nodes if (each := _shardings(job, index, len(meshes[index])))}
    chosen = _cheapest(job, meshes, ways, lambda index, way: _split_seconds(job, cluster, index, meshes[index], way))
    return {index: way for index, way in chosen.items() if way}


def roomy_shardings(
    job: Job, cluster: Cluster, meshes: Sequence[Workers], share: float, *, least: bool
) -> dict[int, str]:
    """Shard the largest weights, up to `share` of all their bytes: in the fastest way, or the one of `least` memory."""
    ways = {index: each for index in job.nodes if (each := _shardings(job, index, len(meshes[index])))}
    left, chosen = share * sum(job.lasting_bytes[index] for index in ways), {}

    def price(index: int, way: str) -> float:
        if not least:
            return _split_seconds(job, cluster, index, meshes[index], way)
        cost = shard_cost(job, cluster, index, meshes[index], way, 1)
        gathered = 2 * sum(job.weights[each].size for each in job.tasks[index].weights) * (way == "gathered")
        return gathered + cost.saved + max(cost.forward_peak, cost.backward_peak)

    for index in sorted(ways, key=lambda index: -job.lasting_bytes[index]):
        if left > 0:
            chosen[index] = ways[index]
            left -= job.lasting_bytes[index]
    return _cheapest(job, meshes, chosen, price)


def gathered_everywhere(job: Job, meshes: Sequence[Workers], spread: int) -> dict[int, str]:
    """Every task whose weights can be sharded over `spread` workers."""
    tasks = {index: task for index in job.nodes if not ((task := job.tasks[index]).reason or task.copied or task.mesh)}
    return {
        index: "gathered"
        for index, task in tasks.items()
        if not task.entangled and 1 < len(peers(job, index, meshes[index], spread)) <= task.gatherable
    }


def seat_regions(job: Job, cluster: Cluster, workers: Workers, shardings: dict[int, str]) -> tuple[Workers, ...]:
    """Split each node or leave it on the first worker, by the cheapest path through the program."""
    best: list[float] = [0.0, 0.0]  # Seconds up to here, if the latest node is split and if it is whole.
    came: list[tuple[int, ...]] = []
    for index in job.nodes:
        task = job.tasks[index]
        whole = job.seconds[index]
        split = whole if task.reason else _split_seconds(job, cluster, index, workers, shardings.get(index))
        moved = 2 * (REGION_SECONDS + cluster.collective(workers, job.crossing_bytes[index - 1]))
        change = 0 if index == job.nodes.start else float("inf") if task.is_loss else moved
        came.append(tuple(state if best[state] <= best[1 - state] + change else 1 - state for state in (0, 1)))
        best = [min(best[state], best[1 - state] + change) + own for state, own in enumerate((split, whole))]
    meshes: list[Workers] = [()] * len(job.tasks)
    state = int(best[1] < best[0])
    for index, before in zip(reversed(job.nodes), reversed(came), strict=True):
        meshes[index], state = workers[:1] if state else workers, before[state]
    return tuple(meshes)


def spread_whole_nodes(job: Job, meshes: Sequence[Workers], workers: Workers) -> tuple[Workers, ...]:
    """Give the nodes that are not split to different workers, by their memory. One without weights follows along."""
    whole = [index for index in job.nodes if len(meshes[index]) == 1 or job.tasks[index].reason]
    runs: list[list[int]] = []
    for before, index in itertools.pairwise([-1, *whole]):
        if index != before + 1 or not runs or job.tasks[index].weights:
            runs.append([])
        runs[-1].append(index)
    sizes = [sum(job.lasting_bytes[index] + job.kept_bytes[index] for index in run) for run in runs]
    spread = list(meshes)
    for run, worker in zip(runs, balance(sizes, [workers] * len(runs)), strict=True):
        spread[run[0] : run[-1] + 1] = [(worker,)] * len(run)
    return tuple(spread)
