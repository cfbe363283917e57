"""The base of graphmod's own modules, which can be called on nodes as well as on tensors."""

from typing import Any

from graphmod.graph.node import Node, apply, holds_node
from graphmod.ir.lowering import Openable


class Layer(Openable):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if holds_node(args) or (kwargs and holds_node(kwargs)):
            return apply(self, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __rrshift__(self, operands: Any) -> Node:
        """`[a, b] >> layer`."""
        return apply(self, operands)
