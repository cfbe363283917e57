"""`verify`: comparing a model with one device, node by node."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU, accelerators
from graphmod.distributed.executor import RankExecutor
from graphmod.distributed.run import RankRun
from graphmod.distributed.sharded_tensor import whole_of
from graphmod.errors import GraphError
from graphmod.ir.steps import Kind
from graphmod.ir.structure import Ref
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.steady import Steady
from graphmod.runtime.binding import Mode
from graphmod.runtime.executor import Executed, Executor
from graphmod.runtime.run import Run
from graphmod.sharding.shards import Shards
from graphmod.sharding.transfers import move
from graphmod.tables import leaves, map_type
from graphmod.tolerances import FLOOR, TOLERANCES, is_inexact
from graphmod.tracing.mirror import attributes_of, put_back
from graphmod.tracing.snapshot import Snapshot

Convert = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Difference:
    """`kind` is `"value"`, `"gradient"`, `"parameter gradient"` or `"buffer"`, of the node or tensor `name`.

    `node` is where it arose, as far as that can be told. `error` is the largest absolute difference.
    """

    node: str
    kind: str
    name: str
    error: float

    def __str__(self) -> str:
        return f"the {self.kind} of {self.name!r} is off by {self.error:.3g}"


@dataclass(frozen=True)
class Report:
    """What `verify` found. `differences` are in the order in which they would arise, so the first is the cause."""

    differences: tuple[Difference, ...]
    compared: int
    largest_error: float

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def node(self) -> str | None:
        """The first node that differs."""
        return self.differences[0].node if self.differences else None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            return f"All {self.compared} tensors match one device. The largest difference is {self.largest_error:.3g}."
        lines = [f"Node {self.node!r} is the first to differ from one device:", *self.differences[:5]]
        return "\n  ".join(map(str, lines + [f"and {len(self.differences) - 5} more"] * (len(self.differences) > 5)))


def _doubled(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact(tensor) else tensor


@contextlib.contextmanager
def _borrowed(
    modules: list[nn.Module], device: torch.device | None, convert: Convert, source: Callable[[torch.Tensor], Any]
) -> Iterator[Steady]:
    """Let modules work on copies of their tensors, and then undo all that they did.

    `source` gives what to copy for a tensor, or None to leave it in place.
    """
    inside = [inner for module in modules for inner in module.modules()]
    snapshot, attributes, copies, present = Snapshot(modules), attributes_of(inside), {}, accelerators()
    try:
        for table in [table for inner in dict.fromkeys(inside) for table in internals.tensor_tables(inner)]:
            for name, own in table.items():
                if own is not None and id(own) not in copies and (values := source(own)) is not None:
                    copy = convert(move(values.detach(), device or own.device)).clone()
                    copies[id(own)] = nn.Parameter(copy, own.requires_grad) if isinstance(own, nn.Parameter) else copy
                table[name] = copies.get(id(own), own)
        with torch.random.fork_rng(present, device_type=present[0].type if present else "cpu"), Steady() as steady:
            yield steady
    finally:
        snapshot.restore()
        put_back(attributes)  # An RNN has cached the copies.


def _observe(
    executor: Executor, inputs: Any, named: Any, mode: Mode, target: Any
) -> tuple[dict[tuple[str, str], Any], Run]:
    """Every tensor to compare, on the CPU, in the order in which a fault would spread."""
    module, generator = executor.module, torch.Generator().manual_seed(0)

    def noise(output: torch.Tensor) -> torch.Tensor | None:
        with internals.no_function_modes():
            return torch.randn(output.shape, dtype=output.dtype, generator=generator) if output.requires_grad else None

    register = executor.register if isinstance(executor, RankExecutor) else None

    given = (inputs, named, mode, target)
    run = RankRun(executor, *given) if isinstance(executor, RankExecutor) else Run(executor, *given)
    grad_inputs = run.backward(None if mode.loss else map_type(torch.Tensor, noise, run.output))
    names = list(run._lowered.taps)
    seen = {("value", name): run.value(name) for name in names}
    seen.setdefault(("value", "<loss>" if mode.loss else "<output>"), run.output)
    seen |= {("gradient", name): run.grad(name) for name in reversed(names)}
    if not names:
        seen["gradient", "input"] = grad_inputs
    if register:
        register.refresh()
    seen |= {("parameter gradient", name): whole_of(weight.grad) for name, weight in module.named_parameters()}
    seen |= {("buffer", name): whole_of(buffer) for name, buffer in module.named_buffers()}
    return {key: [each.detach().cpu() for each in leaves(value, torch.Tensor)] for key, value in seen.items()}, run


def _stepped(executor: Executor, inputs: Any, named: Any, mode: Mode, target: Any) -> dict[str, list[torch.Tensor]]:
    """The parameters' gradients from a `step`. Unlike a run, that follows the plan's schedule."""
    executor.module.zero_grad()
    mode = Mode(loss=mode.loss, spread=mode.spread, step=True)
    with torch.inference_mode(False), torch.enable_grad():
        execution = executor.execute(*executor.bind(inputs, named), mode, target, [], 1.0)
        output, loss = executor.results(execution)
        loss = output if loss is None else loss
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad:
            loss.backward()
    grads = {name: leaves(whole_of(weight.grad), torch.Tensor) for name, weight in executor.module.named_parameters()}
    return {name: [each.detach().cpu() for each in found] for name, found in grads.items()}


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Real and finite, with a NaN or an infinity equal only to its like."""
    dense = tensor.to_dense().resolve_conj()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).double().nan_to_num(3e100, 1e100, -1e100)


