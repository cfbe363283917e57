"""The part of `Graph` that holds a structure and runs it."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.nn.utils import parametrize

from graphmod import internals
from graphmod.calls.call import may_be_lengths
from graphmod.graph import captures
from graphmod.graph.building import as_node, flatten, redeclare
from graphmod.graph.interpreter import harmless_types, interpret, repeatable_types
from graphmod.graph.layer import Layer
from graphmod.ir import formulas
from graphmod.ir.inputs import bind_inputs
from graphmod.ir.lowering import Lowering, opens
from graphmod.ir.structure import Entry, Held, Ref, Structure
from graphmod.runtime.executor import Executed, is_followed
from graphmod.runtime.run import Run
from graphmod.tables import leaves


class GraphCore(Layer, Executed, internals.KeepsTies):
    name: str | None
    _structure: Structure
    _repeatable: ClassVar[dict[int, type]] = {}  # For pickles of version 1.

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
        self._note_harmless()

    def _note_harmless(self) -> None:
        self._harmless = harmless_types(self, self._structure)
        vars(self)["_repeatable"] = repeatable_types(self, self._structure)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A function that closes over the graph's weights is to use the copy's."""
        twin = memo[id(self)] = object.__new__(type(self))
        state = vars(self) | {"_executor": None} if parametrize.is_parametrized(self) else self.__getstate__()
        twin.__setstate__(copy.deepcopy(state, memo))
        if "_structure" in state:
            entries = [captures.rebound(entry, memo) for entry in twin._structure.entries]
            twin._structure = dataclasses.replace(twin._structure, entries=tuple(entries))
        return twin

    def _is_described_by_nodes(self) -> bool:
        """Whether a copy that is made from its nodes would lose nothing."""
        if not opens(self) or any(internals.hooks_of(self)) or "forward" in vars(self):
            return False
        calls = [(entry.target, entry.args, entry.kwargs) for entry in self._structure.entries]
        own = {key for table in (*internals.tensor_tables(self), internals.children_of(self)) for key in table}
        return own == {held.key for held in leaves(calls, Held)}

    def _unread(self) -> set[str]:
        """The names of the nodes that nothing reads. Only an imported graph has any, and its edits keep them."""
        entries = self._structure.entries
        read = leaves([self._structure.outputs, *[(entry.args, entry.kwargs) for entry in entries]], Ref)
        return {entries[index].name for index in set(range(len(entries))) - {ref.index for ref in read}}

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        if not is_followed() and not named and (executor := self._executor):
            direct = executor.direct
            if direct and direct.graph is self and direct.repeats(inputs):
                return direct.run(inputs)
        return super().__call__(*inputs, **named)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if not is_followed():
            return self._own_executor()(inputs, named)
        if torch.compiler.is_dynamo_compiling() and self._spans_devices(inputs, named):
            return _uncompiled_call(self, inputs, named)
        return interpret(self, self._structure, self._harmless, self._repeatable, inputs, named)

    def _spans_devices(self, *inputs: Any) -> bool:
        """Whether pins have put its weights apart, or away from its inputs. Only the executor moves values then."""
        if not self._has_pins():
            return False
        given = [each for each in leaves(inputs, torch.Tensor) if each.dim() and not may_be_lengths(each)]
        return len({each.device for each in [*self.parameters(), *given]}) > 1

    def run(self, /, *inputs: Any, **named: Any) -> Run:
        """A forward pass that keeps every node's value, and whose `backward` returns the gradInputs."""
        return Run(self._own_executor(), inputs, named)

    def _has_pins(self) -> bool:
        return any(entry.marks.device for entry in self._structure.entries)

    def _inputs(self) -> Sequence[Entry]:
        return [self._structure.entries[index] for index in self._structure.inputs]

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        structure = self._structure
        if structure.digest is not None and structure.digest != formulas.digest(self.children()):
            # A module was swapped in place. Sizes are then taken as the graph runs, and those that escaped must hold.
            if structure.assumptions:
                flatten(*redeclare(self, structure, functools.partial(as_node, strict=False)), ())
            structure = dataclasses.replace(structure, digest=None)
        return lowering.structure(self, structure, bind_inputs(self._inputs(), args, kwargs))


@internals.never_compiled
def _uncompiled_call(graph: GraphCore, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    return graph._own_executor()(inputs, named)
