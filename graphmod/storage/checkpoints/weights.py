"""A module's state as this process holds it, and `gather_state_dict`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod.devices import CPU
from graphmod.distributed import states, traffic
from graphmod.distributed.traffic import Share
from graphmod.distributed.world import World
from graphmod.errors import GraphError, describe
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.ranked import RankedModel
from graphmod.sharding.holdings import Holding
from graphmod.storage.checkpoints.team import Team
from graphmod.tables import map_type
from graphmod.tracing.specs import is_dense


@dataclass(frozen=True)
class Piece:
    """One rank's share of a tensor of `shape`."""

    data: torch.Tensor
    shape: torch.Size
    share: Share

    @staticmethod
    def blank(shape: torch.Size, dtype: torch.dtype, share: Share) -> "Piece":
        like = share.of(torch.empty(shape, dtype=dtype, device="meta"))
        return Piece(torch.empty(like.shape, dtype=dtype, device=CPU), shape, share)

    @property
    def offsets(self) -> torch.Size:
        return torch.Size(self.share.start * (dim == self.share.dim) for dim in range(len(self.shape)))


@dataclass(frozen=True)
class Entry:
    """A value of the model on this rank. With no `holding`, every rank has all of it."""

    value: Any
    holding: Holding | None

    @property
    def dense(self) -> bool:
        return isinstance(self.value, torch.Tensor) and is_dense(self.value)

    @property
    def shape(self) -> torch.Size:
        return self.holding.seen.shape if self.holding and self.holding.seen.is_meta else self.value.shape

    def share(self, rank: int) -> Share | None:
        if self.holding is None:
            return Share()
        dim = self.holding.dim if len(self.holding.ranks) > 1 else None
        return traffic.share_of(self.holding.seen.shape, self.holding.ranks, dim, rank)

    def is_written_by(self, rank: int) -> bool:
        share = self.share(rank)
        return share is not None and (share.dim is not None or rank == min(self.holding.ranks if self.holding else [0]))


class Weights:
    """Any module: a plain one, or a parallelized one in one process or many."""

    def __init__(self, model: nn.Module, user: str) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{user} needs a model, and was given {describe(model)} in its place.")
        if isinstance(model, RankedModel):
            model._register.refresh()
        self.module = model.module if isinstance(model, ParallelModel) else model
        self.world: World | None = getattr(model, "_world", None)
        self.holdings: Sequence[Holding] = getattr(model, "_holdings", ())
        self._homes: Mapping[nn.Module | None, int] = getattr(model, "_homes", {})
        self.spare = getattr(model, "_spare", None)  # What a rank with nothing to train gives its optimizer.
        named = {name: holding for holding in self.holdings for name in holding.names}
        behind = states.holdings_by_key(self.module, self.holdings)
        with states.showing_own(self.module, self.holdings):
            self.state = self.module.state_dict(keep_vars=True)
            self.parameters = {name: Entry(each, named.get(name)) for name, each in self.module.named_parameters()}
        self.entries = {key: Entry(value, behind.get(key)) for key, value in self.state.items()}
        if absent := [key for key, value in self.state.items() if isinstance(value, torch.Tensor) and value.is_meta]:
            raise GraphError(
                f"{user} found {absent[0]!r} on the meta device.\n  Pass the model that parallelize returned."
            )

    def first_keys(self) -> dict[str, str]:
        """For each key, the first under which the same tensor stands."""
        firsts: dict[int, str] = {}
        return {
            key: firsts.setdefault(id(each.value), key) if each.dense else key for key, each in self.entries.items()
        }

    def others(self, rank: int) -> dict[str, Any]:
        """What is no dense tensor, such as a module's extra state, from the first rank that runs that module."""
        modules, found = dict(self.module.named_modules(remove_duplicate=False)), {}
        for key, entry in self.entries.items():
            home = (
                min(entry.holding.ranks) if entry.holding else self._homes.get(modules.get(key.rpartition(".")[0]), 0)
            )
            if not entry.dense and rank == home:
                found[key] = map_type(torch.Tensor, lambda each: each.detach().to(CPU, copy=True), entry.value)
        return found

    def load(self, values: dict[str, Any]) -> None:
        state = self.module.state_dict()  # It carries the modules' versions.
        state.clear()
        state.update(values)
        if self.world:
            states.load_state_dict(self.module, self.holdings, self.world, state)
        else:
            self.module.load_state_dict(state)


def _whole(entry: Entry, world: World | None, everywhere: bool) -> torch.Tensor:
    if world is None:
        return entry.value.detach().to(CPU, copy=True)
    like = torch.empty(entry.shape, dtype=entry.value.dtype, device="meta")
    ranks, dim = (entry.holding.ranks, entry.holding.dim) if entry.holding else ((0,), None)
    whole = traffic.collect(entry.value, like, ranks, dim, world)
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
    others = {key: value for part in team.gather(weights.others(team.rank)) for key, value in part.items()}
    for key, first in weights.first_keys().items():
        if key in others or key != first:
            state[key] = others[key] if key in others else state[first]
        else:
            state[key] = _whole(weights.entries[key], team.world, not rank0_only)
    return {} if rank0_only and team.rank else state
