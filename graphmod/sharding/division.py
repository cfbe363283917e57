"""Dividing the work of some steps within a group, whose workers all have the same rows.

    flow = Dataflow(members, ...)                   the steps as operators: dataflow.py
    division = divide(flow, "tensor", degree=2)     a strategy for each: parallelism.py, with the rules of labels.py
    division.steps[ref]                             what each worker does for one step, with its collectives

A value that goes from step to step has one placement. The step that makes it converts it to that, so three layers that
read it share one all-gather. `calls/grouped.py` writes the code for a `LocalStep`, and `costs/lanes.py` traces it.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from graphmod.ir.structure import Ref
from graphmod.sharding.conversions import conversions
from graphmod.sharding.dataflow import Body, Dataflow, Value
from graphmod.sharding.parallelism import Chooser, Stored
from graphmod.sharding.placements import PARTIAL, REPLICATE, Placement, Shard
from graphmod.sharding.strategies import Strategy
from graphmod.tables import leaves
from graphmod.tracing.trace import Slot


class GroupCollective(NamedTuple):
    """`kind` is "all_gather", "all_reduce", "reduce_scatter" or "all_to_all". `bytes` are of the whole tensor."""

    kind: str
    bytes: int
    differentiable: bool  # Then backward has the dual collective.


@dataclass(frozen=True)
class LocalStep:
    """One step on each worker of a group. Those of steps that are alike, and are divided alike, are equal."""

    body: Body
    given: tuple[Placement, ...]  # Of the body's inputs, and then of its weights.
    strategies: tuple[Strategy, ...]  # One for each of its operators.
    delivered: tuple[Placement, ...]  # Of the tensors in its result.
    own_backward: bool

    @property
    def is_plain(self) -> bool:
        """Whether every worker can simply call the step."""
        placements = {*self.given, *self.delivered, *(each for own in self.strategies for each in own.placements)}
        return placements <= {REPLICATE} and not self.own_backward

    @property
    def layout(self) -> str:
        return ", ".join(dict.fromkeys(repr(each).removesuffix("()") for each in self.delivered))

    def collectives(self) -> list[GroupCollective]:
        """Those of its forward pass, in order."""
        return list(self._collectives())

    def _collectives(self) -> Iterator[GroupCollective]:
        body = self.body
        made = dict(zip([*body.inputs, *body.weights], self.given, strict=True))
        done: set[tuple[Slot, Placement]] = set()

        def converted(slot: Slot, wanted: Placement) -> Iterator[GroupCollective]:
            held = REPLICATE if (slot, REPLICATE) in done else made[slot]
            for each in () if (slot, wanted) in done else conversions(held, wanted):
                if each.communicates:
                    yield GroupCollective(each.function.__name__, _bytes(slot), slot.requires_grad)
            done.add((slot, wanted))

        for op, strategy in zip(body.ops, self.strategies, strict=True):
            count = len(op.operands)
            for slot, wanted in zip(op.operands, strategy.placements, strict=False):
                yield from converted(slot, wanted)
            made.update(zip(op.results, strategy.placements[count:], strict=True))
            if strategy.communicates:  # A few numbers for each row of its input.
                source, shard = op.operands[0], strategy.placements[0]
                assert isinstance(shard, Shard)
                size = 2 * len(shard.sizes) * _bytes(source) // source.shape[shard.dim] if shard.dim else 4
                yield GroupCollective("all_gather", size, source.requires_grad)
        for slot, wanted in zip(leaves(body.outputs, Slot), self.delivered, strict=True):
            yield from converted(slot, wanted)


def _bytes(slot: Slot) -> int:
    return math.prod(slot.shape) * slot.dtype.itemsize


@dataclass
class Division:
    """`slices` are for the parameters, by their ids, of which each worker needs only a piece."""

    steps: dict[Ref, LocalStep]
    slices: dict[int, Shard]


def _delivered(value: Value) -> Placement:
    """A replicated value is one that every reader can use with no collective."""
    if value.producer is None or value.exported:
        return REPLICATE
    node, position = value.producer
    made = node.placements[position]
    wanted = list(dict.fromkeys(each.placements[at] for each, at in value.readers if each.member is not node.member))
    if made == REPLICATE or not all(isinstance(each, Shard) for each in wanted):
        return REPLICATE
    if made == PARTIAL:
        return wanted[0] if len(wanted) == 1 else REPLICATE
    return wanted[0] if len(wanted) == 1 else made


def divide(
    flow: Dataflow, parallelism: str, degree: int, exported: Collection[Ref] = (), stored: Stored | None = None
) -> Division:
    """The values that are `exported` end up replicated.

    `stored` gives the slices in which a weight is held. Without it, weights are held as `Division.slices` says.
    """
    for node in flow.nodes:
        node.strategy = None
    for ref in flow.made.keys() & exported:
        for value in flow.made[ref]:
            value.exported = True
    chooser, slices = Chooser(flow, degree, stored), {}
    if parallelism == "sequence":
        chooser.sequence()
    else:
        slices = chooser.tensor()
        if parallelism == "tensor+sequence":
            chooser.tokens()
    chooser.experts()
    return Division(local_steps(flow, stored or (lambda weight: slices.get(id(weight)))), slices)


def local_steps(flow: Dataflow, stored: Stored) -> dict[Ref, LocalStep]:
    """From the strategies that its nodes have."""

    def held(value: Value) -> Placement:
        return _delivered(value) if value.weight is None else stored(value.weight) or REPLICATE

    steps = {}
    for step, (body, values, nodes) in flow.parts.items():
        strategies = [node.in_effect for node in nodes]
        given = [held(values[slot]) for slot in (*body.inputs, *body.weights)]
        results = list(map(held, flow.made[step.ref]))
        own = body.is_call and nodes[0].member.own_backward
        steps[step.ref] = LocalStep(body, tuple(given), tuple(strategies), tuple(results), own)
    return steps
