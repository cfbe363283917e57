"""The order of each box's items from left to right, with few crossings.

A depth-first walk gives a first order. Then each item in turn is tried in every place among those beside it, which is
known as global sifting. Where crossings do not decide, what comes earlier in the forward pass is further left.
"""

import bisect
import random
from collections import defaultdict

from graphmod.diagrams.layout.grid import Frame, Grid, Item, Lane

_STARTS, _ROUNDS = 8, 5
_WORK = 12_000  # Pairs of items to compare. No further start or round begins after that.
_MOST_PAIRS = 300_000  # In one round.
_BOX_WEIGHT = 3  # Passing over a box is as bad as so many crossings.

Side = tuple[int, bool]  # A layer, and whether the gap below it is meant.
Place = tuple[float, ...]


def order(grid: Grid) -> None:
    """Set each item's `key`, and sort each frame's items."""
    sifter, items = _Sifter(grid), [*grid.frames, *grid.lanes]
    best: tuple[tuple[int, int], list[float]] | None = None
    for start in range(_STARTS):
        _walk(grid, start)
        for _ in range(_ROUNDS):
            if not sifter.sift():
                break
        if sifter.work > _WORK and best is None:
            break
        crossings, (disorder, pairs) = _crossings(grid), sifter.disorder()
        if not best or (crossings, min(disorder, pairs - disorder)) < best[0]:
            way = -1 if pairs < 2 * disorder else 1  # Its mirror image has the same crossings.
            best = (crossings, min(disorder, pairs - disorder)), [way * item.key for item in items]
        if best[0] == (0, 0) or (start and not best[0][0]) or sifter.work > _WORK:
            break
    for item, key in zip(items, best[1] if best else (), strict=False):
        item.key = key
    for frame in grid.frames:
        frame.items.sort(key=lambda item: item.key)


def _walk(grid: Grid, start: int) -> None:
    """Number the items as a walk meets them: up or down the edges, in their own order at first and then shuffled."""
    upwards, chance = start % 2 == 0, random.Random(start)
    onward: dict[Lane, list[Lane]] = {lane: [] for lane in grid.lanes}
    for link in (link for link in grid.links if link.upper is not link.lower):
        onward[link.lower if upwards else link.upper].append(link.upper if upwards else link.lower)
    reached = {lane for lanes in onward.values() for lane in lanes}
    roots = [lane for lane in grid.lanes if lane not in reached]
    for lanes in (roots, *onward.values()):
        lanes.sort(key=lambda lane: chance.random() if start > 1 else lane.turn)
    pending, seen = roots[::-1], set[Item]()
    while pending:
        if (lane := pending.pop()) not in seen:
            for item in lane.outwards():
                if item not in seen:
                    item.key = len(seen)
                    seen.add(item)
            pending += reversed(onward[lane])


def _crossings(grid: Grid) -> int:
    places = {item: item.place for item in (*grid.lanes, *grid.frames)}
    gaps: dict[int, list[tuple[Place, Place]]] = defaultdict(list)
    for link in grid.links:
        if link.upper is not link.lower:
            gaps[link.layer].append((places[link.upper], places[link.lower]))
    for item, place in places.items():
        # A box counts with its two sides.
        for side in [place] if isinstance(item, Lane) else [(*place, -1e9), (*place, 1e9)]:
            for layer in range(item.first, item.last):
                if layer in gaps:
                    gaps[layer].append((side, side))
    count = 0
    for pairs in gaps.values():
        lowers: list[Place] = []
        for _, lower in sorted(pairs):
            count += len(lowers) - bisect.bisect_right(lowers, lower)
            bisect.insort(lowers, lower)
    return count


class _Sifter:
    def __init__(self, grid: Grid) -> None:
        self.work, self._frames = 0, grid.frames
        self._ends: dict[Item, dict[Side, list[Lane]]] = defaultdict(dict)  # Where the links that leave an item go.
        for link in grid.links:
            above, below = set(link.upper.outwards()), set(link.lower.outwards())
            for item in above - below:
                self._ends[item].setdefault((link.layer, True), []).append(link.lower)
            for item in below - above:
                self._ends[item].setdefault((link.layer + 1, False), []).append(link.upper)
        self._beside: dict[Item, list[Item]] = defaultdict(list)
        for frame in grid.frames:
            self._find_neighbours(frame)

    def _find_neighbours(self, frame: Frame) -> None:
        """Only items that share a layer have an order that shows. A box with too many keeps its first order."""
        items = sorted(frame.items, key=lambda item: item.first)
        firsts = [item.first for item in items]
        stops = [bisect.bisect_right(firsts, item.last) for item in items]
        if sum(stop - place for place, stop in enumerate(stops)) <= _MOST_PAIRS:
            for place, (item, stop) in enumerate(zip(items, stops, strict=True)):
                for other in items[place + 1 : stop]:
                    self._beside[item].append(other)
                    self._beside[other].append(item)

    def disorder(self) -> tuple[int, int]:
        """How many neighbours lie against the order of their turns, and of how many."""
        pairs = [(a, b) for a, others in self._beside.items() for b in others if a.turn < b.turn]
        return sum(a.key > b.key for a, b in pairs), len(pairs)

    def sift(self) -> bool:
        """Whether anything moved."""
        moved = False
        for frame in self._frames:
            for item in frame.items:
                moved |= self._settle(item)
            for key, item in enumerate(sorted(frame.items, key=lambda item: item.key)):
                item.key = key
        return moved and self.work <= _WORK

    def _settle(self, item: Item) -> bool:
        others = sorted(self._beside[item], key=lambda other: other.key)
        self.work += len(others)
        costs = [0]
        for other in others:
            disorder = (item.turn < other.turn) - (item.turn > other.turn)
            costs.append(costs[-1] + self._change(item, other) * (len(others) + 1) + disorder)
        now = sum(other.key < item.key for other in others)
        best = min(range(len(costs)), key=lambda place: (costs[place], abs(place - now)))
        if best != now:
            keys = [others[0].key - 1, *[other.key for other in others], others[-1].key + 1]
            item.key = (keys[best] + keys[best + 1]) / 2
        return best != now

    def _change(self, item: Item, other: Item) -> int:
        """In the number of crossings, when `item` goes from just left of `other` to just right of it."""
        change, here = 0, other.place
        for side in self._ends[item].keys() | self._ends[other].keys():
            if max(item.first, other.first) <= side[0] <= min(item.last, other.last):
                theirs = self._onward(other, side, item, here)
                for own, weight in self._onward(item, side, other, here):
                    change += weight * sum(each * ((own < place) - (own > place)) for place, each in theirs)
        return change

    def _onward(self, item: Item, side: Side, other: Item, here: Place) -> list[tuple[Place, int]]:
        """Where an item and its links are in the next layer, each with a weight."""
        found = [(end.place, 1) for end in self._ends[item].get(side, ()) if other not in end.outwards()]
        if side[0] != (item.last if side[1] else item.first):
            found.append((here, _BOX_WEIGHT if isinstance(item, Frame) else 1))
        return found
