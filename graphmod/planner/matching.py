"""Cutting a chain into consecutive stages for seats that differ, which `partition` takes to be equal."""

import bisect
import itertools
from collections.abc import Sequence

_SLACK = 1.02  # A stage may take so much longer, for a cut that fewer bytes cross.


def cut_to_match(
    loads: Sequence[float],
    sizes: Sequence[float],
    crossing: Sequence[float],
    speeds: Sequence[float],
    rooms: Sequence[float],
) -> list[int] | None:
    """The stage of each unit, so that the largest load over its stage's speed is least; or None if none fit.

    A stage's `sizes` may add up to its room. `crossing` has the bytes that a cut after each unit would send.
    """
    load, size = (list(itertools.accumulate(each, initial=0.0)) for each in (loads, sizes))

    def earliest(time: float) -> list[int]:
        """For each stage, the first unit from which it and those after it can do all the rest."""
        starts = [len(loads)]
        for speed, room in zip(reversed(speeds), reversed(rooms), strict=True):
            stop = starts[-1]
            starts.append(
                max(bisect.bisect_left(load, load[stop] - time * speed), bisect.bisect_left(size, size[stop] - room))
            )
        return starts[::-1]

    low, high = 0.0, 2 * load[-1] / min(speeds)
    if earliest(high)[0]:
        return None
    while high - low > 1e-3 * high > 0 and high > 1e-6 * load[-1] / sum(speeds):
        middle = (low + high) / 2
        low, high = (middle, high) if earliest(middle)[0] else (low, middle)
    time, stages = high * _SLACK, list[int]()
    starts = earliest(time)
    for stage, (speed, room) in enumerate(zip(speeds, rooms, strict=True)):
        start, least = len(stages), max(len(stages), starts[stage + 1])
        reach = min(
            bisect.bisect_right(load, load[start] + time * speed), bisect.bisect_right(size, size[start] + room)
        )
        stops = range(least, max(least + 1, reach))
        # Where there is a choice, this stage and each later one get something to do.
        spare = len(loads) - (len(speeds) - 1 - stage)
        choices = [stop for stop in stops if start < stop <= spare] or [stop for stop in stops if start < stop][:1]
        fair = load[start] + (load[-1] - load[start]) * speed / sum(speeds[stage:])
        stop = min(choices, key=lambda at: (crossing[at - 1], abs(load[at] - fair)), default=start)
        stages += [stage] * (stop - start)
    return stages
