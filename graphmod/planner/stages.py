"""Cutting a job into stages with `partition`, and giving the stages their workers."""

import dataclasses
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import networkx

from graphmod.errors import PlanError
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Candidate, Job, Workers
from graphmod.planner.matching import cut_to_match
from graphmod.planner.schedule import even_sizes
from graphmod.planner.search import partition
from graphmod.planner.unequal import speeds_of

Stages = dict[int, int]  # The stage of each node.
_UNITS = 160  # A larger graph is cut between runs of nodes, at least `_UNITS_A_STAGE` for each stage.
_UNITS_A_STAGE = 12
_PLENTY = 1 << 50  # The bytes of a device that has no limit.
_HEADROOM = 1.3  # For the margin, and the temporaries that a cut does not see.
_TIE, _SEND_SHARE = 0.1, 0.05


def _runs(job: Job, loads: Sequence[float], count: int) -> list[list[int]]:
    """About `count` runs of nodes of equal load, each ending where few bytes cross."""
    if len(job.nodes) <= count:
        return [[index] for index in job.nodes]
    share, runs, start = sum(loads[index] for index in job.nodes) / count, [], job.nodes.start
    while start < job.nodes.stop:
        stop, load, ends = start, 0.0, list[tuple[float, float, int]]()
        while stop < job.nodes.stop and (load + loads[stop] <= 1.3 * share or not ends):
            load, stop = load + loads[stop], stop + 1
            if load >= 0.7 * share or stop == job.nodes.stop or load + loads[stop] > 1.3 * share:
                ends.append((job.crossing_bytes[stop - 1], abs(load - share), stop))
        runs.append(list(range(start, start := min(ends)[2])))
    return runs


def _groups(job: Job, runs: list[list[int]], *, ties: bool) -> dict[int, int]:
    """For each node, the first that must share its stage. With `ties`, so must those that share a weight."""
    members = defaultdict(list)
    for index in job.nodes:
        members[job.tasks[index].group].append(index)
    sources = [
        [max(task.reads), index] for index in job.nodes if (task := job.tasks[index]).reads and job.follows(index)
    ]
    joined = networkx.utils.UnionFind(job.nodes)
    for group in (*runs, *members.values(), *sources, *(job.users if ties else ())):
        if len(group) > 1 and group[0] in job.nodes:
            joined.union(*group)
    firsts: dict[int, int] = {}
    return {index: firsts.setdefault(joined[index], index) for index in job.nodes}


