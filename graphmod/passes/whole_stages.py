"""Emitting the stages of a whole region, each of which runs on one worker. They do not depend on sizes."""

import itertools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import fx, nn

from graphmod.calls.call import gather
from graphmod.calls.draws import needs_generators
from graphmod.calls.inline import inline, stays_with_operands
from graphmod.calls.protection import Function
from graphmod.calls.recompute import recomputed
from graphmod.calls.whole import Turn, WholeCall, leave_table, send
from graphmod.fusion.blocks import Block
from graphmod.fusion.calls import write_block
from graphmod.ir.codegen import Builder, Code
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.passes.compiling import CompiledWhole, Subgraph, subgraphs
from graphmod.passes.context import Context
from graphmod.passes.replaying import Parts
from graphmod.planner.schedule import Mesh, Pass, Stage, form_stages, schedule
from graphmod.sharding.shards import tap
from graphmod.tracing.audit import audit
from graphmod.tracing.entry_check import EntryCheck


def _reads(step: Step) -> Sequence[Ref]:
    return step.reads if step.kind is Kind.LEAVE else step.operands


class WholeStage:
    """Steps that one worker runs on the whole batch, as one generated function.

    `changeable` are the inputs that a step might change for those after it, such as a cache.
    """

    has_collectives = False

    def __init__(
        self,
        outline: Stage,
        steps: list[Step],
        context: Context,
        exported: Collection[Ref],
        changeable: Collection[Ref],
    ) -> None:
        self.outline, self.steps, self._context, self._changeable = outline, steps, context, changeable
        self.worker, self.device = outline.mesh.workers[0], context.placer.pin(steps[0])
        inside = {step.ref for step in steps}
        self.operands = list(dict.fromkeys(ref for step in steps for ref in _reads(step) if ref not in inside))
        self.results = [step.ref for step in steps if step.ref in exported]
        self.is_opaque = not all(step.is_standard() for step in steps)
        self._span = outline.mesh.span is not None
        self._kept = self.operands if self._span else ()
        self._calls: dict[tuple[Step, ...] | Step, tuple[Step, WholeCall]] = {}
        self.watched: dict[Step, str] = {}  # Why each of these is not compiled.
        self.parts = Parts(context, [self.device] if self.device else [], self._obstacle)
        self.code: Code

    def latest(self) -> Code:
        return self.code

    def run(self, turn: Turn, values: list[Any]) -> Any:
        if not self._span or not torch.is_grad_enabled():
            return self.code(turn, *values)
        assert self.device
        replay: dict[Step, Function] = {}
        turn.replay = replay
        first, code = [turn], self.code  # Backward must not hold the call, which leads back to it.
        unmoved = self._context.stored | self._context.protection.lent
        for place, ref in enumerate(self.operands):
            if ref not in unmoved:
                values[place] = gather(turn.call, values[place], self.device, True)

        def run(*given: Any) -> Any:
            return code(first.pop() if first else Turn(None, replay=replay), *given)

        return recomputed(self.steps, run, [self.device])(*values)

    def write(self, check: EntryCheck, *, inlines: bool) -> None:
        """The code is right for as long as `check` holds. It `inlines` standard steps whose device is known."""
        self.watched = {}
        for step in self.steps if self._context.compile is not None else ():
            if not step.is_standard() and (reason := audit(step, check)):
                self.watched[step] = reason
        self.parts.review([step for step in self.steps if step.kind in (Kind.CALL, Kind.CHECK)])
        builder = Builder(self._context.names)
        turn = builder.parameters("turn", self.operands)
        replayed = set(self.parts.steps)
        for run in subgraphs(self.steps, lambda step: 1 + (step in replayed), self.results):
            assert isinstance(run, Subgraph)
            if run.steps[0] in replayed:
                inner = Builder(self._context.names)
                self._write_run(inner, inner.parameters("turn", run.operands), run, check, inlines)
                given = [builder.values[ref] for ref in run.operands]
                self.parts.write(builder, run, inner.finish(run.results), turn, given, device=self.device)
            else:
                self._write_run(builder, turn, run, check, inlines)
        self.code = builder.finish(self.results)

    def _write_run(self, builder: Builder, turn: fx.Node, run: Subgraph, check: EntryCheck, inlines: bool) -> None:
        devices = self._devices(run.steps, check) if self._context.rank is None else {}
        known: dict[Ref, torch.device] = {}
        sent: dict[tuple[Ref, torch.device], fx.Node] = {}

        def fetch(reader: Step, ref: Ref) -> fx.Node:
            device, value = devices[reader.ref], builder.values[ref]
            if known.get(ref) != device and (ref, device) not in sent:
                moved = builder.function(
                    send, turn, value, builder.attribute(device, "device"), name=f"{value.name}_here"
                )
                sent[ref, device] = builder.attribute_to(reader, moved, [value])
            return sent.get((ref, device), value)

        def place(step: Step) -> torch.device | None:
            """Workers that run side by side have a random stream for each step."""
            return devices.get(step.ref) if inlines or type(step.target) is not nn.Dropout else None

        items: Iterable[Step | Block | Subgraph]
        if self._context.compile is None:
            items = self._context.fuser.arrange(run.steps, place, run.results)
        else:
            items = subgraphs(run.steps, self._can_compile, run.results)
        for item in items:
            if isinstance(item, Subgraph):
                step, call = self._call(item)
                given = [builder.values[ref] for ref in item.operands]
                node = builder.call(call, f"compiled {item.name}", turn, *given)
                builder.unpack(builder.attribute_to(step, node), item.results)
            elif isinstance(item, Block):
                write_block(builder, item, turn, [fetch(item.steps[0], ref) for ref in item.operands])
                known.update(dict.fromkeys(item.results, devices[item.steps[0].ref]))
            elif inlines and item.ref in devices:
                here = {ref: fetch(item, ref) for ref in item.operands}
                builder.values[item.ref] = builder.attribute_to(item, inline(builder, item, here), list(here.values()))
                known[item.ref] = devices[item.ref]
            else:
                builder.values[item.ref] = self._write_call(builder, turn, item)

    def _write_call(self, builder: Builder, turn: fx.Node, step: Step) -> fx.Node:
        name, given = step.origin.name, [builder.values[ref] for ref in _reads(step)]
        if step.kind is Kind.CHECK:
            return builder.call(step.target, f"check_{name}", *builder.argument(step.args))
        if step.kind is Kind.TAP:
            return builder.function(tap, *given, name=name)
        if step.kind is Kind.LEAVE:
            return builder.function(leave_table, turn, *given, name=name)
        return builder.attribute_to(step, builder.call(self._call(step)[1], name, turn, *given))

    def _devices(self, steps: Sequence[Step], check: EntryCheck) -> dict[Ref, torch.device]:
        """Those of the steps that can be inlined."""
        known: dict[Ref, torch.device] = {}
        for step in steps:
            if step.kind is Kind.CALL and (device := self._inline_device(step, self._call(step)[1], known, check)):
                known[step.ref] = device
        return known

    def _obstacle(self, step: Step) -> str | None:
        """Why it is not to be replayed. That is an empty text where there is nothing to tell."""
        if self._span:
            return "is recomputed"
        if self._context.rank is not None:
            return "runs whole on one rank, which tells the others what it has done"
        if not step.is_standard() and not set(step.operands).isdisjoint(self._changeable):
            return "may change an object that it is given"
        return None if self._context.compile is None or self._can_compile(step) else ""

    def _inline_device(
        self, step: Step, call: WholeCall, known: dict[Ref, torch.device], check: EntryCheck
    ) -> torch.device | None:
        """Where `call` would run, if that can be told now and it would do nothing but run the step."""
        context = self._context
        if not step.is_standard() or not stays_with_operands(step) or call.keeps_lengths:
            return None
        if step.recompute or context.protection.needs_copy(step, self._kept):
            return None
        for module in step.modules:
            for inner in module.modules():
                check.tensors_of(inner)
        homes = {weight.device for weight in call.weights()}
        if call.pin:
            device: torch.device | None = call.pin
        elif homes and step.ref not in context.borrowed:
            device = call.weights()[0].device
        elif not context.stored.isdisjoint(step.operands):
            device = None
        elif len(set(call.devices)) == 1:
            device = call.devices[0]
        else:
            near = {known.get(ref) for ref in step.operands}
            device = near.pop() if len(near) == 1 and (not call.devices or near <= set(call.devices)) else None
        return device if homes <= {device} else None

    def _can_compile(self, step: Step) -> bool:
        changes = not step.is_standard() and not set(step.operands).isdisjoint(self._changeable)
        fits = step.kind is Kind.CALL and not step.recompute and not changes and step not in self.watched
        return fits and self._context.compile is not None

    def _call(self, item: Step | Subgraph) -> tuple[Step, WholeCall]:
        key = tuple(item.steps) if isinstance(item, Subgraph) else item
        if key not in self._calls:
            context, placer = self._context, self._context.placer
            function: Function
            if isinstance(item, Subgraph):
                plain = item.function(context.names, context.protection.endangered, lambda module: module)
                step = CompiledWhole(item, plain, context.compile or {}).as_step(item)
                function = step.target
            else:
                step, function = item, context.protection.function(item, self._kept)
            devices = placer.tables[step.table] if step.table else placer.devices
            call = WholeCall(
                step, function, context.protection, placer.pin(step), devices, step.ref in context.borrowed
            )
            self._calls[key] = step, call
        return self._calls[key]


