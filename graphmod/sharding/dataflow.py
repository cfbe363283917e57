"""The steps that a group runs, as one graph of operators and tensors."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod.ir.standard import is_intercepted, is_plain
from graphmod.ir.steps import Kind, Step, Stored
from graphmod.ir.structure import Composite, Ref
from graphmod.sharding.decision import held_tensors, keeps_tokens_apart
from graphmod.sharding.labels import rule_of
from graphmod.sharding.placements import REPLICATE, Placement, Shard
from graphmod.sharding.strategies import Labelled, Rule, Strategy
from graphmod.tables import Leaf, leaves, map_leaves, map_type, outline, refill
from graphmod.tracing.audit import audit
from graphmod.tracing.declarations import are_in_order, signature_of_target
from graphmod.tracing.entry_check import EntryCheck
from graphmod.tracing.experts import ExpertList, number_of_experts
from graphmod.tracing.operators import Modes, Operators, trace_operators, writes
from graphmod.tracing.specs import Count, TensorSpec, signature
from graphmod.tracing.trace import Op, Slot

CALL = "<the step itself>"


class Member(NamedTuple):
    """A step as a group sees it. Its specs have the group's rows, and no `Count`."""

    step: Step
    operands: dict[Ref, Any]
    outputs: Any
    closed: bool = False  # It must be called as it is.
    own_backward: bool = False  # That need not be linear.
    proved: tuple[str, ...] | None = None  # The calls for which its rows were proved apart, if it may make others.


@dataclass(eq=False)
class Body:
    """A step's operators, or one that is the `CALL` of it. Steps that are alike can share one."""

    inputs: list[Slot]
    weights: dict[Slot, int]  # With their places among the step's `held_tensors`.
    ops: list[Op]
    rules: list[Rule | None]
    outputs: Any
    modes: dict[Op, Modes] = field(default_factory=dict)
    measured: set[Slot] = field(default_factory=set)  # The inputs of a `CALL` whose numbers it is not seen to read.
    followed: dict[tuple[Op, int, Shard], Strategy | None] = field(default_factory=dict)

    @property
    def is_call(self) -> bool:
        return bool(self.ops) and self.ops[0].name == CALL


@dataclass(eq=False)
class Value(Leaf):
    """A tensor. It is `static` if no input has a part in it, and `heavy` if a weight has: then it is worth sharding."""

    slot: Slot
    heavy: bool
    static: bool
    weight: torch.Tensor | None = None
    producer: "tuple[Node, int] | None" = None
    readers: "list[tuple[Node, int]]" = field(default_factory=list)
    exported: bool = False  # What is no part of this graph reads it.


@dataclass(eq=False)
class Node:
    """An operator. `values` are its operands and then its results."""

    op: Op
    rule: Rule | None
    values: list[Value]
    member: Member
    body: Body
    strategy: Strategy | None = None

    @property
    def operands(self) -> list[Value]:
        return self.values[: len(self.values) - len(self.op.results)]

    @property
    def results(self) -> list[Value]:
        return self.values[len(self.values) - len(self.op.results) :]

    @property
    def in_effect(self) -> Strategy:
        """A tap has a strategy, so that it changes no choice around it. But whoever looks at it sees all of it."""
        if self.strategy is None or self.member.step.kind is Kind.TAP:
            return _replicated(len(self.values))
        return self.strategy

    @property
    def placements(self) -> Sequence[Placement]:
        return self.in_effect.placements

    def follow(self, position: int, shard: Shard, degree: int) -> Strategy | None:
        """Every worker must get a piece, and a tensor that is given twice has one placement."""
        if (key := (self.op, position, shard)) not in self.body.followed:
            self.body.followed[key] = self.rule.follow(position, shard) if self.rule else None
        if (strategy := self.body.followed[key]) is None:
            return None
        shards = [each for each in strategy.placements if isinstance(each, Shard)]
        if any(len(each.sizes) != degree or 0 in each.sizes for each in shards):
            return None
        pairs = set(zip(self.values, strategy.placements, strict=True))
        return strategy if len(pairs) == len(set(self.values)) else None


@functools.cache
def _replicated(count: int) -> Strategy:
    return Strategy((REPLICATE,) * count)


