"""Marking the nodes that a training call would fuse. The steps are cut into stages as the engine cuts them."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod import internals
from graphmod.calls.inline import stays_with_operands
from graphmod.calls.protection import Protection
from graphmod.devices import CPU
from graphmod.diagrams.model import Diagram, Fused, blocks_in
from graphmod.diagrams.plans import example_of
from graphmod.fusion.blocks import Block
from graphmod.fusion.decision import would_fuse
from graphmod.fusion.search import Fuser
from graphmod.fusion.switch import is_unfused
from graphmod.graph.core import GraphCore
from graphmod.graph.data_parallel import DataParallelTable
from graphmod.ir.lowering import Lowering
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Ref
from graphmod.planner.plan import NodePlan, Plan
from graphmod.planner.schedule import Mesh, form_stages
from graphmod.tables import leaves
from graphmod.tracing.shapes import Free, Spec


class _Seat(NamedTuple):
    """Where a step runs. A `device` of None means that it is not fused there."""

    mesh: Mesh
    device: torch.device | None
    rows: int = 0  # Of the batch, if it is split.
    share: int = 0  # Of those, in the largest piece.


def mark_fusion(diagram: Diagram, module: nn.Module, plan: Plan | None) -> None:
    is_graph = isinstance(module, GraphCore)
    if not (plan or is_graph or isinstance(module, DataParallelTable)):
        return
    if is_unfused() or internals.has_compiled_call(module) or (plan and plan.degree > 1):
        return
    blocks, lowering = blocks_in(diagram.parts), Lowering()
    inputs = tuple(lowering.input(block.name) for block in blocks if block.role == "input")
    lowering.lowered.outputs = lowering.root(module, inputs, {}, called=is_graph)
    uses = Counter(block.step or block.path for block in blocks)
    named = {name: block for block in blocks if uses[name := block.step or block.path] == 1}
    known = {name: diagram.values[b.results[0].value].spec for name, b in named.items() if len(b.results) == 1}
    known |= {name: Spec(spec.shape, spec.dtype) for name, spec in example_of(plan).items()} if plan else {}
    for block, certain in _Foresight(lowering.lowered, plan, known).blocks():
        for group in block.groups:
            fused = Fused(block.kind(group).value, tuple(step.origin.name for step in group.steps), certain)
            for name in named.keys() & fused.paths:
                named[name].fused = fused


class _Foresight:
    def __init__(self, lowered: Lowered, plan: Plan | None, known: dict[str, Spec | None]) -> None:
        self._lowered, self._plan, self._known = lowered, plan, known
        self._protection, self._stored = Protection(lowered), {each.ref: each.read() for each in lowered.stored}
        self._seats = dict(self._planned(plan) if plan else self._unplanned())
        self._has_stages = plan is not None or lowered.constrained  # Otherwise its code is one function.
        self._has_several_meshes = len({seat.mesh for seat in self._seats.values()}) > 1
        self._trained = {ref for ref, tensor in self._stored.items() if getattr(tensor, "requires_grad", False)}
        for step in lowered.steps:
            weights = (weight for module in step.modules for weight in module.parameters())
            if not self._trained.isdisjoint(step.operands) or any(weight.requires_grad for weight in weights):
                self._trained.add(step.ref)

    def blocks(self) -> Iterator[tuple[Block, bool]]:
        """Each with whether all that decides it is known."""
        fuser, readers = Fuser(self._lowered), dict[Ref, set[Step | None]]()
        for step in self._lowered.steps:
            for ref in step.reads:
                readers.setdefault(ref, set()).add(step)
        for ref in leaves(self._lowered.outputs, Ref):
            readers.setdefault(ref, set()).add(None)
        for steps in self._stages():
            inside = set(steps)
            exported = [step.ref for step in steps if not inside.issuperset(readers.get(step.ref, ()))]
            for block in fuser.arrange(steps, self._place, exported):
                if isinstance(block, Block) and (certain := self._judge(block)) is not None:
                    yield block, certain

    def _planned(self, plan: Plan) -> Iterator[tuple[Step, _Seat]]:
        nodes: dict[str, list[NodePlan]] = {}
        for node in reversed(plan.nodes):
            nodes.setdefault(node.name, []).append(node)
        gathering = {node.workers for node in plan.nodes if node.sharding == "gathered"}
        first = next((spec.shape for spec in example_of(plan).values() if spec.shape), (0,))
        seat = _Seat(Mesh((0,)), None)
        for step in self._lowered.steps:
            if step.kind is Kind.CALL and nodes.get(step.origin.name):
                node = nodes[step.origin.name].pop()
                workers = node.workers if plan.scheduled else tuple(map(plan.devices.index, node.devices))
                pieces = 1 if node.reason or _needs_all_rows(step) else plan.microbatches
                rows = sum(node.rows) or first[0] * (pieces > 1 or len(workers) > 1)
                barred = node.sharding or node.span is not None or node.workers in gathering or not node.devices
                device = None if barred or (plan.ranks and not rows) else torch.device(node.devices[0])
                seat = _Seat(Mesh(workers, node.span), device, rows, -(-max(node.rows, default=rows) // pieces))
            yield step, seat

    def _unplanned(self) -> Iterator[tuple[Step, _Seat]]:
        """A step runs on its pin, with its weights, or else with its first operand."""
        weights = {step: [w for module in step.modules for w in module.parameters()] for step in self._lowered.steps}
        home = next((own[0].device for own in weights.values() if own), CPU)
        devices, numbers = dict[Ref, torch.device](), dict[Hashable, int]()
        for step, own in weights.items():
            device = own[0].device if own else next((devices[ref] for ref in step.operands if ref in devices), home)
            devices[step.ref] = torch.device(step.pin) if step.pin else device
            yield step, _Seat(Mesh((numbers.setdefault((step.table, step.pin), len(numbers)),)), devices[step.ref])

    def _stages(self) -> Iterator[list[Step]]:
        for split, region in itertools.groupby(self._lowered.steps, self._is_split):
            steps = list(region)
            places = {step.ref: place for place, step in enumerate(steps)}
            needs = [[places[ref] for ref in step.reads if ref in places] for step in steps]
            for stage in form_stages([self._seats[step].mesh for step in steps], needs, eager=not split):
                yield [steps[place] for place in stage.nodes]

    def _is_split(self, step: Step) -> bool:
        return bool(self._seats[step].rows or step.table)

    def _place(self, step: Step) -> torch.device | None:
        if not step.is_standard() or step.recompute or self._protection.needs_copy(step):
            return None
        if self._has_stages:
            own_stream = type(step.target) is nn.Dropout and self._has_several_meshes
            if not stays_with_operands(step) or (_needs_all_rows(step) if self._is_split(step) else own_stream):
                return None
        return self._seats[step].device

    def _judge(self, block: Block) -> bool | None:
        """None if it would not be fused, and otherwise whether that is certain."""
        seat, specs = self._seats[block.steps[0]], [self._spec(ref) for ref in block.operands]
        assert seat.device
        if not all(specs):
            return False if would_fuse(block, None, seat.device) else None
        operands = [self._operand(ref, spec, seat) for ref, spec in zip(block.operands, specs, strict=True) if spec]
        if not would_fuse(block, operands, seat.device):
            return None
        fixed = not leaves([spec.sizes for spec in specs if spec], Free) and (self._plan or not block.steps[0].table)
        return block.slices or bool(fixed)

    def _spec(self, ref: Ref) -> Spec | None:
        if isinstance(tensor := self._stored.get(ref), torch.Tensor):
            return Spec(tuple(tensor.shape), tensor.dtype)
        return self._known.get(self._lowered.names[ref])

    def _operand(self, ref: Ref, spec: Spec, seat: _Seat) -> Any:
        """For one worker and micro-batch. A batch that may vary is taken to be small."""
        shape = [(2 if size.is_batch else size.values[0]) if isinstance(size, Free) else size for size in spec.sizes]
        if seat.rows in shape and ref not in self._stored:
            shape[shape.index(seat.rows)] = seat.share
        trained = ref in self._trained and spec.dtype.is_floating_point
        with torch.inference_mode(False), torch.enable_grad():
            tensor = torch.empty(shape, dtype=spec.dtype, device="meta", requires_grad=trained)
            return tensor if ref in self._stored else tensor.clone()


def _needs_all_rows(step: Step) -> bool:
    target = step.target
    return isinstance(target, internals.BatchNorm) and (target.training or target.running_mean is None)
