"""The time of a step: each pass starts when its workers are free and its operands have arrived."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from graphmod.planner.job import Workers
from graphmod.planner.memory import BUCKET_BYTES
from graphmod.planner.route import FLOW_SECONDS, NODE_SECONDS, PASS_SECONDS, SEND_SECONDS, Route, Stretch


class Spell(NamedTuple):
    """A part of the timeline."""

    workers: Workers
    kind: str
    microbatch: int | None
    start: float
    stop: float
    tasks: list[int]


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


def _durations(route: Route, stretch: Stretch) -> _Durations:
    job, cluster, count = route.job, route.cluster, len(stretch.workers)
    split = stretch.shards > 1
    own = PASS_SECONDS + NODE_SECONDS * len(stretch.tasks) * split + SEND_SECONDS * len(stretch.arrivals)
    inward = outward = 0.0
    for value, _, size in stretch.arrivals:
        source = route.homes.get(value)
        senders = source.workers if source else stretch.workers
        latency, pace = cluster.link((senders[0], senders[-1], stretch.workers[0], stretch.workers[-1]))
        if not source and job.tasks[value].home is None and cluster.hardware.kind != "cpu":
            latency, pace = cluster.hardware.link_latency, 1 / cluster.hardware.link_bandwidth
        pieces = -(-max(count, len(senders)) // min(count, len(senders)))
        foreign = 1 - 1 / max(count, len(senders)) if source and senders[0] == stretch.workers[0] else 1
        seconds = (latency + SEND_SECONDS) * pieces + pace * foreign * size / stretch.microbatches / min(
            count, len(senders)
        )
        inward += seconds
        outward += seconds * job.tasks[value].needs_grad
    forward, backward = sum(cost.forward for cost in stretch.costs), sum(cost.backward for cost in stretch.costs)
    shardings = route.candidate.shardings
    gradients = sum(job.gradient_bytes[index] / (count if index in shardings else 1) for index in stretch.tasks)
    return _Durations(
        forward + own,
        (forward + own) * stretch.recomputed,
        backward + PASS_SECONDS,
        3 * gradients / cluster.hardware.memory_bandwidth,
        count * (own + sum(cost.forward_host for cost in stretch.costs)),
        inward,
        outward,
    )


class _Clock:
    def __init__(self, route: Route) -> None:
        self.route, self.job, self.cluster = route, route.job, route.cluster
        self.free = [0.0] * (1 + max(route.role))
        self.busy = [0.0] * len(self.free)
        self.last_backward = [0.0] * len(self.free)  # The seconds in which gradients become final.
        self.host = 0.0
        self.spells: list[Spell] = []

    def run_passes(self, start: float) -> None:
        route, free = self.route, self.free
        durations = {stretch: _durations(route, stretch) for stretch in route.stretches}
        # When each pass may start, as far as its own flow has a say.
        ready: defaultdict[tuple[bool, Stretch, int], float] = defaultdict(float)
        followers: defaultdict[Stretch, list[Stretch]] = defaultdict(list)
        for stretch in route.stretches:
            for source in stretch.needs:
                followers[source].append(stretch)
        backwards, flow = Counter[Stretch](), -1
        for backward, stretch, batch in route.passes:
            times, roles = durations[stretch], route.roles[stretch.workers]
            if stretch.flow != flow:
                flow, start = stretch.flow, max(start, *free) + self._barrier()
            waits = max(start, ready.pop((backward, stretch, batch), 0.0))
            begin = max(waits + (0 if backward else times.inward), *[free[role] for role in roles])
            if backward:
                backwards[stretch] += 1
                middle = begin + times.recompute
                end = middle + times.backward + times.adding * (backwards[stretch] > 1)
                self._note(stretch, "recompute", batch, begin, middle)
                self._note(stretch, "backward", batch, middle, end)
                self._note(stretch, "transfer", batch, end, end + times.outward)
            else:
                end = begin + times.forward
                self._note(stretch, "transfer", batch, begin - times.inward, begin)
                self._note(stretch, "forward", batch, begin, end)
            self.host += times.host * (1 + (backward and stretch.recomputed))
            for other in stretch.needs if backward else followers[stretch]:
                if other.flow == flow:
                    key = (backward, other, batch)
                    ready[key] = max(ready[key], end + times.outward * backward)
            leaves_flow = backward and any(other.flow != flow for other in stretch.needs)
            for role in roles:
                free[role] = end + times.outward * leaves_flow
                self.busy[role] += end - begin
                self.last_backward[role] += (end - begin) * (backward and backwards[stretch] == stretch.microbatches)

    def _barrier(self) -> float:
        workers = len(self.cluster.devices)
        roll_calls = 2 * (FLOW_SECONDS + self.cluster.collective((0, workers - 1), 0))
        return FLOW_SECONDS + roll_calls * self.cluster.ranks

    def _note(self, stretch: Stretch, kind: str, batch: int, start: float, stop: float) -> None:
        if stop > start:
            number = batch if stretch.microbatches > 1 else None
            self.spells.append(Spell(stretch.workers, kind, number, start, stop, stretch.tasks))

    def copying(self, *, gradients: bool) -> float:
        """In one process, the seconds to send weights from their owners, or gradients back."""
        loads, calls = Counter[int](), 0
        for index, weight in enumerate(self.job.weights):
            owner, holders = self.route.owners[weight.parcel], self.route.holders[index]
            if holders != (owner,) and (weight.trained or not gradients):
                loads[owner] += weight.size * (len(holders) - (owner in holders))
                calls += len(holders)
        pace = self.cluster.link((0, len(self.cluster.devices) - 1))[1]
        pace += gradients * 3 / self.cluster.hardware.memory_bandwidth
        self.host += calls * SEND_SECONDS
        return max(loads.values(), default=0) * pace + calls * SEND_SECONDS

    def sum_across_ranks(self, ends: list[float]) -> None:
        """All but the last bucket can be summed while the last backward passes run."""
        sizes = Counter[Workers]()
        for index, weight in enumerate(self.job.weights):
            if weight.trained and len(holders := self.route.holders[index]) > 1 and self.route.slices(index) == 1:
                sizes[holders] += weight.size
        for holders, size in sizes.items():
            buckets = -(-size // BUCKET_BYTES)
            each = 2 * self.cluster.collective(holders, size / buckets)
            each += self.cluster.bucketing(size / buckets)
            hidden = self.cluster.overlap * min(self.last_backward[self.route.role[worker]] for worker in holders)
            start = max(ends[worker] for worker in holders)
            stop = start + max(each, buckets * each - hidden)
            self.spells.append(Spell(holders, "reduce", None, start, stop, []))
            for worker in holders:
                ends[worker] = stop

    def updates(self) -> list[float]:
        seconds: defaultdict[Workers, float] = defaultdict(float)
        for index, weight in enumerate(self.job.weights):
            holders = self.route.holders[index] if self.cluster.ranks else (self.route.owners[weight.parcel],)
            seconds[holders] += weight.update / self.route.slices(index)
        totals = [0.0] * len(self.cluster.devices)
        for holders, each in seconds.items():
            for worker in holders:
                totals[worker] += each
        return totals


def time_step(route: Route) -> Timing:
    clock, cluster, job = _Clock(route), route.cluster, route.job
    workers = range(len(cluster.devices))
    active = tuple(sorted({worker for seat in route.roles for worker in seat}))
    start = 0.0 if cluster.ranks else clock.copying(gradients=False)
    if start:
        clock.spells.append(Spell(active, "transfer", None, 0.0, start, []))
    clock.run_passes(start)
    ends, busy = [clock.free[role] for role in route.role], [clock.busy[role] for role in route.role]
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
    spread = [job.tasks[at] for at in job.outputs if at in route.homes and route.homes[at].workers != (0,)]
    gathering = sum(task.whole.output for task in spread) * cluster.link((0, workers[-1]))[1] * (1 + job.training)
    return Timing(max(ends) + gathering, busy, clock.spells)
