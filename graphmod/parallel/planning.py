"""`plan`: from a module and an example to a `Plan`. It runs nothing, and changes no weight, buffer or random state."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import networkx
import torch
from torch import nn

from graphmod.analysis.shapes import concrete, spec_of_input
from graphmod.analysis.splitting import Decision
from graphmod.analysis.verdict import Conditions
from graphmod.devices import CPU, Devices, find_devices
from graphmod.errors import PlanError
from graphmod.ir.labels import label_of
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.parallel.fingerprints import check_plan, fingerprint
from graphmod.planner.balance import balance
from graphmod.planner.plan import NodePlan, Plan
from graphmod.runtime.executor import Executor
from graphmod.runtime.owners import own_tensors
from graphmod.runtime.placement import Layout
from graphmod.runtime.program import Mode, Program
from graphmod.tables import map_type
from graphmod.text import format_bytes

__all__ = ["check_plan", "plan", "survey"]

_ROWS_PER_WORKER = 4  # In the example that is made up from declared shapes.


def _example(
    executor: Executor, example: Any, keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if example is None and not keywords:
        specs = [spec_of_input(entry.target) for entry in executor.declared or ()]  # type: ignore[arg-type]
        if not specs or None in specs:
            return None
        rows = _ROWS_PER_WORKER * len(executor.devices)
        floats = [weight.dtype for weight in executor.module.parameters() if weight.is_floating_point()]
        dtypes = [floats[0] if spec.assumed and floats else spec.dtype for spec in specs if spec]
        pairs = zip(filter(None, specs), dtypes, strict=True)
        return tuple(torch.empty(concrete(spec, rows), dtype=dtype, device="meta") for spec, dtype in pairs), {}
    several = isinstance(example, tuple) or (isinstance(example, list) and len(executor.declared or ()) > 1)
    return executor.bind(tuple(example) if several else () if example is None else (example,), keywords)


def survey(
    executor: Executor, example: Any, keywords: dict[str, Any] | None, loss: Any, target: Any, *, grad: bool
) -> tuple[Program, list[Layout]]:
    """The program for an example, and its stages as far as they can be foreseen."""
    bound = _example(executor, example, keywords or {})
    args, kwargs = bound or ((None,) * len(executor.declared or [None]), {})
    program, values = executor.program(args, kwargs, Mode(loss=None if target is None else loss), target)
    return program, program.survey(values, Conditions(grad=grad)) if bound else []


def _needing_grad(tensor: torch.Tensor) -> torch.Tensor:
    differentiable = (tensor.is_floating_point() or tensor.is_complex()) and not tensor.is_inference()
    return tensor.detach().requires_grad_() if differentiable else tensor


def _state_copies(optimizer: Any) -> float:
    """How many tensors of a weight's size an optimizer keeps, found by letting it take a step."""
    if optimizer is None:
        return 0
    if not callable(optimizer):
        raise PlanError(f"`optimizer` is a class, such as torch.optim.Adam, or None; not {optimizer!r}.")
    weight = nn.Parameter(torch.ones(64, 64, device=CPU))
    weight.grad = torch.ones_like(weight)
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        (instance := optimizer([weight], lr=1e-3)).step()
        kept = [value for value in instance.state[weight].values() if isinstance(value, torch.Tensor)]
        return round(sum(value.numel() for value in kept) / weight.numel(), 1)
    return 2  # It needs more than a learning rate. Take it for one like Adam.


