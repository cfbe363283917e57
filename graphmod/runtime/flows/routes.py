"""Which rows of a value go from which shard to which, when its reader is cut another way than it is."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from graphmod.analysis.forms import Count, Cut, Form
from graphmod.runtime.flows.post import Port
from graphmod.runtime.shards import Shards, cut_up, join
from graphmod.runtime.transfers import move
from graphmod.tables import leaves, refill

ANYWHERE = -1  # The home of a value that every worker can read.


class Link(NamedTuple):
    source: int
    target: int
    start: int  # Rows of the source's piece.
    stop: int


def _starts(sizes: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(sizes, initial=0))


def zeros_of(form: Form, rows: int, device: torch.device) -> torch.Tensor:
    tensor = torch.zeros(form.shape_at(rows), dtype=form.dtype, device=device)
    return tensor.requires_grad_(form.requires_grad and torch.is_grad_enabled())


class _TensorRoute:
    """Of one tensor. `held` has no cut if the tensor is in one piece, at `home`."""

    def __init__(self, key: Hashable, held: Form, home: int, wanted: Form, cut: Cut) -> None:
        self._key, self._held, self._axis, self._cut = key, held, wanted.axis, cut
        self.senders = held.cut.workers if held.cut else (home,)
        self._slices = bool(self._axis) and (not held.axis or (held.axis == self._axis and self._same_rows()))
        self._starts = _starts(cut.sizes)
        self._from: dict[int, list[Link]] = {}
        self._to = [self._links(target) for target in range(len(cut.sizes))]
        for link in itertools.chain(*self._to):
            self._from.setdefault(link.source, []).append(link)

    def send(self, port: Port, source: int, piece: torch.Tensor) -> None:
        links, parts = self._from.get(source, []), dict[tuple[int, int], torch.Tensor]()
        if self.senders[source] == ANYWHERE:
            links = [link for link in links if port.post.is_local(self._cut.workers[link.target])]
        if links and self._slices and self._axis:
            rows = piece.shape[self._axis.dim] // self._axis.size(1)
            marks = sorted({0, rows, *(mark for link in links for mark in link[2:])})
            spans = list(itertools.pairwise(marks))
            if len(spans) > 1 or not self._held.cut:
                parts = dict(zip(spans, cut_up(piece, self._axis, [b - a for a, b in spans]), strict=True))
        for link in links:
            port.put((self._key, link), self._cut.workers[link.target], parts.get(link[2:], piece))

    def receive(self, port: Port, target: int) -> torch.Tensor:
        device, held = self._cut.devices[target], self._held
        parts = [
            port.take((self._key, link), self.senders[link.source], functools.partial(self._like, link, device))
            for link in self._to[target]
        ]
        tensor = join(parts, held, device) if len(parts) > 1 else move(parts[0], device)
        return cut_up(tensor, self._axis, self._cut.sizes)[target] if self._axis and not self._slices else tensor

    def _like(self, link: Link, device: torch.device) -> torch.Tensor:
        form = self._held if self._held.axis else dataclasses.replace(self._held, axis=self._axis)
        return zeros_of(form, link.stop - link.start, device)

    def _same_rows(self) -> bool:
        return self._held.cut is not None and self._held.cut.rows == self._cut.rows

    @functools.cached_property
    def _source_starts(self) -> list[int]:
        assert self._held.cut
        return _starts(self._held.cut.sizes)

    def _links(self, target: int) -> list[Link]:
        start, stop, cut = self._starts[target], self._starts[target + 1], self._held.cut
        if cut is None or not self._held.axis:
            return [Link(self._nearest(target), target, start, stop)]
        if not self._slices:
            return [Link(source, target, 0, size) for source, size in enumerate(cut.sizes)]
        marks = self._source_starts
        return [
            Link(
                source, target, max(start, marks[source]) - marks[source], min(stop, marks[source + 1]) - marks[source]
            )
            for source in range(bisect.bisect_right(marks, start) - 1, bisect.bisect_left(marks, stop))
        ]

    def _nearest(self, target: int) -> int:
        """Which copy to take: one of the same micro-batch, and the worker's own if it has one."""
        if (cut := self._held.cut) is None:
            return 0
        batch, place = divmod(target, self._cut.width)
        workers, own = cut.workers[: cut.width], self._cut.workers[target]
        return batch % cut.microbatches * cut.width + (workers.index(own) if own in workers else place % cut.width)


class Route:
    """Takes a value of the forms `held`, whose whole tensors are at `home`, to the shards of `cut` as `wanted`."""

    def __init__(self, key: Hashable, held: Any, home: int, wanted: Any, cut: Cut) -> None:
        self.wanted, self.cut = wanted, cut
        self._tensors = {
            place: _TensorRoute((key, place), old, home, new, cut)
            for place, (old, new) in enumerate(zip(leaves(held), leaves(wanted), strict=True))
            if isinstance(old, Form)
        }
        self._wanted = leaves(wanted)

    def send(self, port: Port, source: int, value: Any) -> None:
        """Send from one shard, which has just made `value`."""
        items = leaves(value)
        for place, route in self._tensors.items():
            route.send(port, source, items[place])

    def send_all(self, port: Port, value: Any) -> None:
        """Send all that is here of a value from before the flow."""
        items = leaves(value)
        for place, route in self._tensors.items():
            for source, piece in enumerate(items[place].pieces if isinstance(items[place], Shards) else [items[place]]):
                if isinstance(piece, torch.Tensor):
                    route.send(port, source, piece)

    def receive(self, port: Port, target: int, template: Any) -> Any:
        """The value as one shard is to see it. What is no tensor comes from `template`, which is nested like it."""
        items = leaves(template)
        for place, form in enumerate(self._wanted):
            if place in self._tensors:
                items[place] = self._tensors[place].receive(port, target)
            elif isinstance(form, Count):
                items[place] = form.at(self.cut.sizes[target])
        return refill(template, items)
