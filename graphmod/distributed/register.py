"""Looking up who holds a tensor that a module has, and keeping that right while users and modules replace tensors."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.calls.owners import own_tensors
from graphmod.devices import CPU
from graphmod.distributed.slots import find_slots, replaced
from graphmod.distributed.traffic import share_of
from graphmod.distributed.world import World
from graphmod.errors import PlanError
from graphmod.sharding.holdings import Holding
from graphmod.tables import leaves

_TRAINED = operator.attrgetter("requires_grad")


class Register:
    """All ranks make it together. A tensor that it does not know, such as the loss's weight, is held by all."""

    def __init__(self, module: nn.Module, holdings: Sequence[Holding], world: World) -> None:
        self.world, self.holdings = world, holdings
        slots = {id(each.tensor): each for each in find_slots(module)}
        self.slots = [slots[id(holding.seen)] for holding in holdings]
        self._trained = [holding.seen.requires_grad for holding in holdings]
        self._versions = [internals.version(holding.seen) for holding in holdings]
        self._numbers: dict[int, int] = {}
        for ranks in dict.fromkeys(each.ranks for each in holdings if len(each.ranks) > 1):
            world.group(ranks, "data")
        self.refresh()

    def refresh_shares(self) -> None:
        """Follow what was done to tensors that this rank lacks. Any other change fails a region's entry check."""
        if self._partial and self._marks() != self._marked:
            self.refresh()

    def refresh(self) -> None:
        for number, (holding, slots) in enumerate(zip(self.holdings, self.slots, strict=True)):
            tensor = slots.get()
            if holding.sliced and (tensor is not holding.seen or internals.version(tensor) != self._versions[number]):
                slots.put(holding.seen)
                self._versions[number] = internals.version(holding.seen)
                raise PlanError(
                    f"{holding.names[0]!r} is sliced across ranks, so its module has only a stand-in, and changing that"
                    " has no effect.\n  Use model.apply or model.load_state_dict, or change it before parallelize."
                )
            if tensor is not holding.seen and tensor is not None:
                holding.seen = tensor
                holding.own = tensor if self.world.rank in holding.ranks else holding.own
            if holding.own is not holding.seen and isinstance(
                holding.own, nn.Parameter
            ):  # Either may have been frozen.
                changed = holding.own if holding.own.requires_grad != self._trained[number] else holding.seen
                holding.own.requires_grad = holding.seen.requires_grad = self._trained[number] = changed.requires_grad
        self._numbers = {id(holding.seen): number for number, holding in enumerate(self.holdings)}
        partial = [holding for holding in self.holdings if holding.own is not holding.seen]
        self._partial = [tensor for holding in partial for tensor in (holding.own, holding.seen)]
        self._stand_ins = [holding.seen for holding in partial]
        self._marked = self._marks()

    def _marks(self) -> list[Any]:
        with internals.no_function_modes():
            return [*map(_TRAINED, self._partial), *map(internals.version, self._stand_ins)]

    def cast(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Convert every tensor as `Module.to` would, but leave it on this rank's device."""
        self.refresh()
        for holding in self.holdings:
            for tensor in leaves([holding.own.grad, holding.own], torch.Tensor):
                tensor.data = function(tensor.detach()).to(self.world.device)
            if holding.seen is not holding.own:
                holding.seen.data = holding.seen.detach().to(holding.own.dtype)

    def whole(self, holding: Holding, own: torch.Tensor | None) -> torch.Tensor | None:
        """Put a tensor or its gradient together on every rank's host, from each one's `own` part."""
        suppliers = holding.ranks if holding.sliced else holding.ranks[:1]
        given = own.detach().to(CPU, copy=True) if own is not None and self.world.rank in suppliers else None
        parts = [part for part in self.world.all_gather_object(given) if part is not None]
        return None if not parts else torch.cat(parts, holding.dim or 0) if len(parts) > 1 else parts[0]

    def write(self, holding: Holding, whole: torch.Tensor) -> None:
        """Take this rank's share of a tensor's new values."""
        if share := share_of(whole.shape, holding.ranks, holding.dim, self.world.rank):
            own, part = holding.own, share.of(whole.detach())
            if own.shape == part.shape and own.dtype == part.dtype:
                own.data.copy_(part)
            else:
                own.data = part.to(own.device, copy=True)

    def apply(self, module: nn.Module, function: Callable[[nn.Module], None]) -> None:
        """As `module.apply`. Each module has its own tensors whole on every rank, for as long as it is visited."""
        for child in module.children():
            self.apply(child, function)
        self.refresh()
        numbers = [number for each in own_tensors(module) if (number := self.number(each)) is not None]
        spread = [(self.holdings[at], self.slots[at]) for at in dict.fromkeys(numbers)]
        spread = [(each, slots) for each, slots in spread if each.ranks != self.world.ranks or each.sliced]
        wholes = [self.whole(holding, holding.own) for holding, _ in spread]
        lent = [
            (slots, slots.dressed(whole.to(self.world.device)).requires_grad_(holding.seen.requires_grad))
            for (holding, slots), whole in zip(spread, wholes, strict=True)
            if whole is not None
        ]
        with replaced(lent):
            function(module)
            for holding, slots in spread:
                self.write(holding, now := slots.get())
                holding.own.requires_grad = holding.seen.requires_grad = now.requires_grad

    @contextlib.contextmanager
    def on_copies(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Within the block every tensor has converted data of its own, and no gradient."""
        self.refresh()
        tensors = {id(tensor): tensor for each in self.holdings for tensor in (each.own, each.seen)}.values()
        saved = [(tensor, tensor.data, tensor.grad) for tensor in tensors]
        try:
            for tensor in tensors:
                tensor.grad, tensor.data = None, convert(tensor.detach()).clone()
            yield
        finally:
            for tensor, data, grad in saved:
                tensor.grad, tensor.data = None, data
                tensor.grad = grad

    def number(self, tensor: torch.Tensor) -> int | None:
        return self._numbers.get(id(tensor))

    def find(self, tensor: torch.Tensor) -> Holding | None:
        number = self._numbers.get(id(tensor))
        return None if number is None else self.holdings[number]

    def is_whole_at(self, tensor: torch.Tensor, rank: int) -> bool:
        holding = self.find(tensor)
        return holding is None or holding.is_whole_at(rank)
