"""Emitting the stages of a split region. What is made here does not depend on sizes."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from graphmod.calls.inline import inline, stays_with_operands
from graphmod.calls.lanes import GroupCall
from graphmod.calls.replicas import Replica, State
from graphmod.calls.shard import ShardContext
from graphmod.calls.split import ShardCall, Trust, own_rows, recomputed_shard, with_reduce
from graphmod.calls.unshard import Unsharded, with_unshard
from graphmod.ir.codegen import Builder, Code
from graphmod.ir.steps import Kind, Step, Stored
from graphmod.ir.structure import Ref
from graphmod.passes.compiling import CompiledShards, Subgraph, subgraphs
from graphmod.passes.context import Context
from graphmod.passes.layout import Layout
from graphmod.planner.buckets import gather_limit, joins_gather
from graphmod.planner.schedule import Mesh, Stage, form_stages
from graphmod.sharding.decision import held_tensors
from graphmod.sharding.propagation import NodePlacement
from graphmod.sharding.shards import tap
from graphmod.tables import Leaf, leaves
from graphmod.tracing.audit import audit
from graphmod.tracing.entry_check import EntryCheck
from graphmod.tracing.experts import has_stacked_experts
from graphmod.tracing.specs import Axis, Distributed, TensorSpec

Axes = tuple[Axis | None, ...]
Given = dict[tuple[Ref, Axes], fx.Node]
_serials = itertools.count(1)


class Wanted(NamedTuple):
    """A value as a stage reads it: the axis along which each of its tensors is cut, or None for all of it."""

    ref: Ref
    axes: Axes
    reader: Step  # The first.


@dataclass(eq=False)
class Gathering(Leaf):
    """The code of steps whose sharded weights are put together at once. Some may be operands, which are `stored`."""

    name: str
    number: int
    state: State
    stored: dict[int, Stored]
    code: Code


def axes_of(specs: Any) -> Axes:
    return tuple(spec.axis for spec in leaves(specs, TensorSpec))


class SplitStage:
    """Steps that each worker of a mesh runs on its own shard, as one generated function."""

    def __init__(
        self,
        outline: Stage,
        layout: Layout,
        context: Context,
        exported: Collection[Ref],
        replicas: dict[int, Replica],
        divided: Collection[Ref],
    ) -> None:
        self.outline, self._context, self._replicas = outline, context, replicas
        self._placements = dict(layout.split[place] for place in outline.nodes)
        self.steps, self._loss = list(self._placements), layout.loss
        self._held = {ref: axes_of(layout.specs[ref]) for step in self.steps for ref in step.operands}
        self._inside = {step.ref for step in self.steps}
        wanted = [Wanted(ref, self._axes(step, ref), step) for step in self.steps for ref in step.operands]
        firsts = {each[:2]: each for each in reversed(wanted)}
        self.operands = [each for each in wanted if each.ref not in self._inside and firsts[each[:2]] is each]
        self.results = [step.ref for step in self.steps if step.ref in exported]
        self.calls = {step: self._shard_call(placement) for step, placement in self._placements.items() if placement}
        self._special = {step: made for step, call in self.calls.items() if (made := context.specialise(call))}
        self.grouped = {
            step: GroupCall(call, self._special.get(step)) for step, call in self.calls.items() if step.ref in divided
        }
        self._in_groups = layout.partition.degree > 1
        self._sharded = {each.ref: each for each in context.lowered.stored if self._is_sharded(each.read())}
        self._gathers = self._gather_buckets()
        self.gatherings: dict[int, Gathering] = {}
        self.stored = [each.ref for each in self.operands if each.ref in context.stored]
        self.state = State([call.decision for call in self.calls.values()])
        self.follows_declared = False  # It or an earlier stage has a backward that the library has not read.
        self.draws = any(call.draws for call in self.calls.values())
        meeting = [step for step, call in self.calls.items() if call.decision.meets or call.decision.asks]
        self.has_collectives = (
            bool({*meeting, *self._special, *self._gathers} - {layout.loss}) and len(outline.mesh.workers) > 1
        )
        self.has_collectives |= layout.loss in self._special or layout.loss in self._gathers or bool(self.grouped)
        self.is_here = any(map(context.is_here, outline.mesh.workers))
        self._compiled: dict[tuple[Step, ...], CompiledShards] = {}
        self._variants: dict[tuple[Hashable, int], Code] = {}
        self.review()

    @functools.cached_property
    def code(self) -> Code:
        """As it runs with nothing compiled."""
        return self._write(compiled=())

    @property
    def watched(self) -> dict[Step, str]:
        """Why each of these runs under the guard."""
        return {step: call.reason for step, call in self.calls.items() if call.reason}

    def review(self) -> None:
        """Note which steps are to be compiled. None is, until all have had their run under the guard."""
        trust = {call.trust for call in self.calls.values()}
        compiles = self._context.compile is not None and not self._in_groups and Trust.AUDITED not in trust
        self._compilable = tuple(step for step in self.calls if compiles and self._can_compile(step))

    def run(self, shard: ShardContext, values: Sequence[Any]) -> Any:
        compiled = () if shard.guarded else self._compilable
        worker = shard.partition.workers[shard.index]
        if (code := self._variants.get((compiled, worker))) is None:
            code = self._variants[compiled, worker] = self.latest(compiled).swapping(self._swap(worker))
        function: Callable[..., Any] = code
        if self.outline.mesh.span is not None and self.calls and torch.is_grad_enabled():
            function = functools.partial(recomputed_shard, self.steps[-1], self.state, code)
        if self._context.rank is None:
            return shard.call(self.state, self.state.copies(shard.weights), function, *values)
        shard.replica.keep_bound(self.state, shard.weights)
        with shard.random if self.draws else contextlib.nullcontext():
            return shard.follow(function, *values)

    def latest(self, compiled: tuple[Step, ...] | None = None) -> Code:
        """The code that a steady call runs."""
        compiled = self._compilable if compiled is None else compiled
        return self._write(compiled) if compiled else self.code

    def _swap(self, worker: int) -> Callable[[Any], Any]:
        replica = self._replicas[worker]

        def swap(value: Any) -> Any:
            if isinstance(value, Gathering):
                return Unsharded(value.number, value.state, value.stored, value.code.swapping(swap))
            return replica.of(value) if isinstance(value, nn.Module) else value

        return swap

    def read(self) -> None:
        """Look again at which tensors its modules hold."""
        for state in (self.state, *[each.state for each in self.gatherings.values()]):
            state.read()

    def gathered_weights(self) -> dict[int, list[tuple[torch.Tensor, bool]]]:
        """Those of each gathering, with whether backward may read them. That of an embedding does not."""
        found: dict[int, dict[int, tuple[torch.Tensor, bool]]] = {}
        for step, number in self._gathers.items():
            is_read = type(step.target) is not nn.Embedding or not step.is_standard() or bool(step.recompute)
            for tensor in self._sharded_weights(step):
                if is_read or id(tensor) not in found.get(number, ()):
                    found.setdefault(number, {})[id(tensor)] = tensor, is_read
        return {number: list(weights.values()) for number, weights in found.items()}

    def _is_sharded(self, tensor: torch.Tensor) -> bool:
        holding = self._context.holding(tensor)
        return holding is not None and holding.sharding.shards > 1

    def _sharded_weights(self, step: Step) -> list[torch.Tensor]:
        stored = [self._sharded[ref].read() for ref in step.operands if ref in self._sharded]
        return [*filter(self._is_sharded, self.calls[step].state.tensors), *stored]

    def _gather_buckets(self) -> dict[Step, int]:
        """For the steps whose sharded weights are put together, and those between them, a number from 1."""
        weights = {step: self._sharded_weights(step) for step in self.calls if step not in self._special}
        sizes = {step: sum(each.nbytes for each in own) for step, own in weights.items() if own}
        if not sizes:
            return {}
        buckets: dict[Step, int] = {}
        limit = gather_limit(self._context.weight_bytes, recomputed=self.outline.mesh.span is not None)
        number, filled, between = 0, math.inf, list[Step]()
        for step in self.steps:
            if step in sizes:
                if not joins_gather(filled, sizes[step], limit):
                    number, filled, between = number + 1, 0, []
                buckets |= dict.fromkeys([*between, step], number)
                filled, between = filled + sizes[step], []
            elif step in self.calls and step not in self._special:
                between.append(step)
            else:
                filled = math.inf
        return buckets

    def _axes(self, step: Step, ref: Ref) -> Axes:
        placement = self._placements[step]
        return axes_of(placement.operands[ref]) if placement else self._held[ref]

    def _shard_call(self, placement: NodePlacement) -> ShardCall:
        """What came from outside the stage must stay as it is: others may read it, or the stage may run again."""
        step = placement.decision.step
        safe = set() if step.recompute else self._context.protection.private & self._inside
        unsafe = placement.decision.overwrites - safe
        return ShardCall(placement, [place for place, ref in enumerate(step.operands) if ref in unsafe])

    def _is_inlined(self, call: ShardCall) -> bool:
        step, decision = call.step, call.decision
        needs_mode = decision.meets or (call.draws and self._context.rank is None)
        plain = call.trust is Trust.KNOWN and not (needs_mode or call.copied or step.recompute)
        return plain and step not in self._special and stays_with_operands(step)

    def _can_compile(self, step: Step) -> bool:
        call = self.calls[step]
        if call.trust is Trust.WATCHED or step in self._special or step in self._gathers or step.recompute:
            return False
        if has_stacked_experts(step.modules) or (call.trust is Trust.KNOWN and not stays_with_operands(step)):
            return False
        for ref in step.operands:
            variants = [each.axes for each in self.operands if each.ref == ref] or [self._held[ref]]
            if variants != [self._axes(step, ref)]:
                return False
        if not call.decision.meets:
            return True
        # Threads share one autograd graph, in which a collective must be a node of its own.
        in_graph = step is self._loss or (call.meeting == {"batch_norm"} and self._context.rank is not None)
        return in_graph and len(call.meeting) == 1

    def _write(self, compiled: Collection[Step]) -> Code:
        builder = Builder(self._context.names)
        shard = builder.placeholder("shard")
        given = {each[:2]: builder.placeholder(self._context.names[each.ref]) for each in self.operands}
        operand = functools.partial(self._operand, builder, shard, given, self._inside)
        fits = dict.fromkeys(compiled, -1) | self._gathers
        for item in subgraphs(self.steps, fits.get, self.results):
            if isinstance(item, Subgraph) and item.steps[0] in self._gathers:
                self._write_gathering(builder, shard, item, operand)
            elif isinstance(item, Subgraph):
                readers = {ref: step for step in item.steps for ref in step.operands}
                nodes = [operand(readers[ref], ref) for ref in item.operands]
                builder.unpack(builder.call(self._compile(item), f"compiled {item.name}", shard, *nodes), item.results)
            else:
                nodes = [operand(item, ref) for ref in item.operands]
                builder.values[item.ref] = self._write_step(builder, shard, item, nodes)
        return builder.finish(self.results)

    def _write_gathering(
        self, builder: Builder, shard: fx.Node, subgraph: Subgraph, operand: Callable[[Step, Ref], fx.Node]
    ) -> None:
        """A call of the subgraph's own function, which takes each operand in every cut that its steps read."""
        inner, inside = Builder(self._context.names), {step.ref for step in subgraph.steps}
        own, given, nodes = inner.placeholder("shard"), {}, []
        reads = [(reader, ref) for reader in subgraph.steps for ref in reader.operands if ref not in inside]
        for step, ref in reads:
            if (key := (ref, self._axes(step, ref))) not in given:
                given[key] = inner.placeholder(self._context.names[ref])
                nodes.append(operand(step, ref))
        for step in subgraph.steps:
            operands = [self._operand(inner, own, given, inside, step, ref) for ref in step.operands]
            inner.values[step.ref] = self._write_step(inner, own, step, operands)
        state, number = State([self.calls[step].decision for step in subgraph.steps]), self._gathers[subgraph.steps[0]]
        stored = {place: self._sharded[ref] for place, (ref, _) in enumerate(given) if ref in self._sharded}
        made = Gathering(subgraph.name, number, state, stored, inner.finish(subgraph.results))
        callee = builder.attribute(self.gatherings.setdefault(number, made), made.name)
        builder.unpack(builder.function(with_unshard, callee, shard, *nodes, name=made.name), subgraph.results)

    def _operand(
        self, builder: Builder, shard: fx.Node, given: Given, inside: Collection[Ref], step: Step, ref: Ref
    ) -> fx.Node:
        axes, held = self._axes(step, ref), self._held[ref]
        if ref not in inside:
            return given[ref, axes]
        if axes == held:
            return builder.values[ref]
        missing = tuple(None if old else new for old, new in zip(held, axes, strict=True))
        return builder.function(own_rows, shard, builder.values[ref], builder.attribute(missing, "axes"))

    def _write_step(self, builder: Builder, shard: fx.Node, step: Step, operands: list[fx.Node]) -> fx.Node:
        name, call = step.origin.name, self.calls.get(step)
        if call is None:
            return builder.function(tap, *operands, name=name) if step.kind is Kind.TAP else operands[0]
        if step in self.grouped:
            node = builder.call(self.grouped[step], name, shard, *operands)
        elif self._is_inlined(call):
            node = inline(builder, step, dict(zip(step.operands, operands, strict=True)))
        elif step in self._special or (call.decision.meets and step is not self._loss):
            callee = builder.attribute(self._special.get(step, call), name)
            node = builder.function(with_reduce, callee, shard, *operands, name=name)
        else:
            node = builder.call(call, name, shard, *operands)
        return builder.attribute_to(step, node, operands)

    def _compile(self, subgraph: Subgraph) -> CompiledShards:
        if (key := tuple(subgraph.steps)) not in self._compiled:
            calls = [self.calls[step] for step in subgraph.steps]
            self._compiled[key] = CompiledShards(subgraph, calls, self._context.names, self._context.compile or {})
        return self._compiled[key]


