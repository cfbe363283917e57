"""From a module's tree of calls to a `Diagram`, with every box open."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from graphmod.diagrams.calls import Call, CallTree, Fact
from graphmod.diagrams.captions import caption
from graphmod.diagrams.inference import is_differentiable
from graphmod.diagrams.measuring import RunReader, reading
from graphmod.diagrams.model import Block, Box, Diagram, Part, Port, Value, Weight, blocks_in
from graphmod.diagrams.plans import example_of
from graphmod.graph.checks import UNKNOWN
from graphmod.graph.core import GraphCore
from graphmod.graph.data_parallel import DataParallelTable
from graphmod.importing.glue import Glue
from graphmod.importing.imported import ImportedGraph
from graphmod.ir.labels import kind_of
from graphmod.ir.structure import Declared, Marks, Ref
from graphmod.observers import flaw_of
from graphmod.planner.plan import Plan
from graphmod.tables import children, leaves
from graphmod.tracing.shapes import Free, Spec
from graphmod.tracing.specs import has_values

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)  # Their classes say nothing.


def read_module(
    module: nn.Module, *, gradients: bool, run: RunReader | None = None, plan: Plan | None = None
) -> Diagram:
    return _Builder(CallTree(module, run, example_of(plan) if plan else {}, gradients=gradients), run).diagram


def _places(table: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if (items := children(table)) is None:
        yield ".".join(place), table
        return
    keys = table if isinstance(table, dict) else getattr(table, "_fields", range(len(items)))
    for key, item in zip(keys, items, strict=True):
        yield from _places(item, (*place, str(key)))


def _operands(call: Call) -> Any:
    """A call's arguments as one table. Where only one of them holds nodes, it needs no number."""
    given = {key: value for key, value in (*enumerate(call.args), *call.kwargs.items()) if leaves(value, Ref)}
    return next(iter(given.values())) if len(given) == 1 else given


def _form(known: Any) -> str | None:
    if isinstance(known, Spec) or known is None:
        return repr(known)
    return None if known is UNKNOWN else "size" if isinstance(known, Free) else type(known).__name__


def _inert(fact: Fact) -> str | None:
    if fact.known is UNKNOWN:
        return "integer" if fact.integer else None
    if not isinstance(fact.known, Spec):
        return "not a tensor"
    return None if is_differentiable(fact.known) else "boolean" if fact.known.dtype is torch.bool else "integer"


def _describe(value: Value, fact: Fact) -> Value:
    value.form, value.inert, value.measurement = _form(fact.known), _inert(fact), fact.measurement
    if isinstance(fact.known, Spec):
        value.spec = fact.known
        value.nbytes = math.prod(size or 0 for size in fact.known.shape) * fact.known.dtype.itemsize
    return value


