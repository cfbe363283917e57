"""Between the whole tensors of a trainer's checkpoint and the ranks' shares."""

from typing import Any

import torch

from graphmod.distributed import traffic
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of, shard, whole_of
from graphmod.pretrained.stored import Location, Stored
from graphmod.sharding.holdings import Share
from graphmod.storage.checkpoints.team import Team
from graphmod.storage.checkpoints.weights import Weights
from graphmod.tables import map_type


def gathered(state: Any) -> Any:
    """A table with each sharded tensor whole on rank 0's host. All ranks call it."""
    wholes: dict[int, torch.Tensor] = {}

    def gather(tensor: ShardedTensor) -> torch.Tensor:
        if not tensor.is_in(tensor.sharding):
            return tensor.full_tensor()
        if (key := id(tensor._memory)) not in wholes:  # Tied weights are stored once.
            wholes[key] = traffic.collect(tensor.piece, tensor, tensor.sharding, tensor.world)
        return wholes[key]

    return map_type(ShardedTensor, gather, state)


def extra_states(model: torch.nn.Module) -> dict[str, Any]:
    """Each from the rank that runs its module."""
    weights = Weights(model, "a checkpoint")
    team = Team(weights.world, "in a checkpoint")
    return {key: each for part in team.gather(weights.others(team.rank)) for key, each in part.items()}


def beside(weight: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A weight's gradient or running average, wherever that weight now is."""
    if isinstance(weight, ShardedTensor) and tensor.shape == weight.shape:
        in_place = isinstance(tensor, ShardedTensor) and tensor.is_in(weight.sharding)
        return tensor if in_place else shard(whole_of(tensor), weight.sharding, weight.world)
    return whole_of(tensor).to(weight.device)


def _placed_like(weight: torch.Tensor, state: dict[str, Any], group: dict[str, Any]) -> dict[str, Any]:
    """An optimizer's state for one weight. Its count of steps is whole, and unless a kernel reads it, on the host."""
    placed = {key: each for key, each in state.items() if key != "step"}
    placed = state | map_type(torch.Tensor, lambda each: beside(weight, each), placed)
    if "step" in state and (group.get("fused") or group.get("capturable")):
        placed["step"] = torch.as_tensor(state["step"], device=weight.device)
    return placed


def follow_weights(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if state := optimizer.state.get(weight):
                state.update(_placed_like(weight, state, group))


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Only a rank's share reaches its device."""
    state = dict(saved["state"])
    for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for weight, number in zip(group["params"], numbered["params"], strict=False):
            if number in state:
                state[number] = _placed_like(weight, state[number], group)
    optimizer.load_state_dict(saved | {"state": state})


def load_weights(model: torch.nn.Module, path: Location) -> None:
    """In place, with each rank reading its share."""
    stored = Stored(model, path)
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            share = tensor.share if isinstance(tensor, ShardedTensor) else Share()
            if share and tensor in stored:
                stored.read(tensor, piece_of(tensor).detach(), share)
    stored.finish()
