"""Laying a sheet out one box at a time, from the inside out.

Given clusters, Graphviz bends edges, routes them through headings and sets labels on borders. Given a flat graph, it
does none of that. So each box is laid out alone, with a gate where an edge crosses its border, and is then one node,
with a port for each gate, in the box around it. The pieces of each edge are joined at the end.
"""

import dataclasses
import itertools
from collections import Counter
from dataclasses import dataclass, field

from graphmod.diagrams.rendering import Positions, positions_of
from graphmod.diagrams.sheet import Attributes, Cluster, Edge, Sheet

# Lengths are in points, and y grows upwards. A point is a complex number.
_MARGIN, _BESIDE_HEADING, _ABOVE_HEADING = 10, 7, 5
_WIDEST_GATE = 130
_LONGEST_SIDE = 65_000  # Of a table's cell.
_LARGE, _HUGE = 300, 800  # Nodes or edges. Beyond these, a quick layout matters more than the best one.
_GATE = {"shape": "box", "height": "0.01", "fixedsize": "true", "label": ""}
_SPACING = ("nodesep", "ranksep")


class _TooLarge(Exception):
    pass


@dataclass
class _Piece:
    """The part of an edge that lies directly in one box. An end that is None is on that box's border."""

    edge: int
    upper: Cluster | str | None
    lower: Cluster | str | None


@dataclass
class _Frame:
    """A box, laid out. Moved by `shift`, its `positions` count from its lower left corner."""

    positions: Positions
    size: complex
    shift: complex = 0j
    heading: complex = 0j
    gates: dict[tuple[int, bool], float] = field(default_factory=dict)  # By their edge, and whether they are on top.


def effort(size: int) -> Attributes:
    """Graph attributes that bound the time for this many nodes or edges."""
    quick = {"nslimit": "1", "nslimit1": "1", "mclimit": "0.1"} if size > _LARGE else {}
    return quick | ({"nslimit": "0", "splines": "line"} if size > _HUGE else {})


def laid_out(sheet: Sheet) -> Sheet:
    """The same sheet with every position given. One that is too large is left to Graphviz."""
    try:
        return _Layout(sheet).result
    except _TooLarge:
        return sheet


def _spelled(*points: complex) -> str:
    return ",".join(f"{point.real:.2f},{point.imag:.2f}" for point in points)


def _name(item: Cluster | str) -> str:
    return item if isinstance(item, str) else item.name


def _length(cluster: Cluster, pieces: list[_Piece]) -> int:
    """Of a box's edges together, in rows. Graphviz lays out a hidden node for each."""
    turns = {_name(item): turn for turn, item in enumerate(cluster.items)}
    ends = [(turns.get(_name(each.upper or ""), -1), turns.get(_name(each.lower or ""), len(turns))) for each in pieces]
    rows = Counter[int]()
    for upper, lower in sorted(ends):
        rows[lower] = max(rows[lower], rows[upper] + 1)
    return sum(rows[lower] - rows[upper] for upper, lower in ends)


def _sorted_sources(cluster: Cluster, pieces: list[_Piece], pulls: dict[int, float]) -> list[Cluster | str]:
    """The items, with those that nothing leads to sorted by their pull."""
    read = {_name(piece.lower) for piece in pieces if piece.lower}
    pulled = {each.upper: pulls[each.edge] for each in pieces if each.edge in pulls and isinstance(each.upper, str)}
    supply = iter(sorted((name for name in pulled if name not in read), key=pulled.__getitem__))
    return [next(supply) if _name(item) in pulled and item not in read else item for item in cluster.items]


