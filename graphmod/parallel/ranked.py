"""The model that `parallelize` returns in a job with one process for each device."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from graphmod.distributed.executor import RankExecutor
from graphmod.distributed.holders import Holders
from graphmod.distributed.loader import Loader
from graphmod.distributed.register import Register
from graphmod.distributed.run import RankRun
from graphmod.distributed.world import World
from graphmod.errors import GraphError
from graphmod.parallel.model import ParallelModel
from graphmod.planner.plan import Plan
from graphmod.runtime.executor import Executor
from graphmod.runtime.run import Run
from graphmod.tracing.specs import Partition


class RankedModel(ParallelModel):
    """Its tensors have their whole shapes on every rank. All ranks must make the same calls of it."""

    _world: World
    _register: Register
    _holders: Holders

    def __init__(self, module: nn.Module, plan: Plan, compile: Any, register: Register, holders: Holders) -> None:
        super().__init__(module, plan, compile)
        vars(self).update(_world=register.world, _register=register, _holders=holders)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        return self._call_executor(inputs, named)

    def run(self, /, *inputs: Any, **named: Any) -> Run:
        executor = self._own_executor()
        assert isinstance(executor, RankExecutor)
        return RankRun(executor, inputs, named)

    def loader(self, dataset: Any, batch_size: int = 1, **options: Any) -> Loader:
        return Loader(dataset, batch_size, self._world, self._partition, **options)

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
        widest = max((len(node.workers) for node in self.plan.nodes), default=1)
        microbatches = min(self.plan.microbatches, max(1, rows // widest))
        return Partition.over(rows, self._holders.first, self._own_executor().devices, microbatches)

    def _new_executor(self) -> Executor:
        return RankExecutor(self.module, self.plan, self._register, self._compile)
