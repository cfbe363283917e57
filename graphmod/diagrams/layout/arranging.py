"""Putting the views of a sheet on the page, each in one column or several, with the same rows."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable

from graphmod.diagrams.layout.grid import Frame, Grid, Lane, Layers, Link
from graphmod.diagrams.layout.ordering import order
from graphmod.diagrams.layout.routing import TRACK, Router, curve_through
from graphmod.diagrams.layout.rows import LOOP, Row, Wall, choose_cuts, in_columns, rows_of
from graphmod.diagrams.layout.sizes import Ruler, Sizes
from graphmod.diagrams.layout.spacing import pulls_of, spaced
from graphmod.diagrams.sheet import Attributes, Cluster, Edge, Sheet

_INSET, _BORDER, _BETWEEN_COLUMNS, _BETWEEN_VIEWS, _BELOW_TITLE = 7, 3, 22, 36, 10
_LEAST_CLEAR = 6.5


def _spelled(*points: complex) -> str:
    return ",".join(f"{point.real:.2f},{point.imag:.2f}" for point in points)


class _Panel:
    """One column of one view. Its `x` is settled here, and its `y` together with the other views."""

    def __init__(self, sheet: Sheet, grid: Grid, rows: list[Row], pulls: dict[Link, float], sizes: Sizes) -> None:
        self.rows, self.spans = rows, dict[Frame, tuple[int, int]]()
        for place, row in enumerate(rows):
            self.spans |= {frame: (self.spans.get(frame, (place,))[0], place) for frame in row.frames}
        self.headings = {frame: sizes.headings.get(self.heading(frame), 0j) for frame in self.spans}
        for frame, (first, last) in self.spans.items():
            size, beside = self.headings[frame], sheet.direction == "right"
            for row in rows[first : last + 1] if beside else [rows[last if sheet.direction == "up" else first]]:
                place = next(place for place, cell in enumerate(row.cells) if cell.owner == Wall(frame, True))
                row.cells[place] = row.cells[place]._replace(
                    right=max(size.real - 2, 0) if beside else size.real + _INSET
                )
                row.height = max(row.height, 0 if beside else size.imag + 2 * bool(size))
        self.xs = spaced(rows, pulls, 72 * float(sheet.root.attributes["nodesep"]))
        left = min((self.xs[cell.owner] - cell.left for row in rows for cell in row.cells[:1]), default=0)
        self.xs = {owner: x - left for owner, x in self.xs.items()}
        self.width = max((self.xs[cell.owner] + cell.right for row in rows for cell in row.cells[-1:]), default=0)
        self.router = Router(rows, grid.links, self.xs, sizes)

    def continues(self, frame: Frame) -> bool:
        return self.rows[self.spans[frame][0]].layer is None

    def heading(self, frame: Frame) -> str:
        return (frame.cluster.sequel if self.continues(frame) else frame.cluster.attributes.get("label")) or ""


class _Column:
    """The `y` of the rows that some panels share. `clear` is kept free above and below a node."""

    def __init__(self, sheet: Sheet, layers: Layers, panels: list[_Panel], clear: float) -> None:
        rows, between = panels[0].rows, set(layers.between)
        heights = [max(panel.rows[place].height for panel in panels) for place in range(len(rows))]
        rooms = [max(panel.router.rooms[place] for panel in panels) for place in range(len(rows))]
        pads = [
            min(clear, height) if row.layer in layers.of_nodes else 0 if row.layer in between else _BORDER
            for row, height in zip(rows, heights, strict=True)
        ]
        spans = [(*span, panel.headings[frame].imag) for panel in panels for frame, span in panel.spans.items()]
        for first, last, heading in sorted(spans, key=lambda s: s[1] - s[0]) if sheet.direction == "right" else ():
            length = sum(heights[at] + 2 * pads[at] + rooms[at] for at in range(first, last + 1)) - rooms[last]
            short = max(heading + 2 * (_INSET + _BORDER) - length, 0) / 2  # A box is as long as its heading.
            heights[first], heights[last] = heights[first] + short, heights[last] + short
        self.tops, self.bottoms, self.gaps, y = list[float](), list[float](), list[tuple[float, float]](), 0.0
        for height, pad, room in zip(heights, pads, rooms, strict=True):
            self.tops.append(y := y + pad * bool(self.tops))
            self.bottoms.append(y := y + height)
            self.gaps.append((y + pad, y := y + pad + room))
        self.middles = [(top + bottom) / 2 for top, bottom in zip(self.tops, self.bottoms, strict=True)]
        self.length = self.bottoms[-1] if rows else 0


class _Figure:
    """Where everything of one view is."""

    def __init__(self, sheet: Sheet, grid: Grid, sizes: Sizes, columns: list[tuple[_Panel, _Column]]) -> None:
        self._sheet, self._grid, self._sizes = sheet, grid, sizes
        self.nodes: dict[str, complex] = {}
        self.labels: dict[int, complex] = {}
        self.paths: dict[int, list[complex]] = defaultdict(list)
        self.boxes: dict[str, list[tuple[complex, complex, complex]]] = defaultdict(list)  # Corners and heading.
        self.width, self.top, self.bottom = 0.0, 0.0, max(column.length for _, column in columns)
        for (panel, column), following in zip(columns, [*columns[1:], None], strict=True):
            self._add(panel, column, left := self.width)
            self.width += panel.width
            if following:
                self._turn(panel, left, column.length, following[0])

    def _add(self, panel: _Panel, column: _Column, left: float) -> None:
        xs, sizes, sideways = panel.xs, self._sizes, list[tuple[complex, complex]]()
        for row, y in zip(panel.rows, column.middles, strict=True):
            for cell in row.cells:
                if cell.node:
                    self.nodes[cell.node] = complex(left + xs[cell.owner], y)
                    self._add_loops(cell.node)
            for lane, edge in row.labels:
                way = -1 if self._sheet.direction == "right" else 1
                self.labels[edge] = complex(left + xs[lane] + way * sizes.labels[edge].real / 2, y)
        for course in panel.router.courses:
            points = [left + point for point in panel.router.points(course, column.middles, column.gaps)]
            self.paths[course.link.edge] += points
            sideways += [pair for pair in itertools.pairwise(points) if pair[0].real != pair[1].real]
        for frame, (first, last) in panel.spans.items():
            start = complex(left + xs[Wall(frame, True)], column.tops[first])
            stop = complex(left + xs[Wall(frame, False)], column.bottoms[last])
            heading = self._heading(start, stop, panel.headings[frame], sideways)
            self.boxes[frame.cluster.name].append((start, stop, heading))

    def _heading(self, start: complex, stop: complex, size: complex, lines: list[tuple[complex, complex]]) -> complex:
        """Its centre, in the corner that will be the top left. Along a wall, it keeps clear of edges that cross."""
        if self._sheet.direction != "right":
            y = stop.imag - 3 - size.imag / 2 if self._sheet.direction == "up" else start.imag + 3 + size.imag / 2
            return complex(start.real + _INSET + size.real / 2, y)
        crossing = [(a, b) for a, b in lines if min(a.real, b.real) < start.real + size.real]
        stretches = [sorted([a.imag, b.imag]) for a, b in crossing if start.real < max(a.real, b.real)]
        y = start.imag + _INSET
        for low, high in sorted(stretches):
            if low < y + size.imag + 2 and y - 2 < high:
                y = high + _INSET
        return complex(start.real + 3, y if y + size.imag < stop.imag else start.imag + _INSET) + size / 2

    def _add_loops(self, node: str) -> None:
        half = self._sizes.nodes[node] / 2
        side, reach, rise = self.nodes[node] + half.real, 0.0, min(half.imag / 2, 10) * 1j
        for edge in self._grid.loops.get(node, ()):
            label, reach = self._sizes.labels.get(edge, 0j).real, reach + LOOP
            self.paths[edge] = [side + rise, side + rise + reach, side - rise + reach, side - rise]
            self.labels[edge], reach = side + reach + label / 2, reach + label

    def _turn(self, panel: _Panel, left: float, length: float, following: _Panel) -> None:
        """The edges that leave a column go up beside it, and down into the next."""
        cut = next(row for row in reversed(panel.rows) if row.layer is not None)
        lanes = [cell.owner for cell in reversed(cut.cells) if isinstance(cell.owner, Lane)]
        edges = {
            link.lower: edge
            for edge, way in self._grid.ways.items()
            for link, onward in itertools.pairwise(way)
            if link.layer < (cut.layer or 0) <= onward.layer
        }
        channel = self.width + _BETWEEN_COLUMNS
        self.width = channel + TRACK * (len(lanes) - 1) + _BETWEEN_COLUMNS
        for turn, lane in enumerate(lanes):
            below, x = length + 10 + TRACK * turn, channel + TRACK * turn
            above = -10 - TRACK * (len(lanes) - 1 - turn)
            corners = (left + panel.xs[lane], below), (x, below), (x, above), (self.width + following.xs[lane], above)
            self.paths[edges[lane]] += [complex(*corner) for corner in corners]
            self.top, self.bottom = min(self.top, above), max(self.bottom, below)


class Layout:
    """`size` is that of the whole picture. A view that is longer than `page` is cut into columns, if that can be."""

    def __init__(self, sheet: Sheet, ruler: Ruler, page: float = math.inf) -> None:
        self.plain, self._sizes, self._layers = sheet, ruler.sizes(sheet), Layers(sheet)
        self._right, self._pad = sheet.direction == "right", 144 * float(sheet.root.attributes["pad"])
        self._grids = [Grid(sheet, view, self._layers) for view in sheet.views]
        for grid in self._grids:
            order(grid)
        self._pulls = [pulls_of(sheet, grid, self._sizes) for grid in self._grids]
        rows = [rows_of(grid, self._layers, self._sizes, labels_left=self._right) for grid in self._grids]
        self._clear = 36 * float(sheet.root.attributes["ranksep"])
        (column,) = self._arrange(rows, [])
        breadth, length = (size := self._turned(self.size)).real, size.imag
        # Rather than a last column that is nearly empty, the rows move closer.
        if 0 < (squeeze := (length - page) / max(1, 2 * len(self._layers.between))) <= self._clear - _LEAST_CLEAR:
            self._clear -= squeeze + 0.2
            (column,) = self._arrange(rows, [])
            length = self._turned(self.size).imag
        if breadth <= page < length:
            ends = {layer: column.bottoms[layer] for layer in self._layers.between}
            fewest = math.inf
            for cuts in choose_cuts(rows, ends, column.length, page - (length - column.length)):
                if len(cuts) < fewest and max(self.size.real, self.size.imag) > page:
                    fewest = len(cuts)
                    self._arrange(rows, cuts)

    def _arrange(self, rows: list[list[Row]], cuts: list[int]) -> list[_Column]:
        sheet, sizes = self.plain, self._sizes
        views = [
            [_Panel(sheet, grid, own, pulls, sizes) for own in columns]
            for grid, pulls, columns in zip(self._grids, self._pulls, in_columns(rows, cuts), strict=True)
        ]
        columns = [_Column(sheet, self._layers, list(panels), self._clear) for panels in zip(*views, strict=True)]
        self.columns = len(columns)
        self._figures = [
            _Figure(sheet, grid, sizes, list(zip(panels, columns, strict=True)))
            for grid, panels in zip(self._grids, views, strict=True)
        ]
        self._top = min(figure.top for figure in self._figures)
        self._length = max(figure.bottom for figure in self._figures) - self._top
        # From here on, points are on the page: to the right and downwards.
        self._bounds, corner, end = list[tuple[complex, complex]](), 0j, 0j
        for view, figure in zip(sheet.views, self._figures, strict=True):
            size = self._turned(complex(figure.width, self._length))
            title = self._label(view) + _BELOW_TITLE * 1j if view is not sheet.root else 0j
            size = complex(max(size.real, title.real), size.imag + title.imag)
            self._bounds.append((corner, size))
            end = complex(max(end.real, (corner + size).real), max(end.imag, (corner + size).imag))
            corner += (size.imag + _BETWEEN_VIEWS / 2) * 1j if self._right else size.real + _BETWEEN_VIEWS
        footer = self._label(sheet.root)
        self._extent = complex(max(end.real, footer.real), end.imag + footer.imag)
        self._margin = (self._extent.real - end.real) / 2
        self.size = self._extent + complex(self._pad, self._pad)
        return columns

    def _turned(self, size: complex) -> complex:
        return complex(size.imag, size.real) if self._right else size

    def _label(self, cluster: Cluster) -> complex:
        return self._turned(self._sizes.headings.get(cluster.attributes.get("label", ""), 0j))

    def _on_page(self, point: complex) -> complex:
        """In Graphviz's terms, where `y` grows upwards."""
        return complex(point.real + self._margin, self._extent.imag - point.imag)

    def positioned(self) -> Sheet:
        """The same sheet with every position given."""
        old = self.plain
        new = dataclasses.replace(old, nodes={}, edges=list(old.edges))
        whole = {"bb": _spelled(0j, self._extent), "layout": "nop2"}
        whole["lp"] = _spelled(complex(self._extent.real, self._label(old.root).imag) / 2)
        new.root = Cluster(old.root.name, old.root.attributes | whole)
        for view, figure, (corner, size) in zip(old.views, self._figures, self._bounds, strict=True):
            own = self._turned(complex(figure.width, self._length))
            origin = corner + complex((size - own).real / 2, (size - own).imag)

            def moved(point: complex, origin: complex = origin) -> complex:
                y = self._length - (point.imag - self._top) if old.direction == "up" else point.imag - self._top
                return self._on_page(origin + self._turned(complex(point.real, y)))

            side = new.root
            if view is not old.root:
                title = self._label(view)
                centre = corner + (title if self._right else complex(size.real, title.imag)) / 2
                bounds = _bounds(*map(self._on_page, (corner, corner + size, centre)))
                new.root.items.append(side := Cluster(view.name, view.attributes | bounds))
            self._fill(new, side, view, figure, moved)
            for number, points in figure.paths.items():
                label = {"lp": _spelled(moved(figure.labels[number]))} if number in figure.labels else {}
                edge = old.edges[number]
                course = _course(points, old.edge_defaults | edge.attributes, moved)
                new.edges[number] = Edge(edge.upper, edge.lower, edge.attributes | label | {"pos": course})
        return new

    def _fill(
        self, sheet: Sheet, placed: Cluster, cluster: Cluster, figure: _Figure, moved: Callable[[complex], complex]
    ) -> None:
        for item in cluster.items:
            if isinstance(item, str):
                sheet.add(item, self.plain.nodes[item] | {"pos": _spelled(moved(figure.nodes[item]))}, placed)
                continue
            first, *later = [_bounds(*map(moved, piece)) for piece in figure.boxes[item.name]]
            for number, bounds in enumerate(later, 1):
                look = item.attributes | bounds | {"label": item.sequel or "", "tooltip": " "}
                placed.items.append(Cluster(f"{item.name}_{number}", look))
            placed.items.append(inner := Cluster(item.name, item.attributes | first))
            self._fill(sheet, inner, item, figure, moved)


def _bounds(one: complex, other: complex, heading: complex) -> Attributes:
    (left, right), (low, high) = sorted([one.real, other.real]), sorted([one.imag, other.imag])
    return {"bb": _spelled(complex(left, low), complex(right, high)), "lp": _spelled(heading)}


def _course(points: list[complex], look: Attributes, moved: Callable[[complex], complex]) -> str:
    """An edge's `pos`. The line stops short of the end that has the arrow."""
    back, tips = look.get("dir") == "back", []
    points = points[::-1] if back else list(points)
    if look.get("dir") != "none":
        way = points[-1] - next((point for point in reversed(points) if abs(point - points[-1]) > 0.1), 0j)
        tips = [f"{'s' if back else 'e'},{_spelled(moved(points[-1]))}"]
        points[-1] -= way / abs(way) * min(10 * float(look["arrowsize"]) + float(look["penwidth"]), abs(way) - 0.1)
    return " ".join([*tips, *[_spelled(moved(point)) for point in curve_through(points[::-1] if back else points)]])
