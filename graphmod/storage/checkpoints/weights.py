"""A module's state as this process holds it, and `gather_state_dict`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU
from graphmod.distributed import traffic
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of, wrap
from graphmod.distributed.world import World
from graphmod.errors import GraphError, describe
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.ranked import RankedModel
from graphmod.sharding.holdings import Sharding, Share
from graphmod.storage.checkpoints.team import Team
from graphmod.tables import map_type
from graphmod.tracing.specs import is_dense


@dataclass(frozen=True)
class Piece:
    """One rank's share of a tensor of `shape`."""

    data: torch.Tensor
    shape: torch.Size
    share: Share


def written_piece(tensor: torch.Tensor, rank: int) -> Piece | None:
    """What this rank writes of a tensor, so that all together write it once."""
    if not isinstance(tensor, ShardedTensor):
        return None if rank else Piece(tensor, tensor.shape, Share())
    share = tensor.share
    return Piece(tensor.piece, tensor.shape, share) if share and rank in tensor.sharding.suppliers else None


def room_for(like: Any, key: str, stored: Any, pieces: dict[str, Piece]) -> torch.Tensor:
    """A tensor that has the values under `key` once `pieces` are read, sharded if `like` is and has that shape."""
    shape, dtype = stored.size, stored.properties.dtype
    if not isinstance(like, ShardedTensor) or like.shape != shape:
        pieces[key] = Piece(torch.empty(shape, dtype=dtype, device=CPU), shape, Share())
        return pieces[key].data
    piece = torch.empty_like(like.piece, dtype=dtype)
    if share := like.share:
        pieces[key] = Piece(piece, shape, share)
    return wrap(piece, like, like.sharding, like.world)


class Weights:
    """Any module: a plain one, or a parallelized one in one process or many."""

    def __init__(self, model: nn.Module, user: str) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{user} needs a model, and was given {describe(model)} in its place.")
        self.world: World | None = None
        self._homes: dict[nn.Module, int] = {}
        for each in model.modules():
            if isinstance(each, RankedModel):
                each._register.refresh()
                self.world = each._world
                self._homes |= {each.module.get_submodule(path): rank for path, rank in each._holders.homes.items()}
        self.module = model.module if isinstance(model, ParallelModel) else model
        self.state = self.module.state_dict(keep_vars=True)
        for key, value in self.state.items():  # A hook may have put a view in a weight's place.
            if isinstance(value, ShardedTensor) and not value.is_in(value.sharding):
                self.state[key] = value.full_tensor()
        self.parameters = dict(self.module.named_parameters())
        for tensor in self.state.values():
            if isinstance(tensor, ShardedTensor):
                self.world = tensor.world
        if absent := [key for key, value in self.state.items() if isinstance(value, torch.Tensor) and value.is_meta]:
            raise GraphError(
                f"{user} found {absent[0]!r} on the meta device.\n  Pass the model that parallelize returned."
            )

    def is_dense(self, key: str) -> bool:
        """Extra state is not, whatever its type, since only the rank that runs its module has it up to date."""
        value = self.state[key]
        return isinstance(value, torch.Tensor) and is_dense(value) and not key.endswith(internals.EXTRA_STATE)

    def first_keys(self) -> dict[str, str]:
        """For each key, the first under which the same tensor stands."""
        firsts: dict[int, str] = {}
        return {
            key: firsts.setdefault(id(each), key) if self.is_dense(key) else key for key, each in self.state.items()
        }

    def others(self, rank: int) -> dict[str, Any]:
        """What is no dense tensor, such as a module's extra state, from the first rank that runs that module."""
        modules, found = dict(self.module.named_modules(remove_duplicate=False)), {}
        for key, value in self.state.items():
            owner = modules.get(key.rpartition(".")[0])
            if not self.is_dense(key) and rank == (0 if owner is None else self._homes.get(owner, 0)):
                found[key] = map_type(torch.Tensor, _copy_here, value)
        return found

    def load(self, values: dict[str, Any]) -> None:
        state = self.module.state_dict()  # It carries the modules' versions.
        state.clear()
        state.update(values)
        self.module.load_state_dict(state)


def _copy_here(tensor: torch.Tensor) -> torch.Tensor:
    """By one rank alone. Pickling refuses a tensor of which it has only a part."""
    if isinstance(tensor, ShardedTensor):
        tensor = tensor.piece if tensor.is_in(tensor.sharding) and tensor.is_whole_here else tensor
    return tensor if isinstance(tensor, ShardedTensor) else tensor.detach().to(CPU, copy=True)


def _whole(tensor: torch.Tensor, world: World | None, everywhere: bool) -> torch.Tensor:
    if world is None:
        return tensor.detach().to(CPU, copy=True)
    like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    sharding = tensor.sharding if isinstance(tensor, ShardedTensor) else Sharding((0,))
    whole = traffic.collect(piece_of(tensor), like, sharding, world)
    if everywhere:
        whole = torch.empty_like(like, device=CPU) if world.rank else whole
        traffic.broadcast(whole, world)
    return whole


def gather_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Any]:
    """A copy of the model's whole `state_dict` on the CPU, which the plain graph loads strictly.

    Across ranks, all must call it, and each gets all of it. With `rank0_only`, the others get an empty dict.
    """
    weights = Weights(model, "gather_state_dict")
    team, state = Team(weights.world, "in gather_state_dict" + " with rank0_only" * rank0_only), weights.state
    firsts = weights.first_keys()
    others = {key: value for part in team.gather(weights.others(team.rank)) for key, value in part.items()}
    for key, first in firsts.items():
        if key in others or key != first:
            state[key] = others[key] if key in others else state[first]
        else:
            state[key] = _whole(state[key], team.world, not rank0_only)
    return {} if rank0_only and team.rank else state
