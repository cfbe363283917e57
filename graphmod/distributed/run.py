"""A run across ranks. All of them must look at the same nodes, in the same order."""

from dataclasses import dataclass
from typing import Any

import torch

from graphmod.devices import CPU
from graphmod.distributed.executor import RankExecutor
from graphmod.distributed.outputs import Remote
from graphmod.ir.structure import Ref
from graphmod.runtime.run import Run
from graphmod.sharding.redistribute import ANYWHERE
from graphmod.sharding.shards import Shards
from graphmod.tables import Leaf, leaves, map_type, refill


@dataclass
class _Piece(Leaf):
    value: torch.Tensor
    grad: torch.Tensor | None


def _total(grads: list[torch.Tensor | None]) -> torch.Tensor | None:
    """Each rank has the gradient of an input from its own steps."""
    given = [grad for grad in grads if grad is not None]
    return sum(given[1:], given[0]) if given else None


def _grad(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor.grad if tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad) else None


class RankRun(Run):
    """What it shows of a node is a copy of all ranks' pieces, each a leaf with its gradient."""

    def __init__(self, executor: RankExecutor, args: tuple[Any, ...], kwargs: dict[str, Any], *rest: Any) -> None:
        self._world = executor.register.world
        super().__init__(executor, *map_type(Shards, lambda batch: batch.whole(), (args, kwargs, *rest)))

    def _value_of(self, ref: Ref) -> Any:
        value, home = self._execution.values[ref], self._execution.homes.get(ref, ANYWHERE)
        if shards := leaves(value, Shards):
            accounts = self._share([each.pieces for each in shards])

            def complete(place: int, each: Shards) -> Shards:
                assert each.spec.partition
                workers = each.spec.partition.workers
                return Shards([self._restore(accounts[rank][place][at]) for at, rank in enumerate(workers)], each.spec)

            return refill(value, [complete(*pair) for pair in enumerate(shards)], Shards)
        if home != ANYWHERE:
            return self._restore(self._share(None if isinstance(value, Remote) else value)[home])
        accounts = [leaves(each, _Piece) for each in self._share(leaves(value, torch.Tensor))]
        summed = [
            _Piece(column[0].value, _total([each.grad for each in column])) for column in zip(*accounts, strict=True)
        ]
        return refill(value, self._restore(summed), torch.Tensor)

    def _share(self, value: Any) -> list[Any]:
        def piece(tensor: torch.Tensor) -> _Piece:
            return _Piece(tensor.detach().to(CPU, copy=True), None if (grad := _grad(tensor)) is None else grad.to(CPU))

        return self._world.all_gather_object(map_type(torch.Tensor, piece, value))

    def _restore(self, value: Any) -> Any:
        def tensor(piece: _Piece) -> torch.Tensor:
            result = piece.value.to(self._world.device).requires_grad_(piece.grad is not None)
            result.grad = None if piece.grad is None else piece.grad.to(result.device)
            return result

        return map_type(_Piece, tensor, value)
