"""The model that `parallelize` returns."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.calls.spread import plain, with_gradients
from graphmod.devices import find_devices
from graphmod.distributed.loader import Loader
from graphmod.errors import GraphError, describe
from graphmod.ir.codegen import Trail
from graphmod.parallel.opening import Openings, is_for_opened
from graphmod.parallel.trackers import without_module_trackers
from graphmod.planner.plan import Plan
from graphmod.replay.graphs import graph_class
from graphmod.replay.state import Replays
from graphmod.runtime import blame
from graphmod.runtime.binding import Mode, own_loss
from graphmod.runtime.executor import Executor, is_followed
from graphmod.runtime.run import Run
from graphmod.sharding.transfers import move
from graphmod.tables import map_type


class ParallelModel(internals.Facade):
    """A graph under a plan, as `parallelize` returns it. It has the graph's own parameters and `state_dict` keys.

    Calling it is differentiable as usual. Inputs may be on any device, and outputs land on the plan's first.
    """

    module: nn.Module
    """The graph."""
    _compile: dict[str, Any] | None
    _replay = False

    def __init__(
        self, module: nn.Module, plan: Plan, compile: dict[str, Any] | None = None, replay: bool = False
    ) -> None:
        super().__init__(module)
        vars(self).update(plan=plan, _compile=compile, _replay=replay, _executor=None, _openings=None, _foreseen="")

    @property
    def plan(self) -> Plan:
        """Its plan. Under `replay`, the notes say which nodes run as usual, and why, as far as calls have shown."""
        plan: Plan = vars(self)["plan"]
        notes = self._replays.notes if self._replays else ()
        return dataclasses.replace(plan, notes=plan.notes + notes) if notes else plan

    @property
    def code(self) -> str:
        """The latest call's program, or before any, the example's: each stage's `torch.fx` code, and their order."""
        latest = self._own_executor().latest
        return latest.code if latest else vars(self)["_foreseen"]

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if not any(internals.GLOBAL_HOOKS):
            return super().__call__(*inputs, **named)
        with without_module_trackers():  # Their hooks on its outputs would ask for gradients that stay on the workers.
            return super().__call__(*inputs, **named)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        followed = not torch.compiler.is_dynamo_compiling() and is_followed()
        return self.module(*inputs, **named) if followed else self._call_executor(inputs, named)

    def run(self, /, *inputs: Any, **named: Any) -> Run:
        """A forward pass that keeps every node's value, and whose `backward` returns the gradInputs."""
        return self._through(inputs, named, lambda executor: self._run(executor, inputs, named))

    def step(
        self,
        /,
        *inputs: Any,
        target: Any = None,
        scaler: Any = None,
        weight: float | torch.Tensor = 1.0,
        return_output: bool = False,
        **named: Any,
    ) -> Any:
        """Forward, `loss(output, target)` and backward, with the loss kept on the shards.

        With no loss in the plan, the graph's scalar output is the loss, or else the output's entry `loss`. Gradients
        accumulate, times `weight` and the scale of `scaler`, a `GradScaler`. Under `no_grad` there is no backward.
        Returns the whole batch's loss, or `(loss, output)`, detached.
        """
        function, trail = vars(self)["plan"].loss, Trail()
        if function is None and target is not None:
            raise GraphError("step was given a target, but the plan has no loss. Pass loss=... to parallelize.")
        mode = Mode(loss=function, output=return_output, step=True)
        factor = self._factor(weight, scaler) if torch.is_grad_enabled() else None

        def forward(executor: Executor) -> tuple[Any, Any, bool]:
            """Nothing else holds the call's values, which backward is to free."""
            execution = executor.execute(*executor.bind(inputs, named), mode, target, trail, factor)
            return *executor.results(execution), execution.course.streamed  # type: ignore[return-value]

        output, loss, streamed = self._through(inputs, named, forward)
        if loss is None and function is None:
            loss = output if own_loss(output) is None else own_loss(output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            source = "with no loss in the plan, the graph's output" if function is None else "the loss"
            raise GraphError(f"step needs one number to differentiate, but {source} is {describe(loss)}.")
        output = map_type(torch.Tensor, torch.Tensor.detach, output)
        if factor is not None and not streamed:
            if isinstance(factor, torch.Tensor):
                blame.backward([loss * move(factor, loss.device)], [None], trail)
            else:
                blame.backward([loss if factor == 1 else loss * factor], [None], trail)
        return (loss.detach(), output) if return_output else loss.detach()

    def no_sync(self, *, sharded: bool = True) -> contextlib.AbstractContextManager[None]:
        """Within the block, ranks keep their gradients to themselves. The first backward after it sums them all.

        A gradient that is read earlier is summed then, which takes all ranks. Meanwhile a rank has the gradient of a
        sharded weight whole; with `sharded=False` those are summed as usual. In one process it does nothing.
        """
        return contextlib.nullcontext()

    def _factor(self, weight: float | torch.Tensor, scaler: Any) -> float | torch.Tensor:
        if scaler is None or not scaler.is_enabled():
            return weight
        device = self._own_executor().home
        return scaler.scale(torch.ones((), device=device)) * (
            move(weight, device) if isinstance(weight, torch.Tensor) else weight
        )

    def loader(self, dataset: Any, batch_size: int = 1, **options: Any) -> Loader:
        """Batches of `batch_size` samples in all. Across ranks, each reads only the rows that it needs.

        `options` are those of `torch.utils.data.DataLoader`, such as `shuffle`.
        """
        return Loader(dataset, batch_size, None, None, **options)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
    ) -> torch.Tensor:
        """As `torch.nn.utils.clip_grad_norm_` on one device. Returns the norm, on the first device."""
        first = self._own_executor().home
        owned: dict[torch.device, list[Any]] = {}
        parameters = list(self.parameters())
        with plain(with_gradients(parameters)), torch.no_grad():
            for parameter in parameters:
                if parameter.grad is not None:
                    owned.setdefault(parameter.device, []).append(parameter)
            grads = [[each.grad for each in group if each.numel()] for group in owned.values()]
            norms = [move(nn.utils.get_total_norm(each, norm_type), first) for each in grads if each]
            total = nn.utils.get_total_norm(norms, norm_type or 1, error_if_nonfinite).to(first)
            for device, group in owned.items():
                nn.utils.clip_grads_with_norm_(group, max_norm, move(total, device))
        return total

    def __getattr__(self, name: str) -> Any:
        """The module's other attributes and methods, such as `config` and `generate`."""
        if name.startswith("__") or "module" not in vars(self):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name in vars(self) or "module" not in vars(self) or hasattr(type(self), name)
        if own:
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def extra_repr(self) -> str:
        return f"strategy={self.plan.strategy!r}, devices={list(self.plan.devices)}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_executor": None, "_openings": None, "_made_replays": None}

    def _call_executor(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Threads cannot be compiled, so the compiler is to leave this out.
            return _uncompiled_call(self, inputs, named)
        return self._through(inputs, named, lambda executor: executor(inputs, named))

    def _through(self, inputs: tuple[Any, ...], named: dict[str, Any], action: Callable[[Executor], Any]) -> Any:
        """`action`, given the executor for such a call."""
        executor = vars(self)["_executor"] or self._own_executor()
        openings = vars(self).get("_openings")
        with without_module_trackers() if any(internals.GLOBAL_HOOKS) else contextlib.nullcontext():
            return openings.call(inputs, named, action) if openings else action(executor)

    def _own_executor(self) -> Executor:
        """That of the latest call."""
        state = vars(self)
        if state["_executor"] is None:
            closed = state["_executor"] = self._executors()(self.module)
            if is_for_opened(self.plan, self.module):
                state["_openings"] = Openings(self.module, self._executors(), closed)
        return state["_openings"].latest if state.get("_openings") else state["_executor"]

    @property
    def _replays(self) -> Replays | None:
        state = vars(self)
        if self._replay and not state.get("_made_replays"):
            state["_made_replays"] = Replays(state["plan"].microbatches)
            for kind in {
                torch.device(each).type for each in state["plan"].devices if not graph_class(torch.device(each))
            }:
                state["_made_replays"].note(f"Nothing is replayed on {kind}, which has no graphs.")
        return state.get("_made_replays")

    def _executors(self) -> Callable[[nn.Module], Executor]:
        devices = find_devices(self.plan.devices, "the plan")
        return functools.partial(
            Executor, devices=devices, plan=self.plan, compile=self._compile, replays=self._replays
        )

    def _run(self, executor: Executor, inputs: tuple[Any, ...], named: dict[str, Any]) -> Run:
        return Run(executor, inputs, named)


@internals.never_compiled
def _uncompiled_call(model: ParallelModel, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return model._through(inputs, named, lambda executor: executor(inputs, named))
