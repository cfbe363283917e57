"""Looking up who holds a tensor that a module has, and keeping that right while users and modules replace tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

from graphmod.distributed.accumulation import Accumulation
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of, shard, wrap
from graphmod.distributed.slots import Slots, find_slots
from graphmod.distributed.world import World
from graphmod.errors import PlanError
from graphmod.sharding.holdings import Holding, Sharding
from graphmod.tables import leaves


class Register:
    """All ranks make it together. A tensor that it does not know, such as the loss's weight, is held by all."""

    def __init__(self, module: nn.Module, holdings: Sequence[Holding], world: World) -> None:
        self.world, self.holdings, self._module = world, list(holdings), module
        self._slots: list[Slots | None] = [None] * len(holdings)
        self._numbers: dict[int, int] = {}
        self.moves = 0
        self.replicated, self.accumulation = Sharding(world.ranks), Accumulation(world)
        for sharding in dict.fromkeys(each.sharding for each in holdings):
            for ranks in dict.fromkeys([*sharding.replica_sets, *map(sharding.peers, sharding.ranks)]):
                if len(ranks) > 1:
                    world.group(ranks, "data")
        self.survey()

    def current(self, number: int) -> torch.Tensor | None:
        """What the module has now in a holding's place."""
        slots = self._slots[number]
        return slots.get() if slots else None

    def refresh(self) -> None:
        """A tensor that has taken another's place in a module takes its sharding too, unless it has a history."""
        for number, (holding, slots) in enumerate(zip(self.holdings, self._slots, strict=True)):
            tensor = self.current(number)
            if tensor is holding.tensor or tensor is None or slots is None or not tensor.is_leaf:
                continue
            holding.tensor = slots.tensor = tensor
            if isinstance(tensor, ShardedTensor) and not tensor.is_in(holding.sharding):
                raise PlanError(
                    f"{holding.names[0]!r} was replaced by a tensor that other ranks hold.\n"
                    "  Assign its full_tensor(), or call parallelize again."
                )
            if not isinstance(tensor, ShardedTensor) and holding.sharding != self.replicated:
                with torch.inference_mode(False):
                    slots.fill(shard(tensor.detach(), holding.sharding, self.world))
        self._numbers = {id(holding.tensor): number for number, holding in enumerate(self.holdings)}

    def survey(self) -> None:
        """Also find the tensors that have moved or are new, as under a parametrization."""
        self.refresh()
        found = {id(each.tensor): each for each in find_slots(self._module) if each.tensor.is_leaf}
        lent = [slots if slots and not getattr(slots.get(), "is_leaf", True) else None for slots in self._slots]
        self._slots = [found.pop(id(holding.tensor), slots) for holding, slots in zip(self.holdings, lent, strict=True)]
        for slots in found.values():
            tensor = slots.tensor
            sharding = tensor.sharding if isinstance(tensor, ShardedTensor) else self.replicated
            if isinstance(tensor, ShardedTensor) and not tensor.is_in(sharding):
                raise PlanError(f"{slots.names[0]!r} is a view of a sharded tensor.\n  Assign its full_tensor().")
            self.holdings.append(Holding(tuple(slots.names), sharding, tensor))
            self._slots.append(slots)
        self.refresh()

    def follow(self) -> None:
        """Note where another model's plan has put tensors that this one holds, and does not use."""
        for holding in self.holdings:
            if isinstance(tensor := holding.tensor, ShardedTensor) and tensor.sharding != holding.sharding:
                holding.sharding = tensor.sharding
                self.moves += 1

    def cast(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Convert every tensor as `Module.to` would, but leave it on this rank's device."""
        self.survey()
        for holding in self.holdings:
            for tensor in leaves([holding.tensor.grad, holding.tensor], torch.Tensor):
                tensor.data = function(tensor.detach()).to(self.world.device)

    def write(self, holding: Holding, whole: torch.Tensor) -> None:
        """Take this rank's share of a tensor's new values. A meta tensor gives the shape, to a rank with no share."""
        tensor, sharding = holding.tensor, holding.sharding
        if whole.is_meta:
            assert isinstance(tensor, ShardedTensor)
            piece = tensor.piece.detach() if tensor.is_whole_here else tensor.piece.to(whole.dtype)
            tensor.data = wrap(piece, whole, sharding, self.world)
        elif tensor.shape == whole.shape and tensor.dtype == whole.dtype:
            piece_of(tensor).data.copy_(sharding.piece_of(whole, self.world.rank))
        else:
            tensor.data = whole.to(self.world.device, copy=True)

    @contextlib.contextmanager
    def on_copies(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Within the block every tensor has converted data of its own, and no gradient."""
        self.survey()
        saved = [(each.tensor, each.tensor.data, each.tensor.grad) for each in self.holdings]
        try:
            for tensor, data, _ in saved:
                tensor.grad, tensor.data = None, convert(data).clone()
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

    def sharding(self, tensor: torch.Tensor) -> Sharding:
        holding = self.find(tensor)
        return holding.sharding if holding else self.replicated
