"""How a node is named and described, in messages, tables and diagrams."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

from graphmod.internals import Convolution
from graphmod.ir.structure import Declared, Method, Site
from graphmod.tables import Leaf


def kind_of(target: Any) -> str:
    """The name of a target's class or function."""
    if isinstance(target, Declared):
        return "Input"
    if isinstance(target, Method):
        return target.name
    if isinstance(target, functools.partial):
        return kind_of(target.func)
    if isinstance(target, nn.Module):
        return type(target).__name__.removeprefix("Parametrized")
    return getattr(target, "__name__", type(target).__name__)


@functools.cache
def _snake_case(kind: str) -> str:
    kind = kind.removeprefix("Lazy").replace("ReLU", "Relu")
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", "_", kind)
    return re.sub(r"\W+", "_", words).strip("_").lower() or "node"


def default_name(target: Any) -> str:
    """`batch_norm2d` for a `BatchNorm2d`. Checkpoint keys follow these names, so the rule must never change."""
    name = _snake_case(kind_of(target))
    return "nested" if name == "graph" else name  # An exported program has a `graph` of its own.


def label_of(target: Any) -> str:
    """The kind of a target with its main arguments, such as `Linear 20 -> 5`."""
    kind = kind_of(target)
    if isinstance(target, nn.Linear):
        return f"{kind} {target.in_features or '?'} -> {target.out_features}"
    if isinstance(target, Convolution):
        size = "x".join(map(str, vars(target)["kernel_size"]))
        return f"{kind} {target.in_channels or '?'} -> {target.out_channels}, {size}"
    if isinstance(target, nn.RNNBase | nn.RNNCellBase):
        return f"{kind} {target.input_size} -> {target.hidden_size}"
    if isinstance(target, nn.Embedding):
        return f"{kind} {target.num_embeddings} x {target.embedding_dim}"
    return kind


@dataclass(frozen=True, slots=True)
class Origin(Leaf):
    """The user's node that a step comes from."""

    name: str  # Dotted, inside nested graphs and containers.
    site: Site | None = None

    def title(self, target: Any) -> str:
        """`node 'left' (Linear 20 -> 5, model.py:14)`."""
        return f"node {self.name!r} ({label_of(target)}{f', {self.site}' if self.site else ''})"
