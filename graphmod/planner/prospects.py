"""A hopeful guess at a mesh's step time, from the undivided job. It decides which meshes are worth simulating."""

from typing import NamedTuple

from graphmod.planner.axes import Axes
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Job
from graphmod.planner.memory import BUCKET_BYTES
from graphmod.planner.program import PASS_SECONDS, REGION_SECONDS, SEND_SECONDS
from graphmod.planner.simulator import SCHEDULED_MARGIN

_BUBBLE = 0.3  # What the best schedule leaves of the idle time of one-forward-one-backward.


class _Totals(NamedTuple):
    """Over the nodes that can be split, for some number of rows."""

    forward: float
    backward: float
    host: float
    exchanged: float  # The smaller of each layer's operand and result. Dividing its weights moves at least that.


class Prospects:
    def __init__(self, job: Job, cluster: Cluster) -> None:
        self._job, self._cluster = job, cluster
        tasks = [job.tasks[index] for index in job.nodes]
        self._split = [task for task in tasks if not task.reason and not task.mesh]
        self._whole = sum(task.time for task in tasks if task.reason or task.mesh)
        typical = job.weight_bytes / max(1, len(job.weights))
        self._layers = {task for task in self._split if any(job.weights[at].size >= typical for at in task.weights)}
        self._trained = sum(weight.size for weight in job.weights if weight.trained)
        self._updates = [sum(weight.update_of(share) for weight in job.weights) for share in (0, 1)]
        self._lasting, self._kept = sum(job.lasting_bytes), sum(job.kept_bytes) * job.training
        self._room = min(each or float("inf") for each in cluster.capacities) / SCHEDULED_MARGIN
        self._known: dict[int, _Totals] = {}

    def _totals(self, rows: int) -> _Totals:
        if rows not in self._known:
            tasks, costs = self._job.tasks, {task: task.curve.at(min(rows, task.rows)) for task in self._split}
            exchanged = sum(
                min(costs[task].output, sum(tasks[at].curve.at(rows).output for at in task.reads))
                for task in self._split
                if task in self._layers
            )
            forward, backward, host = (sum(cost[field] for cost in costs.values()) for field in range(3))
            self._known[rows] = _Totals(forward, backward, host, exchanged)
        return self._known[rows]

    def _slices(self, axes: Axes) -> int:
        """Into how many parts a group cuts the weights."""
        return axes.degree if self._cluster.ranks and "tensor" in (axes.parallelism or "") else 1

    def _parts(self, axes: Axes) -> int:
        """Over how many workers one copy of all weights is spread."""
        if not self._cluster.ranks:
            return len(self._cluster.devices)
        return axes.pipeline * (axes.spread if axes.sharded else self._slices(axes))

    def lasting_load(self, axes: Axes) -> float:
        """The share of a device's memory that weights, gradients and optimizer state take."""
        return self._lasting / self._parts(axes) / self._room

    def seconds(self, axes: Axes) -> float:
        cluster, rows = self._cluster, -(-self._job.rows // axes.data)
        totals, group, workers = self._totals(rows), range(axes.degree), len(cluster.devices)
        host = totals.host * (1 if cluster.ranks else axes.degree * axes.data) * (1 + self._job.training)
        # In one row at a time, a pipeline's first stage holds as much as a whole model would.
        kept = self._kept / self._job.rows / axes.degree
        recomputed = min(1, max(0, 1 - self._room * (1 - self.lasting_load(axes)) / kept)) if kept else 0
        work = totals.forward * (1 + recomputed) + totals.backward
        # An accelerator computes while the next operator is being called.
        calling = min(work, totals.host * (1 + self._job.training)) * (cluster.hardware.kind == "cpu")
        work = max(host, calling + (work - calling) / axes.degree) + self._whole
        if axes.degree > 1:
            tensor = "tensor" in (axes.parallelism or "")
            number, size = (len(self._layers), totals.exchanged) if tensor else (2, 0.0)
            work += number * (cluster.collective(group, size / max(1, number)) + 2 * SEND_SECONDS)
        work *= (1 + _BUBBLE * (axes.pipeline - 1) / rows) / axes.pipeline
        traffic = self._traffic(axes, min(rows, axes.pipeline))
        hidden = traffic * max(0, 1 - BUCKET_BYTES / max(1, self._trained))  # The last bucket never is.
        waiting = traffic - min(hidden, cluster.overlap * work) * cluster.ranks
        fixed = REGION_SECONDS + 2 * PASS_SECONDS + self._updates[0] / (axes.pipeline if cluster.ranks else workers)
        fixed += (REGION_SECONDS + cluster.collective((0, workers - 1), 0)) * cluster.ranks
        return fixed + work + waiting + (self._updates[1] - self._updates[0]) / self._parts(axes)

    def _traffic(self, axes: Axes, microbatches: int) -> float:
        """The seconds that weights and their gradients spend on the links."""
        cluster, slices, width = self._cluster, self._slices(axes), axes.data * axes.degree
        size, trained = (each / axes.pipeline / slices for each in (self._job.weight_bytes, self._trained))
        if not cluster.ranks:
            return (size + trained) * cluster.link(range(width))[1] * (1 - 1 / width)
        parts = axes.spread if axes.sharded else slices
        sent = microbatches * (size * (1 + self._job.training) + trained)
        gathers = cluster.collective(range(0, parts, slices), sent, beside=slices)
        return gathers + 2 * cluster.collective(range(0, width, parts), trained * slices / parts, beside=parts)
