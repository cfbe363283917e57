"""The way to the other ranks during one call, and the collectives inside a stage.

A *steady* run is one that all ranks have made before, with no watched node. It communicates nothing but data. In a
*checked* run, ranks first tell each other on the host what is coming, so that all can finish it when one has failed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed.world import World, start_all_gather
from graphmod.planner.buckets import SMALL
from graphmod.sharding.collectives import Abandoned, Diverged, Group

_BARRIER, _ENDED, _FAILED = -1, -2, -3


class Channel:
    """Autograd's nodes hold it, so it must not lead back to them."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.checked = True
        self.agree: Callable[[], None] | None = None  # It reads the vote that began the run, and sets `checked`.
        self._collectives, self._only_collectives = 0, True
        self._parted: set[tuple[int, ...]] = set()  # Ranks of the present pass that cannot go on together.
        self._votes: list[Any] = []

    def open(self) -> None:
        """This comes before any communication."""
        if self.agree:
            agree, self.agree = self.agree, None
            agree()

    def data_group(self, ranks: Sequence[int]) -> Any:
        """For one collective."""
        self.open()
        self._collectives += 1
        self._only_collectives &= len(ranks) == self.world.size
        return self.world.group(ranks, "data")

    def note_message(self) -> None:
        self._only_collectives = False

    def interrupt(self, error: BaseException) -> None:
        """This rank is leaving a steady run. All can go on only if they leave it at the same point."""
        mark = 1 + self._collectives if self._only_collectives else -1 - self.world.rank
        self.world.interrupted = mark, f"{type(error).__name__}: {error}"

    def announce(self, ranks: Sequence[int], what: int) -> None:
        """In a checked run, make sure that all the ranks of a stage have come to the same collective."""
        self.open()
        if not self.checked:
            return
        answers, work = self._vote(ranks, what)
        work.wait()
        if (found := set(answers.tolist())) != {what}:
            self._parted.add(tuple(ranks))
            raise Abandoned if _FAILED in found else Diverged

    def end_pass(self, ranks: Sequence[int], *, failed: bool) -> None:
        """It does not wait: the others may first need an all-reduce that this rank has yet to start."""
        if self.checked and tuple(ranks) not in self._parted:
            self._votes.append(self._vote(ranks, _FAILED if failed else _ENDED))
        self._parted.discard(tuple(ranks))

    def finish(self) -> None:
        while self._votes:
            self._votes.pop(0)[1].wait()

    def _vote(self, ranks: Sequence[int], what: int) -> tuple[torch.Tensor, Any]:
        return start_all_gather(torch.tensor(what, device=CPU), self.world.group(ranks, "control"), len(ranks))


class RankGroup(Group):
    """In a checked run, all its `voters` make sure together that each has come to a collective of the same kind."""

    shares_autograd = False

    def __init__(self, channel: Channel, ranks: tuple[int, ...], voters: tuple[int, ...] | None = None) -> None:
        self._channel, self._ranks, self._voters = channel, ranks, voters or ranks
        self.size, self.place = len(ranks), ranks.index(channel.world.rank)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return tensor[None]
        self._announce(tensor)
        result, work = start_all_gather(tensor, self._channel.data_group(self._ranks), self.size)
        work.wait()
        return result

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        if (tensor.is_cpu and tensor.nbytes < SMALL) or self.size == 1:  # On gloo, that is the cheaper way.
            return super().all_reduce(tensor)
        self._announce(tensor)
        dist.all_reduce(
            total := tensor.resolve_conj().clone(memory_format=torch.contiguous_format),
            group=self._channel.data_group(self._ranks),
        )
        return total

    def all_to_all(self, flat: torch.Tensor, sent: Sequence[int], received: Sequence[int]) -> torch.Tensor:
        result, flat = flat.new_empty(sum(received)), flat.resolve_conj().contiguous()
        self._channel.announce(self._voters, flat.element_size())
        dist.all_to_all_single(result, flat, list(received), list(sent), self._channel.data_group(self._ranks))
        return result

    def barrier(self) -> None:
        if self.size > 1:
            self._channel.announce(self._voters, _BARRIER)

    def subgroup(self, workers: tuple[int, ...], *, apart: bool = False) -> Group:
        return RankGroup(self._channel, workers, None if apart else self._voters)

    def _announce(self, tensor: torch.Tensor) -> None:
        self._channel.announce(self._voters, tensor.nbytes if self._voters == self._ranks else tensor.element_size())
