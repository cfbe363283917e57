"""The executor of a scheduled plan."""

from typing import Any

import torch
from torch import nn

from graphmod.planner.plan import Plan
from graphmod.runtime.binding import Request, Runnable
from graphmod.runtime.call import Team
from graphmod.runtime.executor import Executor
from graphmod.runtime.flows.program import FlowProgram


class FlowExecutor(Executor):
    plan: Plan

    def __init__(
        self, module: nn.Module, devices: tuple[torch.device, ...], plan: Plan, compile: dict[str, Any] | None = None
    ) -> None:
        super().__init__(module, devices, plan=plan)
        self._team = Team(compile)

    def fresh(self) -> Executor:
        return FlowExecutor(self.module, self.devices, self.plan)

    def _lower(self, request: Request) -> Runnable:
        if not request.mode.spread:  # Each step then runs where its weights are.
            return super()._lower(request)
        return FlowProgram(request, self.plan, self.devices, self._team)
