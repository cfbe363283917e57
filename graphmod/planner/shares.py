"""Choosing other shares of the rows than those that match the workers' speeds, and saying why a plan has its shares."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Candidate, Job, Workers
from graphmod.planner.report import format_ranges
from graphmod.planner.simulator import Outcome
from graphmod.planner.unequal import least_in_group, speeds_of, worker_rows

_MOST_TRIES, _MOST_LISTED = 6, 6


def fast_workers(job: Job, cluster: Cluster) -> list[Workers]:
    """The fastest alone, and a few sets without the slowest, whose single row or sum of gradients may hold up all."""
    speeds = speeds_of(job, cluster)
    bounds = sorted(set(speeds))[1:]
    sets = [tuple(at for at, speed in enumerate(speeds) if speed >= bound) for bound in bounds[:2] + bounds[-1:]]
    return [each for each in dict.fromkeys([sets[-1][:1], *sets]) if each != (0,)] if sets else []


def _rows(outcome: Outcome) -> dict[Workers, tuple[int, ...]]:
    """In a micro-batch, for the widest meshes that share no worker."""
    program, found, taken = outcome.program, {}, set[int]()
    for stage in sorted(program.stages, key=lambda stage: -len(stage.workers)):
        if taken.isdisjoint(stage.workers):
            task = max((program.job.tasks[index] for index in stage.tasks), key=lambda task: task.rows)
            found[stage.workers] = worker_rows(task, program.cluster, stage.workers, stage.microbatches)
            taken.update(stage.workers)
    return found


def _filled(rows: int, speeds: Sequence[float], most: Sequence[float]) -> list[float]:
    """In proportion to the speeds, but none more than its `most`."""
    sizes, left, speed = [0.0] * len(speeds), float(rows), sum(speeds)
    for at in sorted(range(len(speeds)), key=lambda at: most[at] / speeds[at]):
        sizes[at] = min(most[at], left * speeds[at] / speed)
        left, speed = left - sizes[at], speed - speeds[at]
    return sizes


def share_by_room(outcome: Outcome, simulate: Callable[[Candidate], Outcome]) -> None:
    """Take rows from the workers that are short of memory and give them to others, until it fits or none has room."""
    job, cluster = outcome.program.job, outcome.program.cluster
    speeds, most = least_in_group(speeds_of(job, cluster), job.degree), [float("inf")] * len(cluster.devices)
    for _ in range(_MOST_TRIES):
        shares = list(speeds)
        for mesh, sizes in _rows(outcome).items():
            for worker, rows in zip(mesh, sizes, strict=True):
                usage, room = outcome.usage[worker], (cluster.capacities[worker] or float("inf")) / outcome.margin
                if usage.peak > room:
                    # Not all gradients are there at the peak, so a row may take more than this has it.
                    fitting = rows * (room - usage.lasting) / max(1, usage.peak - usage.lasting)
                    most[worker] = min(most[worker], rows - 1, max(1, int(fitting)) if room > usage.lasting else 0)
            most = least_in_group(most, job.degree)
            limits = [most[worker] for worker in mesh]
            if min(limits) < 1 or sum(limits) < sum(sizes):
                return
            for worker, size in zip(mesh, _filled(sum(sizes), [speeds[at] for at in mesh], limits), strict=True):
                shares[worker] = size
        outcome = simulate(dataclasses.replace(outcome.candidate, shares=tuple(shares)))
        if outcome.fits:
            return


def busy_parts(outcome: Outcome) -> list[float]:
    """The timeline has each mesh's slowest shard. This is how much of that each worker computes for."""
    job, cluster = outcome.program.job, outcome.program.cluster
    parts, speeds = [1.0] * len(cluster.devices), speeds_of(job, cluster)
    for mesh, sizes in _rows(outcome).items() if cluster.shares else ():
        times = {worker: rows / speeds[worker] for worker, rows in zip(mesh, sizes, strict=True)}
        longest = max(times.values())
        for worker, time in times.items():
            parts[worker] = time / longest
    return parts


def _listed(cluster: Cluster, texts: dict[int, str]) -> str:
    alike: dict[str, list[int]] = {}
    for worker, text in sorted(texts.items()):
        alike.setdefault(text, []).append(worker)
    noun = "rank" if cluster.ranks else "worker"
    parts = [f"{text} for {noun}{'s' * (len(some) > 1)} {format_ranges(some)}" for text, some in alike.items()]
    return "; ".join(parts if len(parts) <= _MOST_LISTED else [*parts[: _MOST_LISTED - 2], "...", parts[-1]])


def notes(outcome: Outcome) -> Iterator[str]:
    job, cluster = outcome.program.job, outcome.program.cluster
    if cluster.slowness:
        speeds = {worker: f"{speed:.0%}" for worker, speed in enumerate(speeds_of(job, cluster))}
        yield f"Speeds at this work differ: {_listed(cluster, speeds)}."
    if cluster.shares:
        parts: dict[int, str] = {}
        for mesh, sizes in _rows(outcome).items():
            parts |= {
                at: f"{rows * job.degree / sum(sizes):.1%}"
                for at, rows in zip(mesh, sizes, strict=True)
                if len(mesh) > 1
            }
        why = "so that each has room for its own" if outcome.candidate.shares else "to match the speeds"
        if parts:
            yield f"Rows are shared out {why}: {_listed(cluster, parts)}."
