"""From nodes to a flat `Structure`, and back again."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.graph.node import Node
from graphmod.graph.sites import look_around
from graphmod.ir.labels import default_name
from graphmod.ir.structure import Declared, Entry, Held, Ref, Structure
from graphmod.tables import leaves, map_leaves, map_type


def ancestors(outputs: Any) -> list[Node]:
    """The nodes that `outputs` need, themselves included, in the order of their declaration."""
    found: dict[int, Node] = {}
    pending = leaves(outputs, Node)
    while pending:
        if id(node := pending.pop()) not in found:
            found[id(node)] = node
            pending += leaves((node._args, node._kwargs), Node)
    return sorted(found.values(), key=lambda node: node._order)


def _checked_inputs(inputs: Any, nodes: list[Node]) -> list[Node]:
    listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not listed:
        raise GraphError("a graph needs at least one input.")
    used, seen = set(map(id, nodes)), set()
    for node in listed:
        if not isinstance(node, Node):
            raise GraphError(f"a graph's inputs are a node or a flat list of nodes, and {node!r} is not a node.")
        if not isinstance(node._target, Declared):
            raise GraphError(f"{node._title} is not an Input. To start a graph there, use graph.subgraph(inputs=...).")
        if id(node) in seen:
            raise GraphError(f"{node._title} is listed twice among the graph's inputs.")
        seen.add(id(node))
    for node in nodes:
        if isinstance(node._target, Declared) and id(node) not in seen:
            raise GraphError(
                f"the outputs need {node._title}, which is not among the graph's inputs.\n  Add it to them."
            )
    for node in listed:
        if id(node) not in used:
            raise GraphError(f"{node._title} is unused: no output depends on it.\n  Connect it, or leave it out.")
    return listed


def _check_nothing_is_lost(nodes: list[Node]) -> None:
    tokens = {node._token for node in nodes}
    for node in nodes:
        if node._written_at and node._written_at[0] not in tokens:
            raise GraphError(
                f"the result of an in-place call at {node._written_at[1]} on {node._title} is not used.\n"
                "  A node never changes, so assign the result: x = x.relu_()."
            )


def _names(nodes: list[Node]) -> list[str]:
    """Users' names first; then names from an earlier graph; then `linear`, `linear_1`, ... in order."""
    owners: dict[str, Node] = {}
    for node in nodes:
        if node._named and node._name and (other := owners.setdefault(node._name, node)) is not node:
            raise GraphError(f"two nodes are named {node._name!r}: {other._title} and {node._title}.\n  Rename one.")
    for node in nodes:
        if node._name:
            owners.setdefault(node._name, node)
    counts, names = Counter[str](), []
    for node in nodes:
        name = base = node._name or default_name(node._target)
        while owners.setdefault(name, node) is not node:
            counts[base] += 1
            name = f"{base}_{counts[base]}"
        names.append(name)
    return names


def check_outputs(outputs: Any) -> None:
    if not (ends := leaves(outputs)) or not all(isinstance(end, Node) for end in ends):
        wrong = next((end for end in ends if not isinstance(end, Node)), outputs)
        raise GraphError(f"a graph's outputs are a node or a table of nodes, and {wrong!r} is not a node.")


def flatten(
    inputs: Any, outputs: Any, reserved: Collection[str], also: Sequence[Node] = ()
) -> tuple[Structure, dict[str, Any]]:
    """The structure of a graph, and the modules and tensors that it is to hold, under keys that are not `reserved`.

    An imported graph gives `also`: nodes to keep though no output needs them, such as checks and unused inputs.
    """
    nodes = ancestors([outputs, *also])
    listed = _checked_inputs(inputs, nodes)
    _check_nothing_is_lost(nodes)
    names, refs = _names(nodes), {id(node): Ref(index) for index, node in enumerate(nodes)}
    held: dict[str, Any] = {}
    keys: dict[int, Held] = {}

    def hold(value: Any, key: str) -> Held:
        if id(value) not in keys:
            key = key.replace(".", "_")
            while key in reserved or key in held:
                key += "_"
            held[key], keys[id(value)] = value, Held(key)
        return keys[id(value)]

    def stored(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Node):
            return refs[id(leaf)]
        if isinstance(leaf, nn.Module | torch.Tensor):
            role = (
                "module" if isinstance(leaf, nn.Module) else "weight" if isinstance(leaf, nn.Parameter) else "constant"
            )
            return hold(leaf, f"{name}_{role}")
        return leaf

    for node, name in zip(nodes, names, strict=True):
        if isinstance(node._target, nn.Module):
            hold(node._target, name)
    entries = []
    for node, name in zip(nodes, names, strict=True):
        target, args, kwargs = map_leaves(functools.partial(stored, name), (node._target, node._args, node._kwargs))
        entries.append(Entry(name, target, args, kwargs, node._site, node._marks, node._named, node._token))
    results = map_type(Node, lambda node: refs[id(node)], outputs)
    return Structure(tuple(entries), tuple(refs[id(node)].index for node in listed), results), held


def held_by(graph: nn.Module, key: str) -> Any:
    modules = internals.children_of(graph)
    return modules[key] if key in modules else getattr(graph, key)


def as_node(entry: Entry, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, strict: bool) -> Node:
    """A node that is like an entry in all but its call. Unless `strict`, a wrong shape only leaves it unknown."""
    node = Node(target, args, kwargs, entry.site, len(look_around()[1]))
    node._name, node._named, node._marks = entry.name, entry.named, entry.marks
    node._token = entry.token or node._token
    return node._settle(strict=strict)


Visit = Callable[[Entry, Any, tuple[Any, ...], dict[str, Any]], Any]


def redeclare(graph: nn.Module, structure: Structure, visit: Visit) -> tuple[list[Any], Any]:
    """Go through a graph's entries. `visit(entry, target, args, kwargs)` gives what stands for each from then on.

    Returns what stands for the inputs and for the outputs.
    """
    values: list[Any] = []

    def resolve(leaf: Any) -> Any:
        return (
            values[leaf.index]
            if isinstance(leaf, Ref)
            else held_by(graph, leaf.key)
            if isinstance(leaf, Held)
            else leaf
        )

    for entry in structure.entries:
        values.append(visit(entry, resolve(entry.target), *map_leaves(resolve, (entry.args, entry.kwargs))))
    return [values[index] for index in structure.inputs], map_leaves(resolve, structure.outputs)