def at_rows(specs: Any, rows: int, count_at: Callable[[Count, int], Any] = Count.at) -> Any:
    """As a group that has so many rows sees them."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            return dataclasses.replace(leaf, shape=leaf.shape_at(rows), partition=None, axis=None)
        return count_at(leaf, rows) if isinstance(leaf, Count) else leaf

    return map_leaves(own, specs)


def _slot(spec: TensorSpec | torch.Tensor) -> Slot:
    order = spec.order if isinstance(spec, TensorSpec) else None
    return Slot(-1, tuple(spec.shape), spec.dtype, order, spec.requires_grad, 0)


def _labelled(op: Op, step: Step, inputs: list[Slot], held: list[torch.Tensor]) -> Rule | None:
    """The rule that the user has given. A hook would see the pieces."""
    target = step.target
    if (line := signature_of_target(target)) is None or any(map(is_intercepted, step.modules)):
        return None
    if len(inputs) != len(leaves((step.args, step.kwargs), Ref)) or len(step.modules) > isinstance(target, nn.Module):
        return None
    keywords = [word for word, value in step.kwargs.items() if leaves(value, Ref)]
    if not are_in_order(getattr(target, "forward", target), keywords):
        return None
    terms = {id(target.get_parameter(name)): term for name, term in line.weights}  # type: ignore[attr-defined]
    try:
        labels = line.spell(line.operands, [slot.shape for slot in inputs])
        for tensor in held:
            labels += line.spell([terms[id(tensor)]], [tensor.shape]) if id(tensor) in terms else [[None] * tensor.ndim]
        labels += line.spell(line.results, [slot.shape for slot in op.results])
    except ValueError:  # As when an optional tensor is left out.
        return None
    # What lacks a summed label, such as a bias, would be in every term.
    summed = [label for label in line.summed if all(label in own for own in labels[: len(op.operands)])]
    return Labelled(op, labels, summed)


def _by_tokens(op: Op, step: Step, operands: dict[Ref, Any]) -> Rule | None:
    """The rule of `Experts`, whose tokens have all the dimensions of its indices but the last."""
    if step.args != step.operands or not number_of_experts(step) or not keeps_tokens_apart(step, operands):
        return None
    tokens = range(op.operands[1].ndim - 1)
    cut = {*op.operands[:3], *op.results}
    slots = [*op.operands, *op.results]
    return Labelled(
        op, [[dim if slot in cut and dim in tokens else None for dim in range(slot.ndim)] for slot in slots]
    )


def _as_one_call(member: Member, operands: dict[Ref, Any], traced: Any) -> Body:
    """Under autocast, only a trace has the dtypes of its results."""
    step, held = member.step, held_tensors(member.step.modules)
    inputs, outputs = list(map(_slot, leaves(operands, TensorSpec))), map_type(TensorSpec, _slot, member.outputs)
    results, found = leaves(outputs, Slot), leaves(traced, Slot)
    for slot, other in zip(results, found, strict=True) if len(found) == len(results) else ():
        slot.dtype = other.dtype
    distinct = list({id(tensor): tensor for tensor in held}.values())
    weights = {_slot(tensor): list(map(id, held)).index(id(tensor)) for tensor in distinct}
    op = Op(None, CALL, (*inputs, *weights), {}, None, results, True, set(), False)
    if step.kind is Kind.TAP and len(inputs) == 1:
        return Body(inputs, weights, [op], [Labelled(op, [list(range(inputs[0].ndim))] * 2)], outputs)
    if isinstance(step.target, ExpertList):
        return Body(inputs, weights, [op], [_by_tokens(op, step, operands)], outputs)
    return Body(inputs, weights, [op], [_labelled(op, step, inputs, distinct)], outputs)


def _is_trusted(member: Member, found: Operators, weights: Sequence[bool]) -> bool:
    """Whether its operators may take its place. No guard then sees it, so they must be those that were proved."""
    step, trace = member.step, found.trace
    if not found.repeatable or member.closed or member.own_backward or member.proved not in (None, found.names):
        return False
    returned, expected = leaves(trace.outputs, Slot), leaves(member.outputs, TensorSpec)
    stored = set(itertools.compress(trace.inputs, weights))
    if [each.shape for each in returned] != [each.shape for each in expected]:
        return False
    if any(slot.real is not None or slot in stored for slot in returned):
        return False
    pure = isinstance(step.target, Composite) and step.target.pure and is_plain((step.args, step.kwargs))
    return pure or step.is_standard() or not audit(step, EntryCheck())


def _body(
    member: Member, operands: dict[Ref, Any], weights: Sequence[bool], device: torch.device, modes: Modes
) -> Body:
    """`weights` says which tensors among the operands are a graph's own."""
    step = member.step
    if step.kind is not Kind.CALL:
        return _as_one_call(member, operands, list(map(_slot, leaves(operands, TensorSpec))))
    places = {id(tensor): place for place, tensor in enumerate(held_tensors(step.modules))}
    if (found := trace_operators(step, operands, set(places), device, modes)) is None:
        return _as_one_call(member, operands, None)
    trace = found.trace
    if not _is_trusted(member, found, weights):
        body = _as_one_call(member, operands, trace.outputs)
        read = {slot for op in trace.ops for slot in op.operands}.union(leaves(trace.outputs, Slot))
        body.measured = {own for own, slot in zip(body.inputs, trace.inputs, strict=True) if slot not in read}
        return body
    held = {slot: places[id(slot.real)] for slot in trace.slots if slot.real is not None}
    return Body(trace.inputs, held, trace.ops, list(map(rule_of, trace.ops)), trace.outputs, found.modes)