class _Layout:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet, clusters = sheet, list(sheet.root.clusters())
        self._around = {_name(item): cluster for cluster in clusters for item in cluster.items}
        self._pieces: dict[str, list[_Piece]] = {cluster.name: [] for cluster in clusters}
        self._routes = [self._cut(number, edge) for number, edge in enumerate(sheet.edges)]
        crossing = {
            f"e{number}": edge.attributes for number, edge in enumerate(sheet.edges) if self._routes[number][1:]
        }
        self._labels = self._measure({each.name: each.attributes for each in clusters} | crossing)
        self._frames: dict[str, _Frame] = {}
        for cluster in reversed(clusters):
            self._frames[cluster.name] = self._frame(cluster)
        self._origins: dict[str, complex] = {}
        self.result = dataclasses.replace(sheet, nodes={}, edges=[])
        self.result.root = self._placed(sheet.root, 0j)
        self.result.root.attributes["layout"] = "nop2"
        self.result.edges = [self._joined(number, edge) for number, edge in enumerate(sheet.edges)]

    def _cut(self, number: int, edge: Edge) -> list[Cluster]:
        """Note an edge's pieces, and return their boxes from its upper end to its lower."""
        up, down = self._chain(edge.upper), self._chain(edge.lower)
        while len(up) > 2 and len(down) > 2 and up[-2] is down[-2]:
            up.pop(), down.pop()
        pieces = [(box, _Piece(number, item, None)) for item, box in itertools.pairwise(up[:-1])]
        pieces.append((up[-1], _Piece(number, up[-2], down[-2])))
        pieces += [(box, _Piece(number, None, item)) for box, item in itertools.pairwise(down[-2::-1])]
        for box, piece in pieces:
            self._pieces[_name(box)].append(piece)
        return [box for box, _ in pieces if isinstance(box, Cluster)]

    def _chain(self, node: str) -> list[Cluster | str]:
        chain: list[Cluster | str] = [node]
        while outer := self._around.get(_name(chain[-1])):
            chain.append(outer)
        return chain

    def _measure(self, owners: dict[str, Attributes]) -> dict[str, complex]:
        """The sizes of their labels."""
        labels = Sheet(Cluster("labels", {"layout": "nop"}), {"fontname": self._sheet.node_defaults["fontname"]})
        for name, own in owners.items():
            if "label" in own:
                font = {key: value for key, value in own.items() if key == "fontname"}
                labels.add(name, {"label": own["label"], "shape": "plain", "pos": "0,0", **font})
        return positions_of(labels.to_dot()).sizes if labels.nodes else {}

    def _frame(self, cluster: Cluster) -> _Frame:
        pieces, positions = self._pieces[cluster.name], positions_of(self._flat(cluster))
        heading = self._labels.get(cluster.name, 0j)
        if cluster is self._sheet.root:  # Its label is a footer.
            size = complex(max(positions.size.real, heading.real), positions.size.imag + heading.imag)
            shift = complex((size.real - positions.size.real) / 2, heading.imag)
            return _Frame(positions, size, shift, complex(size.real, heading.imag) / 2)
        self._untangle(pieces, positions)
        gates = {
            (each.edge, each.upper is None): positions.centres[f"gate{each.edge}"].real
            for each in pieces
            if each.upper is None or each.lower is None
        }
        entries = sorted(x for (_, on_top), x in gates.items() if on_top)
        left, right = -float(_MARGIN), max(positions.size.real, heading.real) + _MARGIN
        # The heading takes the first gap between the edges that enter, or else the box grows to make one.
        walls, need = [left + _MARGIN - _BESIDE_HEADING, *entries, right], heading.real + 2 * _BESIDE_HEADING
        start = next((low for low, high in itertools.pairwise(walls) if high - low >= need), None)
        if start is None:
            start = walls[1] - need
            left = start - _MARGIN + _BESIDE_HEADING
        if cluster.is_view:
            start = (left + right - need) / 2
        # The rows of gates are nearly empty, and serve as margins.
        below = 0 if len(entries) < len(gates) else _MARGIN
        above = max(heading.imag + _ABOVE_HEADING + (0 if entries else _MARGIN), _MARGIN)
        size, shift = complex(round(right - left), round(positions.size.imag + below + above)), complex(-left, below)
        centre = complex(start + need / 2 - left, size.imag - _ABOVE_HEADING - heading.imag / 2)
        return _Frame(positions, size, shift, centre, {key: x - left for key, x in gates.items()})

    def _untangle(self, pieces: list[_Piece], positions: Positions) -> None:
        """Edges from one node to one later box swap gates, so that they leave in the order in which they enter it."""
        bundles: dict[tuple[str, str, tuple[str, ...]], dict[int, float]] = {}
        for piece in pieces:
            if isinstance(piece.upper, str) and piece.lower is None and str(piece.edge) in positions.curves:
                frames = {
                    box.name: self._frames[box.name] for box in self._routes[piece.edge] if box.name in self._frames
                }
                if box := next((name for name, frame in frames.items() if (piece.edge, True) in frame.gates), None):
                    key = (piece.upper, box, tuple(positions.curves[str(piece.edge)].tips))
                    bundles.setdefault(key, {})[piece.edge] = frames[box].gates[piece.edge, True]
        for entries in bundles.values():
            ways = [(positions.centres[f"gate{edge}"], positions.curves[str(edge)]) for edge in entries]
            ways.sort(key=lambda way: way[0].real)
            for edge, way in zip(sorted(entries, key=entries.__getitem__), ways, strict=True):
                positions.centres[f"gate{edge}"], positions.curves[str(edge)] = way

    def _flat(self, cluster: Cluster) -> str:
        """DOT for what lies directly in a box."""
        sheet, pieces = self._sheet, self._pieces[cluster.name]
        spacing = {key: sheet.root.attributes[key] for key in _SPACING}
        flat = Sheet(
            Cluster("flat", spacing | effort(max(len(cluster.items), _length(cluster, pieces) // 3)), top=cluster.top)
        )
        flat.node_defaults, flat.edge_defaults = sheet.node_defaults, sheet.edge_defaults
        pulls = self._pulls(pieces)
        for item in _sorted_sources(cluster, pieces, pulls):
            flat.add(
                _name(item), sheet.nodes[item] if isinstance(item, str) else self._stand_in(self._frames[item.name])
            )
        rows = {True: Cluster("tops", {"rank": "source"}), False: Cluster("bottoms", {"rank": "sink"})}
        for piece in sorted(
            pieces, key=lambda piece: self._gate(piece, piece.upper, False) or pulls.get(piece.edge, 0)
        ):
            own, ends = sheet.edges[piece.edge].attributes, []
            look = {key: value for key, value in own.items() if key != "label" or (piece.upper and piece.lower)}
            look["id"] = str(piece.edge)
            for end, is_upper in [(piece.upper, True), (piece.lower, False)]:
                side = "s" if is_upper else "n"
                if end is None:
                    # Gates keep as far apart as the labels outside need.
                    width = min(self._labels.get(f"e{piece.edge}", 1).real, _WIDEST_GATE) / 72
                    gate = flat.add(f"gate{piece.edge}", _GATE | {"width": f"{width:.2f}"}, rows[is_upper])
                    ends.append(f"{gate}:{side}")
                else:
                    ends.append(end if isinstance(end, str) else f"{end.name}:{side}{piece.edge}:{side}")
                if not isinstance(end, str):
                    look["arrowtail" if is_upper else "arrowhead"] = "none"
            flat.edges.append(Edge(ends[0], ends[1], look))
        flat.root.items += [row for row in rows.values() if row.items]
        return flat.to_dot()

    def _gate(self, piece: _Piece, item: Cluster | str | None, on_top: bool) -> float | None:
        return self._frames[item.name].gates[piece.edge, on_top] if isinstance(item, Cluster) else None

    def _pulls(self, pieces: list[_Piece]) -> dict[int, float]:
        """For each edge that leads on to a box, how far to the right it enters. Graphviz keeps a good first order."""
        pulls, onward = dict[int, float](), dict[str, float]()
        for piece in reversed(pieces):
            if pull := self._gate(piece, piece.lower, True) or onward.get(_name(piece.lower or "")):
                pulls[piece.edge] = pull
                if piece.upper:
                    onward.setdefault(_name(piece.upper), pull)
        return pulls

    def _stand_in(self, frame: _Frame) -> Attributes:
        """A table of a box's size, with a narrow cell at each gate."""
        width, height, rows = int(frame.size.real), int(frame.size.imag), []
        if not frame.gates:
            return {"label": "", "fixedsize": "true", "width": f"{width / 72:.3f}", "height": f"{height / 72:.3f}"}
        if max(width, height) > _LONGEST_SIDE:
            raise _TooLarge
        for on_top, tall in [(True, height // 2), (False, height - height // 2)]:
            cells, reached = [], 0
            for x, edge in sorted((round(x), edge) for (edge, top), x in frame.gates.items() if top == on_top):
                cells += [(max(x - 1 - reached, 1), ""), (2, f' port="{"n" if on_top else "s"}{edge}"')]
                reached += cells[-2][0] + 2
            cells.append((max(width - reached, 1), ""))
            row = "".join(f'<td width="{wide}" height="{tall}" fixedsize="true"{port}></td>' for wide, port in cells)
            rows.append(f"<tr><td>{_bare_table(f'<tr>{row}</tr>')}</td></tr>")
        return {"shape": "plain", "label": f"<{_bare_table(''.join(rows))}>"}

    def _placed(self, cluster: Cluster, corner: complex) -> Cluster:
        frame = self._frames[cluster.name]
        self._origins[cluster.name] = origin = corner + frame.shift
        bounds = {"bb": _spelled(corner, corner + frame.size), "lp": _spelled(corner + frame.heading)}
        placed = Cluster(cluster.name, cluster.attributes | bounds)
        for item in cluster.items:
            centre = origin + frame.positions.centres[_name(item)]
            if isinstance(item, Cluster):
                size = self._frames[item.name].size
                if item.is_view:  # Views begin at one height.
                    centre += (frame.positions.size - size).imag * 0.5j
                placed.items.append(self._placed(item, centre - size / 2))
                continue
            aside = {"xlp": _spelled(origin + frame.positions.labels[item])} if item in frame.positions.labels else {}
            self.result.add(item, self._sheet.nodes[item] | {"pos": _spelled(centre)} | aside, placed)
        return placed

    def _joined(self, number: int, edge: Edge) -> Edge:
        points, tips, label = list[complex](), list[str](), {}
        for cluster in self._routes[number]:
            positions, origin = self._frames[cluster.name].positions, self._origins[cluster.name]
            if (curve := positions.curves.get(str(number))) is None:
                raise _TooLarge  # Graphviz found no route.
            first = origin + curve.points[0]
            if points:  # Straight across the border.
                points += [(2 * points[-1] + first) / 3, (points[-1] + 2 * first) / 3]
            points += [origin + point for point in curve.points]
            tips += [f"{end},{_spelled(origin + point)}" for end, point in curve.tips.items()]
            if str(number) in positions.labels:
                label = {"lp": _spelled(origin + positions.labels[str(number)])}
        return Edge(
            edge.upper, edge.lower, edge.attributes | label | {"pos": " ".join([*tips, *map(_spelled, points)])}
        )


def _bare_table(rows: str) -> str:
    return f'<table border="0" cellborder="0" cellspacing="0" cellpadding="0">{rows}</table>'
