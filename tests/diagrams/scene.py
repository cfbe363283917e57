"""Reading a rendered SVG back, as the words and connections that a reader sees."""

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

    @property
    def text(self):
        return " ".join(self.lines)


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
        found = [node for node in self.nodes if node.tooltip.split(" (")[0] == name]
        (node,) = found or [node for node in self.nodes if node.lines[0] == name]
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
        titles, start = {node.id: node.lines[0] for node in self.nodes}, f"{self.node(name).id}->"
        return sorted(titles[edge.id.removeprefix(start)] for edge in self.edges if edge.id.startswith(start))

    @property
    def titles(self):
        return [node.lines[0] for node in self.nodes]
