"""The job of a graph whose nodes groups divide: each task costs what one lane does, with its collectives.

Nothing is measured here. A lane's estimate is corrected by the ratio of the whole step's price to its own estimate.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable

from torch import nn

from graphmod.costs.lanes import Lanes
from graphmod.costs.parcels import Parcels
from graphmod.costs.prices import Estimates
from graphmod.costs.survey import Survey
from graphmod.costs.tracing import Trace
from graphmod.ir.steps import Kind, Step
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Cost, Curve, Job, Task, Weight
from graphmod.planner.plan import WeightSlices
from graphmod.planner.program import PASS_SECONDS, SEND_SECONDS
from graphmod.sharding.dataflow import Body
from graphmod.sharding.division import GroupCollective, LocalStep
from graphmod.sharding.placements import Shard
from graphmod.tracing.operators import Modes

_DUALS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


def _volume(collective: GroupCollective, degree: int) -> float:
    """The bytes of an all-gather that sends as much."""
    return collective.bytes * {"all_reduce": 2, "all_to_all": 1 / degree}.get(collective.kind, 1)


def bytes_sent(local: LocalStep, degree: int, times: float = 1) -> tuple[Counter[str], Counter[str]]:
    """By all workers of a group in forward and in backward, for each kind of collective."""
    forward, backward = Counter[str](), Counter[str]()
    for each in local.collectives():
        forward[each.kind.replace("_", "-")] += (size := round(_volume(each, degree) * (degree - 1) * times))
        if each.differentiable:
            backward[_DUALS.get(each.kind, each.kind).replace("_", "-")] += size
    return forward, backward


def _for_all_lanes(curve: Curve, task: Task, degree: int) -> Curve:
    """It goes on to the task's rows times `degree`, where it has the sum over the lanes."""
    if task.copied:
        return curve
    own = curve.costs[-1]
    summed = Cost(*[each * degree for each in own])._replace(arithmetic=own.arithmetic, deferred=own.deferred)
    return Curve((*curve.rows, task.rows * degree), (*curve.costs, summed))


def _sliced(weight: Weight, shard: Shard) -> Weight:
    share = max(shard.sizes) / sum(shard.sizes)
    size, state, update = round(weight.size * share), weight.state * share, weight.update_of(share)
    weight = dataclasses.replace(weight, size=size, state=state, update=update, cast=weight.cast * share, sliced=True)
    return weight if shard.dim else dataclasses.replace(weight, gatherable=min(shard.sizes))


