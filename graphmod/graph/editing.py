"""Looking nodes up, and making changed copies of a graph by declaring it again."""

import copy
import dataclasses
import difflib
import functools
import weakref
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.graph import modes
from graphmod.graph.building import Visit, ancestors, as_node, held_by, redeclare
from graphmod.graph.core import GraphCore
from graphmod.graph.node import Input, Node, apply
from graphmod.ir import formulas
from graphmod.ir.inputs import bind_inputs
from graphmod.ir.structure import Declared, Entry, Held, Method
from graphmod.tables import leaves, map_leaves
from graphmod.tracing.shapes import Free, Spec

AnyGraph = TypeVar("AnyGraph", bound=GraphCore)
_lookups: weakref.WeakKeyDictionary[GraphCore, weakref.WeakValueDictionary[str, Node]] = weakref.WeakKeyDictionary()
_declared_anew = functools.partial(as_node, strict=False)


def _parts(module: Any) -> dict[str, Any]:
    """A graph's targets by the names of their nodes, or another module's children."""
    if isinstance(module, GraphCore):
        entries = module._structure.entries
        return {e.name: held_by(module, e.target.key) if isinstance(e.target, Held) else e.target for e in entries}
    return dict(internals.children_of(module)) if isinstance(module, nn.Module) else {}


def _graphs(module: Any, prefix: str = "") -> Iterator[tuple[str, GraphCore]]:
    """Every graph in a module, with what the names of its nodes start with."""
    if isinstance(module, GraphCore):
        yield prefix, module
    for name, part in _parts(module).items():
        yield from _graphs(part, f"{prefix}{name}.")


def _path(graph: GraphCore, node: Any) -> str:
    if isinstance(node, str):
        return node
    if not isinstance(node, Node):
        raise GraphError(f"expected a node or its name, received {node!r}.")
    found = [
        prefix + e.name for prefix, inner in _graphs(graph) for e in inner._structure.entries if e.token == node._token
    ]
    if len(found) != 1:
        problem = (
            f"occurs as {', '.join(map(repr, found))}: give one of those names" if found else "is not in this graph"
        )
        raise GraphError(f"{node._title} {problem}.")
    return found[0]


def _route(graph: GraphCore, node: Any) -> list[tuple[Any, str]]:
    """Each module on the way to a node, with the name of the next part in it. A name may itself hold dots."""

    def search(module: Any, path: str) -> list[tuple[Any, str]] | None:
        parts = _parts(module)
        if path in parts:
            return [(module, path)]
        for name, part in parts.items():
            if path.startswith(f"{name}.") and (rest := search(part, path[len(name) + 1 :])):
                return [(module, name), *rest]
        return None

    if route := search(graph, path := _path(graph, node)):
        return route
    names = [prefix + entry.name for prefix, inner in _graphs(graph) for entry in inner._structure.entries]
    close = difflib.get_close_matches(path, names, 3) or names[:8]
    raise GraphError(f"no node is named {path!r}. There are: {', '.join(map(repr, close))}.")


def _identity(*call: Any) -> list[int]:
    return [id(term) for leaf in leaves(call) for term in formulas.terms(leaf)]


