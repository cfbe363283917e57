"""The ranks that save or load together, or one process alone."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from graphmod.distributed.launch.failures import Failure
from graphmod.distributed.votes import barrier
from graphmod.distributed.world import World

Value = TypeVar("Value")


class Team:
    """A rank that is busy with another `occasion`, as after `if rank == 0:`, is an error on all."""

    def __init__(self, world: World | None, occasion: str) -> None:
        if world:
            barrier(world, occasion)
        self.world = world
        self.rank, self.size = (world.rank, world.size) if world else (0, 1)

    def gather(self, value: Any) -> list[Any]:
        return self.world.all_gather_object(value) if self.world else [value]

    def report(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and none on the others."""
        values = [] if self.rank else [value] * self.size
        if self.world:
            dist.gather_object(value, values or None, 0, self.world.control)
        return values

    def each(self, action: Callable[[], Value]) -> Value:
        """Do something on every rank. If it fails on one, it raises on all, so that none is left waiting."""
        try:
            result = action()
        except Exception as error:
            self.gather(Failure.of(error, f"rank {self.rank}", ()) if self.world else None)
            raise
        if failure := next(filter(None, self.gather(None)), None):
            raise failure.error(())
        return result

    def first(self, action: Callable[[], Value]) -> Value:
        """Do something on rank 0, and give all ranks its result or its error."""
        result = self.each(lambda: None if self.rank else action())
        return self.world.broadcast_object(result) if self.world else result  # type: ignore[return-value]
