"""What becomes of a `Shard` when its tensor is reshaped, sliced or repeated."""

import itertools
import math
from collections.abc import Sequence

from graphmod.sharding.placements import Runs, Shard, merged

_MOST_RUNS = 1 << 16


def scaled(runs: Runs, old: int, new: int) -> Runs | None:
    """For a dimension of length `new`, each of whose indices stands for several of the `old` ones, or the reverse."""
    if old == new:
        return runs
    if (old % new and new % old) or any(length * new % old for _, length in runs):
        return None
    return tuple((part, length * new // old) for part, length in runs)


def window(runs: Runs, start: int, stop: int) -> Runs:
    """Those of a slice."""
    ends = itertools.accumulate(length for _, length in runs)
    pairs = zip(runs, ends, strict=True)
    return merged((part, max(0, min(stop, end) - max(start, end - length))) for (part, length), end in pairs)


def count_before(runs: Runs, index: int, part: int) -> int:
    """Where an index, or the next one that a part has, lies in that part's piece."""
    return sum(length for owner, length in window(runs, 0, index) if owner == part)


def reshaped(shard: Shard, old: Sequence[int], new: Sequence[int]) -> Shard | None:
    """The one that gives each part the same elements in the new shape, if one dimension can say that."""
    outer, inner = math.prod(old[: shard.dim]), math.prod(old[shard.dim + 1 :])
    for dim, size in enumerate(new):
        before, after = math.prod(new[:dim]), math.prod(new[dim + 1 :])
        if size == 1 or any(length * inner % after for _, length in shard.runs):
            continue
        # The elements' parts repeat `outer` times in the old shape, and `before` times in the new.
        times = outer // math.gcd(outer, before)
        if times * len(shard.runs) > _MOST_RUNS:
            continue
        runs = merged(tuple((part, length * inner // after) for part, length in shard.runs) * times)
        first = window(runs, 0, size)
        if merged(first * (before // math.gcd(outer, before))) == runs:
            return Shard(dim, first)
    return None
