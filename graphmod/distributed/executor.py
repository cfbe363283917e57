"""The executor of one rank's share of a plan."""

from typing import Any

from torch import nn

from graphmod import internals
from graphmod.distributed import votes
from graphmod.distributed.batches import Batch
from graphmod.distributed.checksums import Checksums
from graphmod.distributed.drift import Drift
from graphmod.distributed.register import Register
from graphmod.distributed.runner import RankRunner
from graphmod.distributed.sharded_tensor import ShardedTensor, whole_of
from graphmod.errors import GraphError
from graphmod.planner.plan import Plan
from graphmod.replay.state import Replays
from graphmod.runtime.binding import Mode, Request
from graphmod.runtime.executor import Executor
from graphmod.runtime.runner import Execution, Runner
from graphmod.tables import leaves, map_type
from graphmod.tracing.loss_weights import loss_weights


class RankExecutor(Executor):
    """What is wrong with a call on one rank is raised on all."""

    plan: Plan

    def __init__(
        self,
        module: nn.Module,
        plan: Plan,
        register: Register,
        compile: dict[str, Any] | None = None,
        replays: Replays | None = None,
    ) -> None:
        world = register.world
        super().__init__(module, (world.device,) * world.size, plan, compile, replays)
        weights = loss_weights(plan.loss, module)
        others = {} if weights is None else dict(weights.named_parameters("loss"))
        self.register, self._checksums = register, Checksums(Drift(register, others))

    def fresh(self) -> Executor:
        return RankExecutor(self.module, self.plan, self.register)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        try:
            if internals.in_transform():
                raise GraphError("torch.func's transforms cannot follow a call across ranks. Use one process.")
            return super().bind(*self._plain((args, kwargs)))
        except Exception as error:
            self._share(error)
            raise

    def program(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode, target: Any = None
    ) -> tuple[Runner, list[Any]]:
        try:
            return super().program(args, kwargs, mode, self._plain(target))
        except Exception as error:
            self._share(error)
            raise

    def results(self, execution: Execution) -> list[Any]:
        return execution.results

    def _plain(self, given: Any) -> Any:
        """Gather what was computed from a sharded weight, and take the edits of a loader's batch."""
        if not leaves(given, (ShardedTensor, Batch)):
            return given
        return map_type(Batch, Batch.as_input, whole_of(given))

    def _share(self, error: Exception) -> None:
        self._checksums.restart()
        votes.share(self.register.world, error)

    def _lower(self, request: Request) -> Runner:
        return RankRunner(request, self._team, self.plan, self.register, self._checksums)