class Divider:
    """Called with a parallelism and a degree, it gives their job, or else the reason why there is none."""

    def __init__(
        self, graph: nn.Module, survey: Survey, parcels: Parcels, job: Job, cluster: Cluster, modes: Modes
    ) -> None:
        self._graph, self._survey, self._parcels = graph, survey, parcels
        self._job, self._cluster, self._modes = job, cluster, modes
        self._steps = dict(zip(job.nodes, [s for s in survey.lowered.steps if s.kind is Kind.CALL], strict=True))
        self._estimates = Estimates(cluster)
        self._bodies: dict[Hashable, Body] = {}
        self._lanes: dict[int, Lanes] = {}
        self._traces: dict[tuple[LocalStep, int], Trace | None] = {}

    def __call__(self, parallelism: str, degree: int) -> Job | str:
        job = self._job
        if table := next((step.table for step in self._steps.values() if step.table), None):
            return f"{table.title} has devices of its own, which are no groups"
        rows = -(-job.rows * degree // len(self._cluster.devices))
        if rows not in self._lanes:
            whole = {step.ref for index, step in self._steps.items() if step.pin or job.tasks[index].entangled}
            self._lanes[rows] = Lanes(self._survey, rows, self._modes, self._bodies, whole)
        division = self._lanes[rows].divide(parallelism, degree)
        locals_ = {index: division.steps[step.ref] for index, step in self._steps.items() if step.ref in division.steps}
        if all(each.is_plain for each in locals_.values()):
            return self._why_not(parallelism, degree)
        slices = {self._parcels.places[key]: shard for key, shard in division.slices.items() if self._cluster.ranks}
        slices = {weight: shard for weight, shard in slices.items() if all(at in locals_ for at in job.users[weight])}
        weights = [_sliced(each, slices[at]) if at in slices else each for at, each in enumerate(job.weights)]
        tasks, curves = list(job.tasks), dict[Hashable, Curve]()
        for index, task in enumerate(job.tasks):
            if task.given:
                curve = Curve((*task.curve.rows, task.rows * degree), (*task.curve.costs, task.whole))
                tasks[index] = dataclasses.replace(task, curve=curve, rows=task.rows * degree)
            elif index in locals_:
                tasks[index] = self._task(index, locals_[index], rows, degree, curves)
                longest = max((weights[at].gatherable for at in task.weights), default=0)
                tasks[index] = dataclasses.replace(tasks[index], gatherable=int(min(task.gatherable, longest)))
        names = {self._parcels.places.get(id(tensor)): name for name, tensor in self._graph.named_parameters()}
        return dataclasses.replace(
            job,
            tasks=tasks,
            weights=weights,
            degree=degree,
            parallelism=parallelism,
            slices=tuple(WeightSlices(names[at], shard.dim, shard.runs) for at, shard in sorted(slices.items())),
        )

    def _why_not(self, parallelism: str, degree: int) -> str:
        heaviest = max((self._job.tasks[index] for index in self._job.nodes), key=lambda task: task.time)
        title = f"node {heaviest.name!r} ({heaviest.layer})"
        if heaviest.reason or not heaviest.known:
            cause = heaviest.reason or "has shapes that only a call will show"
            return f"groups can divide nothing here: {title}, which does most of the work, {cause}"
        parts = {"tensor": "features or heads", "sequence": "tokens"}.get(parallelism, "features, heads or tokens")
        return (
            f"groups can divide nothing here: no operator, as in {title}, has {parts} for {degree} workers.\n"
            "  Use another strategy, or label the dimensions of your own layers with gm.dimensions"
        )

    def _task(self, index: int, local: LocalStep, rows: int, degree: int, curves: dict[Hashable, Curve]) -> Task:
        task, step = self._job.tasks[index], self._steps[index]
        if not local.is_plain and (local, degree) not in self._traces:
            self._traces[local, degree] = self._lanes[rows].trace(step.ref, local, degree)
        trace = None if local.is_plain else self._traces[local, degree]
        if (key := (task.curve, local)) not in curves:
            lane = self._lane_curve(task, step, trace, rows) if trace else task.curve
            curves[key] = _for_all_lanes(self._with_collectives(lane, local, rows, degree), task, degree)
        forward, backward = bytes_sent(local, degree, task.rows / rows)
        backward = backward if self._job.training else Counter()
        task = dataclasses.replace(
            task,
            curve=curves[key],
            rows=task.rows * degree,
            layout=local.layout or None,
            collectives=tuple((kind, forward[kind], backward[kind]) for kind in forward | backward),
        )
        if trace is None:
            return task
        places = [*map(self._places.get, step.operands), index]
        saves = task.reads if step.recompute else [places[place] for place in trace.saves]
        alias = None if trace.alias is None else places[trace.alias]
        return dataclasses.replace(task, saves=frozenset(saves) - {None}, alias=alias, overwrites=False)  # type: ignore[arg-type]

    @functools.cached_property
    def _places(self) -> dict[object, int]:
        refs = [*self._survey.lowered.inputs, *[step.ref for step in self._steps.values()]]
        return {ref: place for place, ref in enumerate(refs)}

    def _lane_curve(self, task: Task, step: Step, trace: Trace, rows: int) -> Curve:
        """It was traced for `rows`, and follows the whole step's curve from there."""
        estimate = functools.partial(self._estimates.curve, recomputed=step.recompute, copies=False)
        lane, whole = estimate({rows: trace}).at(rows), estimate(self._survey.findings[step.ref].traces).at(rows)

        def at(size: int) -> Cost:
            figures = zip(lane, task.curve.at(size), whole, strict=True)
            return Cost(*[own * (priced / guess if guess else size / rows) for own, priced, guess in figures])

        sizes = (task.rows,) if task.copied else tuple(sorted({1, rows, *task.curve.rows}))
        return Curve(sizes, tuple(map(at, sizes)))

    def _with_collectives(self, curve: Curve, local: LocalStep, rows: int, degree: int) -> Curve:
        """Each blocks its group, on the links of the slowest one."""
        cluster, workers = self._cluster, range(len(self._cluster.devices))
        group = max((workers[start : start + degree] for start in workers[::degree]), key=lambda g: cluster.link(g)[1])
        host = 2 * SEND_SECONDS if cluster.ranks else PASS_SECONDS + degree * SEND_SECONDS

        def at(size: int, cost: Cost) -> Cost:
            for each in local.collectives():
                rounds = 2 if each.kind == "all_reduce" else 1
                seconds = host + rounds * cluster.collective(group, _volume(each, degree) / rounds * size / rows)
                cost = cost._replace(
                    forward=cost.forward + seconds,
                    backward=cost.backward + seconds * (each.differentiable and self._job.training),
                    forward_host=cost.forward_host + host,
                )
            return cost

        return Curve(curve.rows, tuple(map(at, curve.rows, curve.costs)))
