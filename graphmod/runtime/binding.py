"""A module lowered for one form of call, and how the arguments of such a call reach its steps."""

import abc
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from graphmod.analysis.splitting import Batch
from graphmod.analysis.verdict import Conditions
from graphmod.ir.lowering import Lowering
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Declared, Entry, Ref
from graphmod.runtime.batches import graph_batches
from graphmod.runtime.call import Call
from graphmod.runtime.placement import GRAPH_BATCH, Placer
from graphmod.runtime.shards import Shards
from graphmod.tables import children, leaves, rebuild


@dataclass(frozen=True)
class Mode:
    """What a call asks for, beyond the module's result."""

    tapped: bool = False
    loss: Callable[..., Any] | None = None  # Its target is the last argument.
    output: bool = True
    spread: bool = True  # Otherwise nothing is split or pinned.
    step: bool = False  # The loss, or else the output, is differentiated at once.


@dataclass(frozen=True)
class Request:
    """`arguments` are `(name, value)` pairs: `positional` ones, then keywords, then the target of the loss, if any."""

    module: nn.Module
    arguments: Sequence[tuple[str, Any]]
    positional: int
    declared: Sequence[Entry] | None
    mode: Mode
    called: bool  # The module's hooks have been seen to.


@dataclass
class Execution:
    """A finished call. Its values may still be in shards. Each of its `stages` has a `layout`, and prints as code."""

    program: "Binding"
    call: Call
    values: dict[Ref, Any]
    stages: list[Any] = field(default_factory=list)
    homes: dict[Ref, int] = field(default_factory=dict)  # Across ranks, which one has each value that ran whole.
    results: list[Any] = field(default_factory=list)  # Across ranks, the output and the loss.

    @property
    def code(self) -> str:
        return "\n\n".join(map(str, self.stages))


def dissolve(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each input of a program: a tensor, or whatever holds none and so stays as it is."""
    items = children(value)
    if items is None or isinstance(value, PackedSequence) or not leaves(value, (torch.Tensor, Shards)):
        return function(value)
    return rebuild(value, [dissolve(item, function) for item in items])


def _keep_tables_whole(lowered: Lowered, arguments: list[Any]) -> dict[int, Ref]:
    """Undo the dissolving of a mutable argument that only the user's code reads, and only as a whole.

    That code may add to it, as to a cache. Returns the new input for each such argument, by its place.
    """
    kept, lent = {}, lowered.lent_inputs()
    for place, table in enumerate(arguments):
        parts = set(leaves(table, Ref))
        if isinstance(table, Ref | tuple) or not parts <= lent:
            continue
        whole = Ref(len(lowered.names))

        def swap(value: Any, table: Any = table, whole: Ref = whole) -> Any:
            return whole if value is table or (type(value) is type(table) and value == table) else value

        steps = [
            dataclasses.replace(
                step, args=tuple(map(swap, step.args)), kwargs={k: swap(v) for k, v in step.kwargs.items()}
            )
            if step.kind is Kind.CALL and parts.intersection(step.operands)
            else step
            for step in lowered.steps
        ]
        if not any(step.kind is Kind.CALL and parts.intersection(step.operands) for step in steps):
            lowered.steps, lowered.names[whole], kept[place] = (
                steps,
                lowered.names[min(parts, key=lambda r: r.index)],
                whole,
            )
            lowered.inputs.append(whole)
            lowered.parts[whole] = frozenset(parts)
    return kept


def _has_weights(step: Step) -> bool:
    return any(True for module in step.modules for _ in module.parameters())


class Binding:
    """Without `constraints`, pins and data-parallel tables are left out of the steps."""

    def __init__(self, request: Request, *, constraints: bool) -> None:
        arguments, positional, mode = request.arguments, request.positional, request.mode
        lowering = Lowering(tapped=mode.tapped, constraints=constraints)
        self.arguments = [dissolve(value, lambda _, name=name: lowering.input(name)) for name, value in arguments]  # type: ignore[misc]
        given = self.arguments[:-1] if mode.loss else self.arguments
        keywords = {name: value for (name, _), value in zip(arguments[positional:], given[positional:], strict=False)}
        output = lowering.root(request.module, tuple(given[:positional]), keywords, called=request.called)
        first_borrowed = len(lowering.lowered.steps)
        loss = mode.loss and lowering.child(_unused_name(lowering), mode.loss, output, self.arguments[-1])
        self.lowered, self.watch = lowering.lowered, lowering.watch
        self.lowered.outputs = [output if mode.output else None, loss]
        self._kept_whole = _keep_tables_whole(self.lowered, self.arguments)
        self._declared = [entry.target for entry in request.declared or ()]
        self._declared += [Declared()] * (len(arguments) - len(self._declared))
        self.borrowed = {step.ref for step in self.lowered.steps[first_borrowed:]}  # The steps of the loss.

    def inputs(self, values: Sequence[Any]) -> dict[Ref, Any]:
        flat: list[Any] = []
        for value in values:
            dissolve(value, flat.append)
        flat += [values[place] for place in self._kept_whole]
        return dict(zip(self.lowered.inputs, flat, strict=True)) | {
            each.ref: each.read() for each in self.lowered.stored
        }


class Runnable(Binding, abc.ABC):
    """With `data`, any step may be split over `devices`."""

    def __init__(self, request: Request, devices: tuple[torch.device, ...], *, data: bool, constraints: bool) -> None:
        super().__init__(request, constraints=constraints)
        self.needed_until = {ref: place for place, step in enumerate(self.lowered.steps) for ref in step.reads}
        self.placer = Placer(self.lowered, devices, data=data)
        self._likeliest: dict[Hashable, int] = {}

    @abc.abstractmethod
    def execute(self, call: Call, arguments: Sequence[Any]) -> Execution: ...

    @abc.abstractmethod
    def foreseen(self, arguments: Sequence[Any], conditions: Conditions) -> str:
        """The code that a call would likely run, as far as whole steps' results can be foreseen. Runs nothing."""

    def find_batch(self, forms: dict[Ref, Any], conditions: Conditions) -> Batch:
        """Where no input declares the batch, take the first axis that lets the most layers be split."""
        batches = graph_batches(self.arguments, self._declared, forms, self.placer.devices)  # type: ignore[arg-type]
        if len(batches) == 1:
            return batches[0]
        key = tuple((batch.known[0], batch.cut.rows > 1) for batch in batches)
        if key not in self._likeliest:
            scores: list[float] = []
            for batch in batches:
                layouts = self.placer.survey(forms | {GRAPH_BATCH: batch}, conditions)
                decisions = [each for layout in layouts for _, each in layout.region if each and each.splits]
                scores.append(sum(_has_weights(each.verdict.step) for each in decisions))
                if not any(layout.refused and _has_weights(layout.refused.verdict.step) for layout in layouts):
                    break
            self._likeliest[key] = scores.index(max(scores))
        return batches[self._likeliest[key]]


def _unused_name(lowering: Lowering) -> str:
    name = "loss"
    while name in lowering.lowered.names.values():
        name += "_"
    return name
