"""The sizes of a sheet's nodes and labels, as Graphviz will paint them."""

from dataclasses import dataclass

from graphmod.diagrams.rendering import sizes_of
from graphmod.diagrams.sheet import Attributes, Cluster, Sheet

_CORNERED = ("box", "rect", "rectangle", "square", "plain", "plaintext", "none", "note", "tab", "folder", "component")
_IRRELEVANT = ("tooltip", "color", "fillcolor", "fontcolor", "xlabel")


@dataclass
class Sizes:
    """Each is across the flow, and along it. `round` has the nodes that an edge can only meet near an axis."""

    nodes: dict[str, complex]
    labels: dict[int, complex]  # Of edges, by their numbers.
    headings: dict[str, complex]  # By their markup.
    round: set[str]


class Ruler:
    """Remembers what it has measured, since fitting a page tries several sheets with much in common."""

    def __init__(self) -> None:
        self._known: dict[tuple[tuple[str, str], ...], complex] = {}

    def sizes(self, sheet: Sheet) -> Sizes:
        plain = {"shape": "plain", "fontname": sheet.node_defaults["fontname"]}
        nodes = {name: sheet.node_defaults | own for name, own in sheet.nodes.items()}
        labels = {number: edge.attributes.get("label") for number, edge in enumerate(sheet.edges)}
        headings = [text for each in sheet.root.clusters() for text in (each.attributes.get("label"), each.sequel)]
        texts = [text for text in dict.fromkeys([*labels.values(), *headings]) if text]
        found = self._measure([*nodes.values(), *[plain | {"label": text} for text in texts]])
        if sheet.direction == "right":
            found = [complex(size.imag, size.real) for size in found]
        of_text = dict(zip(texts, found[len(nodes) :], strict=True))
        return Sizes(
            dict(zip(nodes, found, strict=False)),
            {number: of_text[text] for number, text in labels.items() if text},
            of_text,
            {name for name, own in nodes.items() if own["shape"] not in _CORNERED},
        )

    def _measure(self, nodes: list[Attributes]) -> list[complex]:
        keys = [tuple(pair for pair in own.items() if pair[0] not in _IRRELEVANT) for own in nodes]
        if new := [key for key in dict.fromkeys(keys) if key not in self._known]:
            sheet = Sheet(Cluster("sizes", {"layout": "nop"}))
            for place, key in enumerate(new):
                sheet.add(f"n{place}", dict(key) | {"pos": "0,0"})
            self._known.update(zip(new, sizes_of(sheet.to_dot()), strict=True))
        return [self._known[key] for key in keys]
