"""The code for a graph that sits on one device, with no plan: its program has no communication, and is one function."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphmod import internals
from graphmod.calls.inline import inline
from graphmod.calls.protection import Protection
from graphmod.calls.recompute import recomputed
from graphmod.devices import accelerators
from graphmod.fusion.blocks import Block
from graphmod.fusion.calls import UNTRAILED, write_block
from graphmod.fusion.search import Fuser
from graphmod.ir import standard
from graphmod.ir.codegen import Builder, Code
from graphmod.ir.lowering import Lowering, Openable, opens
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Entry, Ref
from graphmod.tables import leaves

_device = operator.attrgetter("device")


def _generate(lowered: Lowered) -> Code:
    builder = Builder(lowered.names)
    for ref in lowered.inputs:
        builder.input(ref)
    for stored in lowered.stored:
        builder.values[stored.ref] = builder.call(stored, f"read_{stored.key}", path=".read")
    protection = Protection(lowered)

    def is_inlined(step: Step) -> bool:
        return step.is_standard() and not step.recompute and not protection.needs_copy(step)

    for step in Fuser(lowered).arrange(lowered.steps, is_inlined, leaves(lowered.outputs, Ref)):
        if isinstance(step, Block):
            context, given = builder.attribute(UNTRAILED, "context"), [builder.values[ref] for ref in step.operands]
            write_block(builder, step, context, given)
            continue
        name = step.origin.name
        if step.kind is Kind.CHECK:
            node = builder.call(step.target, f"check_{name}", *builder.argument(step.args))
        elif is_inlined(step):
            node = builder.attribute_to(step, inline(builder, step))
        else:
            function = protection.function(step)
            operands = [builder.values[ref] for ref in step.operands]
            node = builder.call(recomputed([step], function) if step.recompute else function, name, *operands)
            builder.attribute_to(step, node)
        builder.values[step.ref] = node
    return builder.finish(lowered.outputs)


class Mapped:
    """One module's calls on `count` values. Its `code` takes those and lists the results, if the module is standard."""

    def __init__(self, module: nn.Module, count: int) -> None:
        lowering = Lowering()
        lowered, self.module, self.watch = lowering.lowered, module, lowering.watch
        refs = [lowering.input(f"entry_{index}") for index in range(count)]
        lowered.outputs = [lowering.child(str(index), module, ref) for index, ref in enumerate(refs)]
        standard = all(step.is_standard() and not step.recompute for step in lowered.steps)
        self.code = _generate(lowered) if standard and not lowered.constrained else None


class Direct:
    """A graph's code, and the checks that say when it may run."""

    def __init__(self, graph: Openable, inputs: Sequence[Entry]) -> None:
        lowering = Lowering()
        lowering.watch.module(graph)
        refs = tuple(lowering.input(entry.name) for entry in inputs)
        lowering.lowered.outputs = lowering.root(graph, refs, {}, called=True)
        self.graph, self.watch = graph, lowering.watch
        pinned = any(
            isinstance(inner, Openable) and inner._has_pins() for inner in graph.modules()
        )  # Also if not opened.
        self._code = None if pinned or lowering.lowered.constrained else _generate(lowering.lowered)
        tables = [table for inner in graph.modules() for table in internals.tensor_tables(inner)]
        self._tables = [table for table in tables if table] if accelerators() else None
        self._bare = opens(graph) and not standard.is_intercepted(graph) and not internals.has_compiled_call(graph)
        self._shapes: list[torch.Size] | None = None

    def serves(self, values: Sequence[Any]) -> bool:
        """Whether nothing has to be split or moved."""
        if self._code is None or self._tables is None:
            return self._code is not None
        tensors = [tensor for table in self._tables for tensor in table.values() if tensor is not None]
        return len(set(map(_device, tensors + leaves(values, torch.Tensor)))) <= 1

    def remember(self, values: Sequence[Any]) -> None:
        """These inputs have passed every check."""
        if self._bare and all(type(value) is Tensor and not value.is_nested for value in values):
            self._shapes = [value.shape for value in values]

    def repeats(self, values: Sequence[Any]) -> bool:
        """Whether this call is so like the last that it can skip `Module.__call__` and the checks of its inputs."""
        shapes = [value.shape if type(value) is Tensor and not value.is_nested else None for value in values]
        return shapes == self._shapes and self.watch.holds() and (self._tables is None or self.serves(values))

    def run(self, values: Sequence[Any]) -> Any:
        assert self._code
        try:
            return self._code.function(*values)
        except Exception as error:
            self._code.blame(error)
            raise
