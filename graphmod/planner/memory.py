"""The peak memory of each worker: what lasts, plus the most that the passes of a step hold at once."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy

from graphmod.planner.lifetimes import Change, Lifetimes, Tally, takes_turns
from graphmod.planner.program import SimulatedPass, SimulatedProgram, SimulatedStage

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


def _gifts(
    program: SimulatedProgram, lives: dict[SimulatedStage, Lifetimes]
) -> dict[SimulatedPass, list[tuple[list[int], float]]]:
    """What a pass changes for other stages' workers: it frees the values that it has read, or brings gradients."""
    gifts = defaultdict(list)
    for stage, each in lives.items():
        roles = program.roles[stage.workers]
        for reader, size in each.handed:
            # A value from an earlier region is dropped only when all its micro-batches have been read.
            batches = range(reader.microbatches) if reader.region == stage.region else [reader.microbatches - 1]
            for batch in batches:
                gifts[SimulatedPass(False, reader, batch)].append((roles, -size * stage.microbatches / len(batches)))
        for sender, size in each.awaited:
            # Other workers may be through with all micro-batches before this stage starts.
            batches = range(sender.microbatches) if sender.workers == stage.workers else [sender.microbatches - 1]
            for batch in batches:
                gifts[SimulatedPass(True, sender, batch)].append((roles, size * stage.microbatches / len(batches)))
    return gifts


def _passing(program: SimulatedProgram, turns: set[int]) -> _Passing:
    lives = {stage: Lifetimes(program, stage, turns) for stage in program.stages}
    gifts, tallies, done = (
        _gifts(program, lives),
        [Tally() for _ in range(1 + max(program.role))],
        Counter[SimulatedStage](),
    )
    backwards: dict[SimulatedStage, Change] = {}
    for each in program.passes:
        stage, roles = each.stage, program.roles[each.stage.workers]
        change = lives[stage].forward
        if each.half == "weights":
            change = lives[stage].weight_half(first=not each.microbatch)
        elif each.backward:
            if done[stage] < 2:
                backwards[stage] = lives[stage].backward(first=not done[stage], halved=bool(each.half))
            change, taken = backwards[stage], sum(size for _, size in lives[stage].awaited)
            for role in roles:
                tallies[role].held -= taken
            done[stage] += 1
            for role in roles if done[stage] == stage.microbatches and not program.cluster.ranks else ():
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


def _summing(program: SimulatedProgram, pool: numpy.ndarray, passing: _Passing, turns: set[int]) -> numpy.ndarray:
    """In one process, the most that is held at or after a moment when an owner adds up a weight's gradients."""
    job, peaks, sums = program.job, numpy.zeros(pool.max() + 1), Counter[int]()
    shared = [index for index, weight in enumerate(job.weights) if weight.trained and len(program.holders[index]) > 1]
    for index in sorted(shared, key=lambda index: -job.users[index][0]):
        weight, user = job.weights[index], job.users[index][0]
        if not program.homes[user].streamed:
            worker = program.owners[weight.parcel]
            owner, (held, later) = pool[worker], passing.after.get((program.role[worker], user), (0, 0))
            sums[owner] += weight.size * (index in turns)
            # Shards' gradients are added one by one to a copy of the first. Those of whole nodes need no such copy.
            addends = min(2, len(program.holders[index]) - 1) if program.homes[user].shards > 1 else 1
            peaks[owner] = max(peaks[owner], sums[owner] + max(later, held + addends * weight.size))
    return peaks


def _callers(program: SimulatedProgram, pool: numpy.ndarray) -> tuple[numpy.ndarray, numpy.ndarray]:
    """The inputs that are on a device already; and the outputs, with the pieces that make them or their gradient."""
    job, ranks = program.job, program.cluster.ranks
    inputs, outputs = numpy.zeros((2, pool.max() + 1))
    for task in job.tasks[: job.nodes.start]:
        if task.home is not None:
            inputs[slice(None) if ranks else pool[task.home]] += task.whole.output
    for index in job.outputs:
        home = program.homes.get(index)
        if home and (ranks or home.workers != (0,) or home.microbatches > 1):
            twice = job.training or home.shards > 1
            outputs[slice(None) if ranks else pool[0]] += job.tasks[index].whole.output * (1 + twice)
    return inputs, outputs


def memory_use(program: SimulatedProgram) -> list[Usage]:
    job, cluster = program.job, program.cluster
    pools: dict[int | str, int] = {}
    pool = numpy.array([pools.setdefault(cluster.pool(worker), len(pools)) for worker in range(len(cluster.devices))])
    turns = {index for index in range(len(job.weights)) if takes_turns(program, index)}
    # Weights with state; their gradients; the largest; copies; their gradients; what ranks sum; its largest.
    held, grads, largest, copies, spare, reduced, bucket = numpy.zeros((7, len(pools)))
    idle = numpy.zeros(len(pools))  # Copies that backward has no use for.
    casts, brief = numpy.zeros((2, len(pools)))  # Autocast's copies; those that are gone once gradients are summed.
    places = {mesh: numpy.unique(pool[list(mesh)]) for mesh in set(program.holders)}
    for index, weight in enumerate(job.weights):
        users, share = places[program.holders[index]], 1 / program.slices(index)
        trained = weight.size * weight.trained * share
        owner = users if cluster.ranks else pool[program.owners[weight.parcel]]
        held[owner] += (weight.size + weight.state) * share
        grads[owner] += trained
        casts[users] += weight.cast * share
        largest[owner] = numpy.maximum(largest[owner], trained)
        if cluster.ranks:
            summed = trained * (len(users) > program.parts(index))
            reduced[users] += summed
            bucket[users] = numpy.maximum(bucket[users], summed)
        elif len(users) > 1 or users[0] != owner:
            copies[users[users != owner]] += weight.size
            idle[users[users != owner]] += weight.size * (not any(job.tasks[at].needs_grad for at in job.users[index]))
            spare[users[users != owner]] += trained * (index not in turns)
            brief[users[users != owner]] += weight.cast * (index in turns)
    passing, running = _passing(program, turns), numpy.zeros(len(pools))
    numpy.add.at(running, pool, [passing.peaks[role] for role in program.role])
    if cluster.ranks:
        running += numpy.maximum(bucket, numpy.minimum(reduced, BUCKET_BYTES))
    else:
        running = copies + numpy.maximum(running, _summing(program, pool, passing, turns) - idle - brief)
    inputs, outputs = _callers(program, pool)
    running = casts + (running + outputs if job.training else numpy.maximum(running, outputs))
    updating = grads + job.scratch[0] * largest + job.scratch[1] * grads
    peak, owned = held + inputs + numpy.maximum(running, updating), held + grads
    return [Usage(*each) for each in numpy.stack([peak, owned + copies + spare, owned], 1)[pool].tolist()]
