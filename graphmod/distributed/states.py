"""`state_dict` and `load_state_dict` for a module of which this rank holds a share."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from graphmod.distributed.slots import find_slots, replaced
from graphmod.distributed.traffic import share_of
from graphmod.distributed.world import World
from graphmod.sharding.holdings import Holding


def showing_own(module: nn.Module, holdings: Sequence[Holding]) -> contextlib.AbstractContextManager[None]:
    """Within the block, modules hold this rank's slices and empty tensors in place of their meta stand-ins."""
    own = {id(holding.seen): holding.own for holding in holdings if holding.seen is not holding.own}
    return replaced((slots, own[id(slots.tensor)]) for slots in find_slots(module) if id(slots.tensor) in own)


def holdings_by_key(module: nn.Module, holdings: Sequence[Holding]) -> dict[str, Holding]:
    """The holding behind each key of the state dict. A hook may have given it a key that is none of its names."""
    named = {holding.names[0]: holding for holding in holdings}
    behind = {id(slots.tensor): named.get(slots.names[0]) for slots in find_slots(module)}
    state = module.state_dict(keep_vars=True)
    return {key: holding for key, value in state.items() if (holding := behind.get(id(value)))}


def own_state_dict(module: nn.Module, holdings: Sequence[Holding], world: World, *args: Any, **kwargs: Any) -> Any:
    """What this rank holds, with slices as they are."""
    with showing_own(module, holdings):
        state = module.state_dict(*args, **kwargs)
    prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
    for key, holding in holdings_by_key(module, holdings).items():
        if world.rank not in holding.ranks:
            state.pop(prefix + key, None)
    return state


def load_state_dict(
    module: nn.Module,
    holdings: Sequence[Holding],
    world: World,
    state: Mapping[str, Any],
    strict: bool = True,
    assign: bool = False,
) -> Any:
    """Take this rank's share of a whole state dict, or load one that `own_state_dict` gave on this rank."""
    if assign:
        raise ValueError("across ranks, load_state_dict copies values into the placed weights. Leave out assign=True.")
    shares: Any = copy.copy(state) if isinstance(state, dict) else dict(state)
    for key, holding in holdings_by_key(module, holdings).items():
        share, value = share_of(holding.seen.shape, holding.ranks, holding.dim, world.rank), state.get(key)
        whole = isinstance(value, torch.Tensor) and value.shape == holding.seen.shape
        if share and whole:
            shares[key] = share.of(state[key])
        elif not share and (whole or value is None):
            shares[key] = holding.own
    with showing_own(module, holdings):
        return module.load_state_dict(shares, strict)
