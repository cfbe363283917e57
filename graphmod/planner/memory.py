"""The peak memory of each worker: what lasts, plus the most that the passes of a step hold at once."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy

from graphmod.planner.lifetimes import Change, Lifetimes, Tally, takes_turns
from graphmod.planner.route import Pass, Route, Stretch

BUCKET_BYTES = 25 << 20


class Usage(NamedTuple):
    """Bytes on one worker's device."""

    peak: float
    lasting: float  # The part that is weights, their copies and gradients, and optimizer state.
    owned: float  # The same without copies.


class _Passing(NamedTuple):
    """What the passes hold: for each role, at most; and by role and task, after its last backward and from then on."""

    peaks: list[float]
    after: dict[tuple[int, int], tuple[float, float]]


def _gifts(route: Route, lives: dict[Stretch, Lifetimes]) -> dict[Pass, list[tuple[list[int], float]]]:
    """What a pass changes for other stretches' workers: it frees the values that it has read, or brings gradients."""
    gifts = defaultdict(list)
    for stretch, each in lives.items():
        roles = route.roles[stretch.workers]
        for reader, size in each.handed:
            # A value from an earlier flow is dropped only when all its micro-batches have been read.
            batches = range(reader.microbatches) if reader.flow == stretch.flow else [reader.microbatches - 1]
            for batch in batches:
                gifts[Pass(False, reader, batch)].append((roles, -size * stretch.microbatches / len(batches)))
        for sender, size in each.awaited:
            # Other workers may be through with all micro-batches before this stretch starts.
            batches = range(sender.microbatches) if sender.workers == stretch.workers else [sender.microbatches - 1]
            for batch in batches:
                gifts[Pass(True, sender, batch)].append((roles, size * stretch.microbatches / len(batches)))
    return gifts


def _passing(route: Route, turns: set[int]) -> _Passing:
    lives = {stretch: Lifetimes(route, stretch, turns) for stretch in route.stretches}
    gifts, tallies, done = _gifts(route, lives), [Tally() for _ in range(1 + max(route.role))], Counter[Stretch]()
    backwards: dict[Stretch, Change] = {}
    for each in route.passes:
        stretch, roles = each.stretch, route.roles[each.stretch.workers]
        change = lives[stretch].forward
        if each.backward:
            if done[stretch] < 2:
                backwards[stretch] = lives[stretch].backward(first=not done[stretch])
            change, taken = backwards[stretch], sum(size for _, size in lives[stretch].awaited)
            for role in roles:
                tallies[role].held -= taken
            done[stretch] += 1
            for role in roles if done[stretch] == stretch.microbatches and not route.cluster.ranks else ():
                level = tallies[role].held
                tallies[role].marks += [(task, level + peak, level + held) for task, peak, held in change.marks]
        for role in roles:
            tallies[role].touch(change.rise)
            tallies[role].held += change.net
        for others, size in gifts.get(each, ()):
            for role in others:
                tallies[role].held += size
                tallies[role].touch(0)
    after = {}
    for role, tally in enumerate(tallies):
        later = 0.0
        for task, peak, held in reversed(tally.marks):
            after[role, task], later = (held, later), max(later, peak)
    return _Passing([tally.rise for tally in tallies], after)


def _summing(route: Route, pool: numpy.ndarray, passing: _Passing, turns: set[int]) -> numpy.ndarray:
    """In one process, the most that is held at or after a moment when an owner adds up a weight's gradients."""
    job, peaks, sums = route.job, numpy.zeros(pool.max() + 1), Counter[int]()
    shared = [index for index, weight in enumerate(job.weights) if weight.trained and len(route.holders[index]) > 1]
    for index in sorted(shared, key=lambda index: -job.users[index][0]):
        weight, user = job.weights[index], job.users[index][0]
        if not route.homes[user].streamed:
            worker = route.owners[weight.parcel]
            owner, (held, later) = pool[worker], passing.after.get((route.role[worker], user), (0, 0))
            sums[owner] += weight.size * (index in turns)
            # Shards' gradients all arrive before they are summed. Those of whole nodes are added as they come.
            addends = min(3, len(route.holders[index])) if route.homes[user].shards > 1 else 1
            peaks[owner] = max(peaks[owner], sums[owner] + max(later, held + addends * weight.size))
    return peaks


def _callers(route: Route, pool: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The inputs that are on a device already; and the outputs, with the pieces that make them or their gradient."""
    job, ranks = route.job, route.cluster.ranks
    inputs, outputs = numpy.zeros((2, pool.max() + 1))
    for task in job.tasks[: job.nodes.start]:
        if task.home is not None:
            inputs[slice(None) if ranks else pool[task.home]] += task.whole.output
    for index in job.outputs:
        home = route.homes.get(index)
        if home and (ranks or home.workers != (0,) or home.microbatches > 1):
            twice = job.training or home.shards > 1
            outputs[slice(None) if ranks else pool[0]] += job.tasks[index].whole.output * (1 + twice)
    return inputs, outputs


def memory_use(route: Route) -> list[Usage]:
    job, cluster = route.job, route.cluster
    pools: dict[int | str, int] = {}
    pool = numpy.array([pools.setdefault(cluster.pool(worker), len(pools)) for worker in range(len(cluster.devices))])
    turns = {index for index in range(len(job.weights)) if takes_turns(route, index)}
    # Weights with state; their gradients; the largest; copies; their gradients; what ranks sum; its largest.
    held, grads, largest, copies, spare, reduced, bucket = numpy.zeros((7, len(pools)))
    idle = numpy.zeros(len(pools))  # Copies that backward has no use for.
    places = {seat: numpy.unique(pool[list(seat)]) for seat in set(route.holders)}
    for index, weight in enumerate(job.weights):
        users, share = places[route.holders[index]], 1 / route.slices(index)
        trained = weight.size * weight.trained * share
        owner = users if cluster.ranks else pool[route.owners[weight.parcel]]
        held[owner] += (weight.size + weight.state) * share
        grads[owner] += trained
        largest[owner] = numpy.maximum(largest[owner], trained)
        if cluster.ranks:
            reduced[users] += trained * (len(users) > 1 and share == 1)
            bucket[users] = numpy.maximum(bucket[users], trained * (len(users) > 1 and share == 1))
        elif len(users) > 1 or users[0] != owner:
            copies[users[users != owner]] += weight.size
            idle[users[users != owner]] += weight.size * (not any(job.tasks[at].needs_grad for at in job.users[index]))
            spare[users[users != owner]] += trained * (index not in turns)
    passing, running = _passing(route, turns), numpy.zeros(len(pools))
    numpy.add.at(running, pool, [passing.peaks[role] for role in route.role])
    if cluster.ranks:
        running += numpy.maximum(bucket, numpy.minimum(reduced, BUCKET_BYTES))
    else:
        running = copies + numpy.maximum(running, _summing(route, pool, passing, turns) - idle)
    inputs, outputs = _callers(route, pool)
    running = running + outputs if job.training else numpy.maximum(running, outputs)
    updating = grads + job.scratch[0] * largest + job.scratch[1] * grads
    peak, owned = held + inputs + numpy.maximum(running, updating), held + grads
    return [Usage(*each) for each in numpy.stack([peak, owned + copies + spare, owned], 1)[pool].tolist()]
