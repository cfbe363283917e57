"""The one way into the runtime: it lowers a module as calls need it, and keeps what it generates."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from graphmod import internals, observers
from graphmod.caches import Variants
from graphmod.calls.call import Call, gather
from graphmod.calls.intermediates import guarded
from graphmod.calls.recompute import gated
from graphmod.calls.spread import Spreading, plain
from graphmod.devices import device_kinds
from graphmod.ir.codegen import Trail
from graphmod.ir.inputs import bind_inputs, check_inputs
from graphmod.ir.lowering import Openable
from graphmod.ir.structure import Ref
from graphmod.planner.plan import Plan
from graphmod.replay.state import Replays
from graphmod.runtime.binding import Mode, Request, dissolve
from graphmod.runtime.direct import Direct
from graphmod.runtime.runner import Course, Execution, Runner
from graphmod.runtime.threaded import ThreadState
from graphmod.sharding.decision import Conditions
from graphmod.tables import Leaf, leaves, map_type, outline
from graphmod.tracing.declarations import following


def is_followed() -> bool:
    """Whether a compiler, an analysis or a shard's guard is following this call, which must then be a plain one."""
    return torch.compiler.is_compiling() or following.mode is not None


def current_conditions() -> Conditions:
    autocast = [kind for kind in device_kinds() if torch.is_autocast_enabled(kind)]
    # Hooks and dispatch modes belong to one thread, and `torch.utils.checkpoint` counts on the order of operations.
    serial = internals.saved_tensor_hooks() is not None or internals.in_dispatch_mode()
    defaults = (torch.get_default_dtype(), *autocast, *map(type, internals.function_modes()))
    return Conditions(
        torch.is_grad_enabled(), torch.get_autocast_dtype(autocast[0]) if autocast else None, serial, defaults
    )


def _nesting(value: Any) -> Hashable:
    return outline(dissolve(value, lambda _: None), lambda _: None)


class Executor(Leaf):
    """Runs one module: under a `plan` on its `devices`, or with neither, from within the module's own `forward`."""

    def __init__(
        self,
        module: nn.Module,
        devices: tuple[torch.device, ...] = (),
        plan: Plan | None = None,
        compile: dict[str, Any] | None = None,
        replays: Replays | None = None,
    ) -> None:
        self.module, self.devices, self.plan = module, devices, plan
        self.declared = module._inputs() if isinstance(module, Openable) else None
        self.scheduled = plan is not None and (plan.scheduled or compile is not None or replays is not None)
        self.latest: Course | None = None
        self._team = ThreadState(compile, replays)
        self._programs: Variants[Runner] = Variants(32)
        self.direct: Direct | None = None

    @property
    def home(self) -> torch.device:
        """Where a plan's results land."""
        return self.devices[0]

    @functools.cached_property
    def spreading(self) -> Spreading:
        """The engine works within this, on plain weights."""
        owners = {device for _, device in self.plan.owners} if self.plan and not self.plan.ranks else ()
        return Spreading(self.module, spread=len(owners) > 1)

    def fresh(self) -> "Executor":
        """One that does the same with nothing compiled, and shares nothing with this."""
        other = Executor(self.module, self.devices, self.plan)
        other.scheduled = self.scheduled
        return other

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

    def program(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], mode: Mode, target: Any = None
    ) -> tuple[Runner, list[Any]]:
        """The program for bound arguments, and the values to give it."""
        values = [*args, *kwargs.values()] if mode.loss is None else [*args, *kwargs.values(), target]
        nesting = tuple(None if type(value) is torch.Tensor else _nesting(value) for value in values)
        key: Hashable = (tuple(kwargs), nesting, id(mode.loss), mode.tapped, mode.output, mode.spread, mode.step)
        program = self._programs.find(key, lambda program: program.watch.holds())
        if program is None:
            names = [entry.name for entry in self.declared] if self.declared else ["input"] * len(args)
            arguments = list(zip([*names, *kwargs, "target"], values, strict=False))
            # A run looks inside a graph whatever hooks it has.
            called = not self.devices or (mode.tapped and self.declared is not None)
            program = self._lower(Request(self.module, arguments, len(args), self.declared, mode, called))
            self._programs.add(key, program)
        return program, values

    def _lower(self, request: Request) -> Runner:
        if self.scheduled and request.mode.spread:  # Otherwise each step runs where its weights are.
            return Runner(request, self.devices, self._team, self.plan)
        data = self.plan is not None and self.plan.strategy == "data" and len(self.devices) > 1
        return Runner(request, self.devices, self._team, None, data=data)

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
        checked = mode.tapped or bool(observers.debuggers)
        with self.spreading, plain(leaves((args, kwargs, target), torch.Tensor)):
            program, values = self.program(args, kwargs, mode, target)
            execution = program.execute(Call(current_conditions(), trail, factor, checked), values)
        self.latest = execution.course
        return execution

    def results(self, execution: Execution) -> list[Any]:
        """The output and the loss: on a plan's first device, or else where the last node left them."""
        lowered, device = execution.course.program.lowered, self.devices[0] if self.devices else None

        def fetch(ref: Ref) -> Any:
            # Lengths that a node has left on the CPU are meant to be there.
            try:
                return gather(execution.call, execution.values[ref], device, keep_lengths=ref not in lowered.inputs)
            except torch.OutOfMemoryError as error:
                where = device or "the input's device"
                error.add_note(
                    f"in gathering the output of node {lowered.names[ref]!r} on {where}, as step() would not"
                )
                raise

        fetched = functools.cache(fetch) if lowered.intermediates else fetch
        results = map_type(Ref, fetched, lowered.outputs)
        if lowered.intermediates and torch.is_grad_enabled() and not internals.in_transform():
            copies = [fetched(ref) for ref in lowered.intermediates if fetched(ref) is not execution.values[ref]]
            wanted = {id(each): each for each in leaves(results, torch.Tensor) if not each.is_leaf}
            guards = guarded(list(wanted.values()), set(map(id, leaves(copies, torch.Tensor))))
            results = map_type(torch.Tensor, lambda each: guards.get(id(each), each), results)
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
