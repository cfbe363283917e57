"""From a tree of opened parts to a graph's flat structure: a node for each module call, and few for the rest."""

import dataclasses
import functools
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from graphmod import tables
from graphmod.graph.node import Node
from graphmod.graph.sites import users_own
from graphmod.importing import glue
from graphmod.importing.blocks import Block, Branch, Operation
from graphmod.importing.checkpoints import recomputing
from graphmod.importing.effects import Effects
from graphmod.importing.expressions import Argument, Expression, Inner, Result, Span, choose, picks_of, walk
from graphmod.importing.imported import ROOT
from graphmod.importing.methods import call_method
from graphmod.importing.parts import Part
from graphmod.importing.source import Source, has_followed_hook
from graphmod.importing.symbols import spelled_out
from graphmod.importing.tracing import Call, is_variable
from graphmod.ir import standard
from graphmod.ir.labels import default_name
from graphmod.ir.lowering import unchanged
from graphmod.ir.structure import Declared, Entry, Held, Ref, Structure
from graphmod.tables import leaves, map_type
from graphmod.tracing.declarations import signature_of_target

_LAST = 1 << 60
_PICKS = (tables.entry, operator.getitem, getattr)
_WEIGHTY = ("attention", "entropy", "loss", "matmul", "einsum", "softmax", "cat")


class _Inliner:
    """Writes the bodies of open parts into each other. A closed part's call has a `Held` module as its target."""

    def __init__(self, source: Source, closed: Collection[Part]) -> None:
        self._source, self._closed = source, closed
        self.roots: list[Expression] = []  # Calls and effects, which are made whether or not anything reads them.
        self.calls: set[Expression] = set()
        self.opaque: set[Expression] = set()
        self._sources: dict[Any, Expression] = {}
        self._made: dict[Part, tuple[Any, ...]] = {}  # Each call's arguments, keywords and result.

    def call(self, part: Part, call: Call, given: Any, time: tuple[int, ...], span: Any = None) -> Any:
        self._made[part] = (*given, result := self._call(part, call, given, time, span))
        return result

    def _captured(self, part: Part, old: Expression) -> Any:
        holder = part.find(old.target)
        assert holder is not None
        value: Any = self._made[holder]
        for pick, *key in old.target.picks:
            if isinstance(value, Expression):
                value = dataclasses.replace(value, target=pick, args=(value, *key), kwargs={}, draws=False, tensor=True)
            else:
                value = pick(value, *key)
        return value

    def _call(self, part: Part, call: Call, given: Any, time: tuple[int, ...], span: Any) -> Any:
        scope = self._source.keys[id(part.module)]
        if part.body is None or part in self._closed:
            result = Expression(Held(scope or ROOT), given[0], given[1], True, False, time, call.site, scope, span)
            if part.reason:
                self.opaque.add(result)
            self.roots.append(result)
            self.calls.add(result)
            return result
        pairs = zip(leaves(spelled_out(call.given)), leaves(spelled_out(given)), strict=True)
        arguments = [new for old, new in pairs if isinstance(old, Expression) or is_variable(old)]
        results: list[Any] = []
        done: dict[Expression, Any] = {}

        def within(inner: Span | None) -> Any:
            return span or (inner and (scope, (time, inner.number)))

        def translate(value: Any) -> Any:
            for old in walk(leaves(value, Expression), lambda each: [] if each in done else each.operands):
                if old not in done:
                    done[old] = translated(old)
            return map_type(Expression, done.__getitem__, value)

        def translated(old: Expression) -> Any:
            if isinstance(old.target, Argument | Result):
                return (arguments if isinstance(old.target, Argument) else results)[old.target.index]
            if isinstance(old.target, Inner):
                return self._captured(part, old)
            old = dataclasses.replace(old, site=users_own(old.site, call.site), scope=scope, span=within(old.span))
            if isinstance(old.target, Held | nn.Module):
                return self._sources.setdefault(old.target, dataclasses.replace(old, time=time + old.time))
            args, kwargs = map_type(Expression, done.__getitem__, (old.args, old.kwargs))
            if old.target in _PICKS and tables.children(args[0]) is not None:
                return old.target(*args)
            if old.target is glue.expect and not isinstance(args[0], Expression):  # An open part's result is known.
                return None
            if old.target is choose and args[1] is args[2] is None:
                return None
            if old.target is choose and not isinstance(args[0], Expression):  # The caller has given a constant.
                return choose(*args)
            # What sets an attribute runs whole. Coming first, it does not lie between nodes that are split.
            when = (-1, *time) if isinstance(old.target, functools.partial) and old.target.func is setattr else time
            return dataclasses.replace(old, args=args, kwargs=kwargs, time=when + old.time)

        for number, (inner, made) in enumerate(zip(part.parts, part.body.calls, strict=True)):
            called = dataclasses.replace(made, site=users_own(made.site, call.site))
            results.append(self.call(inner, called, translate(made.given), (*time, number, _LAST), within(made.span)))
        self.roots += leaves(translate(part.body.effects), Expression)
        output = translate(part.body.output)
        if has_followed_hook(part.module):  # A layer, which is still to be a node of its own.
            self.roots += leaves(output, Expression)
        return output


