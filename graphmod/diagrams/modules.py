"""From a module's tree of calls to a `Diagram`, with as many levels of boxes as are asked for."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from graphmod.analysis.shapes import Free, Spec
from graphmod.diagrams.calls import Call, CallTree, Fact
from graphmod.diagrams.captions import caption
from graphmod.diagrams.inference import is_differentiable
from graphmod.diagrams.measuring import RunReader, norm
from graphmod.diagrams.model import Block, Box, Diagram, Part, Placement, Port, Value, Weight
from graphmod.graph.checks import UNKNOWN
from graphmod.graph.core import GraphCore
from graphmod.graph.data_parallel import DataParallelTable
from graphmod.ir.structure import Declared, Marks, Ref
from graphmod.tables import children, leaves


def read_module(
    module: nn.Module,
    depth: int | None,
    *,
    gradients: bool,
    run: RunReader | None = None,
    placements: Iterable[tuple[str, Placement]] = (),
) -> Diagram:
    """`placements` are by the names of steps."""
    tree = CallTree(module, run, gradients=gradients)
    return _Builder(tree, math.inf if depth is None else depth, bool(run and run.differentiated), placements).diagram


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


def _steps(call: Call) -> Iterator[str]:
    if call.step is not None:
        yield call.step
    for inner in call.inner:
        yield from _steps(inner)


class _Builder:
    def __init__(
        self, tree: CallTree, depth: float, differentiated: bool, placements: Iterable[tuple[str, Placement]]
    ) -> None:
        self._facts, self._depth = tree.facts, depth
        self._same = list(range(len(tree.facts)))  # An opened box hands on the very values that are made inside it.
        self._weights: dict[int, Weight] = {}
        self._placements: dict[str, list[Placement]] = {}
        for name, placement in placements:
            self._placements.setdefault(name, []).append(placement)
        top, module = tree.top, tree.top.target
        self.diagram = diagram = Diagram(module.name if isinstance(module, GraphCore) else None)
        diagram.differentiated = differentiated
        diagram.weights = self._weights_of(module)
        for call in tree.inputs:
            self._add_block(call, self._part(call, None), "input", ())
        if top.inner and not isinstance(module, DataParallelTable):  # A box around everything would say nothing.
            self._add_inner(top, None, 0, ())
        else:
            self._add(top, None, 0, ())
        for port in self._ports(top.result):
            name = f"output {port.place}".strip()
            diagram.blocks.append(Block(name, name, role="output", operands=(Port("", port.value),)))

    def _add(self, call: Call, box: int | None, depth: int, around: tuple[Placement, ...]) -> None:
        """`around` is for the parts of a node that runs as one step, such as one that is recomputed."""
        part = self._part(call, box)
        if not call.inner or depth >= self._depth:
            names = dict.fromkeys([call.path, *_steps(call)])
            found = [placement for name in names for placement in self._placements.get(name, ())]
            self._add_block(
                call, part, "call", tuple(dict.fromkeys(found or around)) if len(names) > 1 or call.step else ()
            )
            return
        self.diagram.boxes.append(opened := Box(**vars(part)))
        own_steps = any(inner.step == call.path for inner in call.inner)
        around = around if own_steps else tuple(self._placements.get(call.path, around))
        self._add_inner(call, len(self.diagram.boxes) - 1, depth + 1, around)
        opened.results = self._ports(call.result)

    def _add_inner(self, call: Call, box: int | None, depth: int, around: tuple[Placement, ...]) -> None:
        for inner in call.inner:
            self._add(inner, box, depth, around)
        values = self.diagram.values
        for fact in self._facts[len(values) : call.made.stop]:
            self._same[len(values)] = source = self._same[fact.reads[0]]
            value, outer = values[source], fact.measurement
            if outer and (value.measurement is None or (outer.pieces and not value.measurement.pieces)):
                value.measurement, value.form, value.inert = outer, _form(fact.known), _inert(fact)
            values.append(Value(value.block))

    def _add_block(self, call: Call, part: Part, role: str, placements: tuple[Placement, ...]) -> None:
        diagram, facts = self.diagram, self._facts[call.made.start : call.made.stop]
        for fact in facts:
            sources = tuple(self._same[source] for source in fact.sources)
            value = Value(
                len(diagram.blocks), _form(fact.known), _inert(fact), sources, fact.weighted, fact.measurement
            )
            diagram.values.append(value)
        read = {index for fact in facts for index in fact.reads}
        operands = self._ports(_operands(call), among=read)
        part.results = self._ports(call.result)
        diagram.blocks.append(Block(**vars(part), role=role, operands=operands, placements=placements))

    def _ports(self, table: Any, among: set[int] | None = None) -> tuple[Port, ...]:
        pairs = [(place, leaf.index) for place, leaf in _places(table) if isinstance(leaf, Ref)]
        return tuple(Port(place, self._same[index]) for place, index in pairs if among is None or index in among)

    def _part(self, call: Call, box: int | None) -> Part:
        entry, target = call.entry, call.target
        marks = entry.marks if entry else Marks()
        is_input = isinstance(entry.target if entry else target, Declared)
        part = Part(call.path or call.name, call.name, "Input" if is_input else caption(target, call.args, call.kwargs))
        part.box, part.weights = box, self._weights_of((target, call.args, call.kwargs))
        part.site = str(entry.site) if entry and entry.site else None if box is None else self.diagram.boxes[box].site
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
                self._weights[id(parameter)] = self._weight(parameter)
            found.setdefault(id(parameter), dataclasses.replace(self._weights[id(parameter)], name=name))
        return tuple(found.values())

    def _weight(self, parameter: nn.Parameter) -> Weight:
        key, frozen, device = len(self._weights), not parameter.requires_grad, str(parameter.device)
        if nn.parameter.is_lazy(parameter):
            return Weight(key, "", None, 0, 0, frozen, device)
        grad = parameter.grad if self.diagram.differentiated else None
        size, measured = parameter.numel(), None if grad is None else norm(grad)
        return Weight(key, "", tuple(parameter.shape), size, size * parameter.element_size(), frozen, device, measured)
