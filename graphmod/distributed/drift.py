"""Noticing that a tensor of which several ranks hold a copy has been changed on only some of them.

Each call's vote carries a checksum of a sample of all such tensors, of one stretch of them in turn, and of their counts
of writes. It is exact, so rounding sets it off too. That only leads to a comparison of the tensors themselves.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from graphmod import internals
from graphmod.distributed.register import Register
from graphmod.distributed.sharded_tensor import piece_of
from graphmod.distributed.world import World
from graphmod.errors import PlanError
from graphmod.sharding.holdings import Sharding
from graphmod.sharding.transfers import move
from graphmod.tracing.specs import is_dense

MODULUS = (1 << 31) - 1
_SAMPLED = 1 << 16  # Elements, in all.
_WINDOW = 1 << 18
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ROUNDING = 16  # Units in the last place of a tensor's largest element.


class Copy(NamedTuple):
    name: str
    tensor: torch.Tensor
    sharding: Sharding


def words_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory as integers, in one dimension. Only a tensor with gaps is copied."""
    order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    flat = tensor.resolve_conj().resolve_neg().permute(order).contiguous()
    return flat.as_strided([flat.numel()], [1]).view(_INTEGERS[min(4, tensor.element_size())])


class _Views:
    """Of this rank's copies."""

    def __init__(self, copies: Sequence[Copy], world: World) -> None:
        own = [each for each in copies if world.rank in each.sharding.ranks]
        self.pieces = [piece_of(each.tensor) for each in own]
        self.aliases = [piece.data for piece in self.pieces]
        self.words = {id(each.tensor): words_of(alias) for each, alias in zip(own, self.aliases, strict=True)}
        self.samples: dict[tuple[tuple[int, ...], torch.dtype, torch.device], list[torch.Tensor]] = {}
        share = max(16, _SAMPLED // max(1, len(copies)))
        for each in own:
            words = self.words[id(each.tensor)]
            key = (each.sharding.replicas(world.rank), words.dtype, words.device)
            self.samples.setdefault(key, []).append(words[:: len(words) // share | 1])
        self.windows = [(each, start) for each in copies for start in range(0, _length(each), _WINDOW)]
        plain = [each.tensor for each in own if each.sharding == Sharding(world.ranks)]
        self.counted = [tensor for tensor in plain if not tensor.is_inference()]


def _length(copy: Copy) -> int:
    """The words of its largest piece, which is the first shard of some place in a group."""
    _, tensor, sharding = copy
    shares = filter(None, [sharding.share(tensor.shape, rank) for rank in sharding.ranks[: sharding.degree]])
    return max(share.shape(tensor.shape).numel() for share in shares) * max(1, tensor.element_size() // 4)


class Drift:
    """Of a model's tensors, and of `others` that all ranks hold."""

    def __init__(self, register: Register, others: Mapping[str, torch.Tensor]) -> None:
        self._register, self._world, self._others = register, register.world, others
        self._tensors: list[torch.Tensor] = []
        self._copies: list[Copy] = []
        self._views, self._writes, self._moves = _Views([], self._world), 0, 0

    def checksums(self, turn: int) -> list[torch.Tensor]:
        """Of what all ranks hold, and of what only some do.

        If the copies are equal, all ranks get the same first number, and their second ones add up to a multiple of
        `MODULUS`.
        """
        world, views = self._world, self._current()
        parts = [(ranks, torch.cat(samples)) for (ranks, _, _), samples in views.samples.items()]
        parts += [(ranks, words.clamp(min=0)) for ranks, words in parts]  # Flipped signs could cancel out.
        if views.windows:
            (_, tensor, sharding), start = views.windows[turn % len(views.windows)]
            if world.rank in sharding.ranks:
                parts.append((sharding.replicas(world.rank), views.words[id(tensor)][start : start + _WINDOW]))
        before, self._writes = self._writes, sum(map(internals.version, views.counted))
        totals = [torch.full((), start, device=world.device) for start in (self._writes - before, 0)]
        for ranks, words in parts:
            partial = len(ranks) < world.size
            factor = 1 - len(ranks) if partial and world.rank == ranks[0] else 1
            totals[partial].add_(move(words.sum(), world.device), alpha=factor)
        return [total.remainder_(MODULUS) for total in totals]

    def _current(self) -> _Views:
        holdings, views = self._register.holdings, self._views
        tensors = [*map(operator.attrgetter("tensor"), holdings), *self._others.values()]
        same = len(tensors) == len(self._tensors) and all(map(operator.is_, tensors, self._tensors))
        if (
            not same
            or self._moves != self._register.moves
            or not all(map(torch.Tensor.is_set_to, views.aliases, views.pieces))
        ):
            copies = [Copy(each.names[0], each.tensor, each.sharding) for each in holdings]
            copies += [Copy(name, tensor, self._register.replicated) for name, tensor in self._others.items()]
            self._tensors = tensors
            self._copies = [each for each in copies if each.sharding.copies[1:] and is_dense(each.tensor)]
            self._views, self._moves = _Views(self._copies, self._world), self._register.moves
        return self._views

    def compare(self) -> None:
        """Raise on all ranks if copies differ by more than rounding. Otherwise make them equal."""
        world, odd = self._world, []
        for place, (_, tensor, sharding) in enumerate(self._copies):
            if world.rank in sharding.ranks and not self._adopt(piece_of(tensor).data, sharding.replicas(world.rank)):
                odd.append(place)
        everyones = world.all_gather_object(odd)
        if places := sorted(set(itertools.chain(*everyones))):
            name, _, sharding = self._copies[places[0]]
            other = next(rank for rank, theirs in enumerate(everyones) if places[0] in theirs)
            first = sharding.replicas(other)[0]
            more = f" and {len(places) - 1} more" if len(places) > 1 else ""
            raise PlanError(
                f"ranks {first} and {other} have drifted apart: they have different values for {name!r}{more}.\n"
                "  Load, edit and optimize weights on every rank, with the same values and settings."
            )

    def _adopt(self, own: torch.Tensor, ranks: tuple[int, ...]) -> bool:
        """Take the first holder's values, if they are this rank's up to rounding."""
        first = own.to(self._world.device, memory_format=torch.contiguous_format, copy=True)
        if first.numel():
            dist.broadcast(first.view(-1).view(torch.uint8), ranks[0], self._world.group(ranks, "data"))
        first = first.to(own.device)
        if not own.numel() or not (own.is_floating_point() or own.is_complex()) or own.element_size() == 1:
            return torch.equal(first.view(-1).view(torch.uint8), own.reshape(-1).view(torch.uint8))
        slack = _ROUNDING * torch.finfo(own.dtype).eps * first.abs().nan_to_num(0, 0, 0).max().item()
        if close := torch.allclose(own, first, 0, slack, equal_nan=True):
            own.copy_(first)
        return close
