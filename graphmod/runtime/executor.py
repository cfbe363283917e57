"""The one way into the runtime: it lowers a module as calls need it, and keeps what it generates."""

import contextlib
import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.analysis.declarations import following
from graphmod.analysis.verdict import Conditions
from graphmod.caches import Variants
from graphmod.devices import accelerators
from graphmod.ir.inputs import bind_inputs, check_inputs
from graphmod.ir.lowering import Openable
from graphmod.ir.structure import Ref
from graphmod.planner.plan import Plan
from graphmod.runtime.binding import Execution, Mode, Request, Runnable, dissolve
from graphmod.runtime.call import Call, Team, Trail, gather
from graphmod.runtime.direct import Direct
from graphmod.runtime.program import Program
from graphmod.runtime.recompute import gated
from graphmod.tables import Leaf, map_type, outline


def is_followed() -> bool:
    """Whether a compiler, an analysis or a shard's guard is following this call, which must then be a plain one."""
    return torch.compiler.is_compiling() or following.mode is not None


def current_conditions() -> Conditions:
    kinds = [*[device.type for device in accelerators()[:1]], "cpu"]
    autocast = next((torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)), None)
    # Hooks and dispatch modes belong to one thread, and `torch.utils.checkpoint` counts on the order of operations.
    serial = internals.saved_tensor_hooks() is not None or internals.in_dispatch_mode()
    return Conditions(torch.is_grad_enabled(), autocast, serial)


class Executor(Leaf):
    """Runs one module: under a plan's `devices`, or with none, from within the module's own `forward`."""

    def __init__(
        self, module: nn.Module, devices: tuple[torch.device, ...] = (), *, data: bool = False, plan: Plan | None = None
    ) -> None:
        self.module, self.devices, self._data, self.plan = module, devices, data, plan
        self.declared = module._inputs() if isinstance(module, Openable) else None
        self.last_stages: list[Any] = []
        self._team = Team()
        self._programs: Variants[Runnable] = Variants(32)
        self.direct: Direct | None = None

    @property
    def home(self) -> torch.device:
        """Where a plan's results land."""
        return self.devices[0]

    def fresh(self) -> "Executor":
        """One that does the same, and shares nothing with this."""
        return Executor(self.module, self.devices, data=self._data, plan=self.plan)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Check a call against the module's declared inputs, and put those in order."""
        if self.declared is None:
            return args, kwargs
        if kwargs or len(args) != len(self.declared):
            args = bind_inputs(self.declared, args, kwargs)
        check_inputs(self.declared, args)
        return args, {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self.bind(args, kwargs)
        if self.declared is not None and not self.devices:
            fast = self.direct
            if fast is None or not fast.watch.holds():
                assert isinstance(self.module, Openable)
                fast = self.direct = Direct(self.module, self.declared)
            if fast.serves(args):
                fast.remember(args)
                return fast.run(args)
        return self.results(self.execute(args, kwargs, Mode()))[0]

    def program(self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode, target: Any = None) -> Any:
        """The program for bound arguments, and the values to give it."""
        names = [entry.name for entry in self.declared] if self.declared else ["input"] * len(args)
        arguments = [*zip(names, args, strict=True), *kwargs.items(), *[("target", target)] * (mode.loss is not None)]
        values = [value for _, value in arguments]
        nesting = outline([dissolve(value, lambda _: None) for value in values], lambda _: None)
        key: Hashable = (len(args), tuple(kwargs), nesting, id(mode.loss), dataclasses.replace(mode, loss=None))
        program = self._programs.find(key, lambda program: program.watch.holds())
        if program is None:
            # A run looks inside a graph whatever hooks it has.
            called = not self.devices or (mode.tapped and self.declared is not None)
            program = self._lower(Request(self.module, arguments, len(args), self.declared, mode, called))
            self._programs.add(key, program)
        return program, values

    def _lower(self, request: Request) -> Runnable:
        return Program(request, self.devices, self._data, self._team)

    def execute(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        mode: Mode,
        target: Any = None,
        trail: Trail | None = None,
        factor: float | torch.Tensor | None = None,
    ) -> Execution:
        """Run bound arguments. With a `factor`, backward is about to follow, from that many times the loss."""
        if internals.in_transform():  # Transforms follow one thread only.
            mode = dataclasses.replace(mode, spread=False)
        program, values = self.program(args, kwargs, mode, target)
        execution = program.execute(Call(self._team, current_conditions(), trail, factor), values)
        self.last_stages = execution.stages
        return execution

    def attending_backward(self) -> contextlib.AbstractContextManager[None]:
        """Around a backward pass that graphmod starts."""
        return contextlib.nullcontext()

    def results(self, execution: Execution) -> list[Any]:
        """The output and the loss: on a plan's first device, or else where the last node left them."""
        lowered, device = execution.program.lowered, self.devices[0] if self.devices else None
        given = set(lowered.inputs)

        def fetch(ref: Ref) -> Any:
            # Lengths that a node has left on the CPU are meant to be there.
            try:
                return gather(execution.call, execution.values[ref], device, keep_lengths=ref not in given)
            except torch.OutOfMemoryError as error:
                where = device or "the input's device"
                error.add_note(
                    f"in gathering the output of node {lowered.names[ref]!r} on {where}, as step() would not"
                )
                raise

        results = map_type(Ref, fetch, lowered.outputs)
        return results if internals.saved_tensor_hooks() is None or not torch.is_grad_enabled() else gated(results)


class Executed(Openable):
    """A module that runs through an executor of its own. Copies and pickles of it start without one."""

    def __init__(self) -> None:
        super().__init__()
        self._executor: Executor | None = None

    def _own_executor(self) -> Executor:
        executor = self._executor
        if executor is None or executor.module is not self:  # A shallow copy has its original's.
            executor = vars(self)["_executor"] = Executor(self)
        return executor

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_executor": None}
