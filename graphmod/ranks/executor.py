"""The executor of one rank's share of a plan."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.planner.plan import Plan
from graphmod.ranks.program import RankProgram
from graphmod.ranks.register import Register
from graphmod.ranks.session import Session
from graphmod.ranks.wire import wire_of
from graphmod.runtime.binding import Execution, Mode, Request, Runnable
from graphmod.runtime.executor import Executor
from graphmod.runtime.flows.executor import FlowExecutor
from graphmod.runtime.recompute import gated


class RankExecutor(FlowExecutor):
    """`spare` is the parameter of a rank that has no other to train."""

    def __init__(
        self, module: nn.Module, plan: Plan, register: Register, spare: nn.Parameter | None, compile: Any = None
    ) -> None:
        world = register.world
        super().__init__(module, (world.device,) * world.size, plan, compile)
        self.register, self._spare, self._wire = register, spare, wire_of(world)

    def fresh(self) -> Executor:
        return RankExecutor(self.module, self.plan, self.register, None)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if self._wire.unfinished:  # The user's own backward failed on this rank, and the others are waiting.
            self._wire.unfinished.give_up(GraphError("backward was left unfinished."))
        with Session(self._wire).together():
            if internals.in_transform():
                raise GraphError("torch.func's transforms cannot follow a call across ranks. Use one process.")
            return super().bind(args, kwargs)

    def program(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode, target: Any = None) -> Any:
        with Session(self._wire).together():
            return super().program(args, kwargs, mode, target)

    @contextlib.contextmanager
    def attending_backward(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._wire.unfinished:
                self._wire.unfinished.give_up(error)
            raise

    def results(self, execution: Execution) -> list[Any]:
        results = execution.results
        return results if internals.saved_tensor_hooks() is None or not torch.is_grad_enabled() else gated(results)

    def _lower(self, request: Request) -> Runnable:
        return RankProgram(request, self.plan, self.devices, self._team, self.register, self._spare)
