"""Choosing the runs of nodes that keep no activations, and run again in backward."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from graphmod.planner.job import Job, Workers
from graphmod.planner.simulator import Outcome


def span_choices(outcome: Outcome) -> Iterator[dict[int, int]]:
    """Spans for the meshes that are short of memory, in several lengths."""
    program, capacities = outcome.program, outcome.program.cluster.capacities
    job, limits = program.job, zip(outcome.usage, capacities, strict=True)
    short = {
        worker for worker, (usage, capacity) in enumerate(limits) if capacity and usage.peak * outcome.margin > capacity
    }
    tight = {mesh for mesh in program.roles if not short.isdisjoint(mesh)}

    def place(index: int) -> tuple[Workers, int] | None:
        task = job.tasks[index]
        barred = task.is_loss or task.recomputed or task.entangled or task.strays or not task.known
        barred = barred or program.candidate.shardings.get(index) in ("rows", "columns")
        if barred or program.meshes[index] not in tight:
            return None
        return program.meshes[index], program.homes[index].region

    runs: defaultdict[Workers, list[list[int]]] = defaultdict(list)
    for key, run in itertools.groupby(job.nodes, place):
        if key:
            runs[key[0]].append(list(run))
    seen = [program.candidate.spans]
    for length in (1, math.inf, 2, 0.5):
        pieces = [piece for each in runs.values() for piece in _pieces(job, each, length)]
        spans = {index: number for number, piece in enumerate(pieces) for index in piece}
        if spans not in seen:
            seen.append(spans)
            yield spans


def fewer_spans(short: Outcome, roomy: Outcome, spare: float) -> dict[int, int]:
    """On each mesh, the first of the spans that made `short` fit: the share that it needs, and some to `spare`."""
    program, capacities = roomy.program, roomy.program.cluster.capacities
    spans: defaultdict[Workers, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, span in roomy.candidate.spans.items():
        spans[program.meshes[index]][span].append(index)
    kept: dict[int, int] = {}
    for mesh, own in spans.items():
        before, after = (max(each.usage[worker].peak for worker in mesh) for each in (short, roomy))
        excess = before - min(capacities[worker] or before for worker in mesh) / roomy.margin
        sizes = {span: sum(program.job.kept_bytes[index] for index in run) for span, run in own.items()}
        left = (excess / max(1, before - after) + spare) * sum(sizes.values())
        for span, run in own.items():
            if left > 0:
                kept |= dict.fromkeys(run, span)
                left -= sizes[span]
    return kept


def _pieces(job: Job, runs: list[list[int]], length: float) -> Iterator[list[int]]:
    """Spans over all that one mesh keeps.

    With n equal layers, memory is least if a span has the square root of n. These are `length` times as long.
    """
    kept, crossing = job.kept_bytes, job.crossing_bytes
    ends = sorted(crossing[index] for run in runs for index in run)
    total = sum(kept[index] for run in runs for index in run)
    size = length * math.sqrt(max(1, total * ends[len(ends) // 4]))
    for run in runs:
        start = 0
        while start < len(run):
            stop, held, cuts = start, 0.0, list[tuple[float, float, int, float]]()
            while stop < len(run) and (held <= 1.4 * size or not cuts):
                held, stop = held + kept[run[stop]], stop + 1
                if stop == len(run) or (held >= 0.7 * size and not _is_bad_start(job, run[stop])):
                    cuts.append((crossing[run[stop - 1]], abs(held - min(size, total)), -stop, held))
            _, _, last, held = min(cuts)
            if held > kept[run[-last - 1]] or job.tasks[run[-last - 1]].whole.saved:
                yield run[start:-last]
            start = -last


def _is_bad_start(job: Job, index: int) -> bool:
    """A span that began here would keep a value that nothing else needs."""
    task = job.tasks[index]
    return task.alias is not None or (index in task.saves and len(task.saves) == 1)
