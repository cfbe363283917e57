"""One rank's share of a call: its regions, and the delivery of the results."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphmod import internals
from graphmod.calls.call import Call, gather
from graphmod.calls.experts import ExpertCall, ExpertLayout
from graphmod.calls.intermediates import guarded
from graphmod.calls.randomness import Seed, draw, next_draw
from graphmod.calls.sharded import sliced_layer
from graphmod.calls.split import ShardCall
from graphmod.distributed import outputs, packing, votes
from graphmod.distributed.backward import link
from graphmod.distributed.checksums import Checksums
from graphmod.distributed.communicator import RankCommunicator
from graphmod.distributed.holders import expert_layout
from graphmod.distributed.reach import Reached
from graphmod.distributed.register import Register
from graphmod.distributed.state import RankState
from graphmod.distributed.whole import lacking
from graphmod.errors import PlanError
from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.layout import Layout
from graphmod.passes.scheduled import Objection, PlanPlacer
from graphmod.passes.stages import SplitStages
from graphmod.planner.plan import Plan
from graphmod.planner.schedule import Collective
from graphmod.runtime import tape
from graphmod.runtime.binding import Request
from graphmod.runtime.runner import Course, Execution, Part, Runner
from graphmod.runtime.threaded import ThreadState
from graphmod.sharding.decision import Conditions, ShardingDecision, held_tensors
from graphmod.sharding.redistribute import ANYWHERE
from graphmod.sharding.shards import Shards
from graphmod.tables import LITERALS, leaves, map_type
from graphmod.tracing.specs import Partition


def _own_saving() -> contextlib.AbstractContextManager[Any]:
    """A checkpoint around the call would repeat it in each pass of backward, which ranks do not reach together."""
    hooks = internals.saved_tensor_hooks()
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


class RankRunner(Runner):
    def __init__(self, request: Request, team: ThreadState, plan: Plan, register: Register, sums: Checksums) -> None:
        self._register, self._reached, world = register, Reached(register), register.world
        super().__init__(request, (world.device,) * world.size, team, plan)
        self._share = RankState(self.context, request.mode, register, sums, self._reached)
        for first, *others in self.context.entangled:
            rank = self.placer.mesh(first).workers[0]
            if other := next((step for step in others if self.placer.mesh(step).workers[0] != rank), None):
                raise PlanError(
                    f"{first.title} and {other.title} share state outside the graph, and the plan has them in"
                    " different processes.\n  Pass that state along an edge, or put them into one module."
                )

    def execute(self, call: Call, arguments: Sequence[Any]) -> Execution:
        world, communicator = self._register.world, None
        call.seed = Seed(next_draw)  # It is drawn only once it is known that some rank has used it.
        if call.conditions.serial:  # A rank has one thread anyway.
            call.conditions = dataclasses.replace(call.conditions, serial=False)
        try:
            with _own_saving():
                values, clock = self.inputs(arguments), internals.autograd_clock()
                given = {ref: values[ref] for ref in self.lowered.inputs}
                linked, inputs = tape.cut(given) if call.conditions.grad else (given, [])
                communicator = RankCommunicator(call, self._share, given, inputs, clock)
                execution = self.run(communicator, values | linked)
                if not execution.course.regions:
                    votes.barrier(world, "starting a call")
                    communicator.between_runs = False
                execution.results = self._deliver(communicator, execution)
        except Exception as error:
            self._share.checksums.restart()
            if communicator is None or communicator.between_runs:
                votes.share(world, error)
            raise
        if communicator.drew:
            draw()
        execution.homes = communicator.homes
        execution.values.update(communicator.originals)
        communicator.release()
        return execution

    def parts(self, course: Course) -> list[Part]:
        share, regions, world = self._share, course.regions, self._register.world
        backward = regions[-1:] if course.streamed else regions
        reducer = share.reducer(backward, share.leaves(), streamed=course.streamed)
        last: list[Part] = [(None, reducer.last())] if course.differentiated else []
        parts: list[Part] = []
        for region in regions:
            if course.streamed and region is regions[-1]:
                program = region.wiring.program(True)
                parts += [(region, reducer.insert(region, [*program.forward, *program.backward])), *last]
            else:
                parts.append((region, region.wiring.program(False).forward))
            if isinstance(region.body, SplitStages):
                parts.append((None, share.buffer_updates(region.body).broadcasts))
        names = [self.lowered.names[ref] for ref in leaves(self.lowered.outputs, Ref)]
        parts.append((None, [Collective(f"all_gather {name}", world.ranks) for name in names]))
        if course.differentiated and not course.streamed:
            parts += [(each, reducer.insert(each, each.wiring.program(False).backward)) for each in reversed(regions)]
            parts += last
        return parts

    def _lay_out(self, start: int, specs: dict[Ref, Any], conditions: Conditions, split: bool) -> Layout:
        self._register.survey()
        layout = super()._lay_out(start, specs, conditions, split)
        self._reached.note(layout, conditions)
        return layout

    def _objection(self) -> Objection:
        return self._objection_to

    def _context(self) -> Context:
        placer = self.placer
        assert isinstance(placer, PlanPlacer)
        register, shardings = self._register, placer.meshes.shardings
        return Context(
            placer,
            {step.ref for step in self.lowered.steps},
            self._team.compile,
            self._team.replays,
            register.world.rank,
            lambda call: (
                self._expert_call(call)
                or sliced_layer(call, shardings.get(call.step.ref), register.find, placer.mesh(call.step).workers)
            ),
            functools.partial(lacking, register, self.lowered, self._reached),
            register.find,
        )

    def _placed_experts(self, decision: ShardingDecision, partition: Partition) -> ExpertLayout | None:
        """Tokens can go to a step's experts only if all of its workers have rows."""
        assert isinstance(self.placer, PlanPlacer)
        layout = expert_layout(decision.step, self.placer.meshes) if decision.routes else None
        workers = partition.workers[: partition.width]
        return layout if layout and layout.workers == workers and layout.is_placed(self._register.find) else None

    def _expert_call(self, call: ShardCall) -> Callable[..., Any] | None:
        layout = self._placed_experts(call.decision, call.partition)
        return ExpertCall(call, layout, self._register.world.rank) if layout else None

    def _objection_to(self, decision: ShardingDecision, partition: Partition) -> str | None:
        step, workers = decision.step, partition.workers[: partition.width]
        held = held_tensors(step.modules)
        if decision.strays or any(each.requires_grad and not each.is_leaf for each in held):
            return "reads a tensor from outside the graph that needs a gradient"
        for holding in filter(None, map(self._register.find, decision.outside)):
            if not all(map(holding.sharding.is_whole_at, workers)):
                return f"reaches {holding.names[0]!r}, which other ranks hold"
        stored = [each.read() for each in self.lowered.stored if each.ref in step.operands]
        if self._placed_experts(decision, partition):
            held = []
        for holding in filter(None, map(self._register.find, [*held, *stored])):
            if not holding.sharding.suits(workers) or holding.sharding.degree not in (1, partition.degree):
                return f"needs {holding.names[0]!r}, which other ranks hold"
        return None

    def _deliver(self, communicator: RankCommunicator, execution: Execution) -> list[Any]:
        """The output and the loss. With a loss, backward will not start from the output."""
        refs = leaves(self.lowered.outputs, Ref)
        try:
            wholes = {ref: self._whole(communicator, ref, execution.values[ref]) for ref in dict.fromkeys(refs)}
        except BaseException as error:
            communicator.channel.interrupt(error)
            raise
        results = map_type(Ref, wholes.__getitem__, self.lowered.outputs)
        if communicator.streamed or not torch.is_grad_enabled():
            communicator.outside.relink({id(each): each.detach() for each in communicator.outside.kept})
            return results
        if self.lowered.outputs[1] is not None:
            return [tape.detached(results[0]), self._linked(communicator, execution, results[1], [])]
        return self._linked(communicator, execution, results, [wholes[ref] for ref in self.lowered.intermediates])

    def _whole(self, communicator: RankCommunicator, ref: Ref, value: Any) -> Any:
        channel, world = communicator.channel, communicator.world
        if ref in communicator.losses:
            return value
        if (home := communicator.home(ref)) != ANYWHERE:
            value = outputs.broadcast_value(value, communicator.known[ref], home, channel)
        else:
            if ref in self.context.stored:
                value = map_type(torch.Tensor, communicator.leaves.lend, value)
            if world.rank:  # Every rank has an input, and the first takes its gradient.
                value = map_type(torch.Tensor, lambda each: outputs.foreign(each, each.requires_grad), value)
            value = map_type(Shards, lambda shards: outputs.all_gather_shards(shards, channel), value)
        return gather(None, value, world.device, True)

    def _linked(self, communicator: RankCommunicator, execution: Execution, results: Any, read: list[Any]) -> Any:
        """Other nodes have `read` some of the results."""
        plain = all(isinstance(leaf, (torch.Tensor, *LITERALS)) for leaf in leaves(results))
        payload = None if plain else packing.pack(results)  # Tensors inside an object that is no table are results too.
        every = leaves(results, torch.Tensor) if payload is None else payload.tensors
        wanted = {id(tensor): tensor for tensor in [*every, *communicator.outside.kept] if tensor.requires_grad}
        if not wanted:
            return results
        reducer = self._share.reducer(execution.course.regions, communicator.leaves, streamed=False)
        communicator.inputs += communicator.outside.inputs.values()
        linked = dict(zip(wanted, link(communicator, reducer, list(wanted.values())), strict=True))
        inner = [
            linked[id(each)] for each in [*leaves(read, torch.Tensor), *communicator.outside.kept] if id(each) in linked
        ]
        if guards := inner and guarded(list(linked.values()), set(map(id, inner))):
            linked = {key: guards[id(each)] for key, each in linked.items()}
        communicator.outside.relink(linked)
        if payload is None:
            return map_type(torch.Tensor, lambda tensor: linked.get(id(tensor), tensor), results)
        return packing.unpack(payload._replace(tensors=[linked.get(id(each), each) for each in payload.tensors]))