def _choose_nodes(inputs: Sequence[Expression], roots: list[Expression], calls: set[Expression]) -> list[Expression]:
    """The expressions that become nodes, in an order in which they can run.

    One is a node if several nodes take it, or a module or a function with dimension labels does.
    Sizes and the like are found anew by each node that needs
    them, since a size means something else on a shard. So is what only one side of a branch computes.
    """
    order, sure = walk(roots), set(walk(roots, lambda each: each.needs))
    labelled = {each for each in sure if signature_of_target(each.target)}
    taken = [operand for call in calls | labelled for operand in call.operands if not _is_stored(operand, calls)]
    nodes = {*roots, *labelled, *taken}
    readers: defaultdict[Expression, set[Expression]] = defaultdict(set)
    drawing: set[Expression] = set()  # Those that draw, or hold a side that does.
    for each in order:
        if each.draws or any(operand in drawing and operand not in sure for operand in each.operands):
            drawing.add(each)
    unpacked = Counter(each.args[0] for each in sure if each.target is tables.entry and each.tensor)
    for each in reversed(order):
        picked = each.target in _PICKS and each.tensor and (each.args[0] in calls or unpacked[each.args[0]] > 1)
        shared = each.tensor and (len(readers[each]) > 1 or each in drawing or picked)
        if isinstance(each.target, nn.Module) or (shared and each in sure and not _is_stored(each, calls)):
            nodes.add(each)
        for operand in each.operands:
            readers[operand] |= {each} if each in nodes else readers[each]
    timed = sorted([each for each in order if each in nodes], key=lambda each: each.time)
    return [each for each in walk([*inputs, *timed]) if each in nodes or each in inputs]


def _is_stored(expression: Expression, calls: set[Expression]) -> bool:
    return isinstance(expression.target, Held) and expression not in calls


class _GlueWriter:
    """Writes the operations between some operands and one value. Each side of a branch gets its own block."""

    def __init__(self, operands: list[Expression]) -> None:
        self._places = itertools.count(len(operands))
        self.known = {operand: Ref(place) for place, operand in enumerate(operands)}

    def block(self, value: Any, outer: dict[Expression, Ref]) -> Block:
        known, lines = dict(outer), list[Operation | Branch]()
        needed = walk(leaves(value, Expression), lambda each: [] if each in outer else each.needs)
        drawn = sorted([each for each in needed if each.draws], key=lambda each: each.time)
        for each in walk([*drawn, *needed], lambda each: [] if each in outer else each.needs):
            if each in known:
                continue
            place = next(self._places)
            if each.target is choose:
                test, *sides = each.args
                lines.append(Branch(place, known[test], *[self.block(side, known) for side in sides]))
            else:
                args, kwargs = map_type(Expression, known.__getitem__, (each.args, each.kwargs))
                lines.append(Operation(place, each.target, args, kwargs))
            known[each] = Ref(place)
        return Block(tuple(lines), map_type(Expression, known.__getitem__, value))


def _plain_call(node: Expression) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A graph itself gives a copy to what works in place, and only where it must."""
    if node.target is glue.on_copy:
        target, *args = node.args
        in_place = standard.is_standard_function(target) and standard.writes_first_operand(target, (), node.kwargs)
        if in_place and target is not operator.setitem:
            return target, tuple(args), node.kwargs
    return node.target, node.args, node.kwargs


def _operation(expression: Expression) -> str:
    if getattr(expression.target, "func", None) is call_method:
        return expression.target.args[1].lstrip("_")
    return default_name(expression.args[0] if expression.target is glue.on_copy else expression.target)


def _label(node: Expression, inside: list[Expression]) -> str:
    """Glue goes by its weightiest operation, or else by its last."""
    if not node.tensor and any(each.target in (glue.reject, glue.unforeseen, glue.expect) for each in inside):
        return "check"
    names = [_operation(each) for each in reversed(inside)]
    names = [name for name in names if name != "choose"] or names
    heavy = [name for word in _WEIGHTY for name in names if word in name]
    return (heavy or names)[0]


def _call_of(node: Expression, ends: Collection[Expression], calls: set[Expression]) -> tuple[str, Any, Any, Any]:
    """A node's name, target, arguments and keywords."""
    if node in calls or isinstance(node.target, Declared):
        return node.scope, node.target, node.args, node.kwargs
    if isinstance(node.target, Held):
        return node.target.key, unchanged, (node.target,), {}

    def is_operand(each: Expression) -> bool:
        return each is not node and (each in ends or isinstance(each.target, Held))

    reached = walk([node], lambda each: [] if is_operand(each) else each.operands)
    operands, inside = list(filter(is_operand, reached)), [each for each in reached if not is_operand(each)]
    name = f"{node.scope}.{(label := _label(node, inside))}".lstrip(".")
    writer = _GlueWriter(operands)
    effects = Effects(block := writer.block(node, writer.known))
    if len(inside) == 1 and node.target is not choose:
        call = _plain_call(node)
        if standard.is_standard_function(call[0]) or not effects.standard:  # Only glue can vouch for a helper.
            return name, *call
    read = set(
        walk([node], lambda each: [] if is_operand(each) or glue.measures(each.target, each.args) else each.operands)
    )
    measured = tuple(place for place, operand in enumerate(operands) if operand not in read)
    operations = dict.fromkeys(_operation(each) for each in inside if each.tensor and each.target is not choose)
    target = glue.Glue(
        label, block, measured, tuple(operations), standard=effects.standard, pure=effects.pure, static=effects.static
    )
    return name, target, tuple(operands), {}


