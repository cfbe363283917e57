"""Backward, one pass at a time.

Where backward follows a schedule, the autograd graph is cut at every value that leaves a pass. The pass keeps the
value's edge, and whatever reads the value collects its gradient in a box.
"""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from graphmod import internals
from graphmod.devices import CPU
from graphmod.ir.codegen import Trail
from graphmod.planner.schedule import Message
from graphmod.runtime import blame
from graphmod.runtime.communicator import Communicator, Payload
from graphmod.runtime.halves import WeightHalf
from graphmod.sharding.shards import Shards
from graphmod.sharding.transfers import ready_event, transfer
from graphmod.tables import leaves, map_type

_HISTORY_AND_HOOKS = operator.attrgetter("grad_fn", *internals.GRADIENT_HOOKS)


class GradientBox:
    __slots__ = ("grad",)

    def __init__(self) -> None:
        self.grad: torch.Tensor | None = None

    def take(self) -> torch.Tensor | None:
        grad, self.grad = self.grad, None
        return grad


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, box: GradientBox, hidden: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.box = box
        return hidden[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[None, None, None]:
        if grad is not None:
            ctx.box.grad = grad if ctx.box.grad is None else ctx.box.grad + grad
        return None, None, None


def anchor() -> torch.Tensor:
    """An argument that makes a function's results need a gradient."""
    return torch.empty(0, device=CPU, requires_grad=True)


def collecting(tensor: torch.Tensor, box: GradientBox) -> torch.Tensor:
    """The same numbers with no history. Their gradient goes into the box."""
    return _Collect.apply(anchor(), box, [tensor])


def cut(value: Any) -> tuple[Any, list[tuple[torch.Tensor, GradientBox]]]:
    """A table with the history of its tensors cut off, and each such tensor with the box for its gradient."""
    wanted = {id(each): (each, GradientBox()) for each in leaves(value, torch.Tensor) if each.requires_grad}
    if not wanted:
        return value, []
    linked = {key: collecting(*pair) for key, pair in wanted.items()}
    return map_type(torch.Tensor, lambda tensor: linked.get(id(tensor), tensor), value), list(wanted.values())


def detached(value: Any) -> Any:
    def detach(leaf: Any) -> Any:
        return Shards(detached(list(leaf.pieces)), leaf.spec) if isinstance(leaf, Shards) else leaf.detach()

    return map_type((torch.Tensor, Shards), detach, value)


@dataclass
class Record:
    """What backward needs of one forward pass. With `retain`, other passes may lead into its graph."""

    trail: Trail
    retain: bool = False
    of_forward: bool = True  # Otherwise it is of a backward pass, and so its messages carried gradients.
    sent: list[tuple[Message, list[tuple[GradientEdge, torch.device]]]] = field(default_factory=list)
    received: list[tuple[Message, list[GradientBox]]] = field(default_factory=list)
    kept: list[tuple[GradientEdge, GradientBox]] = field(default_factory=list)
    later: WeightHalf | None = None  # Backward leaves to this what it can of the weights' gradients.

    def send(self, message: Message, payload: Payload) -> Payload:
        flags = [tensor is not None and tensor.requires_grad for tensor in payload.tensors]
        wanted = list(itertools.compress(payload.tensors, flags))
        self.sent.append((message, [(get_gradient_edge(tensor), tensor.device) for tensor in wanted]))
        tensors = [tensor.detach() if flag else tensor for tensor, flag in zip(payload.tensors, flags, strict=True)]
        return Payload(payload.wrapping, tensors, flags, payload.ready)

    def receive(self, message: Message, payload: Payload) -> Payload:
        tensors, boxes = list(payload.tensors), []
        for place, differentiable in enumerate(payload.differentiable):
            if differentiable:
                boxes.append(box := GradientBox())
                tensors[place] = collecting(tensors[place], box)
        self.received.append((message, boxes))
        return payload._replace(tensors=tensors)

    def keep(self, value: Any) -> Any:
        """A result for later regions."""
        value, pairs = cut(value)
        self.kept += [(get_gradient_edge(tensor), box) for tensor, box in pairs]
        return value

    def seed(self, tensor: torch.Tensor, grad: torch.Tensor) -> None:
        self.kept.append((get_gradient_edge(tensor), box := GradientBox()))
        box.grad = grad

    def backward(self, communicator: Communicator, *, retain: bool, second: "Record | None" = None) -> None:
        """Receive the gradients of what was sent, run autograd, and send the gradients of what was received.

        With a `second` record, which this fills, it can itself be differentiated.
        """
        roots: list[GradientEdge] = []
        grads: list[torch.Tensor] = []
        for message, edges in self.sent:
            payload = communicator.receive(message, gradient=self.of_forward)
            if second:
                payload = second.receive(message, payload)
            for (edge, device), grad in zip(edges, payload.tensors, strict=False):
                if grad is not None:
                    roots.append(edge)
                    grads.append(transfer(grad, device, payload.ready))
        for edge, box in self.kept:
            if (grad := box.take()) is not None:
                roots.append(edge)
                grads.append(grad)
        if roots:
            retain = retain or self.retain
            inputs = self.later.put_off(roots) if self.later else None
            # It may wait for other workers, which it must not do on a thread that autograd shares between them.
            with torch.autograd.set_multithreading_enabled(False):
                blame.backward(roots, grads, self.trail, retain_graph=retain, create_graph=bool(second), inputs=inputs)
            if self.later:
                self.later.secure([box for _, boxes in self.received for box in boxes])
        for message, boxes in self.received:
            found = [box.take() for box in boxes]
            ready = ready_event(found[0]) if len(found) == 1 and found[0] is not None else None
            payload = Payload(None, found, (), ready)
            communicator.send(message, second.send(message, payload) if second else payload, gradient=self.of_forward)


def accumulate(
    weights: Iterable[tuple[torch.Tensor, torch.Tensor | None]], inputs: Sequence[tuple[torch.Tensor, Any]]
) -> None:
    """Do with these gradients what backward would. A weight's is its own, and so can become its `grad` as it is."""
    others, totals, terms = [pair for pair in inputs if pair[1] is not None], [], []
    for weight, grad in weights:
        if grad is None:
            continue
        if _HISTORY_AND_HOOKS(weight) != (None, None, None):
            others.append((weight, grad))
        elif (total := weight.grad) is None:
            weight.grad = grad
        elif total.layout is grad.layout is torch.strided and not total.requires_grad:
            totals.append(total)
            terms.append(grad)
        else:
            others.append((weight, grad))
    if totals:
        internals.add_to_tensors(totals, terms)
    if others:
        blame.backward([tensor for tensor, _ in others], [grad for _, grad in others], [])
