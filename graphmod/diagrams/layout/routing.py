"""The course of each link: where it meets a node, and on which track it runs sideways between two rows."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from graphmod.diagrams.layout.grid import Link
from graphmod.diagrams.layout.rows import Cell, Owner, Row, Wall
from graphmod.diagrams.layout.sizes import Sizes

TRACK = 7
_PORT_STEP, _TIGHTEST, _CORNER, _SIDE_ROOM, _RADIUS = 12, 2.5, 9, 13, 6
_MOST_TRACKS = 8  # More links than that beside each other are curves.
_ARC = 0.55  # Of a radius, to the control points of a quarter circle.


@dataclass
class End:
    """Where a link leaves its upper row or enters its lower. With `aside`, it turns into the side of its node."""

    x: float
    cell: Cell | None = None  # If it is a node's.
    aside: bool = False


@dataclass
class Course:
    link: Link
    row: int
    upper: End
    lower: End
    track: int | None = None


class Router:
    """Routes the links of one column. `rooms` has the height that they need below each row."""

    def __init__(self, rows: list[Row], links: list[Link], xs: dict[Owner, float], sizes: Sizes) -> None:
        self._rows, self._xs, self._sizes = rows, xs, sizes
        above = {row.layer - 1: place - 1 for place, row in enumerate(rows) if place and row.layer is not None}
        cells = {cell.node: cell for row in rows for cell in row.cells if cell.node}
        self.courses: list[Course] = []
        fans: dict[tuple[int, Cell], tuple[list[tuple[End, End]], ...]] = defaultdict(lambda: ([], []))
        for link in (link for link in links if link.layer in above):
            upper = End(xs[link.upper], cells.get(link.upper.nodes.get(link.layer, "")))
            lower = End(xs[link.lower], cells.get(link.lower.nodes.get(link.layer + 1, "")))
            self.courses.append(course := Course(link, above[link.layer], upper, lower))
            if lower.cell:
                fans[course.row + 1, lower.cell][0].append((lower, upper))
            if upper.cell:
                fans[course.row, upper.cell][1].append((upper, lower))
        self._taken: dict[int, list[tuple[float, float]]] = defaultdict(list)
        for (row, cell), both in fans.items():
            for fan in both:
                fan.sort(key=lambda pair: pair[1].x)
            for way in (-1, 1):
                self._turn_aside(row, cell, both, way)
            for fan in both:
                self._spread(cell, [pair for pair in fan if not pair[0].aside])
        self.rooms = [0.0] * len(rows)
        steps: dict[int, list[Course]] = defaultdict(list)
        for course in self.courses:
            if abs(course.upper.x - course.lower.x) > 0.01:
                steps[course.row].append(course)
        for row, courses in steps.items():
            self.rooms[row] = _lay_tracks(courses)

    def _turn_aside(self, row: int, cell: Cell, fans: tuple[list[tuple[End, End]], ...], way: int) -> None:
        """The outermost link takes a node's side if nothing is in its way, and so saves a corner."""
        centre = self._xs[cell.owner]
        edge = centre + way * cell.left
        for fan in fans if way < 0 or cell.left == cell.right else ():  # A loop has the right side.
            end, other = fan[0 if way < 0 else -1] if fan else (None, None)
            if not end or not other or (len(fan) == 1 and cell.node not in self._sizes.round):
                continue
            low, high = sorted([edge + way, other.x + way * TRACK])
            if way * (other.x - edge) >= min(_SIDE_ROOM, 2 * cell.left) and self._is_free(row, low, high, other.x):
                self._taken[row].append((low, high))
                end.x, end.aside = other.x, True
                return

    def _is_free(self, row: int, low: float, high: float, turn: float) -> bool:
        """A wall may be crossed, but not followed."""
        for cell in self._rows[row].cells:
            x = self._xs[cell.owner]
            if isinstance(cell.owner, Wall):
                if x - TRACK < turn < x + cell.right + TRACK:
                    return False
            elif x - cell.left < high and low < x + cell.right:
                return False
        return not any(start < high and low < stop for start, stop in self._taken[row])

    def _spread(self, cell: Cell, fan: list[tuple[End, End]]) -> None:
        """Links meet a node side by side, and straight on where they can."""
        centre, is_round = self._xs[cell.owner], cell.node in self._sizes.round
        reach = 0.6 * cell.left if is_round else max(cell.left - _CORNER, cell.left / 2)
        if is_round and reach < _TIGHTEST * max(len(fan) - 1, 1):  # They join before a dot, or a crowded sum.
            reach = 0
        step = min(_PORT_STEP, (1 + (not is_round)) * reach / max(len(fan) - 1, 1))
        pools: list[tuple[float, float, int]] = []  # Of neighbours that push each other: weight, moment and number.
        for place, (_, other) in enumerate(fan):
            straight = abs(other.x - centre) <= reach
            weight = 1e6 if straight else 1.0
            pool = weight, weight * ((other.x if straight else centre) - place * step), 1
            while pools and pools[-1][1] / pools[-1][0] > pool[1] / pool[0]:
                last = pools.pop()
                pool = last[0] + pool[0], last[1] + pool[1], last[2] + pool[2]
            pools.append(pool)
        starts = [moment / weight for weight, moment, number in pools for _ in range(number)]
        for place, ((end, _), start) in enumerate(zip(fan, starts, strict=True)):
            end.x = min(max(start, centre - reach), centre + reach - (len(fan) - 1) * step) + place * step

    def points(self, course: Course, middles: list[float], gaps: list[tuple[float, float]]) -> Iterator[complex]:
        """`middles` has the `y` of each row, and `gaps` the stretch below each that is kept for tracks."""
        upper, lower, (top, bottom) = course.upper, course.lower, gaps[course.row]
        yield from self._at_node(upper, middles[course.row], 1)
        if course.track is not None:
            y = (top + bottom - self.rooms[course.row]) / 2 + (course.track + 1) * TRACK
            yield from (complex(upper.x, y), complex(lower.x, y))
        elif abs(upper.x - lower.x) > 0.01:
            yield from (complex(upper.x, top), complex(lower.x, bottom))
        yield from self._at_node(lower, middles[course.row + 1], -1)[::-1]

    def _at_node(self, end: End, middle: float, way: int) -> list[complex]:
        """From the node's outline outwards."""
        if not end.cell or not end.cell.node:
            return []
        centre, half = self._xs[end.cell.owner], self._sizes.nodes[end.cell.node] / 2
        if end.aside:
            return [complex(centre + math.copysign(half.real, end.x - centre), middle), complex(end.x, middle)]
        off = (end.x - centre) / (half.real or 1) if end.cell.node in self._sizes.round else 0
        return [complex(end.x, middle + way * half.imag * math.sqrt(1 - off**2))]


