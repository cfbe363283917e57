"""The part of `Graph` that holds a structure and runs it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.graph.interpreter import harmless_types, interpret
from graphmod.graph.layer import Layer
from graphmod.ir.inputs import bind_inputs
from graphmod.ir.lowering import Lowering
from graphmod.ir.structure import Entry, Structure
from graphmod.runtime.executor import Executed, is_followed
from graphmod.runtime.run import Run


class GraphCore(Layer, Executed, internals.KeepsTies):
    name: str | None
    _structure: Structure

    def _fill(self, structure: Structure, held: dict[str, Any], name: str | None) -> None:
        """Take a structure, with what it refers to. Keys go straight into the tables, since any text may be one."""
        self.name, self._structure = name, structure
        for key, value in held.items():
            if isinstance(value, nn.Module):
                internals.children_of(self)[key] = value
            else:
                assert isinstance(value, torch.Tensor)
                table = internals.parameters_of if isinstance(value, nn.Parameter) else internals.buffers_of
                table(self)[key] = value
        self._harmless = harmless_types(self, structure)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if not is_followed() and not named and (executor := self._executor):
            direct = executor.direct
            if direct and direct.graph is self and direct.repeats(inputs):
                return direct.run(inputs)
        return super().__call__(*inputs, **named)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if is_followed():
            return interpret(self, self._structure, self._harmless, inputs, named)
        return self._own_executor()(inputs, named)

    def run(self, /, *inputs: Any, **named: Any) -> Run:
        """A forward pass that keeps every node's value, and whose `backward` returns the gradInputs."""
        return Run(self._own_executor(), inputs, named)

    def _has_pins(self) -> bool:
        return any(entry.marks.device for entry in self._structure.entries)

    def _inputs(self) -> Sequence[Entry]:
        return [self._structure.entries[index] for index in self._structure.inputs]

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        return lowering.structure(self, self._structure, bind_inputs(self._inputs(), args, kwargs))
