"""A module as a tree of calls, found by lowering it and noting what each call takes and gives.

Lowering dissolves tables, and with them nodes such as `NarrowTable`. Here every call hands on values of its own, so
those nodes stay, while each entry of a table is still followed from where it is made to where it is used.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from graphmod import tables
from graphmod.diagrams.inference import Flow, Inference, gives_integers
from graphmod.diagrams.measuring import RunReader, specs_of
from graphmod.diagrams.model import Measurement
from graphmod.graph.building import redeclare
from graphmod.graph.checks import UNKNOWN
from graphmod.graph.core import GraphCore
from graphmod.graph.data_parallel import DataParallelTable
from graphmod.importing.imported import ImportedGraph
from graphmod.ir.inputs import bind_inputs
from graphmod.ir.labels import default_name
from graphmod.ir.lowering import Lowering
from graphmod.ir.steps import Step
from graphmod.ir.structure import Declared, Entry, Marks, Ref, Structure
from graphmod.tables import leaves, map_leaves, map_type, refill
from graphmod.tracing.shapes import Spec, spec_of_input
from graphmod.tracing.specs import TensorSpec

_PASS = nn.Identity()


@dataclass
class Fact:
    """What is known of one value. Other values are given by their indices."""

    known: Any = UNKNOWN
    reads: tuple[int, ...] = ()
    sources: tuple[int, ...] = ()  # Those of `reads` that its gradient reaches.
    weighted: bool = False
    integer: bool = False  # Even if its shape is unknown.
    measurement: Measurement | None = None
    passed: bool = False  # It is the one value that it reads, handed on.


@dataclass
class Call:
    name: str
    path: str
    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    entry: Entry | None = None  # The layers of a container have none.
    step: str | None = None  # The name that plans and runs know its work by, if it is a step.
    result: Any = None
    inner: list["Call"] = field(default_factory=list)
    made: range = range(0)  # The values made in it, ending with its results.


def _required_arguments(module: nn.Module) -> list[str]:
    try:
        formals = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):  # A scripted module has no signature.
        return ["input"]
    positional = [each for each in formals if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [each.name for each in positional if each.default is each.empty] or ["input"]


class CallTree(Lowering):
    """`inputs` and `root` are the calls, and `facts` has an item for each `Ref` in them.

    `example` has specs by name, for what is neither declared nor can be inferred. Without `gradients`, no time is spent
    on finding out where those go.
    """

    def __init__(
        self, module: nn.Module, run: RunReader | None, example: Mapping[str, Any], *, gradients: bool
    ) -> None:
        super().__init__(constraints=False)
        self.facts: list[Fact] = []
        self._module, self._run, self._gradients = module, run, gradients
        self._example = example or (module._example if isinstance(module, ImportedGraph) else {})
        self._inference, self._stack = Inference(), list[Call]()
        if isinstance(module, GraphCore):
            self.inputs = [self._input(e.name, e, run.held(e.name) if run else None) for e in module._inputs()]
        else:
            given = run.inputs() if run else [(name, None) for name in _required_arguments(module)]
            if len(given) == 1 and "input" in example:  # A plan's name for any argument given by position.
                self._example = {**example, given[0][0]: example["input"]}
            self.inputs = [self._input(name, None, value) for name, value in given]
        self.top = Call(default_name(module), "", module, tuple(each.result for each in self.inputs))
        self._visit(self.top, kept=True)

    def structure(self, graph: nn.Module, structure: Structure, inputs: tuple[Any, ...]) -> Any:
        given = {structure.entries[index].name: value for index, value in zip(structure.inputs, inputs, strict=True)}
        nested = len(self._stack) > 1

        def visit(entry: Entry, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if isinstance(target, Declared):
                value = given[entry.name]
                if isinstance(value, Ref) and self.facts[value.index].known is UNKNOWN:
                    self.facts[value.index].known = self._declared(target)
                if not nested or not (entry.named or entry.marks != Marks()):  # Edges go straight into the box.
                    return value
                target, args = _PASS, (value,)
            return self._visit(Call(entry.name, self._path_of(entry.name), target, args, kwargs, entry), kept=True)

        return redeclare(graph, structure, visit)[1]

    def child(self, name: str, module: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._visit(Call(name, self._path_of(name), module, args, kwargs), kept=True)

    def call(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A container's own work, such as the `cat` of a `Concat`. Its step has the container's name."""
        name = default_name(target)
        return self._visit(Call(name, self._path_of(name), target, args, kwargs, step=self._stack[-1].path or name))

    def entries(self, table: Any, length: int) -> list[Any]:
        if not isinstance(table, Ref):
            return tables.entries(table, length)
        return [self.call(tables.entry, (table, index, length), {}) for index in range(length)]

    def _path_of(self, name: str) -> str:
        return f"{outer}.{name}" if (outer := self._stack[-1].path) else name

    def _declared(self, declared: Declared) -> Any:
        spec = spec_of_input(declared)
        if spec and spec.assumed:  # It will have to match the weights.
            dtypes = (weight.dtype for weight in self._module.parameters() if weight.is_floating_point())
            return dataclasses.replace(spec, dtype=next(dtypes, spec.dtype))
        return spec or UNKNOWN

    def _from_example(self, name: str) -> Any:
        """A float goes with the weights, which may have been cast since."""

        def shown(spec: TensorSpec) -> Spec:
            weights = [weight.dtype for weight in self._module.parameters() if weight.is_floating_point()]
            cast = spec.dtype.is_floating_point and weights and spec.dtype not in weights
            return Spec(spec.shape, weights[0] if cast else spec.dtype)

        return map_type(TensorSpec, shown, self._example.get(name, UNKNOWN))

    def _new(self, fact: Fact) -> Ref:
        self.facts.append(fact)
        return Ref(len(self.facts) - 1)

    def _input(self, name: str, entry: Entry | None, held: Any) -> Call:
        declared = entry.target if entry and isinstance(entry.target, Declared) else Declared()
        first, known = len(self.facts), specs_of(held) if self._run else self._declared(declared)
        known = self._from_example(name) if known is UNKNOWN else known
        result = map_leaves(lambda leaf: self._new(Fact(leaf)), known)
        self._measure(result, held, name if entry else None)
        return Call(name, name, declared, entry=entry, result=result, made=range(first, len(self.facts)))

    def _visit(self, call: Call, *, kept: bool = False) -> Any:
        """With `kept`, a run has the call's value."""
        target, first, steps = call.target, len(self.facts), len(self.lowered.steps)
        measured = self._run is not None and kept and self._run.keeps(call.path or None)
        held = self._run.held(call.path or None) if self._run and measured else None
        if self._stack:
            self._stack[-1].inner.append(call)
        self._stack.append(call)
        if isinstance(target, GraphCore):  # It is opened whatever hooks it has.
            result = self.structure(target, target._structure, bind_inputs(target._inputs(), call.args, call.kwargs))
        else:
            result = super().call(target, call.args, call.kwargs)
        self._stack.pop()
        if not call.inner and len(self.lowered.steps) > steps:
            call.step = call.step or call.path or call.name
            result = self._results_of(call.step, self.lowered.steps[-1], specs_of(held) if measured else UNKNOWN)
        call.result = map_type(Ref, self._hand_on, result)
        call.made = range(first, len(self.facts))
        if measured:
            self._measure(call.result, held, call.path if isinstance(target, DataParallelTable) else None)
        return call.result

    def _hand_on(self, ref: Ref) -> Ref:
        fact = self.facts[ref.index]
        return self._new(Fact(fact.known, (ref.index,), (ref.index,), integer=fact.integer, passed=True))

    def _results_of(self, path: str, step: Step, known: Any) -> Any:
        reads = tuple(ref.index for ref in step.operands)
        if isinstance(step.target, nn.Embedding | nn.EmbeddingBag) and reads:
            self._take_as_indices(reads[0])
        operands = [self.facts[index].known for index in reads]
        known = self._inference.result(step, operands) if known is UNKNOWN else known
        known = self._from_example(path) if known is UNKNOWN and not self._run else known
        found = leaves(known)
        flows = self._inference.flows(step, operands, len(found)) if self._gradients else [Flow((), False)] * len(found)
        facts = [
            Fact(leaf, reads, tuple(reads[place] for place in flow.operands), flow.weighted, gives_integers(step))
            for leaf, flow in zip(found, flows, strict=True)
        ]
        return refill(known, map(self._new, facts))

    def _take_as_indices(self, index: int) -> None:
        """An input that declared no dtype is shown as a float, until an embedding proves otherwise."""
        while True:
            fact = self.facts[index]
            if fact.known is not UNKNOWN and not (isinstance(fact.known, Spec) and fact.known.assumed):
                return
            fact.integer = True
            if isinstance(fact.known, Spec):
                if not fact.known.dtype.is_floating_point:
                    return
                fact.known = Spec(fact.known.sizes, torch.int64)
            if len(fact.reads) != 1 or self.facts[fact.reads[0]].known is UNKNOWN:
                return
            index = fact.reads[0]

    def _measure(self, result: Any, held: Any, shared_as: str | None) -> None:
        """`shared_as` names a node whose gradient the run can cut into pieces, even where it was never scattered."""
        if self._run is None or len(refs := leaves(result)) != len(values := leaves(held)):
            return
        pieces = self._run.pieces(shared_as) if shared_as else []
        for place, (ref, value) in enumerate(zip(refs, values, strict=True)):
            if isinstance(ref, Ref):
                measurement = self._run.measure(value)
                if measurement.grad and len(pieces) == len(refs):
                    measurement = dataclasses.replace(measurement, pieces=pieces[place])
                self.facts[ref.index].known, self.facts[ref.index].measurement = specs_of(value), measurement
