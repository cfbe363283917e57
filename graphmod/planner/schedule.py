"""Schedules, as data: which steps form a segment, and in which order segments run on their micro-batches.

The executors and the simulator both follow what is decided here. With three stages and four micro-batches:

    worker 0   F0 F1 F2       B0 F3 B1    B2    B3
    worker 1      F0 F1    B0 F2 B1 F3 B2    B3
    worker 2         F0 B0 F1 B1 F2 B2 F3 B3
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Seat(NamedTuple):
    """Where a step runs. Steps of one `span` are run again together in backward, and keep only the span's inputs."""

    workers: tuple[int, ...]
    span: int | None = None


@dataclass
class Segment:
    """Steps of one seat that run without waiting for anything in between."""

    seat: Seat
    steps: list[int]
    needs: set[int]  # Earlier segments.
    depth: int = 0  # How often a micro-batch changes workers from here to the end, on the longest way.


class Action(NamedTuple):
    """One pass over one micro-batch, which all the workers of a segment make together."""

    backward: bool
    segment: int
    microbatch: int


def even_sizes(rows: int, parts: int) -> list[int]:
    size, extra = divmod(rows, parts)
    return [size + (part < extra) for part in range(parts)]


def form_segments(seats: Sequence[Seat], needs: Sequence[Collection[int]], *, eager: bool) -> list[Segment]:
    """Group steps, given in program order with the earlier steps that each needs.

    A step joins its seat's latest segment unless that would make the segment wait for something new. With `eager`, a
    segment also ends at a step that other workers need, so that branches overlap in both passes.
    """
    wanted = {need for step, each in enumerate(needs) for need in each if seats[need].workers != seats[step].workers}
    segments: list[Segment] = []
    home: list[int] = []
    waited: list[int] = []  # For each segment, a bit for itself and for each that it comes after.
    latest: dict[Seat, int] = {}
    for step, seat in enumerate(seats):
        sources, index = {home[need] for need in needs[step]}, latest.get(seat)
        if index is None or any(not waited[index] >> source & 1 for source in sources):
            index = latest[seat] = len(segments)
            segments.append(Segment(seat, [], set()))
            waited.append(1 << index)
            for source in sources:
                waited[index] |= waited[source]
        segments[index].steps.append(step)
        segments[index].needs |= sources - {index}
        home.append(index)
        if eager and step in wanted and seat.span is None:
            del latest[seat]
    for segment in reversed(segments):
        for needed in (segments[index] for index in segment.needs):
            needed.depth = max(needed.depth, segment.depth + (needed.seat.workers != segment.seat.workers))
    return segments


def order_actions(segments: Sequence[Segment], microbatches: int, *, streamed: bool) -> list[Action]:
    """One order for all workers, each of which takes its own actions from it. That rules out a deadlock.

    A `streamed` order is one-forward-one-backward: a segment holds at most `depth + 1` micro-batches at a time.
    Otherwise all forward passes come first, and backward mirrors them.
    """
    pairs = [(index, batch) for index in range(len(segments)) for batch in range(microbatches)]
    if not streamed:
        pairs.sort(key=lambda pair: (pair[1] - segments[pair[0]].depth, pair[0]))
        return [Action(False, *pair) for pair in pairs] + [Action(True, *pair) for pair in reversed(pairs)]

    def moment(action: Action) -> tuple[int, bool, int]:
        depth, start = segments[action.segment].depth, 2 * action.microbatch
        return (start + depth + 1, True, -action.segment) if action.backward else (start - depth, False, action.segment)

    return sorted([Action(backward, *pair) for backward in (False, True) for pair in pairs], key=moment)