class WholeStages:
    """The stages of a whole region."""

    steady = False  # What they return may depend on the data.

    def __init__(self, steps: list[Step], stop: int, context: Context, changeable: Collection[Ref]) -> None:
        self.steps, self._context, self._changeable = steps, context, changeable
        meshes = self._meshes()
        self.makers = {step.ref: mesh.workers[0] for step, mesh in zip(steps, meshes, strict=True)}
        self.inputs = list(dict.fromkeys(ref for step in steps for ref in _reads(step) if ref not in self.makers))
        self.outputs = [ref for ref in self.makers if context.last_read.get(ref, -1) >= stop]
        hidden = self._hidden_needs() if len(set(meshes)) > 1 else [set() for _ in steps]
        places = {step.ref: place for place, step in enumerate(steps)}
        needs = [{places[ref] for ref in step.operands if ref in places} | hidden[at] for at, step in enumerate(steps)]
        outlines = form_stages(meshes, needs, eager=True)
        homes = {steps[place].ref: index for index, outline in enumerate(outlines) for place in outline.nodes}
        shared = {ref for step in steps for ref in step.operands if homes.get(ref) != homes[step.ref]}
        self.stages = [
            WholeStage(each, [steps[place] for place in each.nodes], context, {*self.outputs, *shared}, changeable)
            for each in outlines
        ]
        # For each stage, those that it must follow though it reads nothing of theirs.
        self.follows = [{homes[steps[need].ref] for at in each.nodes for need in hidden[at]} for each in outlines]
        passes = schedule(outlines, 1, (), streamed=False).forward
        self.order = [each.stage for each in passes if isinstance(each, Pass)]
        branches = any(
            earlier not in outlines[later].needs and outlines[earlier].mesh.workers != outlines[later].mesh.workers
            for earlier, later in itertools.pairwise(self.order)
        )
        # Whether the workers of one process run side by side. No mode can give compiled code its own random numbers.
        self.side_by_side = (
            branches and context.rank is None and context.compile is None and not any(map(needs_generators, steps))
        )
        self._write()

    def holds(self) -> bool:
        """Running whole is always right. It is written anew if weights have moved, or compiled code has changed."""
        if not self._check.holds() or any(stage.parts.are_stale() for stage in self.stages):
            self._write()
        return True

    def settle(self) -> None:
        pass

    def _write(self) -> None:
        self._check = EntryCheck(only_devices=True)
        inlines = self._context.rank is None and not self.side_by_side
        for stage in self.stages:
            stage.write(self._check, inlines=inlines)
        self._check.seal()

    def _meshes(self) -> list[Mesh]:
        """A tap goes with the step that it follows."""
        meshes: dict[Ref, Mesh] = {}
        for step in self.steps:
            mesh = self._context.placer.mesh(step)
            followed = meshes.get(step.operands[0]) if step.kind is Kind.TAP else None
            meshes[step.ref] = followed or Mesh(mesh.workers[:1], mesh.span)
        return list(meshes.values())

    def _hidden_needs(self) -> list[set[int]]:
        """Steps that share state keep their order, though no edge joins them."""
        groups = {step: index for index, group in enumerate(self._context.entangled) for step in group}
        latest: dict[Hashable, int] = {}
        needs = []
        for place, step in enumerate(self.steps):
            state: list[Hashable] = [id(buffer) for module in step.modules for buffer in module.buffers()]
            if not step.is_standard():
                state += [each for module in step.modules for each in module.modules()]
                state += set(step.operands).intersection(self._changeable)
                if step in groups:
                    state.append(("group", groups[step]))
            needs.append({latest[key] for key in state if key in latest})
            latest.update(dict.fromkeys(state, place))
        return needs