class _Builder:
    def __init__(self, tree: CallTree, run: RunReader | None) -> None:
        self._facts, self._run = tree.facts, run
        self._same = list(range(len(tree.facts)))  # A box hands on the very values that are made inside it.
        self._used = {index for fact in tree.facts for index in fact.reads}
        self._weights: dict[int, Weight] = {}
        top, module = tree.top, tree.top.target
        self.diagram = diagram = Diagram(module.name if isinstance(module, GraphCore) else None)
        diagram.differentiated = bool(run and run.differentiated)
        self._paths: dict[int, list[str]] = {}
        for path, parameter in module.named_parameters(remove_duplicate=False):
            self._paths.setdefault(id(parameter), []).append(path)
        diagram.weights = self._weights_of(module)
        diagram.parts = [self._block(call, self._part(call, None), "input") for call in tree.inputs]
        if top.inner and not isinstance(module, DataParallelTable):  # A box around everything would say nothing.
            diagram.parts += self._inner(top, None)
        else:
            diagram.parts.append(self._read(top, None))
        for port in self._ports(top.result):
            name = f"output {port.place}".strip()
            diagram.parts.append(Block(name, name, role="output", operands=(Port("", port.value),)))

    def _read(self, call: Call, site: str | None) -> Part:
        part = self._part(call, site)
        if not call.inner:
            return self._block(call, part, "call")
        box = Box(**vars(part), parts=self._inner(call, part.site))
        box.operands, box.results = self._ports(_operands(call)), self._ports(call.result)
        return box

    def _inner(self, call: Call, site: str | None) -> list[Part]:
        pairs = [(inner, self._read(inner, site)) for inner in call.inner]
        parts = [part for inner, part in pairs if self._is_shown(inner, part)]
        if isinstance(call.target, ImportedGraph):
            for path, module in call.target.named_modules(prefix=call.path, remove_duplicate=False):
                if not isinstance(module, _CONTAINERS):
                    self.diagram.modules[path] = kind_of(module)
            for block in blocks_in(parts):
                block.imported = True
        values = self.diagram.values
        for fact in self._facts[len(values) : call.made.stop]:
            self._same[len(values)] = source = self._same[fact.reads[0]]
            inner, outer = values[source].measurement, fact.measurement
            if outer and (inner is None or (outer.pieces and not inner.pieces)):
                _describe(values[source], fact)
            values.append(Value())
        return parts

    def _is_shown(self, call: Call, part: Part) -> bool:
        """An imported graph has nodes that only tell the mode, or check an assumption."""
        unread = self._used.isdisjoint(ref.index for ref in leaves(call.result, Ref))
        if unread and str(getattr(call.target, "__module__", "")).startswith("graphmod.importing."):
            return False
        return bool(part.parts if isinstance(part, Box) else part.operands or part.results)

    def _block(self, call: Call, part: Part, role: str) -> Block:
        facts = self._facts[call.made.start : call.made.stop]
        for fact in facts:
            sources = tuple(self._same[source] for source in fact.sources)
            value = Value(sources=sources, weighted=fact.weighted, passed=sources[0] if fact.passed else None)
            self.diagram.values.append(_describe(value, fact))
        part.operands = self._ports(_operands(call), among={index for fact in facts for index in fact.reads})
        if isinstance(call.target, Glue):  # The order of its operands means nothing to the user.
            places = [(place, ref) for place, arg in enumerate(call.args) for ref in leaves(arg, Ref)]
            read = {self._same[ref.index] for place, ref in places if place not in call.target.measured}
            part.operands = tuple(Port("", port.value, measured=port.value not in read) for port in part.operands)
        part.results = self._ports(call.result)
        operations = call.target.operations if isinstance(call.target, Glue) else ()
        return Block(**vars(part), role=role, made=tuple(call.made), step=call.step, operations=operations)

    def _ports(self, table: Any, among: set[int] | None = None) -> tuple[Port, ...]:
        pairs = [(place, leaf.index) for place, leaf in _places(table) if isinstance(leaf, Ref)]
        return tuple(Port(place, self._same[index]) for place, index in pairs if among is None or index in among)

    def _part(self, call: Call, site: str | None) -> Part:
        """The layers of a container have its `site`."""
        entry, target = call.entry, call.target
        marks = entry.marks if entry else Marks()
        is_input = isinstance(entry.target if entry else target, Declared)
        part = Part(call.path or call.name, call.name, "Input" if is_input else caption(target, call.args, call.kwargs))
        part.weights = self._weights_of((target, call.args, call.kwargs))
        part.site = str(entry.site) if entry and entry.site else site
        part.description, part.attributes = marks.description, marks.attributes
        part.pin, part.recompute = marks.device, marks.recompute
        if isinstance(target, DataParallelTable):
            part.spread_over = target.devices if isinstance(target.devices, str) else ", ".join(target.devices)
        return part

    def _weights_of(self, call: Any) -> tuple[Weight, ...]:
        named = [pair for module in leaves(call, nn.Module) for pair in module.named_parameters()]
        named += [("weight", parameter) for parameter in leaves(call, nn.Parameter)]
        found: dict[int, Weight] = {}
        for name, parameter in named:
            if id(parameter) not in self._weights:
                paths = tuple(self._paths.get(id(parameter), ()))
                self._weights[id(parameter)] = dataclasses.replace(self._weight(parameter), paths=paths)
            found.setdefault(id(parameter), dataclasses.replace(self._weights[id(parameter)], name=name))
        return tuple(found.values())

    def _weight(self, parameter: nn.Parameter) -> Weight:
        key, frozen, device = len(self._weights), not parameter.requires_grad, str(parameter.device)
        if nn.parameter.is_lazy(parameter):
            return Weight(key, "", None, 0, 0, frozen, device)
        size, flaw = parameter.numel(), flaw_of(parameter) if self._run and has_values(parameter) else None
        grad = reading([parameter.grad]) if self.diagram.differentiated and parameter.grad is not None else None
        return Weight(
            key, "", tuple(parameter.shape), size, size * parameter.element_size(), frozen, device, flaw, grad
        )