def _looked_up(graph: GraphCore, entry: Entry, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Node:
    """The node that an earlier look-up gave, if it is still in use and true, so that a new graph can use both."""
    live = _lookups.setdefault(graph, weakref.WeakValueDictionary())
    node = live.get(entry.name)
    if node is None or _identity(node._target, node._args, node._kwargs) != _identity(target, args, kwargs):
        node = live[entry.name] = as_node(entry, target, args, kwargs, strict=False)
    return node


def nodes_of(graph: GraphCore) -> dict[str, Node]:
    """A graph's own nodes, declared anew, with their shapes."""
    nodes: dict[str, Node] = {}
    redeclare(
        graph, graph._structure, lambda entry, *call: nodes.setdefault(entry.name, _looked_up(graph, entry, *call))
    )
    return nodes


def find_node(graph: GraphCore, node: Any) -> Node:
    route, path = _route(graph, node), _path(graph, node)
    owner, name = route[-1]
    if not isinstance(owner, GraphCore):
        raise GraphError(f"{path!r} is a layer of a {type(owner).__name__}, not a node. Use find_module.")
    if (
        len(route) > 1
        and not isinstance(_parts(owner)[name], Declared)
        and all(_is_bare(each) for each, _ in route[1:])
    ):
        found = _Opened(graph, [path], make=functools.partial(_looked_up, graph)).nodes[path]
        if isinstance(found, Node):
            return found
    return nodes_of(owner)[name]


def _is_bare(module: Any) -> bool:
    """Whether a module is a graph that its nodes describe in full."""
    return isinstance(module, GraphCore) and module._is_described_by_nodes()


def _require_bare(graph: GraphCore) -> None:
    if not _is_bare(graph):
        raise GraphError(
            f"this {type(graph).__name__} has hooks, parametrizations, weights or a forward besides its nodes,"
            " and a changed copy would lose them. Edit the graph before adding those."
        )


def find_nodes(graph: GraphCore, kind: Any) -> dict[str, Node]:
    def matches(target: Any) -> bool:
        return kind is None or (isinstance(target, kind) if isinstance(kind, type) else target is kind)

    found = {prefix + name: node for prefix, inner in _graphs(graph) for name, node in nodes_of(inner).items()}
    return {path: node for path, node in found.items() if matches(node._target)}


def find_module(graph: GraphCore, node: Any) -> nn.Module:
    owner, name = _route(graph, node)[-1]
    if isinstance(target := _parts(owner)[name], Method):  # Of a module, perhaps.
        first = next(entry for entry in owner._structure.entries if entry.name == name).args[0]
        target = held_by(owner, first.key) if isinstance(first, Held) else None
    if not isinstance(target, nn.Module):
        raise GraphError(f"node {_path(graph, node)!r} calls no module.")
    return target


def _input_like(value: Any, entry: Entry) -> Node:
    """An input that takes what a node gave."""
    spec = value._known if isinstance(value, Node) else None
    if not isinstance(spec, Spec):
        node = Input()
    elif (axes := [dim for dim, size in enumerate(spec.sizes) if isinstance(size, Free) and size.is_batch]) and len(
        axes
    ) == 1:
        shape = spec.shape[: axes[0]] + spec.shape[axes[0] + 1 :]
        node = Input(shape, dtype=None if spec.assumed else spec.dtype, batch_dim=axes[0] or "auto")
    else:
        node = (
            Input()
            if None in spec.shape
            else Input(spec.shape, dtype=None if spec.assumed else spec.dtype, batch_dim=None)
        )
    node._name, node._named, node._token = entry.name, entry.named, entry.token or node._token
    return node


class _Opened:
    """A graph declared anew, with the nested graphs that hold `paths` written out, and new inputs at `starts`."""

    def __init__(
        self, graph: GraphCore, paths: Collection[str], starts: Collection[str] = (), make: Visit = _declared_anew
    ) -> None:
        self.nodes: dict[str, Any] = {}
        self._paths, self._starts, self._make = paths, starts, make
        self.inputs, self.outputs = self._open(graph, "", {}, None)

    def _open(self, graph: GraphCore, prefix: str, given: dict[str, Any], pin: str | None) -> tuple[list[Any], Any]:
        def visit(own: Entry, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            marks = dataclasses.replace(own.marks, device=own.marks.device or pin)
            entry = dataclasses.replace(own, name=prefix + own.name, marks=marks)
            if own.name in given:
                value = given[own.name]
            elif isinstance(target, GraphCore) and any(path.startswith(f"{entry.name}.") for path in self._paths):
                values = bind_inputs(inputs := target._inputs(), args, kwargs)
                bound = {each.name: value for each, value in zip(inputs, values, strict=True)}
                value = self._open(target, f"{entry.name}.", bound, marks.device)[1]
            else:
                value = self._make(entry, target, args, kwargs)
            if entry.name in self._starts and (prefix or not isinstance(target, Declared)):
                value = _input_like(value, entry)
            self.nodes[entry.name] = value
            return value

        return redeclare(graph, graph._structure, visit)


def cut(graph: GraphCore, inputs: Any, outputs: Any) -> tuple[list[Node], Any, list[Node]]:
    """The inputs and outputs of a sub-graph, and the checks on its values."""
    starts = [_path(graph, node) for node in leaves(inputs)] if inputs is not None else []
    ends = None if outputs is None else map_leaves(lambda node: _path(graph, node), outputs)
    paths = starts + leaves(ends, str)
    for path in paths:
        if closed := [owner for owner, _ in _route(graph, path) if not isinstance(owner, GraphCore)]:
            raise GraphError(f"{path!r} is inside a {type(closed[0]).__name__}. A cut can open only nested graphs.")
    for owner in [graph, *(owner for path in paths for owner, _ in _route(graph, path))]:
        _require_bare(owner)
    opened = _Opened(graph, paths, starts)
    results = opened.outputs if ends is None else map_leaves(opened.nodes.__getitem__, ends)
    needed = set(map(id, ancestors(results)))

    def is_inside(check: Node) -> bool:
        before = ancestors(check)
        return all(id(each) in needed for each in before if isinstance(each._target, Declared | nn.Module))

    checks = list(filter(is_inside, leaves([opened.nodes[name] for name in graph._unread()], Node)))
    if inputs is not None:
        return [opened.nodes[path] for path in starts], results, checks
    return [node for node in opened.inputs if id(node) in needed], results, checks


def _checked(module: Any) -> Any:
    if not callable(module) or isinstance(module, type | Node):
        raise GraphError(f"expected a module or a function, received {module!r}.")
    return module


@dataclass(frozen=True)
class Replace:
    module: Any

    def node(self, entry: Entry, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(target, Declared):
            raise GraphError(f"node {entry.name!r} is an input, and cannot be replaced. Insert a node after it.")
        if isinstance(target, Method) and isinstance(args[0], nn.Module):
            args = args[1:]
        kwargs = {key: value for key, value in kwargs.items() if not modes.is_mode(value)}
        made = apply(_checked(self.module), *args, **kwargs)
        node = as_node(dataclasses.replace(entry, site=made._site), made._target, made._args, made._kwargs, strict=True)
        node._captured = made._captured
        return node

    def layers(self, layers: dict[str, Any], name: str) -> dict[str, Any]:
        return layers | {name: self.module}


@dataclass(frozen=True)
class Insert:
    module: Any
    name: str | None

    def node(self, entry: Entry, *call: Any) -> Any:
        return apply(_checked(self.module), as_node(entry, *call, strict=True)).annotate(self.name)

    def layers(self, layers: dict[str, Any], name: str) -> dict[str, Any]:
        if (new := self.name or f"after_{name}") in layers:
            raise GraphError(f"there is a layer named {new!r} already.")
        return {k: v for key, layer in layers.items() for k, v in [(key, layer), *[(new, self.module)] * (key == name)]}


@dataclass(frozen=True)
class Remove:
    def node(self, entry: Entry, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = [value for value in (*args, *kwargs.values()) if leaves(value, Node)]
        if len(operands) != 1:
            raise GraphError(
                f"node {entry.name!r} has {len(operands)} operands, so nothing can take its place. Use replace."
            )
        return operands[0]

    def layers(self, layers: dict[str, Any], name: str) -> dict[str, Any]:
        return {key: layer for key, layer in layers.items() if key != name}


Change = Replace | Insert | Remove


def _changed_container(container: nn.Module, name: str, change: Change) -> nn.Module:
    if not isinstance(change, Replace) and not isinstance(container, nn.Sequential):
        raise GraphError(f"a part of a {type(container).__name__} can only be replaced.")
    layers = change.layers(dict(internals.children_of(container)), name)
    if not all(layer is None or isinstance(layer, nn.Module) for layer in layers.values()):
        raise GraphError(f"a {type(container).__name__} can hold only modules.")
    changed = copy.copy(container)
    vars(changed).update(
        {key: copy.copy(value) for key, value in vars(changed).items() if isinstance(value, dict | set)}
    )
    vars(changed)[internals.CHILDREN] = layers
    return changed


def _changed_graph(graph: Any, name: str, change: Change) -> Any:
    _require_bare(graph)
    nodes: dict[str, Any] = {}

    def visit(entry: Entry, *call: Any) -> Any:
        nodes[entry.name] = change.node(entry, *call) if entry.name == name else as_node(entry, *call, strict=True)
        return nodes[entry.name]

    inputs, outputs = redeclare(graph, graph._structure, visit, edited=True)
    starts = [ancestors(each)[0] for each in inputs]  # A node may now follow an input.
    return graph._like(starts, outputs, [nodes[unread] for unread in graph._unread()])


def edit(graph: AnyGraph, node: Any, change: Change) -> AnyGraph:
    """Make the change where the node is, and then replace each module on the way to it by its changed copy."""
    result: Any = None
    for owner, name in reversed(_route(graph, node)):
        if isinstance(owner, GraphCore):
            result = _changed_graph(owner, name, change)
        else:
            result = _changed_container(owner, name, change)
        change = Replace(result)
    return result
