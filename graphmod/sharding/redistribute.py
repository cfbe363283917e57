"""Redistribution: the messages that take a value from the placement that it has to the one that a stage reads.

A value is whole on one worker, or sharded by rows over a mesh, or replicated over one. Each shard gets its rows
straight from those that hold them, so nothing is gathered on the way.
"""

import bisect
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphmod.planner.schedule import Message, Pass
from graphmod.sharding.buckets import fan_out
from graphmod.sharding.shards import Shards, cut_up, join
from graphmod.tables import leaves, refill
from graphmod.tracing.specs import Count, Partition, TensorSpec

ANYWHERE = -1  # The home of a value that every worker can read.

Sending = Iterator[tuple[Message, int, Any]]  # Each message with the shard that it comes from, and its payload.
Receive = Callable[[Message], Any]
PieceShapes = Sequence[tuple[int, ...]] | None  # Of a tensor that groups shard. Each piece goes to the like shard.


@dataclass(eq=False, slots=True)
class Rows(Message):
    """Rows of one tensor, in a shape that both ends know. All messages with one `key` have the same dtype."""

    key: Hashable
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    device: torch.device
    spec: TensorSpec  # Of the whole tensor. Under autocast, only a run shows its dtype.


class Ends(NamedTuple):
    """Where a value is made and read. `source` is None for a value from before the region."""

    name: str
    key: Hashable
    source: int | None
    target: int
    home: int  # The worker that has it, if it is whole.
    rank: int | None  # The only worker in this process, if there is just one.


class _Link(NamedTuple):
    source: int
    target: int
    start: int  # Rows of the source's piece.
    stop: int


