"""A step on one worker of a group: its operators on that worker's pieces, with the collectives between them."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graphmod.errors import GraphError
from graphmod.ir.codegen import Builder, Code
from graphmod.ir.structure import Ref
from graphmod.sharding.collectives import Group
from graphmod.sharding.conversions import all_reduce, conversions
from graphmod.sharding.dataflow import CALL, Body
from graphmod.sharding.division import LocalStep
from graphmod.sharding.labels import RESHAPES
from graphmod.sharding.placements import REPLICATE, Placement
from graphmod.sharding.strategies import Strategy, TheGroup
from graphmod.sharding.transfers import move
from graphmod.tables import leaves, map_leaves, map_type
from graphmod.tracing import calls, losses
from graphmod.tracing.autocast import casting
from graphmod.tracing.operators import Modes, writes
from graphmod.tracing.trace import Op, Slot

Tensor = torch.Tensor


class Lane:
    """What a local step's code needs of the worker that runs it."""

    device: torch.device

    def random(self, apart: bool) -> contextlib.AbstractContextManager[Any]:
        """Within it, a call draws the same numbers as the rest of the group, or others if it is `apart`."""
        return contextlib.nullcontext()

    def loss(self, number: int, function: Callable[..., Any], given: dict[str, Any]) -> Tensor:
        """The step's loss of that number, which may be over the rows of other groups too."""
        return function(**given)

    def call(self, local: LocalStep, *tensors: Tensor) -> Sequence[Tensor]:
        """The step itself, on these tensors of its operands and these weights. Returns the tensors of its result."""
        raise NotImplementedError


def measured(piece: Tensor, shape: tuple[int, ...]) -> Tensor:
    """For an operator that takes only the shape, dtype or device of a tensor."""
    return piece.new_empty(()).expand(shape)


