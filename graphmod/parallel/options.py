"""The options of `plan`, checked."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch

from graphmod.devices import Devices, device_kinds
from graphmod.errors import PlanError
from graphmod.planner.axes import PARALLELISMS, check_names
from graphmod.planner.hardware import Hardware
from graphmod.planner.schedule import SCHEDULES
from graphmod.tracing.autocast import cast_to

STRATEGIES = ("auto", "single", "data", "model", "pipeline", "sharded", "expert", *PARALLELISMS)
PRECISIONS = (torch.bfloat16, torch.float16, torch.float32)


def _is_positive(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and 1 <= value < math.inf  # type: ignore[operator]


@dataclass(frozen=True)
class Options:
    devices: Devices
    strategy: str
    schedule: str | None
    loss: Callable[..., Any] | None
    optimizer: Any
    memory: float | None
    microbatches: int | None
    hardware: Hardware | None
    costs: str | None
    example_kwargs: dict[str, Any] | None
    example_target: Any
    autocast: torch.dtype | None = None
    mesh: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise PlanError(
                f"the strategy {self.strategy!r} is unknown. Use one of {', '.join(map(repr, STRATEGIES))}."
            )
        if self.schedule not in (None, *SCHEDULES):
            raise PlanError(f"the schedule {self.schedule!r} is unknown. Use one of {', '.join(map(repr, SCHEDULES))}.")
        if self.schedule not in (None, "1f1b") and self.strategy not in ("auto", "pipeline"):
            raise PlanError(
                f"the schedule {self.schedule!r} is for a pipeline, and the strategy is {self.strategy!r}.\n"
                '  Use strategy="pipeline", or leave the schedule out.'
            )
        if self.mesh is not None:
            check_names(self.mesh)
            if self.strategy != "auto":
                raise PlanError(
                    f"`mesh` and strategy={self.strategy!r} both say how to use the devices. Give only one."
                )
        if self.loss is not None and (not callable(self.loss) or isinstance(self.loss, type)):
            raise PlanError(
                f"`loss` is called as loss(output, target), such as nn.CrossEntropyLoss(); not {self.loss!r}."
            )
        if self.optimizer is not None and (
            not callable(self.optimizer) or isinstance(self.optimizer, torch.optim.Optimizer)
        ):
            given = type(self.optimizer).__name__
            raise PlanError(f"`optimizer` is a class, such as torch.optim.Adam, or None; not an instance of {given}.")
        if self.memory is not None and not _is_positive(self.memory, Real):
            raise PlanError(f"`memory` is a number of bytes for each device, not {self.memory!r}.")
        if self.microbatches is not None and not _is_positive(self.microbatches, Integral):
            raise PlanError(f"`microbatches` is a whole number of at least 1, not {self.microbatches!r}.")
        if self.hardware is not None and not isinstance(self.hardware, Hardware):
            raise PlanError(f"`hardware` is a graphmod.Hardware, not {type(self.hardware).__name__}.")
        if self.autocast not in (None, *PRECISIONS):
            raise PlanError(
                f"`autocast` is torch.bfloat16, torch.float16, or torch.float32 for none; not {self.autocast!r}."
            )
        if self.costs not in (None, "estimate", "measure"):
            raise PlanError(f"`costs` is 'estimate' or 'measure', not {self.costs!r}.")
        if self.costs == "measure" and self.hardware:
            raise PlanError("costs='measure' tries the real devices, and cannot be combined with `hardware`.")

    def cast_to(self, kind: str) -> torch.dtype | None:
        """What autocast is to cast to on a kind of device. For one that is only described, any active one counts."""
        kinds = (kind, *device_kinds()) if self.hardware and self.devices == "auto" else (kind,)
        dtype = self.autocast or next(filter(None, map(cast_to, kinds)), None)
        return None if dtype == torch.float32 else dtype
