"""Moving weights to the devices that own them."""

from collections.abc import Iterable

import torch
from torch import nn

from graphmod import internals
from graphmod.sharding.transfers import move


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for table in internals.tensor_tables(module) for tensor in table.values() if tensor is not None]


def move_weights(owners: Iterable[tuple[nn.Module, torch.device]]) -> None:
    """Move each module's own tensors, as `.to()` would. A tied tensor goes to the first device that claims it."""
    owners = list(owners)
    claims: dict[int, torch.device] = {}
    for module, device in owners:
        for tensor in own_tensors(module):
            claims.setdefault(id(tensor), device)
    astray = [pair for pair in owners if any(each.device != claims[id(each)] for each in own_tensors(pair[0]))]
    moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for module, device in astray:
        for weight in module.parameters(recurse=False):
            if weight.grad is not None:
                claims[id(weight.grad)] = claims[id(weight)]

        def to_owner(tensor: torch.Tensor, device: torch.device = device) -> torch.Tensor:
            if isinstance(tensor, nn.Parameter):
                return move(tensor, claims.get(id(tensor), device))
            if id(tensor) not in moved:  # A tied buffer stays one tensor.
                moved[id(tensor)] = (tensor, move(tensor, claims.get(id(tensor), device)))
            return moved[id(tensor)][1]

        with torch.inference_mode(False), internals.no_function_modes():  # `Colocation` would hold them in place.
            internals.apply_to_own_tensors(module, to_owner)
