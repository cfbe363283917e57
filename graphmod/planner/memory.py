"""The peak memory of each worker: what lasts, plus the most that the passes of a step hold at once."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from graphmod.planner.route import Route, Stretch, shard_rows

BUCKET_BYTES = 25 << 20


class Usage(NamedTuple):
    """Bytes on one worker's device."""

    peak: float
    lasting: float  # The part that is weights, their copies and gradients, and optimizer state.
    owned: float  # The same without copies.


class _Change(NamedTuple):
    """What a pass does to a worker's memory, and how far that rises on the way."""

    net: float
    rise: float


@dataclass
class _Tally:
    held: float = 0.0
    rise: float = 0.0

    def touch(self, temporary: float) -> None:
        self.rise = max(self.rise, self.held + temporary)


class _Walk:
    """Follows one worker's values through a stretch, for one micro-batch."""

    def __init__(self, route: Route, stretch: Stretch) -> None:
        self.route, self.job, self.stretch = route, route.job, stretch
        tasks, inside = self.job.tasks, set(stretch.tasks)
        self.sizes = {each.value: self._size(each.value) for each in stretch.arrivals}
        self.arrived = sum(self.sizes.values())
        self.root: dict[int, int] = {}
        self.first_saver: dict[int, int] = {}
        self.last_reader: dict[int, int] = {}
        for index, cost in zip(stretch.tasks, stretch.costs, strict=True):
            task = tasks[index]
            self.sizes[index] = cost.fresh
            if task.alias is not None:
                self.root[index] = self._root(task.alias)
            for value in task.saves:
                self.first_saver.setdefault(self._root(value), index)
            self.last_reader.update(dict.fromkeys(map(self._root, (*task.reads, index)), index))
        self.leaving = [
            index
            for index in stretch.tasks
            if index in self.job.outputs or not inside.issuperset(self.job.readers[index])
        ]
        # The ends of a stretch's autograd graph stay until its backward pass.
        entering = [each.value for each in stretch.arrivals if stretch.recomputed or tasks[each.value].needs_grad]
        self.ends = {*map(self._root, self.leaving), *entering}

    def _root(self, value: int) -> int:
        return self.root.get(value, value)

    def _size(self, value: int) -> float:
        task = self.job.tasks[value]
        return task.curve.at(shard_rows(task, len(self.stretch.workers), self.stretch.microbatches)).output

    def _joined(self) -> float:
        """The pieces of values that come from more shards, until they have been put together."""
        shards, homes = len(self.stretch.workers) * self.stretch.microbatches, self.route.homes
        sources = [(each.value, homes[each.value]) for each in self.stretch.arrivals if each.value in homes]
        return max(
            (self.sizes[at] for at, home in sources if len(home.workers) * home.microbatches > shards), default=0
        )

    def forward(self, *, saving: bool) -> _Change:
        tally = _Tally(self.arrived)
        tally.touch(self._joined())
        for index, cost in zip(self.stretch.tasks, self.stretch.costs, strict=True):
            tally.touch(cost.forward_peak)
            tally.held += cost.fresh + cost.saved * saving
            for value in set(map(self._root, (*self.job.tasks[index].reads, index))):
                if self.last_reader[value] == index and value not in self.ends:
                    tally.held -= 0 if saving and value in self.first_saver else self.sizes.get(value, 0)
        return _Change(tally.held, tally.rise)

    def backward(self, *, first: bool) -> tuple[float, float]:
        """How far it rises over what forward has kept, and the bytes of weights' gradients that it leaves."""
        tasks, shardings, stretch = self.job.tasks, self.route.candidate.shardings, self.stretch
        grads = {index: self._size(index) for index in self.leaving if tasks[index].needs_grad}
        tally, left = _Tally(sum(grads.values())), 0.0
        tally.touch(0)
        for index, cost in zip(reversed(stretch.tasks), reversed(stretch.costs), strict=True):
            task = tasks[index]
            again = [value for value in task.reads if value in grads]
            tally.touch(cost.backward_peak)
            tally.held -= grads.pop(index, 0) + cost.saved
            for value in set(map(self._root, task.saves)) - self.ends:
                tally.held -= self.sizes.get(value, 0) * (self.first_saver[value] == index)
            for value in task.reads:
                if task.needs_grad and tasks[value].needs_grad and value not in again:
                    grads[value] = self._size(value)
                    tally.held += grads[value]
            if first:
                made = self._new_gradients(index) / (len(stretch.workers) if index in shardings else 1)
                tally.held, left = tally.held + made, left + made
        return tally.rise, left

    def _new_gradients(self, index: int) -> float:
        route, total = self.route, 0
        for each in self.job.tasks[index].weights:
            weight, seat = self.job.weights[each], route.seats[index]
            if weight.trained and not _takes_turns(route, each):
                total += weight.size * (index == next(u for u in self.job.users[each][::-1] if route.seats[u] == seat))
        return total


