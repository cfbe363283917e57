"""`state_dict` and `load_state_dict` for a module of which this rank holds a share."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from graphmod.ranks.holdings import Holding
from graphmod.ranks.slots import find_slots, replaced
from graphmod.ranks.traffic import share_of
from graphmod.ranks.world import World


def showing_own(module: nn.Module, holdings: Sequence[Holding]) -> contextlib.AbstractContextManager[None]:
    """Within the block, modules hold this rank's slices and empty tensors in place of their meta stand-ins."""
    own = {id(holding.seen): holding.own for holding in holdings if holding.seen is not holding.own}
    return replaced((slots, own[id(slots.tensor)]) for slots in find_slots(module) if id(slots.tensor) in own)


def own_state_dict(module: nn.Module, holdings: Sequence[Holding], world: World, *args: Any, **kwargs: Any) -> Any:
    """What this rank holds, with slices as they are."""
    with showing_own(module, holdings):
        state = module.state_dict(*args, **kwargs)
    prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
    for holding in holdings:
        for name in holding.names if world.rank not in holding.ranks else ():
            state.pop(prefix + name, None)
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
    with showing_own(module, holdings):
        saved = module.state_dict().keys()
        for holding in holdings:
            share = share_of(holding.seen.shape, holding.ranks, holding.dim, world.rank)
            for name in holding.names if holding.seen is not holding.own else ():
                value = state.get(name)
                whole = isinstance(value, torch.Tensor) and value.shape == holding.seen.shape
                if share and whole:
                    shares[name] = share.of(state[name])
                elif not share and name in saved and (whole or value is None):
                    shares[name] = holding.own
        return module.load_state_dict(shares, strict)
