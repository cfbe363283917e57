"""Strategies: the placements in which a group can make one call, and the call that each worker then makes.

Most rules label an operator's dimensions, as an einsum does. Sharding a label shards every tensor that has it. An
operand without it is replicated, and a result without it is a partial sum.
"""

import abc
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from graphmod.sharding.placements import PARTIAL, REPLICATE, Placement, Shard
from graphmod.sharding.runs import scaled
from graphmod.tables import Leaf
from graphmod.tracing.trace import Op, Slot

Labels = Sequence[Hashable]  # For each dimension. None is for one that stays whole.
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class TheGroup(Leaf):
    """Among a local call's arguments, it stands for the group."""


@dataclass(frozen=True)
class Strategy:
    """`placements` are of the operands and then the results. `local` gives a worker's call, if that is another."""

    placements: tuple[Placement, ...]
    local: Callable[[int], Call] | None = None
    communicates: bool = False  # The local call has a small collective of its own.


class Rule(abc.ABC):
    def __init__(self, op: Op) -> None:
        self.op, self.operands = op, op.operands
        self.slots: list[Slot] = [*self.operands, *op.results]

    @abc.abstractmethod
    def follow(self, position: int, shard: Shard) -> Strategy | None:
        """The strategy in which the tensor at a position among the `slots` is sharded so, if there is one."""


class Labelled(Rule):
    """A label may be `summed` over. Operands at the positions `added` are terms of such a sum, as a bias is.

    The sizes of one label may be multiples of each other, as with the heads of grouped-query attention.
    """

    def __init__(
        self,
        op: Op,
        labels: Sequence[Labels],
        summed: Collection[Hashable] = (),
        added: Collection[int] = (),
        local: Callable[[Hashable, tuple[Placement, ...]], Callable[[int], Call] | None] | None = None,
    ) -> None:
        super().__init__(op)
        if [len(each) for each in labels] != [slot.ndim for slot in self.slots]:
            raise ValueError("the labels do not fit")
        self.summed, self._added, self._local = summed, added, local
        self.labels = [
            [None if size == 1 else label for label, size in zip(own, slot.shape, strict=True)]
            for own, slot in zip(labels, self.slots, strict=True)
        ]

    def follow(self, position: int, shard: Shard) -> Strategy | None:
        if (label := self.labels[position][shard.dim]) is None:
            return None
        size, placements = self.slots[position].shape[shard.dim], list[Placement]()
        for place, (slot, labels) in enumerate(zip(self.slots, self.labels, strict=True)):
            if label in labels:
                dim = labels.index(label)
                if labels.count(label) > 1 or (runs := scaled(shard.runs, size, slot.shape[dim])) is None:
                    return None
                placements.append(Shard(dim, runs))
            elif place < len(self.operands):
                placements.append(PARTIAL if place in self._added and label in self.summed else REPLICATE)
            elif label in self.summed and (slot.dtype.is_floating_point or slot.dtype.is_complex):
                placements.append(PARTIAL)
            else:
                return None
        local = self._local(label, tuple(placements)) if self._local else None
        if local is None and not any(isinstance(each, Shard) for each in placements[: len(self.operands)]):
            return None  # The plain call would make all of the result.
        return Strategy(tuple(placements), local)


def from_end(slot: Slot, but: int = 0) -> list[Hashable]:
    """Labels that line up as in broadcasting. The last `but` dimensions are left out."""
    return list(range(but - slot.ndim, 0))


def local_shape(slot: Slot, placement: Placement, place: int) -> tuple[int, ...]:
    return placement.shape(slot.shape, place) if isinstance(placement, Shard) else slot.shape
