"""Gathering sharded weights one use ahead, and summing their gradients one use behind.

    computing         forward 1   forward 2   forward 3   backward 3   backward 2   backward 1
    all-gather    1   2           3                                    1
    reduce-scatter                                                     3            2            1

At most two uses have their weights at a time, which is why 2 and 3 are not gathered again. The itinerary only says
what to fetch and keep: a use that comes out of turn gathers for itself.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from graphmod import internals
from graphmod.calls.replicas import Weights
from graphmod.calls.unshard import Gathered, Grads
from graphmod.distributed.channel import Channel, RankGroup
from graphmod.distributed.gathers import GatherBucket, Gathers, Itinerary, Use
from graphmod.planner.schedule import Pass
from graphmod.sharding.collectives import exchange


class _Memory:
    """Of one bucket's whole weights, for all the passes of a call."""

    def __init__(self, bucket: GatherBucket, weights: Weights) -> None:
        self.bucket, self.pieces = bucket, [weights[key] for key in bucket.keys]
        self._sources = [piece.detach() for piece in self.pieces]
        wholes = bucket.layout.wholes(self._sources[0])
        self._rows, self._storages = bucket.layout.rows(wholes), [(w.untyped_storage(), w.nbytes) for w in wholes]
        self.wholes = [whole.data for whole in wholes]  # A refill is not among the writes that these count.
        self._versions = self._current_versions()
        self._wait: Callable[[], None] | None = None
        self.is_pinned = False  # The graph that a backward has made may read it at any point.

    def start(self, group: object) -> None:
        self.finish()
        for storage, size in self._storages:
            if storage.nbytes() != size:
                storage.resize_(size)
        versions = self._current_versions()
        if stale := [each for each, old, new in zip(self.wholes, self._versions, versions, strict=True) if old != new]:
            torch.autograd.graph.increment_version(stale)  # Autograd then refuses those that it has saved.
        self._versions, self._wait = versions, self.bucket.layout.start_all_gather(self._sources, self._rows, group)

    def finish(self) -> None:
        if self._wait:
            wait, self._wait = self._wait, None
            wait()

    def free(self) -> None:
        self.finish()
        for storage, _ in () if self.is_pinned else self._storages:
            storage.resize_(0)

    def _current_versions(self) -> list[int]:
        return [0 if each.is_inference() else internals.version(each) for each in self._sources]


class _Call(Gathered):
    def __init__(self, unsharder: "Unsharder", forward: Use, backward: Use) -> None:
        self._unsharder, self._backward = unsharder, backward
        self._memories = unsharder.hold(self, forward)
        self.keys = [key for each in forward.buckets for key in each.keys]
        self.pieces = [piece for each in self._memories for piece in each.pieces]
        self.wholes = [whole for each in self._memories for whole in each.wholes]

    def release(self) -> None:
        self._unsharder.release(self)

    def refill(self) -> None:
        for memory in self._unsharder.hold(self, self._backward):
            memory.is_pinned |= torch.is_grad_enabled()

    def reduce(self, grads: Grads) -> Grads:
        self._unsharder.release(self, recomputed=True)
        self._unsharder.settle()
        given, found = iter(grads), list[torch.Tensor | None]()
        for memory in self._memories:
            found += self._unsharder.reduce(memory, list(itertools.islice(given, len(memory.pieces))))
        return found