class _Owners:
    """Groups modules whose tensors must stay together, and gives each group a device."""

    def __init__(self, module: nn.Module, devices: tuple[torch.device, ...], copies: float | None) -> None:
        self.paths = {inner: path for path, inner in module.named_modules() if own_tensors(inner)}
        self._devices, self._copies = list(dict.fromkeys(devices)), copies
        self._groups = networkx.utils.UnionFind(self.paths)
        self._allowed: dict[nn.Module, list[torch.device]] = {}
        self._pinned: dict[nn.Module, torch.device] = {}
        holders: dict[int, nn.Module] = {}
        for inner in module.modules():
            for tensor in own_tensors(inner):
                self._groups.union(inner, holders.setdefault(id(tensor), inner))
            if nn.utils.parametrize.is_parametrized(inner):
                self._join(list(inner.modules()))

    def constrain(self, step: Step, pin: torch.device | None, allowed: Sequence[torch.device], *, whole: bool) -> None:
        inner = [each for module in step.modules for each in module.modules() if each in self.paths]
        if whole:
            self._join(inner)
        for each in inner:
            self._allowed.setdefault(each, list(dict.fromkeys(allowed)))
            if pin:
                self._pinned.setdefault(each, pin)

    def assign(self, default: Sequence[torch.device]) -> tuple[dict[nn.Module, torch.device], dict[torch.device, int]]:
        """Each module's owner, and the bytes that each device then owns."""
        groups: dict[nn.Module, list[nn.Module]] = {}
        for module in self.paths:
            groups.setdefault(self._groups[module], []).append(module)
        sizes = [self._bytes(group) for group in groups.values()]
        choices = [self._choices(group) or default for group in groups.values()]
        chosen = balance(sizes, [[self._devices.index(device) for device in each] for each in choices])
        owned = dict.fromkeys(self._devices, 0)
        for size, index in zip(sizes, chosen, strict=True):
            owned[self._devices[index]] += size
        pairs = zip(groups.values(), chosen, strict=True)
        return {module: self._devices[index] for group, index in pairs for module in group}, owned

    def _choices(self, group: list[nn.Module]) -> Sequence[torch.device]:
        pins = [self._pinned[each] for each in group if each in self._pinned]
        return pins[:1] or next((self._allowed[each] for each in group if each in self._allowed), [])

    def _join(self, modules: list[nn.Module]) -> None:
        self._groups.union(*[module for module in modules if module in self.paths])

    def _bytes(self, group: list[nn.Module]) -> int:
        tensors = {id(each): each for module in group for each in own_tensors(module) if not nn.parameter.is_lazy(each)}
        trained = 1 if self._copies is None else 2 + self._copies
        return int(sum(each.nbytes * (trained if each.requires_grad else 1) for each in tensors.values()))


def _account(step: Step, decision: Decision | None, program: Program, home: torch.device) -> NodePlan:
    name, layer = step.origin.name, label_of(step.target)
    if step.pin:
        return NodePlan(name, layer, "whole", (str(program.placer.pins[step.pin]),), reason="is pinned")
    if not program.placer.may_split(step):
        return NodePlan(name, layer, "whole", (str(home),))
    if decision is None:
        return NodePlan(name, layer, "undecided", reason="takes an input whose shape only a call will show")
    if decision.verdict.reason:
        return NodePlan(name, layer, "whole", (str(home),), reason=decision.verdict.reason)
    cut = decision.cut
    devices = tuple(map(str, cut.devices))
    if len(devices) == 1:
        return NodePlan(name, layer, "whole", devices, reason="has one device, or one row to share out")
    return (
        NodePlan(name, layer, "split", devices, cut.sizes)
        if decision.splits
        else NodePlan(name, layer, "copied", devices)
    )


def _check_fit(owned: dict[torch.device, int], memory: int | None) -> None:
    for device, size in owned.items():
        limit = memory
        if limit is None and device != CPU:
            with contextlib.suppress(RuntimeError):  # Not every backend can tell.
                limit = torch.accelerator.get_memory_info(device)[1]
        if limit is not None and size > limit:
            raise PlanError(
                f"{device} would own {format_bytes(size)} of weights, gradients and optimizer state, before any"
                f" activation, and has {format_bytes(limit)}. Use more devices, or an optimizer with less state."
            )


def _check_options(graph: Any, strategy: str, loss: Any, memory: Any, microbatches: Any) -> None:
    if not isinstance(graph, nn.Module):
        raise PlanError(f"a plan is for a Graph or another nn.Module, not {type(graph).__name__}.")
    if strategy not in ("auto", "single", "data"):
        problem = "is not available in this release" if strategy in ("model", "pipeline") else "is unknown"
        raise PlanError(f"the strategy {strategy!r} {problem}. Use 'auto', 'single' or 'data'.")
    if microbatches not in (None, 1):
        raise PlanError("micro-batches need the 'pipeline' strategy, which is not available in this release.")
    if loss is not None and (not callable(loss) or isinstance(loss, type)):
        raise PlanError(f"`loss` is called as loss(output, target), such as nn.CrossEntropyLoss(); not {loss!r}.")
    if memory is not None and (not isinstance(memory, int | float) or memory <= 0):
        raise PlanError(f"`memory` is a number of bytes for each device, not {memory!r}.")