class Tie(torch.autograd.Function):
    """Gives the `empties` a gradient whenever the tensor has one."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, *empties: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.empties = [each.detach() for each in empties]
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return grad, *[None if grad is None else each for each in ctx.empties]


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


class _TensorRoute:
    """Of one tensor. `held` has no partition if the tensor is in one piece."""

    def __init__(
        self, ends: Ends, held: TensorSpec, wanted: TensorSpec, partition: Partition, pieces: PieceShapes
    ) -> None:
        self._ends, self._held, self._axis, self._partition = ends, held, wanted.axis, partition
        same_rows = held.partition is not None and held.partition.rows == partition.rows
        self._slices = bool(self._axis) and (not held.axis or (held.axis == self._axis and same_rows))
        self._pieces, self._sizes = pieces, partition.lane(0).sizes
        self._starts = _starts(self._sizes)
        self._source_starts = _starts(held.partition.lane(0).sizes if held.partition else ())
        if pieces:
            self._axis, self._slices = None, False
        self._to: dict[int, list[Rows]] = {}
        self._from: dict[int, list[tuple[_Link, Rows]]] = {}
        self._ties: dict[int, list[Rows]] = {}
        self._tied: dict[int, Rows] = {}
        self.messages: list[Rows] = []
        everywhere = held.partition is None and ends.home == ANYWHERE
        for target, worker in enumerate(partition.workers):
            if everywhere and ends.rank not in (None, worker):
                continue
            for link in self._links(target):
                message = self._message(link, self._shape(link), held.order, ends.key)
                self._to.setdefault(target, []).append(message)
                self._from.setdefault(link.source, []).append((link, message))
        differentiable = held.dtype.is_floating_point or held.dtype.is_complex
        if ends.rank is not None and held.partition and (not held.axis or held.partition.degree > 1) and differentiable:
            self._tie_unread_replicas(held.partition)

    def send(self, source: int, piece: torch.Tensor) -> Sending:
        links = self._from.get(source, [])
        if links and self._slices and self._axis:
            rows = piece.shape[self._axis.dim] // self._axis.size(1)
            marks = sorted({0, rows, *(mark for link, _ in links for mark in link[2:])})
            spans = list(itertools.pairwise(marks))
            parts: dict[Any, torch.Tensor] = {}
            if len(spans) > 1 or not self._held.partition:
                parts = dict(zip(spans, cut_up(piece, self._axis, [b - a for a, b in spans]), strict=True))
            for link, message in links:
                yield message, source, parts.get(link[2:], piece)
        else:
            for (_, message), alias in zip(links, fan_out(piece, len(links)), strict=True):
                yield message, source, alias
        if source in self._tied:
            yield self._tied[source], source, piece.reshape(-1)[:0]

    def receive(self, target: int, receive: Receive) -> torch.Tensor:
        parts = [receive(message) for message in self._to[target]]
        tensor = join(parts, self._held, self._partition.devices[target]) if len(parts) > 1 else parts[0]
        if target in self._ties:
            tensor = Tie.apply(tensor, *map(receive, self._ties[target]))
        if self._axis and not self._slices:
            return cut_up(tensor, self._axis, self._sizes)[target // self._partition.degree]
        return tensor

    def _tie_unread_replicas(self, held: Partition) -> None:
        """Ranks make a stage's collectives together, so in backward all its replicas must get a gradient, or none."""
        for source in range(len(held.sizes)):
            if source not in self._from:
                target = source // held.width % self._partition.microbatches * self._partition.width
                self._tied[source] = self._message(_Link(source, target, 0, 0), (0,), None, self._ends.key)
                self._ties.setdefault(target, []).append(self._tied[source])

    def _message(self, link: _Link, shape: tuple[int, ...], order: tuple[int, ...] | None, key: Hashable) -> Rows:
        ends, held, receiver = self._ends, self._held.partition, self._partition.workers[link.target]
        sender = held.workers[link.source] if held else receiver if ends.home == ANYWHERE else ends.home
        source = None if ends.source is None or held is None else Pass(False, ends.source, link.source // held.width)
        target = Pass(False, ends.target, link.target // self._partition.width)
        device = self._partition.devices[link.target]
        message = Rows(ends.name, sender, receiver, source, target, key, shape, order, device, self._held)
        self.messages.append(message)
        return message

    def _shape(self, link: _Link) -> tuple[int, ...]:
        if self._pieces:
            return self._pieces[link.source]
        axis, shape = self._held.axis or (self._axis if self._slices else None), self._held.shape
        return (*shape[: axis.dim], axis.size(link.stop - link.start), *shape[axis.dim + 1 :]) if axis else shape

    def _links(self, target: int) -> list[_Link]:
        if self._pieces:
            return [_Link(target, target, 0, 0)]
        (group, lane), partition = divmod(target, self._partition.degree), self._held.partition
        start, stop = self._starts[group], self._starts[group + 1]
        if partition is None or not self._held.axis:
            return [_Link(self._nearest(target), target, start, stop)]
        sources, marks = range(lane % partition.degree, len(partition.sizes), partition.degree), self._source_starts
        if not self._slices:
            return [_Link(source, target, 0, partition.sizes[source]) for source in sources]
        return [
            _Link(sources[at], target, max(start, marks[at]) - marks[at], min(stop, marks[at + 1]) - marks[at])
            for at in range(bisect.bisect_right(marks, start) - 1, bisect.bisect_left(marks, stop))
        ]

    def _nearest(self, target: int) -> int:
        """Which replica to take: one of the same micro-batch, and the worker's own if it has one."""
        if (partition := self._held.partition) is None:
            return 0
        batch, place = divmod(target, self._partition.width)
        workers, own = partition.workers[: partition.width], self._partition.workers[target]
        if workers[place % partition.width] != own and own in workers:
            place = workers.index(own)
        return batch % partition.microbatches * partition.width + place % partition.width


class Redistribution:
    """Takes a value of the specs `held` to the shards of `partition`, as `wanted`. With one shard, it gathers."""

    def __init__(
        self, ends: Ends, held: Any, wanted: Any, partition: Partition, pieces: Sequence[PieceShapes] = ()
    ) -> None:
        self.wanted, self.partition = wanted, partition
        self._wanted = leaves(wanted)
        shapes = iter(pieces)
        self._tensors = {
            place: _TensorRoute(ends._replace(key=(ends.key, place)), old, new, partition, next(shapes, None))
            for place, (old, new) in enumerate(zip(leaves(held), self._wanted, strict=True))
            if isinstance(old, TensorSpec)
        }
        self.messages: Sequence[Message] = [each for route in self._tensors.values() for each in route.messages]

    def send(self, source: int, value: Any) -> Sending:
        """From one shard, which has just made `value`."""
        items = leaves(value)
        for place, route in self._tensors.items():
            yield from route.send(source, items[place])

    def send_all(self, value: Any) -> Sending:
        """All that is here of a value from before the region."""
        items = leaves(value)
        for place, route in self._tensors.items():
            for source, piece in enumerate(items[place].pieces if isinstance(items[place], Shards) else [items[place]]):
                if isinstance(piece, torch.Tensor):
                    yield from route.send(source, piece)

    def receive(self, target: int, receive: Receive, template: Any) -> Any:
        """The value as one shard is to see it. What is no tensor comes from `template`, which is nested like it."""
        items = leaves(template)
        for place, spec in enumerate(self._wanted):
            if place in self._tensors:
                items[place] = self._tensors[place].receive(target, receive)
            elif isinstance(spec, Count):
                items[place] = spec.at(
                    self.partition.sizes[target] if len(self.partition.sizes) > 1 else spec.partition.rows
                )
        return refill(template, items)


class Forwarding:
    """Takes a whole value of any kind to another whole stage, as it is."""

    wanted = None

    def __init__(self, ends: Ends, receiver: int) -> None:
        source = None if ends.source is None else Pass(False, ends.source, 0)
        self.messages: Sequence[Message] = [
            Message(ends.name, ends.home, receiver, source, Pass(False, ends.target, 0))
        ]
        self._here = ends.rank in (None, ends.home)

    def send(self, source: int, value: Any) -> Sending:
        yield self.messages[0], source, value

    def send_all(self, value: Any) -> Sending:
        if self._here:
            yield self.messages[0], 0, value

    def receive(self, target: int, receive: Receive, template: Any) -> Any:
        return receive(self.messages[0])


Route = Redistribution | Forwarding
