"""Moving the ends of stages to the borders of blocks, where that costs next to nothing. Such a plan is easier to read.

A block is the nodes whose dotted names begin alike, such as those of `layers.3` or of `layers.3.mlp`.
"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from graphmod.planner.job import Job, Workers
from graphmod.planner.simulator import Outcome, simulate
from graphmod.planner.unequal import speeds_of

_SLACK = 1.01  # The busiest workers, and the step, may take so much longer.


def at_borders(outcome: Outcome) -> Outcome:
    """It costs one more simulation, or none if no end can move."""
    job, candidate = outcome.program.job, outcome.candidate
    if len({candidate.meshes[index] for index in job.nodes}) < 2:
        return outcome
    if (meshes := _moved(outcome)) == candidate.meshes:
        return outcome
    numbers: dict[tuple[int, Workers], int] = {}  # A span has one mesh.
    spans = {index: numbers.setdefault((span, meshes[index]), len(numbers)) for index, span in candidate.spans.items()}
    tidy = simulate(job, outcome.program.cluster, dataclasses.replace(candidate, meshes=meshes, spans=spans))
    return tidy if tidy.fits and tidy.time <= _SLACK * outcome.time else outcome


def _cut_blocks(job: Job, meshes: list[Workers], depth: int) -> Iterator[list[int]]:
    """The blocks whose names have so many parts, and in which one stage ends and the next begins."""

    def name(index: int) -> list[str] | None:
        parts = job.tasks[index].name.split(".")
        return parts[:depth] if len(parts) > depth else None

    for key, run in itertools.groupby(job.nodes, name):
        block = list(run)
        if key and len({meshes[index] for index in block}) == 2 and meshes[block[0]] != meshes[block[-1]]:
            yield block


def _moved(outcome: Outcome) -> tuple[Workers, ...]:
    """Outer blocks go first. Each goes to the stage that has most of it, or else to the other, if that has the time."""
    job, meshes = outcome.program.job, list(outcome.candidate.meshes)
    speeds, work = speeds_of(job, outcome.program.cluster), defaultdict[Workers, float](float)
    for index in job.nodes:
        work[meshes[index]] += job.seconds[index]
    rates = {mesh: sum(speeds[worker] for worker in mesh) for mesh in work}
    most, groups = _SLACK * max(work[mesh] / rates[mesh] for mesh in work), Counter(task.group for task in job.tasks)

    def move(block: list[int]) -> bool:
        first, last, options = meshes[block[0]], meshes[block[-1]], []
        for target, source, beyond in ((first, last, block[-1] + 1), (last, first, block[0] - 1)):
            nodes = [index for index in block if meshes[index] == source]
            own = Counter(job.tasks[index].group for index in nodes)
            free = all(groups[group] == size for group, size in own.items())
            free = free and not any(job.tasks[index].mesh for index in nodes)
            alike = len(source) == len(target) or outcome.candidate.shardings.keys().isdisjoint(nodes)
            stays = beyond in job.nodes and meshes[beyond] == source and not job.follows(beyond)  # No stage is emptied.
            seconds = sum(job.seconds[index] for index in nodes)
            if free and alike and stays and work[target] + seconds <= most * rates[target]:
                options.append((seconds, nodes, source, target))
        if options:
            seconds, nodes, source, target = min(options)
            work[source] -= seconds
            work[target] += seconds
            for index in nodes:
                meshes[index] = target
        return bool(options)

    for depth in range(1, 1 + max(job.tasks[index].name.count(".") for index in job.nodes)):
        blocks = list(_cut_blocks(job, meshes, depth))
        while len(left := [block for block in blocks if not move(block)]) < len(blocks):
            blocks = left  # A move may have made room for another.
    return tuple(meshes)
