"""From nodes to a flat `Structure`, and back again."""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.graph.node import Node, apply
from graphmod.graph.sites import look_around, under_construction
from graphmod.graph.taken import Reading
from graphmod.ir import formulas
from graphmod.ir.labels import default_name
from graphmod.ir.structure import Assumption, Declared, Entry, Formula, Held, Method, Ref, Structure
from graphmod.tables import leaves, map_leaves, map_type
from graphmod.tracing.shapes import Spec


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


def _check_captures(nodes: list[Node], held: Collection[Any]) -> None:
    """A weight that a function closes over must be the graph's, or that of a module which is declaring the graph."""
    if not any(node._captured for node in nodes):
        return
    modules = [each for each in (*held, *under_construction()) if isinstance(each, nn.Module)]
    owned = {*map(id, held), *[id(weight) for module in modules for weight in module.parameters()]}
    for node in nodes:
        for weight, (path, owner) in node._captured.items():
            if weight.requires_grad and id(weight) not in owned and owner not in modules:
                raise GraphError(
                    f"{node._title} closes over the parameter `{path}`, which the graph would not train, move or"
                    " save.\n  Pass it, or its module, as an argument: gm.apply(function, node, weight). If it is not"
                    " to be trained, call requires_grad_(False) on it."
                )


def _stored_formula(formula: Any, refs: dict[int, Ref]) -> Any:
    """With `Ref`s for nodes. What was taken from a node that is not in the graph is a constant."""
    if not isinstance(formula, Formula):
        return refs.get(id(formula)) if isinstance(formula, Node) else formula
    operands = tuple(_stored_formula(each, refs) for each in formula.operands)
    constant = formula.name != "mode" and not leaves(operands, (Ref, Formula))
    return formula.value if constant else dataclasses.replace(formula, operands=operands)


def _assumptions(nodes: list[Node], refs: dict[int, Ref]) -> tuple[Assumption, ...]:
    """The sizes that have escaped, and that a node of this graph may depend on. An edit must not have changed one."""
    found: dict[Assumption, None] = {}
    for reading in [each for node in nodes for each in node._readings if each.has_escaped()]:
        later = (place for place, node in enumerate(nodes) if node._order > reading.order)
        first = next((at for at in later if reading.holder is None or nodes[at]._target is reading.holder), None)
        if first is None:
            continue
        if reading.outdated:
            source = next(term for term in formulas.terms(reading.formula) if isinstance(term, Node))
            raise GraphError(
                f"the change gives {source._title} another shape, and {reading.site} took a plain value from the old"
                f" one: {reading.outdated}.\n  Declare the graph again. To let edits follow a size, give it only to"
                " nodes, through operators: `size ** 0.5` for `math.sqrt(size)`."
            )
        if isinstance(formula := _stored_formula(reading.formula, refs), Formula):
            found[Assumption(formula, reading.site, first, reading.holder is not None)] = None
    return tuple(found)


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
        if isinstance(leaf, Formula):
            return _stored_formula(leaf, refs)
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
    _check_captures(nodes, held.values())
    assumptions, given = _assumptions(nodes, refs), leaves([(each.args, each.kwargs) for each in entries], Formula)
    measured = assumptions or any(formula.name not in ("mode", "dtype") for formula in given)
    digest = formulas.digest(leaves(held, nn.Module)) if measured else None
    return Structure(tuple(entries), tuple(refs[id(node)].index for node in listed), results, assumptions, digest), held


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


def _retaken(formula: Any, values: list[Any]) -> Any:
    """A stored formula on new nodes. It is a node itself, if its value is no longer known."""
    if not isinstance(formula, Formula):
        return values[formula.index] if isinstance(formula, Ref) else formula
    name, operands = formula.name, tuple(_retaken(each, values) for each in formula.operands)
    if name == "mode":
        return formula
    plain = map_type(Formula, lambda each: each.value, operands)
    if name not in ("size", "ndim", "dtype"):
        function = getattr(operator, name)
        return apply(function, *operands) if leaves(plain, Node) else Formula(name, operands, function(*plain))
    if not isinstance(source := operands[0], Node):
        return formula.value
    spec = source._known if isinstance(source._known, Spec) else None
    if name == "dtype":
        return Formula(name, operands, spec.dtype if spec else formula.value)
    if name == "ndim":
        return Formula(name, operands, len(spec.sizes)) if spec else source.ndim
    node = Node(Method("size"), operands, {}, source._site, source._depth)._settle(strict=False)
    return Formula(name, operands, node._known) if isinstance(node._known, int) else node


def _reassume(assumption: Assumption, values: list[Any], target: Any, edited: bool) -> None:
    old, new = assumption.formula.value, _retaken(assumption.formula, values)
    reading = Reading(new, assumption.site, lost=True, holder=target if assumption.alone else None)
    if isinstance(new, Node) and edited:
        source = next(values[term.index] for term in formulas.terms(assumption.formula) if isinstance(term, Ref))
        reading.formula, reading.outdated = Formula("ndim", (source,), old), f"{old!r}, which is no longer known"
    elif not isinstance(new, Formula):
        return
    elif new.value != old:
        reading.outdated = f"{old!r}, which would now be {new.value!r}"
    reading.register()


def redeclare(graph: nn.Module, structure: Structure, visit: Visit, *, edited: bool = False) -> tuple[list[Any], Any]:
    """Go through a graph's entries. `visit(entry, target, args, kwargs)` gives what stands for each from then on.

    Returns what stands for the inputs and for the outputs. If it is being `edited`, a size may have changed even though
    it has only become unknown.
    """
    values: list[Any] = []

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Formula):
            return _retaken(leaf, values)
        return (
            values[leaf.index]
            if isinstance(leaf, Ref)
            else held_by(graph, leaf.key)
            if isinstance(leaf, Held)
            else leaf
        )

    for index, entry in enumerate(structure.entries):
        for assumption in structure.assumptions:
            if assumption.first == index:
                _reassume(assumption, values, resolve(entry.target), edited)
        values.append(visit(entry, resolve(entry.target), *map_leaves(resolve, (entry.args, entry.kwargs))))
    return [values[index] for index in structure.inputs], map_leaves(resolve, structure.outputs)
