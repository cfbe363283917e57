"""The autograd nodes that stand for a call across ranks, and for its backward. All ranks take part in each."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from graphmod import internals
from graphmod.distributed.communicator import Grads, RankCommunicator
from graphmod.distributed.history import History
from graphmod.distributed.reducer import Reducer
from graphmod.distributed.sharded_tensor import whole_of
from graphmod.errors import GraphError
from graphmod.runtime import tape

_FREED = "Trying to backward through a call of the model a second time. Specify retain_graph=True at first."


def link(communicator: RankCommunicator, reducer: Reducer, results: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The results as functions of the call's inputs and weights."""
    sources = [*[tensor for tensor, _ in communicator.inputs], *[weight.tensor for weight in reducer.trained]]
    edges = list(map(get_gradient_edge, results))
    return _Call.apply(communicator, reducer, results, edges, sources, tape.anchor(), *sources)[1:]


def _seeded(edges: Sequence[Any], grads: Grads) -> tape.Record:
    last = tape.Record([])
    for edge, grad in zip(edges, grads, strict=True):
        last.kept.append((edge, box := tape.GradientBox()))
        box.grad = grad
    return last


def _accumulates(node: Any, weights: int) -> bool:
    """It does not under `torch.autograd.grad`, or if `inputs` leave a weight out. They are the node's last inputs."""
    return all(internals.will_accumulate(leaf) for leaf, _ in node.next_functions[::-1][:weights])


class _Call(torch.autograd.Function):
    """Its first result is empty. Whatever takes that runs before this in backward, while the call is still kept."""

    @staticmethod
    def forward(
        ctx: Any, communicator: RankCommunicator, reducer: Reducer, results: Any, edges: Any, sources: Any, *_: Any
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call = communicator, reducer, edges, sources
        ctx.save_for_backward(token := tape.anchor().detach())
        return token, *[each.detach() for each in results]

    @staticmethod
    def backward(ctx: Any, _: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(grad is None for grad in given):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.call is None:
            raise RuntimeError(_FREED)
        (communicator, reducer, edges, sources), grads = ctx.call, whole_of(given)
        if not (retain := internals.backward_keeps_graph()):
            ctx.call = None
        if torch.is_grad_enabled():
            found = _Backward.apply(communicator, reducer, edges, *ctx.saved_tensors, *grads, *sources)
        else:
            accumulates = functools.partial(_accumulates, ctx, len(reducer.trained))
            pairs = communicator.backward(_seeded(edges, grads), reducer, grads, retain=retain, accumulates=accumulates)
            found = [grad for _, grad in pairs]
        return *[None] * 6, *found


class _Backward(torch.autograd.Function):
    """Under `create_graph`: from the gradients of the results, the inputs and the weights, to those of the last two."""

    @staticmethod
    def forward(ctx: Any, communicator: RankCommunicator, reducer: Reducer, edges: Any, _: Any, *tensors: Any) -> Any:
        ctx.set_materialize_grads(False)
        grads, history = tensors[: len(edges)], History(communicator.inputs, reducer)
        with torch.enable_grad():
            given = list(map(history.given, grads))
            found = communicator.backward(_seeded(edges, given), reducer, grads, retain=True, history=history)
        ctx.call = communicator, reducer, history
        return tuple(grad if grad is None else grad.detach() for _, grad in found)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise GraphError("across ranks, a gradient can be differentiated only once. Use one process for more.")
        communicator, reducer, history = ctx.call
        if not all(loop.records for loop in communicator.loops):
            raise RuntimeError(_FREED)
        found = communicator.double_backward(history, reducer, whole_of(given))
        return *[None] * 4, *history.gradients(communicator.channel), *[each for _, each in found]