def assemble(
    source: Source, root: Part, names: Sequence[str], example: Call, closed: Collection[Part] = ()
) -> Structure:
    """The structure, with the parts in `closed` left so too. `names` are for the example's values, in order."""
    args, kwargs = example.sample
    values = [*args, *kwargs.values()][: len(names)]
    inputs = [Expression(Declared(), tensor=True, scope=name) for name in names]
    if _leads_with_batch(source.root, values[0]):
        inputs[0].target = Declared(batch_dim=0)
    inliner = _Inliner(source, closed)
    opened = root.body is not None and root not in closed
    given: list[Any] = list(inputs)
    if opened:
        given = [_unpacked(value, node) for value, node in zip(values, inputs, strict=True)]
        ranks = any(part.reads_ranks for part in root.walk())
        for name, value, node in zip(names, values, inputs, strict=True):
            if ranks or len(values) > 1 or not isinstance(value, torch.Tensor):
                check = (node, glue.sketch(value, ranks), ranks, f"input {name!r}")
                inliner.roots.append(Expression(glue.expect, check, scope=name))
    call = (tuple(given[: len(args)]), kwargs | dict(zip(kwargs, given[len(args) :], strict=False)))
    output = inliner.call(root, dataclasses.replace(example, given=call), call, (0,))
    ends = leaves(output, Expression)
    nodes = _choose_nodes(inputs, [*inliner.roots, *ends], inliner.calls)
    refs = {node: Ref(index) for index, node in enumerate(nodes)}
    calls = [_call_of(node, refs, inliner.calls) for node in nodes]
    order = sorted(range(len(nodes)), key=lambda index: not (nodes[index] in inputs or nodes[index] in inliner.calls))
    unique = functools.partial(_unique, set(), Counter())
    titles = {index: unique(calls[index][0] or default_name(source.root)) for index in order}
    entries = []
    for index, (node, (_, target, *arguments)) in enumerate(zip(nodes, calls, strict=True)):
        args, kwargs = map_type(Expression, lambda each: refs.get(each, each.target), arguments)
        token = Node(None, (), {}, None, 0)._token
        entries.append(Entry(titles[index], target, args, kwargs, node.site, named=node in inputs, token=token))
    structure = Structure(tuple(entries), tuple(range(len(inputs))), map_type(Expression, refs.__getitem__, output))
    # A module that could not be opened may have to run whole, and must not take the rest of its checkpoint along.
    spans = [node.span and ((node.scope, node) if node in inliner.opaque else node.span) for node in nodes]
    return recomputing(structure, spans, unique) if any(spans) else structure


def _leads_with_batch(model: nn.Module, first: Any) -> bool:
    """Whether to say that the batch is along axis 0 of the first input. If that is wrong, it costs only speed."""
    time_major = any(getattr(module, "batch_first", True) is False for module in model.modules())
    return isinstance(first, torch.Tensor) and first.dim() > 1 and not time_major


def _unpacked(value: Any, node: Expression) -> Any:
    """An input in the nesting of its example, with the constants that the example had."""
    if (items := tables.children(value)) is None:
        return node if is_variable(value) else value
    parts = [
        _unpacked(item, Expression(pick, (node, *key), tensor=bool(leaves(item, torch.Tensor)), scope=node.scope))
        for item, (pick, *key) in zip(items, picks_of(value), strict=True)
    ]
    return tables.rebuild(value, parts)


def _unique(taken: set[str], counts: Counter[str], base: str) -> str:
    name = base
    while name in taken:
        counts[base] += 1
        name = f"{base}_{counts[base]}"
    taken.add(name)
    return name