class Unsharder:
    """For one call. Autograd's nodes hold it, so it must not lead back to them."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._memories: dict[GatherBucket, _Memory] = {}
        self._full: dict[GatherBucket, _Memory] = {}  # Gathered, or on their way.
        self._held: dict[int, tuple[GatherBucket, ...]] = {}  # By the id of the call.
        self._gathers: Gathers
        self._weights: Weights = {}
        self._itinerary = Itinerary({}, {})
        self._during: Pass
        self._workers: tuple[int, ...] = ()
        self._left: list[Use] = []  # Of the present pass.
        self._sums: list[tuple[_Memory, list[bool], Callable[[], list[torch.Tensor]]]] = []
        self.on_settled: Callable[[], None] | None = None
        self.keeps = False  # Whether gradients are not summed, and go to `kept`.
        self.kept: dict[int, torch.Tensor] = {}  # By the id of the weight.
        # By the id of a piece to which this rank's own backward has given no gradient: what its peers' may have.
        self.unasked: dict[int, torch.Tensor] = {}

    def follow(self, gathers: Gathers, weights: Weights, itinerary: Itinerary) -> None:
        self._gathers, self._itinerary, self._weights = gathers, itinerary, weights

    def begin_pass(self, during: Pass, workers: tuple[int, ...]) -> None:
        self._during, self._workers, self._left = during, workers, list(self._itinerary.uses.get(during, ()))

    def end_pass(self) -> None:
        self._left, self._held = [], {}
        if self._full:
            self._free_unwanted()
        if self._channel.checked or self._during not in self._itinerary.follows:
            self.settle()

    def reset(self) -> None:
        """After a backward, or a failure. Ranks may have met that at different points, so nothing here waits."""
        self.keeps = False
        self._full, self._held, self._sums, self.kept, self.unasked, self.on_settled = {}, {}, [], {}, {}, None

    def __call__(self, number: int) -> Gathered:
        stage = self._during.stage
        return _Call(self, self._gathers.forward[stage][number], self._gathers.backward[stage][number])

    def hold(self, call: Gathered, use: Use) -> list[_Memory]:
        self._held[id(call)] = use.buckets
        if use in self._left:
            place = self._left.index(use)
            self._left[: place + 1] = [each for each in self._left[:place] if each.backward != use.backward]
        wanted = self._free_unwanted()
        memories = list(map(self._fetch, use.buckets))
        for memory in memories:
            memory.finish()
        for bucket in wanted:
            self._fetch(bucket)
        return memories

    def release(self, call: Gathered, *, recomputed: bool = False) -> None:
        self._held.pop(id(call), None)
        if recomputed:
            self._left = [each for each in self._left if each.backward]
        self._free_unwanted()

    def reduce(self, memory: _Memory, grads: Grads) -> Grads:
        """Start the sum of one bucket's gradients. Only under `create_graph` is it returned, and not added later."""
        bucket, like, nothing = memory.bucket, memory.pieces[0], [None] * len(grads)
        if not like.requires_grad:
            return nothing
        if self.keeps:
            for key, grad in zip(bucket.keys, grads, strict=True):
                if grad is not None:
                    _add(self.kept, key, grad.to_dense(), own=False)
            return nothing
        matrix = bucket.layout.pack(grads, like.detach())
        if not torch.is_grad_enabled():
            wait = bucket.layout.start_reduce_scatter(matrix, self._group(bucket, bucket.tag + 1))
            self._sums.append((memory, [grad is not None for grad in grads], wait))
            return nothing
        sizes = [matrix.shape[1]] * len(matrix)
        group = RankGroup(self._channel, self._workers).subgroup(bucket.layout.peers)
        pieces = bucket.layout.unpack(exchange(matrix.view(-1), sizes, sizes, group).view_as(matrix).sum(0))
        for leaf, piece, grad in zip(memory.pieces, pieces, grads, strict=True):
            if grad is None:
                _add(self.unasked, id(leaf), piece.detach(), own=False)
        return [None if grad is None else piece for piece, grad in zip(pieces, grads, strict=True)]

    def is_summing(self, leaves: Iterable[torch.Tensor]) -> bool:
        busy = {id(leaf) for memory, _, _ in self._sums for leaf in memory.pieces}
        return bool(busy) and not busy.isdisjoint(map(id, leaves))

    def settle(self) -> None:
        """Wait for the sums that have been started, and add them to the gradients of the pieces."""
        if not self._sums:
            return
        totals, terms = [], []
        while self._sums:
            memory, given, wait = self._sums.pop(0)
            for leaf, grad, asked in zip(memory.pieces, wait(), given, strict=True):
                if not asked:
                    _add(self.unasked, id(leaf), grad, own=True)
                elif (total := leaf.grad) is None:
                    # As `data`, it counts its own writes and not its bucket's.
                    leaf.grad = grad.data if grad.stride() == leaf.stride() else torch.empty_like(leaf).copy_(grad)
                elif total.layout is torch.strided:
                    totals.append(total)
                    terms.append(grad)
                else:
                    leaf.grad = grad + total
        if totals:
            internals.add_to_tensors(totals, terms)
        if self.on_settled:
            self.on_settled()

    def _group(self, bucket: GatherBucket, tag: int) -> object:
        self._channel.announce(self._workers, tag)
        return self._channel.data_group(bucket.layout.peers)

    def _fetch(self, bucket: GatherBucket) -> _Memory:
        if bucket not in self._full:
            if bucket not in self._memories:
                self._memories[bucket] = _Memory(bucket, self._weights)
            self._memories[bucket].start(self._group(bucket, bucket.tag))
            self._full[bucket] = self._memories[bucket]
        return self._full[bucket]

    def _upcoming(self) -> Iterator[Use]:
        yield from self._left
        during = self._during
        while during in self._itinerary.follows:
            during = self._itinerary.follows[during]
            yield from self._itinerary.uses[during]

    def _free_unwanted(self) -> Sequence[GatherBucket]:
        """Returns what is wanted: the buckets in use, and those of the uses that come next."""
        wanted = dict.fromkeys(itertools.chain(*self._held.values()))
        room = 1 if wanted else 2
        for use in self._upcoming():
            if not all(map(wanted.__contains__, use.buckets)):
                wanted.update(dict.fromkeys(use.buckets))
                if not (room := room - 1):
                    break
        for bucket in [each for each in self._full if each not in wanted]:
            self._full.pop(bucket).free()
        return list(wanted)


def _add(sums: dict[int, torch.Tensor], key: int, term: torch.Tensor, *, own: bool) -> None:
    """Unless the term is this module's `own`, autograd may have given it to other nodes too."""
    if key in sums:
        sums[key].add_(term)
    else:
        sums[key] = term if own else term.clone(memory_format=torch.contiguous_format)
