"""A hopeful guess at a mesh's step time, from the undivided job. It decides which meshes are worth simulating."""

from typing import NamedTuple

from graphmod.planner.axes import Axes
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Job
from graphmod.planner.memory import BUCKET_BYTES
from graphmod.planner.program import PASS_SECONDS, REGION_SECONDS, SEND_SECONDS
from graphmod.planner.simulator import SCHEDULED_MARGIN

_BUBBLE = 0.5  # What the best schedule leaves of the idle time of one-forward-one-backward.


class _Totals(NamedTuple):
    """Over the nodes that can be split, for some number of rows."""

    forward: float
    backward: float
    host: float
    exchanged: float  # The smaller of each layer's operand and result. Dividing its weights moves at least that.
    heaviest: float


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
            heaviest = max((cost.forward + cost.backward for cost in costs.values()), default=0)
            self._known[rows] = _Totals(forward, backward, host, exchanged, heaviest)
        return self._known[rows]

    def _slices(self, axes: Axes) -> int:
        """Into how many parts a group cuts the weights."""
        return axes.degree if self._cluster.ranks and "tensor" in (axes.parallelism or "") else 1

    def _stage_parts(self, axes: Axes) -> int:
        """Over how many workers one copy of a stage's weights is spread."""
        return axes.spread if axes.sharded else self._slices(axes)

    def _parts(self, axes: Axes) -> int:
        """Over how many workers one copy of all weights is spread."""
        if not self._cluster.ranks:
            return len(self._cluster.devices)
        return axes.pipeline * self._stage_parts(axes)

    def lasting_load(self, axes: Axes) -> float:
        """The share of a device's memory that weights, gradients and optimizer state take."""
        return self._lasting / self._parts(axes) / self._room

    def seconds(self, axes: Axes) -> float:
        """With the best number of micro-batches."""
        cluster, workers, rows = self._cluster, len(self._cluster.devices), -(-self._job.rows // axes.data)
        fixed = REGION_SECONDS + self._updates[0] / (axes.pipeline if cluster.ranks else workers)
        fixed += (REGION_SECONDS + cluster.collective((0, workers - 1), 0)) * cluster.ranks
        fixed += (self._updates[1] - self._updates[0]) / self._parts(axes)
        numbers = {rows, *[1 << shift for shift in range(rows.bit_length())]}
        return fixed + min(self._passes(axes, -(-rows // number), number) for number in numbers)

    def _passes(self, axes: Axes, rows: int, microbatches: int) -> float:
        """For so many micro-batches, each with so many `rows` for a group."""
        cluster, stages = self._cluster, axes.pipeline
        # A pipeline's first stage holds a micro-batch for each stage.
        kept = self._kept * rows / self._job.rows / axes.degree * min(1, microbatches / stages)
        recomputed = min(1, max(0, 1 - self._room * (1 - self.lasting_load(axes)) / kept)) if kept else 0
        each = self._lane(axes, rows, recomputed)
        # A stage can be no lighter than the heaviest node, and cuts miss their mark by some part of that.
        heaviest = self._totals(rows).heaviest / axes.degree * (stages > 1)
        each = max(each / stages + heaviest / 8, heaviest) + 2 * PASS_SECONDS
        adding = 3 * self._trained / stages / self._stage_parts(axes) / cluster.bandwidth
        idle = (stages - 1) * (_BUBBLE if microbatches >= stages else 1)
        work = each * (microbatches + idle) + adding * (microbatches - 1) + self._whole / stages
        traffic = self._traffic(axes, microbatches)
        hidden = traffic * max(0, 1 - BUCKET_BYTES / max(1, self._trained))  # The last bucket never is.
        return work + traffic - min(hidden, cluster.overlap * work) * cluster.ranks

    def _lane(self, axes: Axes, rows: int, recomputed: float) -> float:
        """One worker's seconds for a micro-batch, if it had all stages."""
        cluster, totals = self._cluster, self._totals(rows)
        work, once, twice = (
            each.forward * (1 + recomputed) + each.backward for each in (totals, self._totals(1), self._totals(2))
        )
        calling = min(work, totals.host * (1 + self._job.training))
        serial = calling * (cluster.hardware.kind == "cpu")  # An accelerator computes while it is being called.
        if "tensor" in (axes.parallelism or ""):
            number, size = len(self._layers), totals.exchanged
        else:  # What does not grow with the rows, such as reading the weights, does not shrink with the tokens.
            number, size = 2 * (axes.degree > 1), 0.0
            serial = max(serial, 2 * once - twice) if self._job.rows > 1 else serial
        calling *= 1 if cluster.ranks else axes.degree * axes.data
        exchange = cluster.collective(range(axes.degree), size / max(1, number)) + 2 * SEND_SECONDS
        return max(calling, serial + (work - serial) / axes.degree) + number * exchange

    def _traffic(self, axes: Axes, microbatches: int) -> float:
        """The seconds that weights and their gradients spend on the links."""
        cluster, slices, width = self._cluster, self._slices(axes), axes.data * axes.degree
        size, trained = (each / axes.pipeline / slices for each in (self._job.weight_bytes, self._trained))
        if not cluster.ranks:
            return (size + trained) * cluster.link(range(width))[1] * (1 - 1 / width)
        parts = self._stage_parts(axes)
        sent = microbatches * (size * (1 + self._job.training) + trained)
        gathers = cluster.collective(range(0, parts, slices), sent, beside=slices)
        return gathers + 2 * cluster.collective(range(0, width, parts), trained * slices / parts, beside=parts)
