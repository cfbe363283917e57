"""How an executor would run a candidate: its regions, their stages, and the order of all passes.

A region is a run of nodes that are all split, or all whole. Each waits for the one before it.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from graphmod.planner import experts
from graphmod.planner import schedule as schedules
from graphmod.planner.gathering import Gathers, peers
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Candidate, Cost, Job, Workers
from graphmod.planner.owners import choose_owners
from graphmod.planner.schedule import Mesh
from graphmod.planner.unequal import slowest_shard

# The executor's own seconds: for each pass of a worker, node on a shard, copy or message, and region.
PASS_SECONDS, NODE_SECONDS, SEND_SECONDS, REGION_SECONDS = 1.5e-4, 2e-6, 4e-5, 2e-4
PACK_SECONDS = 3e-6  # For each tensor that goes into a bucket, or comes out of one.


class Arrival(NamedTuple):
    """A value that a stage has to be sent. `size` is of the whole batch, as all its workers together receive it."""

    value: int
    reader: int
    size: float


@dataclass(eq=False)
class SimulatedStage:
    """A stage, with what each of its tasks costs one worker for one micro-batch."""

    workers: Workers
    microbatches: int
    region: int
    recomputed: bool
    tasks: list[int]
    costs: list[Cost]
    streamed: bool = False
    depth: int = 0  # As its stage's.
    chunk: int = 0  # Among those of its workers, in its region.
    needs: set["SimulatedStage"] = field(default_factory=set)
    arrivals: list[Arrival] = field(default_factory=list)
    gathers: Gathers | None = None

    @property
    def shards(self) -> int:
        return len(self.workers) * self.microbatches


class SimulatedPass(NamedTuple):
    backward: bool
    stage: SimulatedStage
    microbatch: int
    half: str | None = None


def exchanged_bytes(job: Job, index: int, workers: int, sharding: str, microbatches: int) -> tuple[float, float]:
    """The sizes of the two collectives that a layer sharded by rows, columns or experts makes in a forward pass."""
    task = job.tasks[index]
    if sharding == "experts":
        return experts.routed_bytes(task, workers, microbatches)
    operand = sum(job.tasks[source].whole.output for source in task.reads) / microbatches
    result = task.whole.output / microbatches
    if sharding == "columns":
        return operand, result / workers
    return operand / (workers if operand and job.tasks[task.reads[0]].needs_grad else 1), result


def _swap(cluster: Cluster, workers: Workers, size: float) -> float:
    """Each worker sends a message to every other."""
    return cluster.collective(workers, size) + 2 * SEND_SECONDS * len(workers)


def shard_cost(job: Job, cluster: Cluster, index: int, workers: Workers, sharding: str | None, batches: int) -> Cost:
    """What a task costs one of its workers for one micro-batch, apart from gathering its weights."""
    task, count = job.tasks[index], len(workers)
    own = slowest_shard(task, cluster, workers, batches)
    if sharding is None:
        if task.meets and count > 1 and not task.is_loss:  # Statistics of all shards take more steps than one kernel.
            spare = 2 * own.output
            own = own._replace(backward_peak=own.backward_peak + spare, lean_peak=own.lean_peak + spare)
            return own._replace(forward_peak=own.forward_peak + own.output)
        if task.borrowed and count * batches == 1:
            kept = task.borrowed * any(value in task.saves for value in task.reads)
            return own._replace(saved=own.saved + kept, forward_peak=own.forward_peak + task.borrowed)
        return own
    if sharding == "gathered":
        return own._replace(saved=own.saved + sum(job.weights[each].cast for each in task.weights) * job.training)
    before, after = exchanged_bytes(job, index, count, sharding, batches)
    slowest = max(workers, key=lambda worker: cluster.pace(worker, own.arithmetic)) if cluster.slowness else workers[0]
    if sharding == "experts":
        copy = workers[: experts.expert_shards(task, count)]
        together = slowest_shard(task, cluster, (slowest,), batches * count // len(copy))
        swaps = [_swap(cluster, copy, size) for size in (0, before, after)]
        return experts.expert_cost(task, own, together, count, batches, swaps)
    together = slowest_shard(task, cluster, (slowest,), batches)
    first, second = (_swap(cluster, workers, size) for size in (before, after))
    returned = first * any(job.tasks[source].needs_grad for source in task.reads)
    return own._replace(
        forward=together.forward / count + first + second,
        backward=(together.backward / count + returned + second) * bool(own.backward),
        saved=before * job.training,
        forward_peak=2 * (before + after) + own.output,
        backward_peak=job.gradient_bytes[index] / count + 2 * (before + after),
    )


def _passes(instructions: list[schedules.Instruction], stages: list[SimulatedStage]) -> list[SimulatedPass]:
    passes = [each for each in instructions if isinstance(each, schedules.Pass)]
    return [SimulatedPass(each.backward, stages[each.stage], each.microbatch, each.half) for each in passes]


def _number_chunks(outlines: list[schedules.Stage], stages: list[SimulatedStage]) -> None:
    earlier = Counter[Workers]()
    for members in schedules.form_chunks(outlines):
        workers = stages[members[0]].workers
        for index in members:
            stages[index].chunk = earlier[workers]
        earlier[workers] += 1


class SimulatedProgram:
    def __init__(self, job: Job, cluster: Cluster, candidate: Candidate) -> None:
        self.job, self.cluster, self.candidate = job, cluster, candidate
        plain = candidate.strategy in ("single", "data") and candidate.microbatches == 1 and not candidate.spans
        self.scheduled = cluster.ranks or not plain or bool(cluster.shares)
        self.offered = self._constrained()
        self.owners = choose_owners(job, cluster, self.offered)
        if not self.scheduled:
            self._follow_weights()
        # The example may have too few rows for all the workers that a later batch can use.
        self.meshes = [mesh[: max(1, task.rows)] for task, mesh in zip(job.tasks, self.offered, strict=True)]
        self._widest = max(map(len, self.offered), default=1)
        self._gathered = {index for index, way in candidate.shardings.items() if way == "gathered"}
        self.stages: list[SimulatedStage] = []
        self.homes: dict[int, SimulatedStage] = {}
        self.passes = self._order()
        self.last = next((each.stage for each in reversed(self.passes) if not each.backward), None)
        self._find_arrivals()
        self.holders = [self._holders(index) for index in range(len(job.weights))]
        # Workers that sit on the same meshes do the same, so one of them can stand for all.
        sat: list[list[int]] = [[] for _ in cluster.devices]
        meshes = list(dict.fromkeys(stage.workers for stage in self.stages))
        for number, mesh in enumerate(meshes):
            for worker in mesh:
                sat[worker].append(number)
        roles: dict[tuple[int, ...], int] = {}
        self.role = [roles.setdefault(tuple(each), len(roles)) for each in sat]
        self.roles = {mesh: sorted({self.role[worker] for worker in mesh}) for mesh in meshes}

    def _constrained(self) -> list[Workers]:
        """The candidate's meshes, corrected for pins, tables, groups and the loss, which follows what it reads."""
        job, meshes = self.job, list(self.candidate.meshes)
        groups = {task.group: task.mesh for task in reversed(job.tasks) if task.mesh}
        for index in job.nodes:
            task = job.tasks[index]
            if task.is_loss and self.scheduled:
                meshes[index] = next((meshes[at] for at in sorted(task.reads)[::-1] if at in job.nodes), meshes[index])
            meshes[index] = task.mesh or groups.setdefault(task.group, meshes[index])
            if self.scheduled and (task.entangled or task.reason):
                meshes[index] = meshes[index][:1]
            if index in self.candidate.shardings:  # Each worker that holds a slice must get a row.
                meshes[index] = meshes[index][: task.rows]
        return meshes

    def _follow_weights(self) -> None:
        """With no schedule, a node that needs the whole batch runs where its weights are."""
        for index in self.job.nodes:
            if (task := self.job.tasks[index]).reason and not task.pinned:
                owners = [self.owners[self.job.weights[weight].parcel] for weight in task.weights]
                self.offered[index] = tuple(owners[:1]) or self.offered[index][:1]

    def _manner(self, index: int) -> tuple[bool, int]:
        """Whether a task is split, and into how many micro-batches."""
        task, workers = self.job.tasks[index], len(self.meshes[index])
        batches = max(1, min(self.candidate.microbatches, task.rows // self._widest))
        if task.reason or (task.meets and not (task.is_loss and self.job.streams)):
            batches = 1
        return workers * batches > 1, batches

    def _order(self) -> list[SimulatedPass]:
        job, candidate = self.job, self.candidate
        forward: list[SimulatedPass] = []
        backward: list[list[SimulatedPass]] = []
        gradients_earlier = False
        for region, ((split, batches), group) in enumerate(itertools.groupby(job.nodes, self._manner)):
            run = list(group)
            meshes = [Mesh(self.meshes[index], candidate.spans.get(index)) for index in run]
            needs = [[source - run[0] for source in job.tasks[index].reads if source >= run[0]] for index in run]
            outlines = schedules.form_stages(meshes, needs, eager=self.scheduled and not split)
            made = [self._stage(each.mesh, [run[at] for at in each.nodes], region, batches) for each in outlines]
            streamed = job.streams and batches > 1 and run[-1] == job.nodes[-1] and not gradients_earlier
            for stage, outline in zip(made, outlines, strict=True):
                stage.streamed, stage.depth = streamed, outline.depth
            if streamed and candidate.schedule != "1f1b":
                _number_chunks(outlines, made)
            program = schedules.schedule(outlines, batches, (), streamed=streamed, name=candidate.schedule)
            forward += _passes(program.forward, made)
            backward.append(_passes(program.backward, made))
            gradients_earlier = gradients_earlier or any(job.tasks[index].needs_grad for index in run)
        every = forward + [each for passes in reversed(backward) for each in passes]
        return [each for each in every if job.training or not each.backward]

    def _stage(self, mesh: Mesh, tasks: list[int], region: int, batches: int) -> SimulatedStage:
        shardings = self.candidate.shardings
        costs = [shard_cost(self.job, self.cluster, at, mesh.workers, shardings.get(at), batches) for at in tasks]
        self.stages.append(stage := SimulatedStage(mesh.workers, batches, region, mesh.span is not None, tasks, costs))
        if self._gathered:
            priced, where = dict(zip(tasks, costs, strict=True)), (mesh.workers, self.candidate.spread)
            stage.gathers = Gathers(self.job, self.cluster, priced, self._gathered, *where, recomputed=stage.recomputed)
            stage.costs = stage.gathers.costs
        self.homes.update(dict.fromkeys(tasks, stage))
        return stage

    def _find_arrivals(self) -> None:
        sent: set[tuple[int, Workers, int]] = set()
        for stage in self.stages:
            for index in stage.tasks:
                for value in self.job.tasks[index].reads:
                    if (source := self.homes.get(value)) is stage:
                        continue
                    if source:
                        stage.needs.add(source)
                    key = (value, stage.workers, stage.microbatches)
                    if key not in sent and self.is_copied(value, stage):
                        sent.add(key)
                        task = self.job.tasks[value]
                        copies = len(stage.workers) * stage.microbatches if task.copied else 1
                        stage.arrivals.append(Arrival(value, index, task.whole.output * copies))

    def is_copied(self, value: int, stage: SimulatedStage) -> bool:
        """Whether a stage reads a value from elsewhere, or put together from pieces, and not as it lies."""
        task, pool = self.job.tasks[value], self.cluster.pool
        if task.given:
            if task.home is None or self.cluster.ranks:
                return task.home is None
            return any(pool(each) != pool(task.home) for each in stage.workers)
        source = self.homes[value]
        if source.microbatches > stage.microbatches or len(source.workers) != len(stage.workers):
            return True
        return source.workers != stage.workers and list(map(pool, source.workers)) != list(map(pool, stage.workers))

    def _holders(self, weight: int) -> Workers:
        """The workers that compute with a weight."""
        meshes = list({self.meshes[index] for index in self.job.users[weight]})
        if not meshes:
            return (self.owners[self.job.weights[weight].parcel],)
        return meshes[0] if len(meshes) == 1 else tuple(sorted({worker for mesh in meshes for worker in mesh}))

    def slices(self, weight: int) -> float:
        """Into how many shards a weight is divided, or each lane's slice of it. Of experts, the largest counts."""
        for user in self.job.users[weight]:
            if self.candidate.shardings.get(user) == "experts":
                return 1 / experts.largest_share(self.job.tasks[user], len(self.meshes[user]))
            if user in self.candidate.shardings:
                count = len(peers(self.job, user, self.meshes[user], self.candidate.spread))
                is_gathered = self.candidate.shardings[user] == "gathered"
                return 1 if is_gathered and count > self.job.weights[weight].gatherable else count
        return 1

    def parts(self, weight: int) -> int:
        """How many of a weight's holders have one copy between them."""
        for user in self.job.users[weight]:
            if self.candidate.shardings.get(user) == "experts":
                return experts.expert_shards(self.job.tasks[user], len(self.meshes[user]))
        return int(self.slices(weight)) * (self.job.degree if self.job.weights[weight].sliced else 1)