def _takes_turns(route: Route, weight: int) -> bool:
    """With no schedule, a weight's copy is freed as its gradient is made, so the two count as one."""
    return not route.scheduled and len(route.holders[weight]) > 1


def _changes(route: Route, stretch: Stretch) -> tuple[_Change, _Change, _Change]:
    """For the forward pass, the first backward pass, and later ones."""
    walk = _Walk(route, stretch)
    if not route.job.training:
        forward = walk.forward(saving=False)
        return (_Change(forward.net / stretch.microbatches, forward.rise),) * 3
    full = walk.forward(saving=True)
    forward = walk.forward(saving=False) if stretch.recomputed else full
    backwards = []
    for first in (True, False):
        rise, left = walk.backward(first=first)
        if stretch.recomputed:
            again = sum(walk.sizes.get(value, 0) for value in set(map(walk._root, walk.leaving)))
            rise = max(full.rise, full.net + rise) - forward.net + again
        backwards.append(_Change(left - forward.net, rise))
    return forward, backwards[0], backwards[1]


def _passing(route: Route) -> list[float]:
    """For each role, the most that the passes hold."""
    changes = {stretch: _changes(route, stretch) for stretch in route.stretches}
    tallies = [_Tally() for _ in range(1 + max(route.role))]
    done: set[Stretch] = set()
    for backward, stretch, _ in route.passes:
        change = changes[stretch][backward + (stretch in done and backward)]
        if backward:
            done.add(stretch)
        for role in route.roles[stretch.workers]:
            tallies[role].touch(change.rise)
            tallies[role].held += change.net
    return [tally.rise for tally in tallies]


def memory_use(route: Route) -> list[Usage]:
    job, cluster = route.job, route.cluster
    pools = {name: number for number, name in enumerate(dict.fromkeys(map(cluster.pool, range(len(cluster.devices)))))}
    pool = numpy.array([pools[cluster.pool(worker)] for worker in range(len(cluster.devices))])
    # Weights with optimizer state; gradients; copies; their gradients; and the largest weights trained and summed.
    held, grads, copies, spare, largest, summed, early = numpy.zeros((7, len(pools)))
    places = {seat: numpy.unique(pool[list(seat)]) for seat in set(route.holders)}
    for index, weight in enumerate(job.weights):
        users, share = places[route.holders[index]], 1 / route.slices(index)
        trained = weight.size * weight.trained * share
        owner = users if cluster.ranks else pool[route.owners[weight.parcel]]
        held[owner] += (weight.size + weight.state) * share
        grads[owner] += trained
        largest[owner] = numpy.maximum(largest[owner], trained)
        if cluster.ranks:
            summed[users] += trained * (len(users) > 1 and share == 1)
        elif len(users) > 1 or users[0] != owner:
            others = users[users != owner]
            copies[others] += weight.size
            spare[others] += trained * route.scheduled
            early[owner] += trained * _takes_turns(route, index)
            summed[owner] = max(summed[owner], trained)
    passing, by_role = numpy.zeros(len(pools)), _passing(route)
    numpy.add.at(passing, pool, [by_role[role] for role in route.role])
    outside = _outside(route, pool)
    summing = numpy.minimum(summed, BUCKET_BYTES) if cluster.ranks else summed
    running = copies + early + passing + summing
    updating = grads + job.scratch[0] * largest + job.scratch[1] * grads
    peak, owned = held + outside + numpy.maximum(running, updating), held + grads
    return [Usage(*each) for each in numpy.stack([peak, owned + copies + spare, owned], 1)[pool].tolist()]


def _outside(route: Route, pool: numpy.ndarray) -> numpy.ndarray:
    """What the caller holds: inputs that are on a device already, and the outputs."""
    job, sizes = route.job, Counter[int]()
    everywhere = 0.0
    for task in job.tasks[: job.nodes.start]:
        if route.cluster.ranks:
            everywhere += task.whole.output
        elif task.home is not None:
            sizes[task.home] += int(task.whole.output)
    for index in job.outputs:
        task, home = job.tasks[index], route.homes.get(index)
        if home and not task.is_loss and (home.workers != (0,) or home.microbatches > 1 or route.cluster.ranks):
            if route.cluster.ranks:
                everywhere += 2 * task.whole.output
            else:
                sizes[0] += int(2 * task.whole.output)
    outside = numpy.full(pool.max() + 1, everywhere)
    for worker, size in sizes.items():
        outside[pool[worker]] += size
    return outside
