"""The model that `parallelize` returns in a job with one process for each device."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn

from graphmod.distributed import traffic, votes
from graphmod.distributed.accumulation import Skip
from graphmod.distributed.batches import Batch
from graphmod.distributed.executor import RankExecutor
from graphmod.distributed.generation import is_cache, running_in_place
from graphmod.distributed.holders import Holders
from graphmod.distributed.loader import Loader
from graphmod.distributed.register import Register
from graphmod.distributed.run import RankRun
from graphmod.distributed.sharded_tensor import ShardedTensor
from graphmod.distributed.slots import find_slots, replaced
from graphmod.distributed.world import World
from graphmod.errors import GraphError
from graphmod.parallel.model import ParallelModel
from graphmod.planner.plan import Plan
from graphmod.runtime.executor import Executor
from graphmod.runtime.run import Run
from graphmod.tables import map_type
from graphmod.tracing.specs import Partition


class RankedModel(ParallelModel):
    """Its tensors have their whole shapes on every rank. All ranks must make the same calls of it."""

    _world: World
    _register: Register
    _holders: Holders

    def __init__(
        self, module: nn.Module, plan: Plan, compile: Any, register: Register, holders: Holders, replay: bool = False
    ) -> None:
        super().__init__(module, plan, compile, replay)
        vars(self).update(_world=register.world, _register=register, _holders=holders)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled() and any(map(is_cache, (*inputs, *named.values()))):
            return _in_place(self.module, self.module, self._world, inputs, named)
        return self._call_executor(inputs, named)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name in _TOGETHER:
            return functools.update_wrapper(functools.partial(_TOGETHER[name], self.module, self._world), value)
        return value

    def loader(self, dataset: Any, batch_size: int = 1, **options: Any) -> Loader:
        return Loader(dataset, batch_size, self._world, self._partition, **options)

    @contextlib.contextmanager
    def no_sync(self, *, sharded: bool = True) -> Iterator[None]:
        accumulation = self._register.accumulation
        before, accumulation.skip = accumulation.skip, Skip.ALL if sharded else Skip.REPLICAS
        try:
            yield
        finally:
            accumulation.skip = before

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Casts work as usual. The plan decides on the device."""
        self._register.cast(fn)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "RankedModel":
        """Each rank copies its own share, with no communication."""
        self._register.survey()
        module, plan, holdings = copy.deepcopy((self.module, self.plan, self._register.holdings), memo)
        twin = RankedModel(module, plan, self._compile, Register(module, holdings, self._world), self._holders)
        twin.training = self.training
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise GraphError(
            "a model that is spread over ranks cannot be pickled, as this rank has only its share.\n"
            "  Use gather_state_dict(model) for the weights, or save_checkpoint."
        )

    def _partition(self, rows: int) -> Partition:
        """The first worker of a group reads its rows, so that all have the same even if they are drawn at random."""
        first, degree = self._holders.first, self.plan.degree
        sizes = [len(node.workers) for node in self.plan.nodes]
        widest = max((size if size % degree else size // degree for size in sizes), default=1)
        microbatches = min(self.plan.microbatches, max(1, rows // widest))
        readers = first if len(first) % degree else first[::degree]
        return Partition.over(rows, readers, self._own_executor().devices, microbatches, shares=self.plan.shares)

    def _executors(self) -> Callable[[nn.Module], Executor]:
        return functools.partial(
            RankExecutor, plan=self.plan, register=self._register, compile=self._compile, replays=self._replays
        )

    def _run(self, executor: Executor, inputs: tuple[Any, ...], named: dict[str, Any]) -> Run:
        assert isinstance(executor, RankExecutor)
        return RankRun(executor, inputs, named)


def _save_pretrained(module: Any, world: World, /, *args: Any, **kwargs: Any) -> None:
    """The model's own method, on rank 0, which has all of it on its host meanwhile."""
    votes.barrier(world, "in save_pretrained")
    wholes = []
    for slots in find_slots(module):
        if isinstance(tensor := slots.tensor, ShardedTensor):
            whole = traffic.collect(tensor.piece, tensor, tensor.sharding, world)
            wholes.append((slots, slots.dressed(whole)))
    with votes.together(world):
        if world.rank == 0:
            with replaced(wholes):
                module.save_pretrained(*args, **kwargs)
    votes.barrier(world, "ending save_pretrained")


def _in_place(function: Callable[..., Any], module: nn.Module, world: World, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_type(Batch, Batch.whole, (args, kwargs))
    with torch.no_grad(), running_in_place(module, world):
        return function(*args, **kwargs)


def _generate(module: Any, world: World, /, *args: Any, **kwargs: Any) -> Any:
    return _in_place(module.generate, module, world, args, kwargs)


_TOGETHER: dict[str, Callable[..., Any]] = {"generate": _generate, "save_pretrained": _save_pretrained}
