"""A backward across ranks that can itself be differentiated, as for a gradient penalty.

Each of its passes is recorded as a forward pass is. Differentiating it runs the same program in reverse.
"""

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

from graphmod.distributed.channel import Channel
from graphmod.distributed.reducer import Reducer
from graphmod.distributed.sharded_tensor import ShardedTensor
from graphmod.planner.schedule import Pass, Transfer
from graphmod.runtime.communicator import Communicator
from graphmod.runtime.loop import Loop
from graphmod.runtime.tape import GradientBox, Record, collecting
from graphmod.sharding.transfers import move


class History:
    """Its results are the gradients of the `inputs`, and then of the reducer's weights."""

    def __init__(self, inputs: Sequence[tuple[torch.Tensor, GradientBox]], reducer: Reducer) -> None:
        places = {each.number: place for place, each in enumerate(reducer.trained, len(inputs))}
        self._sums: list[tuple[int, GradientBox | torch.Tensor]] = [(at, box) for at, (_, box) in enumerate(inputs)]
        self._sums += [(places[each.number], each.leaf) for each in reducer.weights]
        self._sources = [*[tensor for tensor, _ in inputs], *[each.tensor for each in reducer.trained]]
        self._seconds: dict[int, Record] = {}  # By the id of the forward pass's record.
        self._first: Record | None = None
        self._terms: list[tuple[int, GradientBox, torch.device]] = []  # What each pass has added to each result.
        self._given: list[tuple[torch.Tensor, GradientBox] | None] = []

    def given(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        """What stands for the gradient of one of the call's results."""
        if grad is None or not grad.requires_grad:
            self._given.append(None)
            return grad
        self._given.append((grad.detach(), box := GradientBox()))
        return collecting(grad, box)

    def differentiate(self, communicator: Communicator, record: Record) -> None:
        second = self._seconds[id(record)] = Record([], of_forward=False)
        self._first = self._first or second
        record.backward(communicator, retain=True, second=second)
        for place, total in self._sums:
            if (grad := total.grad) is not None and grad.requires_grad:
                second.kept.append((get_gradient_edge(grad), box := GradientBox()))
                self._terms.append((place, box, grad.device))
                total.grad = grad.detach()

    def seed(self, grads: Sequence[torch.Tensor | None]) -> None:
        """Every term of a sum gets the sum's gradient."""
        for place, box, device in self._terms:
            if (grad := grads[place]) is not None:
                source = self._sources[place]
                box.grad = move(source.own_part(grad) if isinstance(source, ShardedTensor) else grad, device)

    def run(self, communicator: Communicator, loop: Loop, rank: int) -> None:
        def reverse(key: tuple[int, int, int] | None) -> None:
            self._seconds[id(loop.records[key])].backward(communicator, retain=True)

        communicator.attempt(functools.partial(reverse, None))
        for each in reversed(loop.region.wiring.instructions(rank, streamed=False, backward=True)):
            if isinstance(each, Pass):
                communicator.attempt(functools.partial(reverse, (each.stage, each.microbatch, rank)), each)
            elif isinstance(each, Transfer):
                communicator.transfer(rank, Transfer(each.gradients, ()))

    def finish(self, communicator: Communicator) -> None:
        assert self._first
        self._first.backward(communicator, retain=True)

    def gradients(self, channel: Channel) -> list[torch.Tensor | None]:
        """Of what was `given`. Each rank has that of its own rows."""
        found: list[torch.Tensor | None] = []
        for pair in self._given:
            if pair is None:
                found.append(None)
                continue
            like, grad = pair[0], pair[1].take()
            total = torch.zeros(like.shape, dtype=like.dtype, device=channel.world.device)
            if grad is not None:
                total += move(grad, total.device)
            dist.all_reduce(total, group=channel.data_group(channel.world.ranks))
            found.append(move(total, like.device))
        return found
