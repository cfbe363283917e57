"""Giving every rank the batch that one device would have had."""

import pickle
from typing import Any

import torch
from torch import nn

from graphmod.distributed.batches import Batch
from graphmod.distributed.launch.joining import share_value
from graphmod.distributed.votes import barrier
from graphmod.distributed.world import current_world
from graphmod.errors import PlanError
from graphmod.storage.checkpoints import generators
from graphmod.tables import leaves, map_type


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """Pickling a view would send all of the dataset's memory."""
    is_view = tensor.layout is torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.clone() if is_view else tensor


def first_ranks_batch(batch: Any, model: nn.Module) -> Any:
    """It comes with rank 0's random state, so that noise which the step draws is the same on all."""
    world = current_world()
    if world is None or world.size == 1:
        return batch
    barrier(world, "taking a batch")
    devices, parcel = generators.accelerators_of(model, world), None
    divided = bool(leaves(batch, Batch))  # From `model.loader`.
    if world.rank == 0:
        sent = None if divided else map_type(torch.Tensor, lambda each: _compact(each.cpu()), batch)
        parcel = sent, pickle.dumps(generators.capture(devices))
    received, state = share_value(parcel, world.rank, world.broadcast_object)
    generators.restore(pickle.loads(state), devices)
    return received if world.rank and not divided else batch


def check_whole(loader: Any) -> None:
    for sampler in (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        if getattr(sampler, "num_replicas", 1) > 1:
            raise PlanError(
                f"the loader's {type(sampler).__name__} gives each rank a part of the data, and graphmod divides whole "
                "batches by itself.\n  Use the loader that you would on one device."
            )
