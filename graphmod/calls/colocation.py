"""Bringing an operation's tensors to one device, where a user's code would otherwise mix devices.

This is what lets a node read a plain tensor attribute, make `torch.ones(n)` with no device, or run whole while its
weights have several owners.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.sharding.transfers import move
from graphmod.tables import leaves, map_type
from graphmod.tracing import calls

# These are meant to take tensors from several devices.
_MAY_MIX = (
    calls.LIKE_FIRST | calls.LIKE_SECOND | calls.words("copy tensor_split __set__ grad backward") | {internals.PAD}
)


def colocate(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], device: torch.device, anchors: Collection[int] = ()
) -> tuple[Any, dict[str, Any]]:
    """Move tensors to the one that is written, else to the first whose id is in `anchors`, else to `device`."""
    if name == internals.PACK:
        return (args[0], args[1].cpu() if isinstance(args[1], torch.Tensor) else args[1], *args[2:]), kwargs
    tensors = leaves((args, kwargs), torch.Tensor)
    if name == "__set__" and len(tensors) == 2 and id(tensors[0]) in anchors:  # `weight.data = ...` keeps its owner.
        return (tensors[0], move(tensors[1], tensors[0].device)), kwargs
    if len(tensors) < 2 or name in _MAY_MIX or calls.is_metadata(name) or len({each.device for each in tensors}) == 1:
        return args, kwargs
    stays = None
    if isinstance(kwargs.get("out"), torch.Tensor):
        device = kwargs["out"].device
    elif name.startswith("_foreach"):  # These pair their lists up, and each pair may be on a device of its own.
        lists = [arg for arg in args if isinstance(arg, list | tuple) and leaves(arg, torch.Tensor)]
        paired = {id(each): list(map(move, each, [first.device for first in lists[0]])) for each in lists[1:]}
        for each in [arg for arg in args if isinstance(arg, torch.Tensor) and not arg.is_cpu]:  # One factor.
            copies = {device: move(each, device) for device in {first.device for first in lists[0]}}
            paired[id(each)] = [copies[first.device] for first in lists[0]]
        return tuple(paired.get(id(arg), arg) for arg in args), kwargs
    elif calls.is_in_place(func):
        device = tensors[0].device
    elif name in ("batch_norm", "instance_norm"):  # These write their running statistics.
        device = tensors[1].device
    else:
        device = next((tensor.device for tensor in tensors if id(tensor) in anchors), device)
        if name in calls.RECURRENT and not isinstance(args[3], bool):
            stays = args[1]  # A packed sequence's batch sizes.
    return map_type(torch.Tensor, lambda each: each if each is stays else move(each, device), (tuple(args), kwargs))


class Colocation(TorchFunctionMode):
    """For a node that runs whole. An operation with a weight runs where that weight is."""

    def __init__(self, device: torch.device, weights: Collection[int]) -> None:
        super().__init__()
        self._device, self._weights = device, weights
        self.needed = False  # It has moved a tensor, or the node has read data and may go another way next time.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = calls.name_of(func)
        moved, kwargs = colocate(func, name, args, internals.all_keywords(func, kwargs), self._device, self._weights)
        self.needed |= moved is not args or name in calls.READS
        return func(*moved, **kwargs)
