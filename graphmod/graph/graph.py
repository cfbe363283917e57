"""`Graph`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from graphmod.errors import GraphError
from graphmod.graph import editing
from graphmod.graph.building import check_outputs, flatten
from graphmod.graph.core import GraphCore
from graphmod.graph.node import Node

Names = str | Node | Sequence[str | Node]


class Graph(GraphCore):
    """A module that computes `outputs`, a node or a table of them, from `inputs`, an `Input` or a list of them.

    It is called with one argument for each input; named inputs may be keywords. Called on nodes, it is a node itself.
    Each module is a child under the name of the first node that calls it. Where methods take a node, they take the
    node itself or its name, dotted to reach inside nested graphs and containers. Edits return a new graph that shares
    this one's weights.
    """

    def __init__(self, inputs: Node | Sequence[Node], outputs: Any, name: str | None = None) -> None:
        super().__init__()
        if name is not None and not isinstance(name, str):
            raise GraphError(f"a graph's name is a string, not {name!r}.")
        check_outputs(outputs)
        self._fill(*flatten(inputs, outputs, {*dir(type(self)), *vars(self), "name", "_structure", "_harmless"}), name)

    def find_node(self, node: str | Node) -> Node:
        """A node with its name and shape. New graphs can be built on it; changing it leaves this one alone."""
        return editing.find_node(self, node)

    def find_nodes(self, kind: type | Callable[..., Any] | None = None) -> dict[str, Node]:
        """All nodes by name, in nested graphs too; or those that call a module of that class, or that function."""
        return editing.find_nodes(self, kind)

    def find_module(self, node: str | Node) -> nn.Module:
        """The module that a node calls."""
        return editing.find_module(self, node)

    def subgraph(self, inputs: Names | None = None, outputs: Any = None) -> "Graph":
        """The part that computes `outputs` from `inputs`. By default those are this graph's, where needed."""
        return self._like(*editing.cut(self, inputs, outputs))

    def replace(self, node: str | Node, module: Callable[..., Any]) -> "Graph":
        """With `module`, or a function, called in the node's place, under its name and on its arguments."""
        return editing.edit(self, node, editing.Replace(module))

    def insert(self, after: str | Node, module: Callable[..., Any], name: str | None = None) -> "Graph":
        """With a new node that takes the value of `after`, and that everything which read that value now reads."""
        return editing.edit(self, after, editing.Insert(module, name))

    def remove(self, node: str | Node) -> "Graph":
        """Without a node of one operand. What read it now reads that operand."""
        return editing.edit(self, node, editing.Remove())

    def extra_repr(self) -> str:
        named = "" if self.name is None else f"name={self.name!r}, "
        return f"{named}inputs={[entry.name for entry in self._inputs()]}, nodes={len(self._structure.entries)}"

    def _like(self, inputs: Any, outputs: Any, also: Sequence[Node]) -> "Graph":
        """A changed copy. `also` are its nodes that nothing reads, of which a declared graph has none."""
        graph = Graph(inputs, outputs, self.name)
        graph.training = self.training
        return graph
