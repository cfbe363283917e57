"""The model that `parallelize` returns in a job with one process for each device."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn

from graphmod.distributed import states
from graphmod.distributed.absent import refuse_stock_clipping
from graphmod.distributed.executor import RankExecutor
from graphmod.distributed.holders import Holders
from graphmod.distributed.loader import Loader
from graphmod.distributed.placing import place_weights
from graphmod.distributed.register import Register
from graphmod.distributed.run import RankRun
from graphmod.distributed.world import World, start_all_gather
from graphmod.errors import GraphError
from graphmod.parallel.model import ParallelModel
from graphmod.planner.plan import Plan
from graphmod.runtime.executor import Executor
from graphmod.runtime.run import Run
from graphmod.sharding.holdings import Holding
from graphmod.tracing.specs import Partition

_SPARE = "<none>"


class RankedModel(ParallelModel):
    """Its parameters, buffers and `state_dict` are this rank's own. All ranks must make the same calls of it."""

    _world: World
    _holdings: list[Holding]
    _register: Register
    _spare: nn.Parameter | None
    _first: tuple[int, ...]
    _homes: dict[nn.Module, int]

    def __init__(self, module: nn.Module, plan: Plan, compile: Any, world: World, holders: Holders) -> None:
        super().__init__(module, plan, compile)
        holdings = place_weights(module, holders.places, world)
        # An optimizer refuses an empty list, and a `GradScaler` must see an overflow on every rank.
        trains = any(each.own.requires_grad and each.own.numel() and world.rank in each.ranks for each in holdings)
        spare = None if trains else nn.Parameter(torch.zeros(1, device=world.device))
        register = Register(module, holdings, world)
        vars(self).update(_world=world, _holdings=holdings, _register=register, _spare=spare, _first=holders.first)
        vars(self)["_homes"] = {module.get_submodule(path): rank for path, rank in holders.homes.items()}

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        return self._call_executor(inputs, named)

    def run(self, /, *inputs: Any, **named: Any) -> Run:
        executor = self._own_executor()
        assert isinstance(executor, RankExecutor)
        return RankRun(executor, inputs, named)

    def loader(self, dataset: Any, batch_size: int = 1, **options: Any) -> Loader:
        return Loader(dataset, batch_size, self._world, self._partition, **options)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        if any(each.ranks != self._world.ranks or each.sliced for each in self._holdings):
            refuse_stock_clipping()
        yield from self._own(self.module.named_parameters(prefix, recurse, remove_duplicate))
        if self._spare is not None and recurse:
            yield (f"{prefix}.{_SPARE}" if prefix else _SPARE), self._spare

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        return self._own(self.module.named_buffers(prefix, recurse, remove_duplicate))

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._register.refresh()
        return states.own_state_dict(self.module, self._holdings, self._world, *args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._register.refresh()
        return states.load_state_dict(self.module, self._holdings, self._world, *args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._register.apply(self.module, fn)
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Casts work as usual. The plan decides on the device."""
        self._register.cast(fn)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise GraphError(
            "a model that is spread over ranks cannot be copied or pickled, as this rank has only its share.\n"
            "  Use gather_state_dict(model) for the weights, or save_checkpoint."
        )

    def _own(self, named: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        self._register.refresh()
        for name, tensor in named:
            if (holding := self._register.find(tensor)) is None:
                yield name, tensor
            elif self._world.rank in holding.ranks:
                yield name, holding.own

    def _norms(self, norm_type: float) -> list[torch.Tensor]:
        """Of all ranks' gradients, with each counted once."""
        repeated = {id(each.own) for each in self._holdings if each.dim is None and each.ranks[0] != self._world.rank}
        own = [each for each in self.parameters() if id(each) not in repeated and each is not self._spare]
        world, dtype = self._world, self._norm_dtype()
        if all(each.ranks == world.ranks and not each.sliced for each in self._holdings):
            return self._norms_of([each for each in self.parameters() if each is not self._spare], norm_type)
        neutral = torch.full((), math.inf if norm_type < 0 else 0.0, dtype=dtype, device=world.device)
        norms = [neutral, *[norm.to(dtype) for norm in self._norms_of(own, norm_type)]]
        total = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        gathered, work = start_all_gather(total, world.default, world.size)
        work.wait()
        return list(gathered)

    def _norm_dtype(self) -> torch.dtype:
        dtypes = [each.seen.dtype.to_real() for each in self._holdings if isinstance(each.seen, nn.Parameter)]
        floating = [dtype for dtype in dtypes if dtype.is_floating_point] or [torch.get_default_dtype()]
        return functools.reduce(torch.promote_types, floating)

    def _partition(self, rows: int) -> Partition:
        widest = max((len(node.workers) for node in self.plan.nodes), default=1)
        microbatches = min(self.plan.microbatches, max(1, rows // widest))
        return Partition.over(rows, self._first, self._own_executor().devices, microbatches)

    def _new_executor(self) -> Executor:
        return RankExecutor(self.module, self.plan, self._register, self._spare, self._compile)
