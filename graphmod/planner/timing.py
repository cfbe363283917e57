"""The time of a step: each pass starts when its workers are free and its operands have arrived."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from graphmod.planner.buckets import coalesce
from graphmod.planner.gathering import Waits
from graphmod.planner.job import Workers
from graphmod.planner.memory import BUCKET_BYTES
from graphmod.planner.program import (
    NODE_SECONDS,
    PACK_SECONDS,
    PASS_SECONDS,
    REGION_SECONDS,
    SEND_SECONDS,
    SimulatedProgram,
    SimulatedStage,
)


class Spell(NamedTuple):
    """A part of the timeline."""

    workers: Workers
    kind: str
    microbatch: int | None
    start: float
    stop: float
    tasks: list[int]
    chunk: int = 0


@dataclass
class Timing:
    total: float
    busy: list[float]
    spells: list[Spell]


class _Durations(NamedTuple):
    forward: float
    recompute: float
    backward: float
    adding: float  # To the gradients of earlier micro-batches.
    host: float  # Of a forward pass on all its workers, under the interpreter's lock.
    inward: float  # For the operands to arrive.
    outward: float  # For their gradients to go back.
    weights: float  # The part of `backward` that a weight half takes over.
    gathers: tuple[Waits, ...]  # Of forward and backward, if any weights are gathered.


def _durations(program: SimulatedProgram, stage: SimulatedStage) -> _Durations:
    job, cluster, count = program.job, program.cluster, len(stage.workers)
    split = stage.shards > 1
    own = PASS_SECONDS + NODE_SECONDS * len(stage.tasks) * split + SEND_SECONDS * len(stage.arrivals)
    inward = outward = 0.0
    for value, _, size in stage.arrivals:
        source = program.homes.get(value)
        senders = source.workers if source else stage.workers
        latency, pace = cluster.link((senders[0], senders[-1], stage.workers[0], stage.workers[-1]))
        if not source and job.tasks[value].home is None and cluster.hardware.kind != "cpu":
            latency, pace = cluster.hardware.link_latency, 1 / cluster.hardware.link_bandwidth
        pieces = -(-max(count, len(senders)) // min(count, len(senders)))
        foreign = 1 - 1 / max(count, len(senders)) if source and senders[0] == stage.workers[0] else 1
        seconds = (latency + SEND_SECONDS) * pieces + pace * foreign * size / stage.microbatches / min(
            count, len(senders)
        )
        inward += seconds
        outward += seconds * job.tasks[value].needs_grad
    forward, backward = sum(cost.forward for cost in stage.costs), sum(cost.backward for cost in stage.costs)
    weights = [each for index in stage.tasks for each in job.tasks[index].weights if job.weights[each].trained]
    gradients = sum(job.weights[each].size / program.slices(each) for each in weights)
    return _Durations(
        forward + own,
        (forward + own) * stage.recomputed,
        backward + PASS_SECONDS,
        3 * gradients / cluster.bandwidth,
        count * (own + sum(cost.forward_host for cost in stage.costs)),
        inward,
        outward,
        sum(cost.backward * cost.deferred for cost in stage.costs),
        tuple(stage.gathers.waits(backward=each) for each in (False, True)) if stage.gathers else (),
    )


class _Clock:
    def __init__(self, program: SimulatedProgram) -> None:
        self.program, self.job, self.cluster = program, program.job, program.cluster
        self.free = [0.0] * (1 + max(program.role))
        self.busy = [0.0] * len(self.free)
        self.last_backward = [0.0] * len(self.free)  # The seconds in which gradients become final.
        self.ahead = [0.0] * len(self.free)  # The seconds that the links have had for the next gather.
        self.host = 0.0
        self.spells: list[Spell] = []

    def run_passes(self, start: float) -> None:
        program, free = self.program, self.free
        durations = {stage: _durations(program, stage) for stage in program.stages}
        # When each pass may start, as far as its own region has a say.
        ready: defaultdict[tuple[bool, SimulatedStage, int], float] = defaultdict(float)
        followers: defaultdict[SimulatedStage, list[SimulatedStage]] = defaultdict(list)
        for stage in program.stages:
            for source in stage.needs:
                followers[source].append(stage)
        backwards, region = Counter[SimulatedStage](), -1
        for backward, stage, batch, half in program.passes:
            times, roles = durations[stage], program.roles[stage.workers]
            if half == "weights":
                self._weight_half(stage, batch, times)
                continue
            if stage.region != region:
                region, start = stage.region, max(start, *free) + self._barrier()
            waits = max(start, ready.pop((backward, stage, batch), 0.0))
            begin = max(waits + (0 if backward else times.inward), *[free[role] for role in roles])
            if times.gathers:
                begin = self._gather(stage, batch, times.gathers[backward], begin)
            if backward:
                backwards[stage] += 1
                middle = begin + times.recompute
                adding = times.adding * (backwards[stage] > 1)
                end = middle + times.backward + (adding * (not times.weights) - times.weights if half else adding)
                self._note(stage, "recompute", batch, begin, middle)
                self._note(stage, "backward", batch, middle, end)
                self._note(stage, "transfer", batch, end, end + times.outward)
            else:
                end = begin + times.forward
                self._note(stage, "transfer", batch, begin - times.inward, begin)
                self._note(stage, "forward", batch, begin, end)
            self.host += times.host * (1 + (backward and stage.recomputed))
            for other in stage.needs if backward else followers[stage]:
                if other.region == region:
                    key = (backward, other, batch)
                    ready[key] = max(ready[key], end + times.outward * backward)
            leaves_region = backward and any(other.region != region for other in stage.needs)
            for role in roles:
                free[role] = end + times.outward * leaves_region
                self.busy[role] += end - begin
                final = backward and not half and backwards[stage] == stage.microbatches
                self.last_backward[role] += (end - begin) * final

    def _gather(self, stage: SimulatedStage, batch: int, waits: Waits, begin: float) -> float:
        """When a pass would begin if it did all its waiting for weights first. The links also use its idle time."""
        roles = self.program.roles[stage.workers]
        seconds, ahead = waits.after(min(self.ahead[role] + begin - self.free[role] for role in roles))
        for role in roles:
            self.ahead[role] = ahead
        self._note(stage, "transfer", batch, begin, begin + seconds)
        return begin + seconds

    def _weight_half(self, stage: SimulatedStage, batch: int, times: _Durations) -> None:
        """It waits only for its workers. Its products add to the gradients as they go, and only have to read them."""
        roles = self.program.roles[stage.workers]
        begin = max(self.free[role] for role in roles)
        end = begin + (times.weights + SEND_SECONDS + times.adding / 3 * (batch > 0) if times.weights else 0)
        self._note(stage, "weights", batch, begin, end)
        self.host += len(stage.workers) * SEND_SECONDS
        for role in roles:
            self.free[role] = end
            self.busy[role] += end - begin

    def _barrier(self) -> float:
        workers = len(self.cluster.devices)
        vote = REGION_SECONDS + self.cluster.collective((0, workers - 1), 0)
        return REGION_SECONDS + vote * self.cluster.ranks

    def _note(self, stage: SimulatedStage, kind: str, batch: int, start: float, stop: float) -> None:
        if stop > start:
            number = batch if stage.microbatches > 1 else None
            self.spells.append(Spell(stage.workers, kind, number, start, stop, stage.tasks, stage.chunk))

    def copying(self, *, gradients: bool) -> float:
        """In one process, the seconds to send weights from their owners, or gradients back.

        Each bucket is one copy to each holder. All links work at once, so the busiest device sets the pace.
        """
        program, kinds, sizes = self.program, [], []
        for index, weight in enumerate(self.job.weights):
            owner, holders = program.owners[weight.parcel], program.holders[index]
            if holders != (owner,) and (weight.trained or not gradients):
                kinds.append((owner, holders, weight.trained))
                sizes.append(weight.size)
        sent, received, host = Counter[int](), Counter[int](), 0.0
        for bucket in coalesce(kinds, sizes):
            (owner, holders, _), size = kinds[bucket[0]], sum(sizes[place] for place in bucket)
            others = [holder for holder in holders if holder != owner]
            sent[owner] += size * len(others)
            received.update(dict.fromkeys(others, size))
            host += len(others) * SEND_SECONDS + len(holders) * len(bucket) * PACK_SECONDS
        pace = self.cluster.link((0, len(self.cluster.devices) - 1))[1]
        pace += gradients * 3 / self.cluster.bandwidth
        self.host += host
        return max([0, *sent.values(), *received.values()]) * pace + host

    def sum_across_ranks(self, ends: list[float]) -> None:
        """All but the last bucket can be summed while the last backward passes run."""
        sizes: defaultdict[tuple[Workers, int], float] = defaultdict(float)
        for index, weight in enumerate(self.job.weights):
            if weight.trained and len(holders := self.program.holders[index]) > (parts := self.program.parts(index)):
                sizes[holders, parts] += weight.size / self.program.slices(index)
        for (holders, parts), size in sizes.items():
            buckets = -(-size // BUCKET_BYTES)
            each = 2 * self.cluster.collective(holders[::parts], size / buckets, beside=parts)
            each += self.cluster.bucketing(size / buckets)
            hidden = self.cluster.overlap * min(self.last_backward[self.program.role[worker]] for worker in holders)
            start = max(ends[worker] for worker in holders)
            stop = start + max(each, buckets * each - hidden)
            self.spells.append(Spell(holders, "reduce", None, start, stop, []))
            for worker in holders:
                ends[worker] = stop

    def updates(self) -> list[float]:
        seconds: defaultdict[Workers, float] = defaultdict(float)
        for index, weight in enumerate(self.job.weights):
            holders = self.program.holders[index] if self.cluster.ranks else (self.program.owners[weight.parcel],)
            seconds[holders] += weight.update_of(1 / self.program.slices(index))
        totals = [0.0] * len(self.cluster.devices)
        for holders, each in seconds.items():
            for worker in holders:
                totals[worker] += each * self.cluster.pace(worker, 0)
        return totals


def time_step(program: SimulatedProgram) -> Timing:
    clock, cluster, job = _Clock(program), program.cluster, program.job
    workers = range(len(cluster.devices))
    active = tuple(sorted({worker for mesh in program.roles for worker in mesh}))
    start = 0.0 if cluster.ranks else clock.copying(gradients=False)
    if start:
        clock.spells.append(Spell(active, "transfer", None, 0.0, start, []))
    clock.run_passes(start)
    ends = [clock.free[role] - min(0, clock.ahead[role]) for role in program.role]
    busy = [clock.busy[role] for role in program.role]
    # Workers may share a device, and those of one process share the interpreter.
    loads: defaultdict[object, float] = defaultdict(float)
    for worker in workers:
        loads[cluster.machine(worker), cluster.devices[worker]] += busy[worker] / cluster.lanes
    shared = max(*ends, 0 if cluster.ranks else clock.host, *loads.values(), 1e-12)
    if (scale := shared * cluster.straggling(sum(busy) / shared) / max(*ends, 1e-12)) > 1:
        clock.spells = [each._replace(start=each.start * scale, stop=each.stop * scale) for each in clock.spells]
        ends = [end * scale for end in ends]
    if cluster.ranks:
        clock.sum_across_ranks(ends)
    else:
        end = max(ends)
        ends = [end + clock.copying(gradients=True)] * len(workers)
        if ends[0] > end:
            clock.spells.append(Spell(active, "reduce", None, end, ends[0], []))
    # One optimizer updates the weights of a device one after another.
    updated: dict[int | str, float] = {}
    for worker, seconds in enumerate(clock.updates()):
        if seconds:
            start = updated.get(cluster.pool(worker), ends[worker])
            ends[worker] = updated[cluster.pool(worker)] = start + seconds
            clock.spells.append(Spell((worker,), "optimizer", None, start, ends[worker], []))
            busy[worker] += seconds
    spread = [job.tasks[at] for at in job.outputs if at in program.homes and program.homes[at].workers != (0,)]
    gathering = sum(task.whole.output for task in spread) * cluster.link((0, workers[-1]))[1] * (1 + job.training)
    return Timing(max(ends) + gathering, busy, clock.spells)
