"""Writing the code of one stage of a split region. What is made here does not depend on sizes."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from graphmod.calls.inline import inline, stays_with_operands
from graphmod.calls.lanes import GroupCall
from graphmod.calls.replicas import Replica, State
from graphmod.calls.shard import ShardContext
from graphmod.calls.split import ShardCall, Trust, own_rows, recomputed_shard, with_random, with_reduce
from graphmod.calls.unshard import Unsharded, with_unshard
from graphmod.fusion.blocks import Block
from graphmod.fusion.calls import write_block
from graphmod.ir.codegen import Builder, Code
from graphmod.ir.steps import Kind, Step, Stored
from graphmod.ir.structure import Ref
from graphmod.passes.compiling import CompiledShards, Subgraph, subgraphs
from graphmod.passes.context import Context
from graphmod.passes.layout import Layout
from graphmod.passes.replaying import Parts
from graphmod.planner.buckets import gather_limit, joins_gather
from graphmod.planner.schedule import Stage
from graphmod.sharding.propagation import NodePlacement
from graphmod.sharding.shards import tap
from graphmod.tables import Leaf, leaves
from graphmod.tracing.experts import has_stacked_experts
from graphmod.tracing.specs import Axis, TensorSpec

Axes = tuple[Axis | None, ...]
Given = dict[tuple[Ref, Axes], fx.Node]
Operand = Callable[[Step, Ref], fx.Node]  # A value, as a step reads it.
_PLAIN, _COMPILED, _REPLAYED = -1, -2, -3  # Gatherings have numbers from 1.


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


def _read(item: Subgraph | Block, operand: Operand) -> list[fx.Node]:
    readers = {ref: step for step in item.steps for ref in step.operands}
    return [operand(readers[ref], ref) for ref in item.operands]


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
        self.state = State.of([call.decision for call in self.calls.values()])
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
        self._cuts = Counter(each.ref for each in self.operands)
        self._axes_given = {each.ref: each.axes for each in self.operands}
        devices = {device for each in self._placements.values() if each for device in each.partition.devices}
        self.parts = Parts(context, devices, self._obstacle)
        self.review()

    @functools.cached_property
    def code(self) -> Code:
        """As it runs with nothing compiled."""
        return self._write(compiled=(), replayed=())

    @property
    def watched(self) -> dict[Step, str]:
        """Why each of these runs under the guard."""
        return {step: call.reason for step, call in self.calls.items() if call.reason}

    def review(self) -> None:
        """Note which steps are to be compiled. None is, until all have had their run under the guard."""
        trust = {call.trust for call in self.calls.values()}
        compiles = self._context.compile is not None and not self._in_groups and Trust.AUDITED not in trust
        self._compilable = tuple(step for step in self.calls if compiles and self._can_compile(step))
        if self.parts.review([] if Trust.AUDITED in trust else list(self.calls)):
            self._variants = {}

    def run(self, shard: ShardContext, values: Sequence[Any]) -> Any:
        if self.parts.are_stale():
            self.review()
        manner = ((), ()) if shard.guarded else (self._compilable, self.parts.steps)
        worker = shard.partition.workers[shard.index]
        if (code := self._variants.get((manner, worker))) is None:
            code = self._variants[manner, worker] = self._code_for(*manner).swapping(self._swap(worker))
        function: Callable[..., Any] = code
        if self.outline.mesh.span is not None and self.calls and torch.is_grad_enabled():
            function = functools.partial(recomputed_shard, self.steps[-1], self.state, code)
        if self._context.rank is None:
            return shard.call(self.state, self.state.copies(shard.weights), function, *values)
        shard.replica.keep_bound(self.state, shard.weights)
        with shard.random if self.draws else contextlib.nullcontext():
            return shard.follow(function, *values)

    def latest(self) -> Code:
        """The code that a steady call runs."""
        return self._code_for(self._compilable, self.parts.steps)

    def _code_for(self, compiled: tuple[Step, ...], replayed: tuple[Step, ...]) -> Code:
        return self._write(compiled, replayed) if compiled or replayed else self.code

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

    def _reads_one_cut(self, step: Step) -> bool:
        """Whether it reads each operand as the stage has it, and the stage has that in one way only."""
        return all(
            self._cuts[ref] <= 1 and self._axes_given.get(ref, self._held[ref]) == self._axes(step, ref)
            for ref in step.operands
        )

    def _can_fuse(self, step: Step) -> bool:
        call = self.calls.get(step)
        if call is None or step in self.grouped or not self._reads_one_cut(step):
            return False
        drops = type(step.target) is nn.Dropout and call.trust is Trust.KNOWN and not (call.copied or step.recompute)
        return drops or self._is_inlined(call)

    def _obstacle(self, step: Step) -> str | None:
        """Why it is not to be replayed. That is an empty text where there is nothing to tell."""
        call = self.calls[step]
        if step is self._loss or not self._reads_one_cut(step):
            return ""
        if self.outline.mesh.span is not None:
            return "is recomputed"
        if step in self._gathers or step in self._special or self._in_groups:
            return "has weights or work that several workers divide"
        if call.decision.meets:
            return "needs the rows of other workers"
        if call.reason or self._context.compile is None or step in self._compilable:
            return call.reason
        return ""

    def _can_compile(self, step: Step) -> bool:
        call = self.calls[step]
        if call.trust is Trust.WATCHED or step in self._special or step in self._gathers or step.recompute:
            return False
        if has_stacked_experts(step.modules) or (call.trust is Trust.KNOWN and not stays_with_operands(step)):
            return False
        if not self._reads_one_cut(step):
            return False
        if not call.decision.meets:
            return True
        # Threads share one autograd graph, in which a collective must be a node of its own.
        in_graph = step is self._loss or (call.meeting == {"batch_norm"} and self._context.rank is not None)
        return in_graph and len(call.meeting) == 1

    def _write(self, compiled: Collection[Step], replayed: Collection[Step]) -> Code:
        builder = Builder(self._context.names)
        shard = builder.placeholder("shard")
        given = {each[:2]: builder.placeholder(self._context.names[each.ref]) for each in self.operands}
        operand = functools.partial(self._operand, builder, shard, given, self._inside)
        compiled = set(compiled)
        manners = dict.fromkeys(self.steps, _PLAIN) | dict.fromkeys(compiled, _COMPILED)
        manners |= dict.fromkeys(replayed, _REPLAYED) | self._gathers
        for item in subgraphs(self.steps, manners.get, self.results):
            assert isinstance(item, Subgraph)
            if item.steps[0] in self._gathers:
                self._write_gathering(builder, shard, item, operand)
            elif manners[item.steps[0]] == _REPLAYED:
                inner = Builder(self._context.names)
                own = inner.parameters("shard", item.operands)
                self._write_run(inner, own, item, lambda _, ref, inner=inner: inner.values[ref], compiled)  # type: ignore[misc]
                draws = any(self.calls[step].draws for step in item.steps)
                self.parts.write(builder, item, inner.finish(item.results), shard, _read(item, operand), draws=draws)
            else:
                self._write_run(builder, shard, item, operand, compiled)
        return builder.finish(self.results)

    def _write_run(
        self, builder: Builder, shard: fx.Node, run: Subgraph, operand: Operand, compiled: Collection[Step] = ()
    ) -> None:
        """All its steps are `compiled`, or none is."""
        if run.steps[0] in compiled:
            node = builder.call(self._compile(run), f"compiled {run.name}", shard, *_read(run, operand))
            builder.unpack(node, run.results)
            return
        for item in self._context.fuser.arrange(run.steps, self._can_fuse, run.results):
            if isinstance(item, Block):
                draws = self._context.rank is None and any(self.calls[step].draws for step in item.steps)
                write_block(builder, item, shard, _read(item, operand), with_random if draws else None)
            else:
                nodes = [operand(item, ref) for ref in item.operands]
                builder.values[item.ref] = self._write_step(builder, shard, item, nodes)

    def _write_gathering(self, builder: Builder, shard: fx.Node, subgraph: Subgraph, operand: Operand) -> None:
        """A call of the subgraph's own function, which takes each operand in every cut that its steps read."""
        inner, inside = Builder(self._context.names), {step.ref for step in subgraph.steps}
        own, given, nodes = inner.placeholder("shard"), {}, []
        reads = [(reader, ref) for reader in subgraph.steps for ref in reader.operands if ref not in inside]
        for step, ref in reads:
            if (key := (ref, self._axes(step, ref))) not in given:
                given[key] = inner.placeholder(self._context.names[ref])
                nodes.append(operand(step, ref))
        self._write_run(inner, own, subgraph, functools.partial(self._operand, inner, own, given, inside))
        state, number = (
            State.of([self.calls[step].decision for step in subgraph.steps]),
            self._gathers[subgraph.steps[0]],
        )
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