def plan(
    graph: nn.Module,
    example: Any = None,
    *,
    devices: Devices = "auto",
    strategy: str = "auto",
    loss: Callable[..., Any] | None = None,
    optimizer: Any = torch.optim.Adam,
    memory: int | None = None,
    microbatches: int | None = None,
    example_kwargs: dict[str, Any] | None = None,
    example_target: Any = None,
) -> Plan:
    """Decide where a graph's weights live and its nodes run.

    `example` is a tuple with one value for each input; without it, declared shapes serve. With `example_target`, the
    plan accounts for the loss too. `strategy` is `"single"`, `"data"`, or `"auto"`, which is `"data"` if that splits
    anything. `optimizer` is the class whose state to budget for, and None plans for inference. `memory` is bytes for
    each device, by default what it reports: a plan whose weights alone exceed it is refused.
    """
    _check_options(graph, strategy, loss, memory, microbatches)
    workers, reason = find_devices(devices, "the plan"), None
    data = strategy != "single" and len(workers) > 1

    def look(data: bool, example: Any = example) -> tuple[Program, dict[Step, Decision]]:
        executor = Executor(graph, workers, data=data)
        program, layouts = survey(executor, example, example_kwargs, loss, example_target, grad=optimizer is not None)
        decided = [
            each for layout in layouts for each in (layout.refused, *[pair[1] for pair in layout.region]) if each
        ]
        return program, {decision.verdict.step: decision for decision in decided}

    def look_in_training() -> dict[Ref, Decision]:
        """In `train()`, and with gradients for the inputs, a node may have to run whole that the example splits."""
        modes = [(module, module.training) for module in graph.modules()]
        try:
            for module, _ in modes:
                module.training = True
            return {
                step.ref: each for step, each in look(data, map_type(torch.Tensor, _needing_grad, example))[1].items()
            }
        finally:
            for module, mode in modes:
                module.training = mode

    program, decisions = look(data)
    steps = [step for step in program.lowered.steps if step.kind is Kind.CALL]
    if strategy == "auto":
        candidates = [decisions.get(step) for step in steps if program.placer.may_split(step)]
        data = data and any(not each or each.splits or len(each.cut.sizes) == 1 for each in candidates)
        strategy = "data" if data else "single"
        reason = None if data else "there is one device" if len(workers) == 1 else "no node can be split"

    owners = _Owners(graph, workers, None if optimizer is None else _state_copies(optimizer))
    default = workers if data else workers[:1]
    exercised = {} if optimizer is None or all(map(Step.is_standard, steps)) else look_in_training()
    for step in steps:
        table = program.placer.tables[step.table] if step.table else default
        verdicts = [each.verdict for each in (decisions.get(step), exercised.get(step.ref)) if each]
        # The user's own code can run whole on weights that are apart, but not every backward of it can.
        whole = any(verdict.reason for verdict in verdicts) or (not verdicts and not step.is_standard())
        whole = whole or not program.placer.may_split(step)
        owners.constrain(step, program.placer.pins.get(step.pin or ""), table, whole=whole)
    homes, owned = owners.assign(default)
    _check_fit(owned, memory)

    def home(step: Step) -> torch.device:
        inner = (each for module in step.modules for each in module.modules())
        return next((homes[each] for each in inner if each in homes), workers[0])

    names = dict(program.lowered.names)
    for step in program.lowered.steps:
        if step.kind is Kind.LEAVE:
            names[step.ref] = names[step.operands[0]]

    def reads(step: Step) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names[ref] for ref in step.operands))

    def seated(node: NodePlan) -> NodePlan:
        places = [place for place, device in enumerate(workers) if str(device) in node.devices]
        return dataclasses.replace(node, workers=tuple(places[: len(node.devices)] or range(len(workers))))

    return Plan(
        strategy,
        tuple(map(str, workers)),
        tuple(
            seated(dataclasses.replace(_account(step, decisions.get(step), program, home(step)), reads=reads(step)))
            for step in steps
        ),
        tuple((path, str(homes[module])) for module, path in owners.paths.items()),
        tuple((str(device), size) for device, size in owned.items()),
        reason,
        loss,
        fingerprint=fingerprint(graph),
    )
