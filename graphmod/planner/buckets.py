"""Which tensors travel together. The runtime forms its buckets here, and the planner prices the same ones."""

from collections.abc import Hashable, Sequence

SMALL = 1 << 17  # Bytes. A larger tensor gains nothing from sharing a copy, and would be copied once more to be packed.
_LARGEST_COPY = 1 << 20
_FIRST_REDUCE, _LARGEST_REDUCE = 1 << 20, 25 << 20  # A small first bucket starts the traffic early.
_USUAL_GATHER, _LARGEST_GATHER = 4 << 20, 256 << 20
_OWN_GATHER = 1 << 19  # From this size of a shard on, a further collective costs less than copying in and out does.


def gather_limit(total: float, *, recomputed: bool = False) -> float:
    """The bytes up to which the sharded weights of neighbouring nodes are gathered at once, of so many in all.

    A span that is `recomputed` is best gathered whole. Otherwise it takes a third all-gather.
    """
    return total / 8 if recomputed else min(total / 8, max(_USUAL_GATHER, total / 32), _LARGEST_GATHER)


def joins_gather(filled: float, size: float, limit: float) -> bool:
    """Whether a node's weights are gathered with the `filled` bytes before them. A norm is too small to go alone."""
    return filled + size <= limit or (min(filled, size) <= limit / 16 and filled <= 2 * limit)


def gather_buckets(kinds: Sequence[Hashable], sizes: Sequence[int]) -> list[list[int]]:
    """Of the weights that are gathered at once, those that share a collective. `sizes` are of one shard of each."""
    buckets: dict[Hashable, list[int]] = {}
    for place, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        buckets.setdefault((kind, place if size >= _OWN_GATHER else None), []).append(place)
    return list(buckets.values())


def coalesce(kinds: Sequence[Hashable], sizes: Sequence[int]) -> list[list[int]]:
    """Buckets for copies between the devices of one process: the places of small tensors of one kind."""
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int]] = {}
    for place, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        if size >= SMALL:
            buckets.append([place])
            continue
        bucket, filled = filling.get(kind, ([], _LARGEST_COPY))
        if filled + size > _LARGEST_COPY or not bucket:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(place)
        filling[kind] = bucket, filled + size
    return buckets


def reduce_buckets(kinds: Sequence[Hashable], sizes: Sequence[int]) -> list[list[int]]:
    """Buckets for all-reduces, in the order in which they fill. The gradients are given in that of their arrival."""
    buckets: list[list[int]] = []
    filling: dict[Hashable, tuple[list[int], int, int]] = {}
    for place, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        bucket, filled, limit = filling.get(kind, ([], 0, 0))
        if filled >= limit or filled + size > _LARGEST_REDUCE:
            bucket, filled, limit = [], 0, min(_LARGEST_REDUCE, 4 * limit) or _FIRST_REDUCE
            buckets.append(bucket)
        bucket.append(place)
        filling[kind] = bucket, filled + size, limit
    return sorted(buckets, key=lambda bucket: bucket[-1])
