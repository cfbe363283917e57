"""A module lowered for one form of call, and how the arguments of such a call reach its steps."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from graphmod.ir.lowering import Lowering
from graphmod.ir.steps import Kind, Lowered
from graphmod.ir.structure import Declared, Entry, Ref
from graphmod.sharding.shards import Shards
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


def dissolve(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each input of a program: a tensor, or whatever holds none and so stays as it is."""
    items = children(value)
    if items is None or isinstance(value, PackedSequence) or not leaves(value, (torch.Tensor, Shards)):
        return function(value)
    return rebuild(value, [dissolve(item, function) for item in items])


def own_loss(output: Any) -> Any:
    """The entry `loss` of an output that has one, as a Hugging Face model's does when it is given labels."""
    if isinstance(output, Mapping):
        return output.get("loss")
    return getattr(output, "loss", None) if children(output) is not None else None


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
        if mode.step and not mode.loss:
            loss = own_loss(output) if isinstance(own_loss(output), Ref) else None
        self.lowered.outputs = [output if mode.output or loss is None else None, loss]
        self._kept_whole = _keep_tables_whole(self.lowered, self.arguments)
        self._declared = [entry.target for entry in request.declared or ()]
        self._declared += [Declared()] * (len(arguments) - len(self._declared))
        self.borrowed = {step.ref for step in self.lowered.steps[first_borrowed:]}  # The steps of the loss.

    def inputs(self, values: Sequence[Any]) -> dict[Ref, Any]:
        flat: list[Any] = []
        for value in values:
            if type(value) is torch.Tensor:
                flat.append(value)
            else:
                dissolve(value, flat.append)
        flat += [values[place] for place in self._kept_whole]
        return dict(zip(self.lowered.inputs, flat, strict=True)) | {
            each.ref: each.read() for each in self.lowered.stored
        }


def _unused_name(lowering: Lowering) -> str:
    name = "loss"
    while name in lowering.lowered.names.values():
        name += "_"
    return name
