"""The collectives inside a stage. Each is differentiable, and its backward is the dual collective."""

import abc
import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

Shapes = Sequence[Sequence[int]]


class Diverged(BaseException):
    """The workers of a stage did not come to the same collective."""


class Abandoned(BaseException):
    """Another worker has failed. Its error is the one to report."""


class Group(abc.ABC):
    """The workers that run one stage on one micro-batch, as the one at `place` sees them."""

    size: int
    place: int
    # Whether autograd sees from one worker into another. Otherwise each runs the dual collective in its own backward.
    shares_autograd: bool

    @abc.abstractmethod
    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every worker's small tensor, stacked. It is differentiable only if the group `shares_autograd`."""

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum of every worker's small tensor."""
        return self.all_gather(tensor).sum(0)

    def all_to_all(self, flat: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        """Give each worker its part of a flat tensor, and return the parts from all. Only ranks shard weights."""
        raise NotImplementedError

    def swap(self, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A differentiable all-to-all, if the group `shares_autograd`."""
        raise NotImplementedError

    @abc.abstractmethod
    def barrier(self) -> None:
        """Raise `Diverged` if another worker is in a collective instead."""

    @abc.abstractmethod
    def subgroup(self, workers: tuple[int, ...], *, apart: bool = False) -> "Group":
        """Some workers of the stage, this one among them.

        The other workers make the same collectives in subgroups of their own, unless it is `apart`.
        """


class _Current(threading.local):
    group: Group | None = None


current = _Current()  # That of the pass which this thread runs, for compiled code: an operator can take no object.


@contextlib.contextmanager
def within(group: Group) -> Iterator[None]:
    outer, current.group = current.group, group
    try:
        yield
    finally:
        current.group = outer


class Recording(Group):
    """Keeps the results of a worker's all-gathers, so that it can be recomputed on its own."""

    def __init__(self, group: Group) -> None:
        self.size, self.place, self.shares_autograd = group.size, group.place, group.shares_autograd
        self._group = group
        self._results: list[torch.Tensor] = []
        self._replayed: int | None = None

    def replay(self) -> "Recording":
        again = Recording(self._group)
        again._results, again._replayed = self._results, 0
        return again

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._replayed is not None:
            self._replayed += 1
            return self._results[self._replayed - 1]
        result = self._group.all_gather(tensor)
        self._results.append(result.detach().requires_grad_(result.requires_grad))
        return result

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Only backward makes one, which is never replayed."""
        return self._group.all_reduce(tensor)

    def all_to_all(self, flat: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        return self._group.all_to_all(flat, sent, received)

    def barrier(self) -> None:
        if self._replayed is None:
            self._group.barrier()

    def subgroup(self, workers: tuple[int, ...], *, apart: bool = False) -> Group:
        return self._group.subgroup(workers, apart=apart)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.group = group
        return group.all_gather(tensor).clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return None if grad is None else all_reduce(grad, ctx.group)[ctx.group.place], None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.group = group
        return group.all_reduce(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return None if grad is None else all_reduce(grad, ctx.group), None


def all_reduce(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """The sum of every rank's small tensor, in backward. Its own backward is an all-reduce."""
    return _AllReduce.apply(tensor, group) if torch.is_grad_enabled() else group.all_reduce(tensor)


def all_gather(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Every worker's small tensor, stacked. Backward is a reduce-scatter."""
    return group.all_gather(tensor) if group.shares_autograd else _AllGather.apply(tensor, group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: torch.Tensor, group: Group, sent: list[int], received: list[int]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.group, ctx.sizes = group, (received, sent)
        return group.all_to_all(flat, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None, None]:
        return None if grad is None else exchange(grad, ctx.sizes[0], ctx.sizes[1], ctx.group), None, None, None


def exchange(flat: torch.Tensor, sent: list[int], received: list[int], group: Group) -> torch.Tensor:
    """An all-to-all of the parts of a flat tensor, which have these sizes."""
    if flat.requires_grad and torch.is_grad_enabled():
        return _AllToAll.apply(flat, group, sent, received)
    return group.all_to_all(flat, sent, received)


def all_to_all(parts: Sequence[torch.Tensor], shapes: Shapes, group: Group) -> list[torch.Tensor]:
    """Give each worker its part, and return the part from each, which has these shapes. Backward is an all-to-all.

    Parts may differ in size, which an all-gather's or a reduce-scatter's may not on every backend.
    """
    received = [math.prod(shape) for shape in shapes]
    flat = torch.cat([part.reshape(-1) for part in parts])
    result = exchange(flat, [part.numel() for part in parts], received, group)
    return [part.view(shape) for part, shape in zip(result.split(received), shapes, strict=True)]