def _size(tensor: torch.Tensor) -> float:
    """The root mean square of the finite entries."""
    numbers = _numbers(tensor)
    finite = numbers[numbers.abs() < 1e100]
    return float(finite.square().mean().sqrt()) if finite.numel() else 0.0


def _source(run: Run, kind: str, name: str) -> str:
    """A wrong gradient at a node comes from the backward of a node that reads it, and a tensor belongs to its node."""
    lowered = run._lowered
    if kind == "gradient" and name in lowered.taps:
        refs = set(leaves(lowered.taps[name], Ref))
        readers = [step for step in lowered.steps if step.kind is Kind.CALL and refs.intersection(step.operands)]
        name = min(readers, key=lambda step: step.is_standard()).origin.name if readers else name
    elif kind == "value":
        return name
    owners = [node for node in lowered.taps if f"{name}.".startswith(f"{node}.")]
    return max(owners, key=len, default=name)


def _compare(executor: Executor, loss: Any, call: tuple[Any, Any, Any], convert: Convert) -> Report:
    """`call` holds the inputs, the named inputs and the target."""
    modules = [executor.module, *leaves(loss, nn.Module)]
    first = next(iter(executor.devices or [weight.device for weight in executor.module.parameters()]), CPU)

    def observe(runner: Executor, mode: Mode) -> tuple[dict[tuple[str, str], Any], Run]:
        inputs, named, target = map_type(torch.Tensor, lambda tensor: convert(tensor.detach()).clone(), call)
        seen, run = _observe(runner, inputs, named, mode, target)
        if executor.plan and executor.plan.schedule != "1f1b":
            inputs, named, target = map_type(torch.Tensor, lambda tensor: convert(tensor.detach()).clone(), call)
            for name, grads in _stepped(runner, inputs, named, mode, target).items():
                seen["parameter gradient", name] += grads
        return seen, run

    register = executor.register if isinstance(executor, RankExecutor) else None

    def unplaced(tensor: torch.Tensor) -> Any:
        return None if register and register.find(tensor) else tensor

    with register.on_copies(convert) if register else contextlib.nullcontext():
        with _borrowed(modules, first, convert, whole_of) as steady:
            expected, _ = observe(Executor(executor.module, (first,)), Mode(True, loss, spread=False))
        with _borrowed(modules, None, convert, unplaced):
            actual, run = observe(executor.fresh(), Mode(True, loss))
    loosest = max((TOLERANCES.get(dtype, 0) for dtype in steady.precisions), default=0)
    largest: dict[str, float] = {}
    for (kind, _), tensors in expected.items():
        largest[kind] = max([largest.get(kind, 0.0), *[_size(each) for each in tensors if is_inexact(each)]])
    differences, errors = [], []
    for (kind, name), wanted in expected.items():
        got = actual.get((kind, name), [])
        if [(each.shape, each.dtype) for each in got] != [(each.shape, each.dtype) for each in wanted]:
            differences.append(Difference(_source(run, kind, name), kind, name, math.inf))
            continue
        for one, other in zip(wanted, got, strict=True):
            gap = (_numbers(one) - _numbers(other)).abs()
            errors.append(float(gap.max()) if gap.numel() else 0.0)
            scale = _size(one) + (FLOOR * largest[kind] if kind != "value" else 0)
            tolerance = max(loosest, TOLERANCES.get(one.dtype.to_real(), 0)) if is_inexact(one) else 0
            if errors[-1] and float(gap.square().mean().sqrt()) > tolerance * scale:
                differences.append(Difference(_source(run, kind, name), kind, name, errors[-1]))
    return Report(tuple(differences), len(errors), max(errors, default=0.0))


def verify(model: nn.Module, /, *inputs: Any, target: Any = None, **named: Any) -> Report:
    """Compare every node's value and gradient, every parameter's gradient and every buffer with one device.

    `model` comes from `parallelize`, or is a graph or `DataParallelTable`. With a `target`, the plan's loss is checked
    too. Dropout is off and noise is constant in both runs. The whole batch must fit on the first device. No weight,
    gradient, buffer, attribute or random state is changed. Across ranks, each calls it and needs room for the model.
    """
    if not isinstance(model, ParallelModel | Executed):
        raise GraphError(
            f"verify takes a parallelized model, a Graph or a DataParallelTable, not {type(model).__name__}."
        )
    inputs, named, target = map_type(Shards, lambda batch: batch.whole(), (inputs, named, target))
    if isinstance(model, ParallelModel):
        return model._through(inputs, named, lambda executor: _verify(executor, model.plan.loss, inputs, named, target))
    return _verify(model._own_executor(), None, inputs, named, target)


def _verify(executor: Executor, loss: Any, inputs: Any, named: Any, target: Any) -> Report:
    if target is None:
        loss = None
    elif loss is None:
        raise GraphError("verify was given a target, but the model has no loss.")
    report = _compare(executor, loss, (inputs, named, target), torch.Tensor.detach)
    given = leaves([*executor.module.parameters(), inputs, named], torch.Tensor)
    if all(each.dtype.to_real() is torch.float64 for each in given if is_inexact(each)):
        return report
    # Rounding hides a small fault, and flips a ReLU here and there, which looks like a large one in its gradient.
    try:
        precise = _compare(executor, loss, (inputs, named, target), _doubled)
    except (RuntimeError, TypeError, ValueError):  # The model, the device or its memory does not allow float64.
        return report
    gross = tuple(each for each in report.differences if each.kind == "value" or each.error == math.inf)
    return dataclasses.replace(report, differences=precise.differences or gross)
