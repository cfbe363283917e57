"""The `x` of each lane and wall. The main way runs straight, branches are centred, and boxes fit closely."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterable

from graphmod.diagrams.layout.grid import Grid, Lane, Link
from graphmod.diagrams.layout.rows import Cell, Owner, Row, Wall
from graphmod.diagrams.layout.sizes import Sizes
from graphmod.diagrams.sheet import Sheet

_BESIDE_NODE, _BESIDE_LANE, _BESIDE_WALL, _BETWEEN_WALLS = 16, 10, 9, 7
_SLACK = 0.002  # The pull of an edge that is off the main way, beside 1 for the others.
_SWEEPS, _WORK = 80, 200_000
_STRAIGHT = float("inf")

Gaps = dict[Owner, dict[Owner, float]]


def pulls_of(sheet: Sheet, grid: Grid, sizes: Sizes) -> dict[Link, float]:
    """How hard each link tries to be straight, with those first that should be made so first."""
    skips = _skips(sheet, grid)

    def nearness(edge: int) -> tuple[bool, int]:
        frames = [set(lane.outwards()) - {lane} for lane in (grid.ways[edge][0].upper, grid.ways[edge][-1].lower)]
        return edge not in skips, len(frames[0] & frames[1])

    ends: dict[Link, float] = {}
    for down in (False, True):
        fans: dict[str, dict[int, str]] = defaultdict(dict)  # Each node's edges on that side, and their other ends.
        for number, edge in ((number, sheet.edges[number]) for number in grid.ways):
            fans[edge.upper if down else edge.lower][number] = edge.lower if down else edge.upper
        # How long the way goes on from each node. One that passes only signs, as an LSTM's memory does, comes first.
        lengths: dict[str, tuple[bool, int]] = defaultdict(lambda: (False, 0))
        lengths |= dict.fromkeys(grid.root.cluster.bottom if down else grid.root.cluster.top, (True, 0))
        for node in sorted(fans, key=sheet.turns.__getitem__, reverse=down):
            links = {edge: grid.ways[edge][0 if down else -1] for edge in fans[node]}
            nearest = max(map(nearness, links))
            main = [edge for edge in links if nearness(edge) == nearest]
            onward = {edge: lengths[fans[node][edge]] for edge in main}
            onward = {edge: (bare and node in sizes.round, length) for edge, (bare, length) in onward.items()}
            lengths[node] = max(onward.values())[0], 1 + max(length for _, length in onward.values())
            if len(main) == 2 and (node in sizes.round or onward[main[0]] != onward[main[1]]):
                main = [max(main, key=onward.__getitem__)]
            main.sort(key=lambda edge: (links[edge].lower if down else links[edge].upper).place)
            ends |= {link: 1 if edge in main else _SLACK for edge, link in links.items()}
            if len(main) % 2:
                ends[links[main[len(main) // 2]]] = _STRAIGHT
    ways = sorted(grid.ways, key=lambda edge: (edge in skips, grid.ways[edge][-1].layer - grid.ways[edge][0].layer))
    return {link: ends.get(link, _STRAIGHT) for edge in ways for link in grid.ways[edge]}


def _skips(sheet: Sheet, grid: Grid) -> set[int]:
    """The edges whose ends another path joins too."""
    bits = {name: 1 << place for place, name in enumerate(sheet.nodes)}
    edges = sorted(grid.ways, key=lambda edge: -grid.ways[edge][0].layer)
    below, far = defaultdict[str, int](int), defaultdict[str, int](int)  # Nodes after one edge or more, and two.
    for edge in (sheet.edges[number] for number in edges):
        far[edge.upper] |= below[edge.lower]
        below[edge.upper] |= below[edge.lower] | bits[edge.lower]
    return {number for number in edges if far[sheet.edges[number].upper] & bits[sheet.edges[number].lower]}


def spaced(rows: list[Row], pulls: dict[Link, float], apart: float) -> dict[Owner, float]:
    """Neighbouring nodes are `apart`."""
    gaps: Gaps = {cell.owner: {} for row in rows for cell in row.cells}
    for left, right in {pair: None for row in rows for pair in itertools.pairwise(row.cells)}:
        gap = left.right + _gap(left, right, apart) + right.left
        gaps[left.owner][right.owner] = max(gap, gaps[left.owner].get(right.owner, 0))
    links = {link: pull for link, pull in pulls.items() if link.upper in gaps and link.lower in gaps}
    solver = _Solver(gaps)
    for link in links:
        if links[link] == _STRAIGHT:
            solver.align(link.upper, link.lower)
    found = solver.solve((link.upper, link.lower, min(pull, 2)) for link, pull in links.items())
    _tighten_boxes(found, gaps)
    return found


def _gap(left: Cell, right: Cell, apart: float) -> float:
    walls = isinstance(left.owner, Wall) + isinstance(right.owner, Wall)
    if walls:
        return _BETWEEN_WALLS if walls == 2 else _BESIDE_WALL
    return apart if left.node and right.node else _BESIDE_NODE if left.node or right.node else _BESIDE_LANE


def _tighten_boxes(xs: dict[Owner, float], gaps: Gaps) -> None:
    before: Gaps = defaultdict(dict)
    for left, rights in gaps.items():
        for right, gap in rights.items():
            before[right][left] = gap
    for left in sorted((each for each in xs if isinstance(each, Wall) and each.left), key=lambda w: -w.frame.depth):
        right = Wall(left.frame, False)
        xs[right] = max((xs[each] + gap for each, gap in before[right].items() if each != left), default=xs[right])
        xs[left] = max(xs[left], min(xs[each] - gap for each, gap in gaps[left].items()))
        xs[right] = max(xs[right], xs[left] + gaps[left].get(right, 0))


class _Solver:
    """Owners that are aligned move as one, under their leader. Springs then pull them as far as the gaps allow."""

    def __init__(self, gaps: Gaps) -> None:
        self._leaders = {owner: owner for owner in gaps}
        self._sides: dict[int, Gaps] = {1: {owner: dict(gaps[owner]) for owner in gaps}, -1: {own: {} for own in gaps}}
        for left, rights in gaps.items():
            for right, gap in rights.items():
                self._sides[-1][right][left] = gap
        self._xs: dict[Owner, float] = {}
        self._springs: dict[Owner, list[tuple[Owner, float]]] = defaultdict(list)
        self._work = 0

    def _leader(self, owner: Owner) -> Owner:
        while (leader := self._leaders[owner]) is not owner:
            self._leaders[owner], owner = self._leaders[leader], leader
        return owner

    def align(self, upper: Lane, lower: Lane) -> None:
        """Unless one has to be left of the other."""
        kept, gone = self._leader(upper), self._leader(lower)
        if kept is gone or any(self._reaches(gone, kept, gaps) for gaps in self._sides.values()):
            return
        self._leaders[gone] = kept
        for way, gaps in self._sides.items():
            for other, gap in gaps.pop(gone).items():
                del self._sides[-way][other][gone]
                gaps[kept][other] = self._sides[-way][other][kept] = max(gap, gaps[kept].get(other, 0))

    @staticmethod
    def _reaches(start: Owner, goal: Owner, gaps: Gaps) -> bool:
        pending, seen = [start], {start}
        while pending and goal not in seen:
            pending += (new := gaps[pending.pop()].keys() - seen)
            seen |= new
        return goal in seen

    def solve(self, springs: Iterable[tuple[Lane, Lane, float]]) -> dict[Owner, float]:
        for upper, lower, pull in springs:
            if (one := self._leader(upper)) is not (other := self._leader(lower)):
                self._springs[one].append((other, pull))
                self._springs[other].append((one, pull))
        # It starts half-way between everything pushed to the left and everything pushed to the right.
        order = list(graphlib.TopologicalSorter(self._sides[-1]).static_order())
        packed: dict[int, dict[Owner, float]] = {-1: {}, 1: {}}
        for way, found in packed.items():
            for owner in order[::-way]:
                found[owner] = max((found[each] + gap for each, gap in self._sides[way][owner].items()), default=0)
        self._xs = {owner: (packed[-1][owner] - packed[1][owner]) / 2 for owner in order}
        moving = list(self._springs)
        for _ in range(_SWEEPS):
            if sum(self._push(owner) for owner in moving if self._work < _WORK) < 0.05:
                break
            moving.reverse()
        return {owner: self._xs[self._leader(owner)] for owner in self._leaders}

    def _push(self, owner: Owner) -> float:
        """Move it where its springs pull, with all that it then touches. Returns how far."""
        xs = self._xs
        way = 1 if sum(pull * (xs[other] - xs[owner]) for other, pull in self._springs[owner]) > 0 else -1
        gaps, group, moved = self._sides[way], {owner: None}, 0.0
        while True:
            slack = {
                (each, other): way * (xs[other] - xs[each]) - gap
                for each in group
                for other, gap in gaps[each].items()
                if other not in group
            }
            self._work += len(group) + len(slack)
            if touched := {other: None for (_, other), room in slack.items() if room < 1e-6}:
                group |= touched
                if self._work > _WORK:
                    return moved
                continue
            outer = [(xs[b] - xs[a], pull) for a in group for b, pull in self._springs.get(a, ()) if b not in group]
            wish = way * sum(far * pull for far, pull in outer) / (sum(pull for _, pull in outer) or 1)
            step = max(0.0, min([wish, *slack.values()]))
            for each in group:
                xs[each] += way * step
            moved += step
            if step >= wish:
                return moved
