"""What the nodes of a split stage know of the pass that they run in."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from graphmod.calls.grouped import LocalPrograms
from graphmod.calls.losses import Counted
from graphmod.calls.randomness import RandomStream
from graphmod.calls.replicas import Replica, State, Weights
from graphmod.ir.codegen import Trail
from graphmod.ir.steps import Step
from graphmod.sharding.collectives import Group
from graphmod.tracing.declarations import following
from graphmod.tracing.specs import Partition


@dataclass(slots=True)
class ShardContext:
    """One worker's pass over one shard, number `index` of the `partition`."""

    index: int
    partition: Partition
    replica: Replica
    weights: Weights
    group: Group
    random: RandomStream
    trail: Trail | None
    autocast: bool
    guarded: bool  # Settled nodes run under the guard too.
    loss: Step | None  # The step whose result is a partial sum.
    lanes: Group | None = None  # Its group, if it is in one. Then `partition` and `group` are those of its lane.
    programs: LocalPrograms | None = None
    counted: Counted | None = None  # What that step's mean is over.
    checkpointed: bool = False
    gather: Callable[[int], Any] | None = None  # It puts together the weights of the stage's gathering of a number.

    @property
    def device(self) -> torch.device:
        return self.partition.devices[self.index]

    @property
    def rows(self) -> int:
        return self.partition.sizes[self.index]

    def call(self, state: State, tensors: list[torch.Tensor], function: Callable[..., Any], *operands: Any) -> Any:
        """`function(self, *operands)`, while the replica holds `tensors`. Afterwards only autograd holds those."""
        earlier = self.replica.bind(state, tensors)
        try:
            return self.follow(function, *operands)
        finally:
            self.replica.bind(state, earlier)

    def follow(self, function: Callable[..., Any], *operands: Any) -> Any:
        """`function(self, *operands)`. A graph or table that it calls runs as a plain module."""
        outer, following.mode = following.mode, self
        try:
            return function(self, *operands)
        finally:
            following.mode = outer

    def unit(self, function: Callable[..., Any], local: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With no guard, a declared call is a plain one."""
        return function(*args, **kwargs)

    def with_changes(self, **changes: Any) -> "ShardContext":
        return dataclasses.replace(self, **changes)
