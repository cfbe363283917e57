"""A drawing in Graphviz's terms, and the DOT for it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Attributes = dict[str, str]


@dataclass
class Cluster:
    """`items` are in the order of the forward pass. `top` and `bottom` name nodes that belong side by side."""

    name: str
    attributes: Attributes = field(default_factory=dict)
    items: list["Cluster | str"] = field(default_factory=list)
    top: list[str] = field(default_factory=list)
    bottom: list[str] = field(default_factory=list)
    is_view: bool = False  # One of several side by side.
    sequel: str | None = None  # Its label where it goes on in another column.
    number: int = 0  # The same for a box in every view, and larger for those inside it.
    whole: bool = False  # It is better not cut.

    def clusters(self) -> Iterator["Cluster"]:
        """Itself and all inside, the outermost first."""
        yield self
        for item in self.items:
            if isinstance(item, Cluster):
                yield from item.clusters()


@dataclass
class Edge:
    """It is laid out along the flow, whichever way it points."""

    upper: str
    lower: str
    attributes: Attributes


@dataclass
class Sheet:
    """Each edge leads to a node with a later turn. A block's is whole, and the same in every view."""

    root: Cluster
    node_defaults: Attributes = field(default_factory=dict)
    edge_defaults: Attributes = field(default_factory=dict)
    nodes: dict[str, Attributes] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)
    turns: dict[str, float] = field(default_factory=dict)
    direction: str = "down"

    @property
    def views(self) -> list[Cluster]:
        return [item for item in self.root.items if isinstance(item, Cluster) and item.is_view] or [self.root]

    def add(self, name: str, attributes: Attributes, cluster: Cluster | None = None) -> str:
        self.nodes[name] = attributes
        (cluster or self.root).items.append(name)
        return name

    def to_dot(self) -> str:
        import graphviz

        graph = graphviz.Digraph(self.root.name, node_attr=self.node_defaults, edge_attr=self.edge_defaults)
        self._write(graph, self.root)
        for edge in self.edges:
            graph.edge(edge.upper, edge.lower, _attributes=edge.attributes)
        return graph.source

    def _write(self, graph: Any, cluster: Cluster) -> None:
        for item in cluster.items:
            if isinstance(item, str):
                graph.node(item, _attributes=self.nodes[item])
                continue
            with graph.subgraph(name=item.name) as inner:
                self._write(inner, item)
        for names in (cluster.top, cluster.bottom):
            if len(names) > 1:
                with graph.subgraph(graph_attr={"rank": "same"}) as row:
                    for name in names:
                        row.node(name)
        graph.attr(_attributes=cluster.attributes)  # Set last, since the clusters inside would inherit them.
