"""The price of weights that are sharded, and gathered for use: in memory, in copies, and in waiting for the links."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphmod.planner.buckets import gather_limit
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Cost, Job, Workers

_CALL_SECONDS = 1.6e-4  # The host's, for each collective.


@dataclass
class _Bucket:
    """Seconds on the links, and of the computing that goes on until the next bucket is needed."""

    size: float = 0.0
    gather: float = 0.0
    scatter: float = 0.0
    forward: float = 0.0
    backward: float = 0.0


def peers(job: Job, index: int, workers: Workers, spread: int | None) -> Workers:
    """The first worker and those with whom it gathers. Each lane gathers only its own slices."""
    return workers[: spread : job.lanes(index)]


def _bucket_bytes(job: Job, index: int) -> tuple[float, float]:
    """Of a task's weights, and of the bucket that they travel in."""
    size = sum(job.weights[each].size for each in job.tasks[index].weights)
    return size, max(size, gather_limit(job.weight_bytes), 1)


def link_seconds(job: Job, cluster: Cluster, index: int, workers: Workers, spread: int | None) -> float:
    """For one all-gather of a task's weights."""
    size, bucket = _bucket_bytes(job, index)
    return cluster.collective(peers(job, index, workers, spread), bucket, beside=job.lanes(index)) * size / bucket


def with_gathers(own: Cost, job: Job, cluster: Cluster, index: int) -> Cost:
    """A task's cost with the packing of its buckets, and with room for the one in use and the one on its way."""
    size, bucket = _bucket_bytes(job, index)
    packing = _CALL_SECONDS * size / bucket + 3 * size / cluster.bandwidth
    return own._replace(
        forward=own.forward + packing,
        backward=own.backward + 2 * packing * bool(own.backward),
        saved=own.saved + sum(job.weights[each].cast for each in job.tasks[index].weights) * job.training,
        forward_peak=own.forward_peak + 2 * bucket,
        backward_peak=own.backward_peak + 2 * bucket,
    )


def waits(
    job: Job, cluster: Cluster, costs: Sequence[tuple[int, Cost, bool]], workers: Workers, spread: int | None
) -> tuple[float, float]:
    """How long a forward and a backward pass wait for the links. `costs` has each task, and whether it gathers.

    A bucket is gathered while the one before it is in use, and its gradients are scattered during the one after.
    """
    buckets, limit = list[_Bucket](), gather_limit(job.weight_bytes)
    for index, cost, gathers in costs:
        if gathers:
            size, seconds = _bucket_bytes(job, index)[0], link_seconds(job, cluster, index, workers, spread)
            if not buckets or buckets[-1].size + size > limit:
                buckets.append(_Bucket())
            buckets[-1].size += size
            buckets[-1].gather += seconds
            buckets[-1].scatter += seconds * job.gradient_bytes[index] / max(1, size)
        if buckets:
            buckets[-1].forward += cost.forward
            buckets[-1].backward += cost.backward
    forward = backward = 0.0
    padded = [_Bucket(), _Bucket(), *buckets, _Bucket(), _Bucket()]
    for before, bucket, after in zip(padded, padded[1:], padded[2:], strict=False):
        forward += after.gather - cluster.overlap * min(after.gather, bucket.forward)
        sent = before.gather + after.scatter
        backward += sent - cluster.overlap * min(sent, bucket.backward)
    return forward, backward * any(bucket.backward for bucket in buckets)