def _sends(job: Job, cluster: Cluster, stage: float) -> list[float]:
    """Scaled down if they would outweigh a `stage`. Whether to have stages at all is for the simulator to say."""
    latency, pace = cluster.link((0, len(cluster.devices) - 1))
    sends = [(latency + pace * task.whole.output) * (1 + task.needs_grad) for task in job.tasks]
    typical = sorted(sends[job.nodes.start :])[len(job.nodes) // 4]
    return [send * min(1, _SEND_SHARE * stage / typical) if typical else send for send in sends]


def cut_stages(
    job: Job,
    cluster: Cluster,
    count: int,
    *,
    activations: float | None = None,
    by_memory: bool = False,
    contiguous: bool = True,
    ties: bool = False,
    seats: Sequence[Workers] = (),
) -> Stages | None:
    """At most `count` stages of even time, or of even memory; or None if none were found that fit.

    A node's memory is its weights with their gradients and state, and `activations` times what it keeps for backward.
    With None for that, memory is no limit. Where devices differ, each stage is cut for its workers among the `seats`,
    which by default have as many each.
    """
    memory = [a + b * (activations or 0) for a, b in zip(job.lasting_bytes, job.kept_bytes, strict=True)]
    times = [0.0 if task.mesh else seconds for task, seconds in zip(job.tasks, job.seconds, strict=True)]
    total, size = sum(times) or 1, sum(memory) or 1
    both = [time / total + own / size + 1e-9 for time, own in zip(times, memory, strict=True)]
    # Where it costs next to nothing, stages of even time also share the weights.
    loads = memory if by_memory else [time + _TIE * total * own / size for time, own in zip(times, memory, strict=True)]
    groups = _groups(job, _runs(job, both, max(_UNITS, _UNITS_A_STAGE * count)), ties=ties)
    unequal = (cluster.slowness and not by_memory) or (activations is not None and cluster.rooms_differ())
    if unequal and contiguous and (seats or count <= len(cluster.devices)):
        seats, speeds = seats or equal_seats(range(len(cluster.devices)), count), speeds_of(job, cluster)
        rooms = [min(cluster.capacities[worker] or _PLENTY for worker in seat) / _HEADROOM for seat in seats]
        rates = rooms if by_memory else [sum(speeds[worker] for worker in seat) for seat in seats]
        return _matched(
            job, groups, loads, memory, rates, [math.inf] * count if by_memory or activations is None else rooms
        )
    sends = [0.0] * len(job.tasks) if by_memory else _sends(job, cluster, total / count)
    costs: networkx.DiGraph = networkx.DiGraph()
    for index in job.nodes:
        costs.add_node(index, time=loads[index], send=sends[index], memory=memory[index], group=groups[index])
        costs.add_edges_from((source, index) for source in job.tasks[index].reads if source in job.nodes)
    limits = [each for each in cluster.capacities if each is not None]
    limit = min(limits) if limits and activations is not None and not by_memory else None
    try:
        found = partition(costs, count, memory=limit, contiguous=contiguous)
    except PlanError:
        return None
    return _filled({index: found[index] for index in job.nodes}, groups, both, count, job)


def equal_seats(workers: Sequence[int], count: int) -> list[Workers]:
    """Consecutive workers for each of `count` stages."""
    ends = list(itertools.accumulate(even_sizes(len(workers), count), initial=0))
    return [tuple(workers[start:stop]) for start, stop in itertools.pairwise(ends)]


def _matched(
    job: Job, groups: dict[int, int], loads: Sequence[float], memory: Sequence[float], *seats: Sequence[float]
) -> Stages | None:
    """`seats` are the stages' speeds and their rooms."""
    units: dict[int, list[int]] = {}
    for index in job.nodes:
        units.setdefault(groups[index], []).append(index)
    totals = [[sum(each[index] for index in unit) for unit in units.values()] for each in (loads, memory)]
    found = cut_to_match(totals[0], totals[1], [job.crossing_bytes[unit[-1]] for unit in units.values()], *seats)
    return (
        {index: stage for unit, stage in zip(units.values(), found, strict=True) for index in unit} if found else None
    )


def _filled(stages: Stages, groups: dict[int, int], loads: Sequence[float], count: int, job: Job) -> Stages:
    """Halve the heaviest stages until there are `count`. The simulator decides whether that pays."""
    parts: list[dict[int, list[int]]] = [defaultdict(list) for _ in range(1 + max(stages.values(), default=-1))]
    for index, stage in stages.items():
        parts[stage][groups[index]].append(index)
    units = [list(part.values()) for part in parts]

    def load(some: list[list[int]]) -> float:
        return sum(loads[index] for unit in some for index in unit)

    while len(units) < count and (divisible := [at for at, part in enumerate(units) if len(part) > 1]):
        at = max(divisible, key=lambda at: load(units[at]))
        part, half, total, cuts = units[at], load(units[at]) / 2, 0.0, []
        for place, unit in enumerate(part[:-1], 1):
            total += load([unit])
            cuts.append((round(abs(total - half) / half, 1), job.crossing_bytes[unit[-1]], place))
        units[at : at + 1] = part[: min(cuts)[2]], part[min(cuts)[2] :]
    return {index: stage for stage, part in enumerate(units) for unit in part for index in unit}


def seat_stages(
    job: Job, stages: Stages, workers: Sequence[int], *, replicate: bool, matched: bool
) -> tuple[Workers, ...]:
    """One worker for each stage. With `replicate`, the others join the stages that then have most to do.

    Stages that were `matched` to the speeds of equal seats get those.
    """
    loads = [0.0] * (1 + max(stages.values(), default=0))
    for index, stage in stages.items():
        loads[stage] += job.seconds[index] * (not job.tasks[index].reason)
    sizes, heap = [1] * len(loads), [(-load, stage) for stage, load in enumerate(loads)]
    heapq.heapify(heap)
    for _ in range((len(workers) - len(loads)) * replicate):
        stage = heapq.heappop(heap)[1]
        sizes[stage] += 1
        heapq.heappush(heap, (-loads[stage] / sizes[stage], stage))
    if replicate and matched:
        sizes = even_sizes(len(workers), len(loads))
    chosen = {} if replicate else _beside_pins(job, stages, workers)
    free = iter([worker for worker in workers if worker not in chosen.values()])
    meshes = [
        (chosen[at],) if at in chosen else tuple(next(free) for _ in range(size)) for at, size in enumerate(sizes)
    ]
    return tuple(meshes[stages[index]] if index in stages else () for index in range(len(job.tasks)))


def in_chunks(
    job: Job, candidate: Candidate, schedule: str, cut: Callable[[Sequence[Workers]], Stages | None]
) -> Iterator[Candidate]:
    """A pipeline cut anew, into several chunks for each of its meshes. `cut(seats)` gives at most a stage for each.

    Zero-bubble seats two chunks on each mesh in a V, so that the mesh which holds a micro-batch longest also holds one
    for the shortest time. Interleaved goes round the meshes. Any schedule can also run the stages as they are.
    """
    ring = list(dict.fromkeys(candidate.meshes[index] for index in job.nodes))
    layers = sum(bool(job.tasks[index].weights) for index in job.nodes)
    for seats in [ring + ring[::-1]] if schedule == "zero-bubble" else [ring * 2, ring * 4]:
        if len(ring) > 1 and layers >= len(seats) and (chunks := cut(seats)) and len(seats) - 1 in chunks.values():
            chunks = _before_activations(job, chunks)
            meshes = tuple(seats[chunks[index]] if index in chunks else () for index in range(len(job.tasks)))
            description = f"{candidate.description} in {len(seats)} chunks"
            yield dataclasses.replace(candidate, description=description, meshes=meshes, schedule=schedule)


def _before_activations(job: Job, chunks: Stages) -> Stages:
    """A node such as ReLU keeps its result, and so does the layer that reads it. In one chunk the two keep it once."""
    moved = dict(chunks)
    for index in job.nodes:
        task, readers = job.tasks[index], job.readers[index]
        if task.saves == {index} and not task.weights and len(task.reads) == 1 and len(readers) == 1:
            source, reader = task.reads[0], job.tasks[readers[0]]
            free = task.alias is None and not task.entangled and task.group == index
            alike = moved.get(source) == chunks[index] and job.tasks[source].whole.output <= task.whole.output
            if free and alike and index in reader.saves and not reader.is_loss:
                moved[index] = chunks[readers[0]]
    return moved


def _beside_pins(job: Job, stages: Stages, workers: Sequence[int]) -> dict[int, int]:
    """Workers for the stages that hold pinned nodes, so that few values have to go out to a pin and back."""
    votes = Counter((stage, task.mesh[0]) for index, stage in stages.items() if (task := job.tasks[index]).mesh)
    chosen: dict[int, int] = {}
    for (stage, worker), _ in votes.most_common():
        if stage not in chosen and worker in workers and worker not in chosen.values():
            chosen[stage] = worker
    return chosen
