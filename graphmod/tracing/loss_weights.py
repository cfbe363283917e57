"""The weights that a plan's loss holds or closes over, which are trained with the model but are no part of it."""

from typing import Any

from torch import nn

from graphmod import internals
from graphmod.tracing.snapshot import Snapshot


def loss_weights(loss: Any, model: nn.Module) -> nn.Module | None:
    """A module that has them, under the names that the code gives them. None if the loss trains nothing."""
    known = set(map(id, model.parameters()))
    holder = nn.Module()
    if isinstance(loss, nn.Module) and known.isdisjoint(map(id, loss.parameters())):
        holder.add_module("module", loss)
        known.update(map(id, loss.parameters()))
    table = internals.parameters_of(holder)
    for name, tensor in Snapshot([loss]).tensors:
        if tensor.requires_grad and tensor.is_leaf and id(tensor) not in known:
            table[f"{len(table)} {name}".replace(".", "_")] = tensor
    return holder if any(each.requires_grad for each in holder.parameters()) else None