def _lay_tracks(courses: list[Course]) -> float:
    """Returns the height that they take. Of links that go one way, the foremost turns first, so that none cross."""
    rightward = sorted((c for c in courses if c.lower.x > c.upper.x), key=lambda c: (-c.upper.x, -c.lower.x))
    leftward = sorted((c for c in courses if c.lower.x < c.upper.x), key=lambda c: (c.upper.x, c.lower.x))
    for order in ([*rightward, *leftward], [*leftward, *rightward]) if len(courses) <= _MOST_TRACKS**2 else ():
        tracks: list[int] = []
        for course in order:
            tracks.append(max((t + 1 for t, c in zip(tracks, order, strict=False) if _overlap(c, course)), default=0))
        # A link must not come down where another has yet to turn away.
        clash = any(abs(a.lower.x - b.upper.x) < 3 and a.lower.x != b.lower.x for a, b in _stacked(order, tracks))
        if max(tracks) < _MOST_TRACKS and not clash:
            for course, track in zip(order, tracks, strict=True):
                course.track = track
            return TRACK * (max(tracks) + 2)
    return min(16 + max(abs(each.upper.x - each.lower.x) for each in courses) / 8, 80)


def _overlap(one: Course, other: Course) -> bool:
    (a, b), (c, d) = sorted([one.upper.x, one.lower.x]), sorted([other.upper.x, other.lower.x])
    return a < d + 3 and c < b + 3


def _stacked(order: list[Course], tracks: list[int]) -> Iterator[tuple[Course, Course]]:
    """Pairs from two different nodes or lanes, of which the first turns earlier."""
    for (a, first), (b, second) in itertools.combinations(zip(order, tracks, strict=True), 2):
        if first < second and a.link.upper is not b.link.upper and a.link.lower is not b.link.lower:
            yield a, b


def curve_through(points: list[complex]) -> list[complex]:
    """The control points of cubic Bézier curves. Right angles are rounded, and a slanting stretch becomes an S."""
    kept = points[:1]
    for point, onward in zip(points[1:], [*points[2:], None], strict=True):
        before, after = point - kept[-1], 0j if onward is None else onward - point
        in_line = any(abs(part(before)) < 0.02 > abs(part(after)) for part in (lambda z: z.real, lambda z: z.imag))
        if onward is None or not (in_line or abs(before) < 0.02):
            kept.append(point)
    curve = kept[:1]
    for place, (start, corner) in enumerate(itertools.pairwise(kept)):
        way, onward = corner - start, kept[place + 2] - corner if place + 2 < len(kept) else 0j
        if _slants(way):
            curve += [start + way.imag * 0.5j, corner - way.imag * 0.5j, corner]
            continue
        radius = 0 if _slants(onward) else min(_RADIUS, abs(way) / 2, abs(onward) / 2)
        stop = corner - radius * way / (abs(way) or 1)
        curve += [(2 * curve[-1] + stop) / 3, (curve[-1] + 2 * stop) / 3, stop]
        if radius:
            resume = corner + radius * onward / abs(onward)
            curve += [stop + _ARC * (corner - stop), resume + _ARC * (corner - resume), resume]
    return curve


def _slants(way: complex) -> bool:
    return min(abs(way.real), abs(way.imag)) > 0.02