def _content(body: Body) -> Hashable:
    """Equal for bodies that make the same calls. The repeats of a block then share their strategies and their code."""

    def key(leaf: Any) -> Any:
        if isinstance(leaf, Slot):
            return leaf.index, leaf.shape, leaf.dtype, leaf.requires_grad, body.weights.get(leaf)
        return type(leaf), repr(leaf)

    made = [
        (op.function, writes(op), body.modes.get(op), outline((op.args, op.kwargs, op.results), key)) for op in body.ops
    ]
    return outline((body.inputs, list(body.weights), body.outputs), key), *made


class Dataflow:
    """`stored` are the operands that are a graph's own tensors. `bodies` may be kept, by what `likeness` gives."""

    def __init__(
        self,
        members: Sequence[Member],
        stored: Sequence[Stored],
        device: torch.device,
        modes: Modes,
        likeness: Callable[[Step], Hashable] = lambda step: step,
        bodies: dict[Hashable, Body] | None = None,
    ) -> None:
        self.nodes: list[Node] = []
        self.made: dict[Ref, list[Value]] = {}
        self.weights: dict[int, Value] = {}
        self.parts: dict[Step, tuple[Body, dict[Slot, Value], list[Node]]] = {}
        self._stored, self._given = {each.ref: each.read() for each in stored}, dict[Hashable, Value]()
        bodies = {} if bodies is None else bodies
        for member in members:
            given = {ref: self._operand(ref, specs) for ref, specs in member.operands.items()}
            operands = {ref: _with_dtypes(member.operands[ref], values) for ref, values in given.items()}
            inputs = [value for values in given.values() for value in values]
            weights = tuple(value.weight is not None for value in inputs)
            key = (likeness(member.step), signature(list(operands.values())), weights, member[3:], modes)
            if key not in bodies:
                body = _body(member, operands, weights, device, modes)
                bodies[key] = body if body.is_call else bodies.setdefault(_content(body), body)
            self._add(member, bodies[key], inputs)

    def _operand(self, ref: Ref, specs: Any) -> list[Value]:
        """One that has other rows than it was made with is another tensor."""
        if isinstance(tensor := self._stored.get(ref), torch.Tensor) and isinstance(specs, TensorSpec):
            return [self._weight(tensor, _slot(specs))]
        wanted, made = leaves(specs, TensorSpec), self.made.get(ref)
        if made is not None and [value.slot.shape for value in made] == [spec.shape for spec in wanted]:
            return made
        for value in made or ():
            value.exported = True
        values = []
        for place, spec in enumerate(wanted):
            new = Value(_slot(spec), spec.requires_grad, False)
            if made:
                new.heavy, new.static, new.slot.dtype = made[place].heavy, made[place].static, made[place].slot.dtype
            values.append(self._given.setdefault((ref, place, spec.shape), new))
        return values

    def _weight(self, tensor: torch.Tensor, slot: Slot) -> Value:
        return self.weights.setdefault(id(tensor), Value(slot, isinstance(tensor, nn.Parameter), True, tensor))

    def _add(self, member: Member, body: Body, inputs: list[Value]) -> None:
        values, held, nodes = dict(zip(body.inputs, inputs, strict=True)), held_tensors(member.step.modules), []
        for slot, place in body.weights.items():
            values[slot] = self._weight(held[place], slot)
        for op, rule in zip(body.ops, body.rules, strict=True):
            operands = [values[slot] for slot in (rule.operands if rule else op.operands)]
            read = [values[slot] for slot in op.operands if slot not in body.measured] if body.measured else operands
            heavy, static = any(each.heavy for each in read), all(each.static for each in read)
            results = [values.setdefault(slot, Value(slot, heavy, static)) for slot in op.results]
            nodes.append(node := Node(op, rule, [*operands, *results], member, body))
            for position, value in enumerate(node.values):
                if position < len(operands):
                    value.readers.append((node, position))
                else:
                    value.producer = node, position
        self.nodes += nodes
        self.parts[member.step] = body, values, nodes
        self.made[member.step.ref] = [values[slot] for slot in leaves(body.outputs, Slot)]


def _with_dtypes(specs: Any, values: list[Value]) -> Any:
    pairs = zip(leaves(specs, TensorSpec), values, strict=True)
    return refill(specs, [dataclasses.replace(spec, dtype=value.slot.dtype) for spec, value in pairs], TensorSpec)
