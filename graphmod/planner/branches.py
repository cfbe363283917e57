"""Putting parallel branches on different workers, so that a single batch gets through soonest.

`partition` evens out the workers' loads, which suits a full pipeline. Without micro-batches the longest path counts.
This is list scheduling for it: the most urgent node first, on the worker that would finish it first.
"""

from collections import defaultdict

import numpy

from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Job, Workers
from graphmod.planner.program import PASS_SECONDS

_TOKEN = 0.25  # Of the busiest worker's load.


def busy_workers(job: Job, meshes: tuple[Workers, ...]) -> int:
    """How many have more than a token share of the work."""
    loads: defaultdict[Workers, float] = defaultdict(float)
    for index in job.nodes:
        loads[meshes[index]] += job.seconds[index]
    return sum(load >= _TOKEN * max(loads.values()) for load in loads.values())


def seat_branches(job: Job, cluster: Cluster) -> tuple[Workers, ...]:
    latency, pace = cluster.link((0, len(cluster.devices) - 1))
    sends = [(2 * PASS_SECONDS + latency + pace * task.whole.output) * (1 + task.needs_grad) for task in job.tasks]
    urgency = [0.0] * len(job.tasks)
    for index in reversed(job.nodes):
        urgency[index] = job.tasks[index].time + max((urgency[each] for each in job.readers[index]), default=0)
    room = numpy.array([capacity or numpy.inf for capacity in cluster.capacities], dtype=float)
    paces = numpy.array([cluster.pace(worker, job.arithmetic) for worker in range(len(room))])
    free, finish = numpy.zeros(len(room)), [0.0] * len(job.tasks)
    meshes: list[Workers] = [()] * len(job.tasks)
    for index in sorted(job.nodes, key=lambda index: -urgency[index]):
        task, size, starts = job.tasks[index], job.lasting_bytes[index] + job.kept_bytes[index], free.copy()
        for source in filter(job.nodes.__contains__, task.reads):
            local = starts[home := meshes[source][0]]
            numpy.maximum(starts, finish[source] + sends[source], out=starts)
            starts[home] = max(local, finish[source])
        ends = starts + task.time * paces
        roomy = room >= min(size, room.max())
        worker = task.mesh[0] if task.mesh else int(numpy.where(roomy, ends, numpy.inf).argmin())
        if job.follows(index) and not task.mesh and max(task.reads, default=-1) in job.nodes:
            worker = meshes[max(task.reads)][0]
        meshes[index], room[worker] = (worker,), room[worker] - size
        finish[index] = free[worker] = ends[worker]
    return tuple(meshes)