def _modules_of(calls: Iterable[ShardCall]) -> set[nn.Module]:
    return {inner for call in calls for module in call.step.modules for inner in module.modules()}


class SplitStages:
    """The stages of a split region, each worker's replica, and the entry check that says whether they may run."""

    def __init__(self, layout: Layout, context: Context, divided: Collection[Ref]) -> None:
        """`divided` are the steps whose work groups divide."""
        self._layout, self._context, self.divided = layout, context, divided
        steps = [step for step, _ in layout.split]
        self.inputs = list(
            dict.fromkeys(ref for step in steps for ref in step.operands if ref not in layout.partitions)
        )
        self.outputs = [step.ref for step in steps if context.last_read.get(step.ref, -1) >= layout.stop]
        outlines = form_stages(self._meshes(), self._needs(), eager=layout.alone)
        homes = {steps[place].ref: index for index, outline in enumerate(outlines) for place in outline.nodes}
        shared = {ref for step in steps for ref in step.operands if homes.get(ref) != homes[step.ref]}
        modules: dict[int, dict[nn.Module, None]] = {}
        for outline in outlines:
            for worker in filter(context.is_here, outline.mesh.workers):
                used = [module for place in outline.nodes for module in steps[place].modules]
                modules.setdefault(worker, {}).update(dict.fromkeys(used))
        self.replicas = {worker: Replica(own) for worker, own in modules.items()}
        exported = {*self.outputs, *shared}
        self.stages = [SplitStage(each, layout, context, exported, self.replicas, divided) for each in outlines]
        declared = False
        for stage in self.stages:
            stage.follows_declared = declared = declared or any(call.decision.declared for call in stage.calls.values())
        self.calls = [call for stage in self.stages for call in stage.calls.values()]
        self._own_calls = [call for stage in self.stages if stage.is_here for call in stage.calls.values()]
        self._stored = [each for each in context.lowered.stored if each.ref in self.inputs]
        self._seal()

    def holds(self) -> bool:
        """Whether the proofs still stand. If something was only replaced by its equal, the replicas take that over."""
        if self._check.holds() and all(each.read() is self.stored[each.ref] for each in self._stored):
            return not self.watched or all(call.decision.holds() for call in self.watched)
        if self.divided or not self._layout.holds():  # Their code has in it whatever the steps' code has read.
            return False
        for stage in self.stages:
            stage.read()
        for call in self.calls:
            call.review()
        self._seal()
        return True

    def settle(self) -> None:
        """Conclude from a run that has gone well."""
        if self._audited:
            for call in self._audited:
                call.settle()
            self._seal(self.serial)

    def _seal(self, serial: int | None = None) -> None:
        self.serial = serial or next(_serials)  # It changes whenever a tensor may have been replaced.
        self._check = EntryCheck()
        for call in self.calls:
            if call.trust in (Trust.AUDITED, Trust.SETTLED):
                audit(call.step, self._check)
            for module in call.step.modules:
                for inner in module.modules():
                    self._check.module(inner)
        self._check.seal()
        self.stored = {each.ref: each.read() for each in self._stored}
        self.constants = [  # What the user's code and the loss compute with, and the model does not hold.
            (f"a tensor that {call.step.title} refers to", tensor)
            for call in self.calls
            for tensor in (*call.decision.outside, *(call.state.tensors if call.step is self._layout.loss else ()))
            if not isinstance(tensor, Distributed)
        ]
        self.watched = [call for call in self.calls if call.trust is Trust.WATCHED]
        self._audited = [call for call in self._own_calls if call.trust is Trust.AUDITED]
        trusted = _modules_of(self.calls) - _modules_of(self.watched) if self._context.compile is None else ()
        for replica in self.replicas.values():
            replica.sync(trusted)
        self.steady = not self.watched and not self._audited  # No guard can fail.
        for stage in self.stages:
            stage.review()

    def _meshes(self) -> list[Mesh]:
        """A tap goes with the step that it follows."""
        meshes: dict[Ref, Mesh] = {}
        for step, placement in self._layout.split:
            if placement:
                workers = placement.partition.workers[: placement.partition.width]
                meshes[step.ref] = Mesh(workers, self._context.placer.mesh(step).span)
            else:
                meshes[step.ref] = meshes[step.operands[0]]
        return list(meshes.values())

    def _needs(self) -> list[set[int]]:
        """A step also waits for one that has received the same value, or has used a buffer that gets updated."""
        split, partitions = self._layout.split, self._layout.partitions
        places = {step.ref: place for place, (step, _) in enumerate(split)}
        updated = {id(held[name]) for _, each in split if each for held, name in each.decision.buffers}
        latest: dict[Hashable, int] = {}
        needs = []
        for place, (step, placement) in enumerate(split):
            needs.append(own := {places[ref] for ref in step.operands if ref in places})
            for ref in step.operands:
                if placement and ref not in self._context.stored and partitions.get(ref) != placement.partition:
                    own.add(latest.setdefault((ref, placement.partition, axes_of(placement.operands[ref])), place))
            for key in updated.intersection(map(id, held_tensors(step.modules))) if updated else ():
                own.add(latest.get(key, place))
                latest[key] = place
            own.discard(place)
        return needs