def in_modes(modes: Modes, device: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(modes[0]), casting(device.type, modes[1]):
        return function(*args, **kwargs)


def drawing(lane: Lane, apart: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with lane.random(apart):
        return function(*args, **kwargs)


def loss_of(lane: Lane, number: int, function: Callable[..., Any], given: dict[str, Any]) -> Tensor:
    return lane.loss(number, function, given)


def assigned(tensor: Tensor, index: Any, value: Any) -> Tensor:
    tensor[index] = value
    return tensor


class _Bound:
    """A `ShardedLoss` with its group, under the name of the plain loss."""

    def __init__(self, loss: Any, group: Group) -> None:
        self.__name__, self._loss, self._group = loss.__name__, loss, group

    def __call__(self, **given: Any) -> Tensor:
        return self._loss(self._group, **given)


class _GradientOf(torch.autograd.Function):
    """Has the numbers of `value`, and gives its gradient to `source`, times `scale`."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, value: list[Tensor], scale: float) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.scale = scale
        return value[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if torch.is_grad_enabled():  # A second backward would pass through here again, and count its share twice.
            raise GraphError(
                "create_graph=True cannot go through a node with a backward of its own that a group replicates.\n"
                "  Give it labels with gm.dimensions, or plan with strategy='data' or 'pipeline'."
            )
        return None if grad is None else grad * ctx.scale, None, None


def whole_gradient(result: Tensor, group: Group) -> Tensor:
    """A backward that need not be linear must see the sum of the gradients of a replicated result."""
    return _GradientOf.apply(all_reduce(result, group), [result], 1.0) if result.requires_grad else result


def share_of_gradient(operand: Tensor, group: Group) -> Tensor:
    """Every worker then has the whole gradient of an operand, and hands on its share."""
    return _GradientOf.apply(operand, [operand], 1 / group.size) if operand.requires_grad else operand


class _Writer:
    def __init__(self, local: LocalStep, place: int) -> None:
        self._local, self._place, self._builder = local, place, Builder({})
        body, builder = local.body, self._builder
        self._lane, self._group = builder.placeholder("lane"), builder.placeholder("group")
        self._nodes: dict[Slot, dict[Placement, fx.Node]] = {}  # The first is as it was made.
        for slot, placement in zip([*body.inputs, *body.weights], local.given, strict=True):
            self._nodes[slot] = {placement: builder.placeholder("weight" if slot in body.weights else "operand")}
        self._losses = itertools.count()

    def write(self) -> Code:
        local, body = self._local, self._local.body
        for op, strategy in zip(body.ops, local.strategies, strict=True):
            self._write_operator(op, strategy)
        results = zip(leaves(body.outputs, Slot), local.delivered, strict=True)
        return self._builder.finish([self._placed(slot, placement) for slot, placement in results])

    def _placed(self, slot: Slot, wanted: Placement) -> fx.Node:
        builder, known = self._builder, self._nodes[slot]
        if wanted not in known:
            held = REPLICATE if REPLICATE in known else next(iter(known))
            node = known[held]
            for function, shards in conversions(held, wanted):
                node = builder.function(
                    function, node, *[builder.attribute(each, "shard") for each in shards], self._group
                )
            known[wanted] = node
        return known[wanted]

    def _measured(self, slot: Slot) -> fx.Node:
        known = self._nodes[slot]
        return known.get(REPLICATE) or self._builder.function(measured, next(iter(known.values())), slot.shape)

    def _write_operator(self, op: Op, strategy: Strategy) -> None:
        builder, count = self._builder, len(op.operands)
        given = {slot: self._placed(slot, each) for slot, each in zip(op.operands, strategy.placements, strict=False)}
        made = strategy.placements[count:]
        if op.name == CALL:
            results = self._write_call(op, list(given.values()), made)
        else:
            if writes(op):
                given[op.args[0]] = builder.function(torch.clone, given[op.args[0]])
            node = self._write_function(op, strategy, given)
            if op.returns_table:
                results = [
                    builder.function(operator.getitem, node, place, name=op.name) for place in range(len(op.results))
                ]
            else:
                results = [node] * len(op.results)
        for slot, placement, node in zip(op.results, made, results, strict=True):
            self._nodes[slot] = {placement: node}

    def _write_call(self, op: Op, operands: list[fx.Node], made: Sequence[Placement]) -> list[fx.Node]:
        builder, replicated = self._builder, set(made) <= {REPLICATE}
        if exact := self._local.own_backward and replicated:
            operands = [builder.function(share_of_gradient, each, self._group) for each in operands]
        node = builder.graph.call_method("call", (self._lane, builder.attribute(self._local, "step"), *operands))
        results = [builder.function(operator.getitem, node, place, name="result") for place in range(len(op.results))]
        return [builder.function(whole_gradient, each, self._group) for each in results] if exact else results

    def _write_function(self, op: Op, strategy: Strategy, given: dict[Slot, fx.Node]) -> fx.Node:
        builder = self._builder
        function, args, kwargs = strategy.local(self._place) if strategy.local else _plain_call(op)
        args, kwargs = self._arguments(op, function, args, kwargs, given)
        if op.name in losses.ALL:
            loss = builder.attribute(function, op.name)
            named = kwargs if strategy.local else dict(zip(losses.parameters_of(function), args, strict=False)) | kwargs
            if strategy.local:
                loss = builder.function(_Bound, loss, self._group, name=op.name)
            function, args, kwargs = loss_of, (self._lane, next(self._losses), loss, named), {}
        if op.random:
            apart = not set(strategy.placements[len(op.operands) :]) <= {REPLICATE}
            function, args = drawing, (self._lane, apart, builder.attribute(function, op.name), *args)
        if modes := self._local.body.modes.get(op):
            given_modes, inner = builder.attribute(modes, "modes"), builder.attribute(function, op.name)
            function, args = in_modes, (given_modes, self._device(), inner, *args)
        node = builder.call(function, calls.name_of(function).rpartition(":")[2], *args, kwargs=kwargs, result=op.name)
        on_device = leaves((op.args, op.kwargs), (Slot, torch.device)) or op.returns_table
        return node if on_device else builder.function(move, node, self._device())

    def _arguments(
        self, op: Op, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], given: dict[Slot, fx.Node]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def argument(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                return given[leaf]
            if isinstance(leaf, torch.device):
                return self._device()
            return self._group if isinstance(leaf, TheGroup) else leaf

        if function is op.function and (place := op.measured_place) is not None:
            args = (*args[:place], map_type(Slot, self._measured, args[place]), *args[place + 1 :])
        return _written(self._builder, map_leaves(argument, (args, kwargs)))

    def _device(self) -> fx.Node:
        return self._builder.function(getattr, self._lane, "device", name="device")


def _written(builder: Builder, value: Any) -> Any:
    """Arguments as fx writes them. Slices may hold nodes."""
    if type(value) in (list, tuple):
        return type(value)(_written(builder, item) for item in value)
    if type(value) is dict:
        return {key: _written(builder, item) for key, item in value.items()}
    if type(value) is slice:
        return slice(*_written(builder, (value.start, value.stop, value.step)))
    return builder.argument(value)


def _plain_call(op: Op) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """A gathered tensor is laid out anew, so a view of it may have to be a copy."""
    if op.name in RESHAPES and op.operands[0].dtype == op.results[0].dtype:
        return torch.reshape, (op.operands[0], op.results[0].shape), {}
    return assigned if op.name == "setitem" else op.function, op.args, op.kwargs


def write_local(local: LocalStep, place: int) -> Code:
    """`function(lane, group, *tensors)` takes the tensors of the operands and then the weights, and returns a list."""
    return _Writer(local, place).write()


class LocalPrograms:
    """The local steps of a region, for each number of rows that a group has. Code is written as it is needed."""

    def __init__(self) -> None:
        self.steps: dict[Ref, dict[int, LocalStep]] = {}
        self._written = functools.cache(write_local)
        self._found: dict[tuple[Ref, int, int], tuple[Body, Code]] = {}

    def find(self, ref: Ref, rows: int, place: int) -> tuple[Body, Code]:
        if (key := (ref, rows, place)) not in self._found:
            local = self.steps[ref][rows]
            self._found[key] = local.body, self._written(local, place)
        return self._found[key]
