"""Reading a rendered SVG back, as the words and connections that a reader sees."""

import itertools
import re
from dataclasses import dataclass
from xml.etree import ElementTree

from graphmod.diagrams import draw

SVG, XLINK = "{http://www.w3.org/2000/svg}", "{http://www.w3.org/1999/xlink}"


@dataclass
class Item:
    id: str
    lines: list[str]
    tooltip: str | None
    fills: list[str]
    dashed: bool
    top: float
    bottom: float
    outline: list[tuple[float, float]]  # The corners of a node or box, or points along an edge.
    words: list[tuple[float, float, float, float]]  # For each line, a rectangle that it surely covers.

    @property
    def bounds(self):
        xs, ys = zip(*self.outline, strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    @property
    def centre(self):
        left, top, right, bottom = self.bounds
        return (left + right) / 2, (top + bottom) / 2

    def holds(self, other):
        (left, top, right, bottom), (a, b, c, d) = self.bounds, other.bounds
        return left <= a and top <= b and c <= right and d <= bottom

    @property
    def text(self):
        return " ".join(self.lines)


def names(devices):
    """As diagrams spell workers."""
    return [f"{each} #{place}" if devices.count(each) > 1 else each for place, each in enumerate(devices)]


def _along(a, b, c, d):
    """Points of a Bézier curve, about five points apart."""
    steps = 2 + int(abs(d - a) / 5)
    shares = [(turn / steps, 1 - turn / steps) for turn in range(steps + 1)]
    return [u**3 * a + 3 * u * u * t * b + 3 * u * t * t * c + t**3 * d for t, u in shares]


def _outline(group):
    shape = next((each for each in group.iter() if each.tag[len(SVG) :] in ("path", "polygon", "ellipse")), None)
    if shape is None:
        return []
    if shape.get("rx"):
        x, y, radius = (float(shape.get(key)) for key in ("cx", "cy", "rx"))
        return [(x - radius, y - radius), (x + radius, y + radius)]
    points = [
        complex(*map(float, pair))
        for pair in re.findall(r"(-?[\d.]+),(-?[\d.]+)", shape.get("d") or shape.get("points"))
    ]
    if group.get("class") == "edge":
        curves = [points[start : start + 4] for start in range(0, len(points) - 3, 3)]
        points = [point for curve in curves for point in _along(*curve)]
    return [(point.real, point.imag) for point in points]


def _covered(text):
    x, y, size = (float(text.get(key)) for key in ("x", "y", "font-size"))
    width = len(text.text) * size * 0.48
    left = x - width / 2 * (text.get("text-anchor") == "middle")
    return left + 1, y - size * 0.7, left + width, y


def _meet(one, other):
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


def _item(group):
    link = next(group.iter(f"{SVG}a"), None)
    texts = list(group.iter(f"{SVG}text"))
    heights = [float(text.get("y")) for text in texts] or [0]
    return Item(
        group.find(f"{SVG}title").text,
        [text.text.strip() for text in texts if text.text and text.text.strip()],
        None if link is None else link.get(f"{XLINK}title"),
        [each.get("fill") for each in group.iter() if each.tag in (f"{SVG}path", f"{SVG}polygon")],
        any(each.get("stroke-dasharray") for each in group.iter()),
        min(heights),
        max(heights),
        _outline(group),
        [_covered(text) for text in texts if text.text and text.text.strip()],
    )


class Scene:
    def __init__(self, subject, **options):
        self.drawing = draw(subject, **options)
        self.root = ElementTree.fromstring(self.drawing._repr_svg_().encode())
        groups = list(self.root.iter(f"{SVG}g"))
        self.nodes, self.boxes, self.edges = (
            [_item(group) for group in groups if group.get("class") == kind] for kind in ("node", "cluster", "edge")
        )
        inside = {
            text for group in groups if group.get("class") in ("node", "cluster", "edge") for text in group.iter()
        }
        self.footer = [
            text.text.strip() for text in self.root.iter(f"{SVG}text") if text not in inside and text.text.strip()
        ]

    def node(self, name):
        """By its title, or its dotted name."""
        found = [
            node
            for node in self.nodes
            if node.lines and node.tooltip and re.split(r" \(|, and ", node.tooltip)[0] == name
        ]
        (node,) = found or [node for node in self.nodes if node.lines[:1] == [name]]
        return node

    def box(self, name):
        (box,) = [box for box in self.boxes if box.tooltip and box.tooltip.split(" (")[0] == name]
        return box

    def between(self, upper, lower):
        """The one edge between two nodes. `upper` is the nearer to the inputs, in either view."""
        (edge,) = [edge for edge in self.edges if edge.id == f"{self.node(upper).id}->{self.node(lower).id}"]
        return edge

    def below(self, name):
        """The titles of the nodes at the other end of its edges toward the outputs."""
        titles, start = (
            {node.id: node.lines[0] if node.lines else "•" for node in self.nodes},
            f"{self.node(name).id}->",
        )
        return sorted(titles[edge.id.removeprefix(start)] for edge in self.edges if edge.id.startswith(start))

    def overlaps(self):
        """Pairs of things that get in each other's way. Edges may cross each other and the borders of boxes."""
        solid = [(node, node.bounds) for node in self.nodes]
        solid += [(item, area) for item in (*self.boxes, *self.edges) for area in item.words]
        found = [
            (a.id, b.id)
            for (a, one), (b, other) in itertools.combinations(solid, 2)
            if a is not b and _meet(one, other)
        ]
        for edge, bounds in [(edge, edge.bounds) for edge in self.edges]:
            near = [pair for pair in solid if _meet(pair[1], bounds) and pair[0] is not edge]
            for item, area in near:
                if item.id not in edge.id.split("->") and any(_meet(area, point * 2) for point in edge.outline):
                    found.append((item.id, edge.id))
        for (item, area), box in itertools.product(solid, [box for box in self.boxes if box.outline]):
            left, top, right, bottom = box.bounds
            sides = [(x, top, x, bottom) for x in (left, right)] + [(left, y, right, y) for y in (top, bottom)]
            found += [(item.id, box.id) for side in sides if _meet(area, side)]
        return found

    def merged(self):
        """Pairs of edges that run along each other, unless both come from one dot or sum."""
        dots, lines = {node.id for node in self.nodes if node.lines in ([], ["Σ"])}, []
        for edge in self.edges:
            for one, other in itertools.pairwise(edge.outline):
                lines += [
                    (axis, one[axis], *sorted([one[1 - axis], other[1 - axis]]), edge)
                    for axis in (0, 1)
                    if one[axis] == other[axis] or abs(one[axis] - other[axis]) < 0.01
                ]
        lines.sort(key=lambda line: line[:2])
        found = set()
        for place, (axis, at, low, high, edge) in enumerate(lines):
            for _, _, start, stop, other in itertools.takewhile(
                lambda e, end=(axis, at + 1.5): e[:2] < end, itertools.islice(lines, place, None)
            ):
                source = edge.id.split("->")[0]
                if (
                    other is not edge
                    and min(high, stop) - max(low, start) > 2
                    and not (source in dots and other.id.startswith(f"{source}->"))
                ):
                    found.add((edge.id, other.id))
        return sorted(found)

    @property
    def size(self):
        return tuple(float(self.root.get(side).removesuffix("pt")) for side in ("width", "height"))

    @property
    def titles(self):
        """Of all nodes but the dots where a line forks."""
        return [node.lines[0] for node in self.nodes if node.lines]
