"""What shards cost where workers differ in speed, or in their shares of the rows."""

import functools
from collections.abc import Sequence

from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Candidate, Cost, Job, Task, Workers
from graphmod.planner.rows import shared_sizes, shares_of
from graphmod.planner.schedule import even_sizes

_MOST_LEVELS = 6
_LEAST_SHARE = 1e-6


def least_in_group(figures: Sequence[float], degree: int) -> list[float]:
    """For each worker."""
    leasts = [min(figures[start : start + degree]) for start in range(0, len(figures), degree)]
    return [leasts[worker // degree] for worker in range(len(figures))]


def speeds_of(job: Job, cluster: Cluster) -> list[float]:
    """Of each worker at this job's mix of arithmetic and memory traffic, as a share of the fastest's."""
    paces = [cluster.pace(worker, job.arithmetic) for worker in range(len(cluster.devices))]
    least = min(paces)
    return [least / pace for pace in paces]


def choose_shares(job: Job, cluster: Cluster, candidate: Candidate) -> tuple[float, ...]:
    """The candidate's own, or else by each group's slowest worker. Empty if they are equal within each mesh."""
    if not candidate.shares and not cluster.slowness:
        return ()
    wanted = candidate.shares or least_in_group(speeds_of(job, cluster), job.degree)
    top, digits = max(wanted), 6 if candidate.shares else 3
    shares = tuple(max(_LEAST_SHARE, float(f"{each / top:.{digits}g}")) for each in wanted)
    meshes = {task.mesh or mesh for task, mesh in zip(job.tasks, candidate.meshes, strict=True) if not task.reason}
    return shares if any(len(set(shares_of(shares, mesh))) > 1 for mesh in meshes) else ()


def _lanes(task: Task, cluster: Cluster, workers: Workers) -> int:
    """How many of a task's workers have the same rows. Its `rows` count once for each."""
    return 1 if len(workers) % cluster.degree or task.rows % cluster.degree else cluster.degree


def worker_rows(task: Task, cluster: Cluster, workers: Workers, microbatches: int) -> tuple[int, ...]:
    """Each worker's, in the largest micro-batch."""
    lanes = _lanes(task, cluster, workers)
    return _rows(-(-task.rows // (lanes * microbatches)), cluster.shares, workers, lanes)


def shared_rows(task: Task, cluster: Cluster, workers: Workers, microbatches: int) -> tuple[int, ...]:
    """Each worker's in all micro-batches, if the cluster has shares."""
    lanes = _lanes(task, cluster, workers)
    parts = even_sizes(task.rows // lanes, microbatches) if cluster.shares else []
    return tuple(map(sum, zip(*[_rows(part, cluster.shares, workers, lanes) for part in parts], strict=True)))


@functools.lru_cache(maxsize=4096)
def _rows(rows: int, shares: tuple[float, ...], workers: Workers, lanes: int) -> tuple[int, ...]:
    own = shares_of(shares, workers[::lanes])
    return tuple(size for size in shared_sizes(max(rows, len(own)), own) for _ in range(lanes))


def shard_rows(task: Task, cluster: Cluster, workers: Workers, microbatches: int) -> int:
    """Of the largest shard, among the workers whose share is at most the cluster's `level`."""
    if not cluster.shares:
        return max(1, -(-task.rows // (len(workers) * microbatches)))
    pairs = zip(workers, worker_rows(task, cluster, workers, microbatches), strict=True)
    return max((rows for worker, rows in pairs if cluster.shares[worker] <= cluster.level), default=1)


def slowest_shard(task: Task, cluster: Cluster, workers: Workers, microbatches: int) -> Cost:
    """The sizes of the largest shard, with the times of the one that takes longest."""
    largest = task.curve.at(shard_rows(task, cluster, workers, microbatches))
    if not cluster.slowness:
        return largest
    times = []
    for worker, rows in _kinds(worker_rows(task, cluster, workers, microbatches), cluster.slowness, workers):
        cost = task.curve.at(rows)
        pace = cluster.pace(worker, cost.arithmetic)
        times.append((cost.forward * pace, cost.backward * pace))
    forward, backward = max(times, key=sum)
    return largest._replace(forward=forward, backward=backward)


@functools.lru_cache(maxsize=4096)
def _kinds(rows: tuple[int, ...], slowness: tuple[object, ...], workers: Workers) -> list[tuple[int, int]]:
    """For each speed, the worker with most rows, and those."""
    by_rows = sorted(zip(workers, rows, strict=True), key=lambda pair: pair[1])
    return list({slowness[worker]: (worker, size) for worker, size in by_rows}.values())


def levels(shares: tuple[float, ...]) -> list[float]:
    """A few of the shares in rising order, up to the largest. A worker's memory is that of the next one up."""
    distinct = sorted(set(shares), reverse=True)
    return distinct[:: -(-len(distinct) // _MOST_LEVELS)][::-1]
