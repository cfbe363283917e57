"""One rank's share of a call: the flows of a scheduled plan, between a greeting and the delivery of the results."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from graphmod.analysis.forms import Cut
from graphmod.analysis.verdict import Verdict, held_tensors
from graphmod.errors import PlanError
from graphmod.ir.structure import Ref
from graphmod.planner.plan import Plan
from graphmod.ranks import agreement, sliced
from graphmod.ranks.ledger import Ledger, Settlement
from graphmod.ranks.outputs import deliver
from graphmod.ranks.register import Register
from graphmod.ranks.session import Session
from graphmod.ranks.venue import RankVenue
from graphmod.ranks.wire import wire_of
from graphmod.runtime.binding import Execution, Request
from graphmod.runtime.call import Call, Team
from graphmod.runtime.flows import gates
from graphmod.runtime.flows.context import Context
from graphmod.runtime.flows.layout import Limits
from graphmod.runtime.flows.program import FlowProgram
from graphmod.runtime.randomness import Seed, draw, next_draw
from graphmod.tables import leaves


class RankProgram(FlowProgram):
    def __init__(self, request: Request, plan: Plan, devices: Any, team: Team, register: Register, spare: Any) -> None:
        self._register, self._spare, self._mode = register, spare, request.mode
        super().__init__(request, plan, devices, team)
        steps, seats = self.lowered.steps, self.seating.seats
        self._steps = {step.ref: step for step in steps}
        self._modules = list(dict.fromkeys(module for step in steps for module in step.modules))
        self._digest = agreement.digest([plan.microbatches, [(step.origin.name, seats[step.ref]) for step in steps]])
        for group in self.context.entangled:
            if other := next(
                (step for step in group if seats[step.ref].workers[0] != seats[group[0].ref].workers[0]), None
            ):
                raise PlanError(
                    f"{group[0].title} and {other.title} share state outside the graph, and the plan has them in"
                    " different processes.\n  Pass that state along an edge, or put them into one module."
                )

    def _context(self, team: Team) -> Context:
        specialise = functools.partial(sliced.specialise, self._register, self.seating.shardings)
        return Context(self.lowered, self.seating, team, self._register.world.rank, specialise)

    def _limits(self) -> Limits:
        return Limits(True, self._objection)

    def _objection(self, verdict: Verdict, cut: Cut) -> str | None:
        step, register, workers = verdict.step, self._register, cut.workers[: cut.width]
        held = held_tensors(step.modules)
        if verdict.strays or any(each.requires_grad and not each.is_leaf for each in held):
            return "reads a tensor from outside the graph that needs a gradient"
        stored = [each.read() for each in self.lowered.stored if each.ref in step.operands]
        for holding in filter(None, map(register.find, [*held, *stored])):
            if holding.ranks != workers if register.is_sliced(holding) else not set(workers).issubset(holding.ranks):
                return f"needs {holding.names[0]!r}, which other ranks hold"
        return None

    def execute(self, call: Call, arguments: Sequence[Any]) -> Execution:
        register, world = self._register, self._register.world
        session = Session(wire := wire_of(world), self._steps.__getitem__)
        call.conditions = dataclasses.replace(call.conditions, serial=False)  # A rank has one thread anyway.
        with session.together():
            register.refresh()
            values = self.inputs(arguments)
            given = {ref: values[ref] for ref in self.lowered.inputs}
            stored = leaves([values[each.ref] for each in self.lowered.stored], torch.Tensor)
            scaled = isinstance(call.factor, torch.Tensor) or call.conditions.autocast is torch.float16
            ledger = Ledger(register, [*stored, *held_tensors(self._modules)], scaled=scaled)
            venue, session.sums = RankVenue(call, self.devices, session, register, ledger), ledger.sums
            inputs = gates.differentiated(given) if call.conditions.grad else []
            settlement = Settlement(world, session, ledger, inputs, self._spare)
            weights = [*[weight.own for weight in ledger.sums.weights], *leaves(self._spare, torch.Tensor)]
            ledger.root, passed = gates.opening(inputs, weights, settlement)
            venue.port.token = ledger.root
            venue.greet = functools.partial(self._greet, venue, given)
            execution = self.run(venue, values | gates.replaced(given, inputs, passed))
            if venue.greet:
                venue.agrees(0)
        if venue.drew:
            draw()
        execution.results = deliver(venue, execution, settlement, only_loss=self._mode.loss is not None)
        if call.factor is None:
            wire.settle()
        execution.homes = venue.homes
        return execution

    def _greet(self, venue: RankVenue, given: dict[Ref, Any], digest: int) -> list[int]:
        call, mode, names = venue.call, self._mode, self.lowered.names
        tensors = [(f"input {names[ref]!r}", each) for ref in given for each in leaves(given[ref], torch.Tensor)]
        if call.factor is not None:
            tensors.append(("step's weight or scale", torch.as_tensor(call.factor, device="cpu")))
        kind = "step" if mode.step else "run" if mode.tapped else "a plain call"
        kind += " with its output" * bool(mode.loss and mode.output) + " under no_grad" * (not call.conditions.grad)
        kind += f" under autocast to {call.conditions.autocast}" * bool(call.conditions.autocast)
        intent = agreement.Intent(
            self._digest,
            kind,
            agreement.describe_inputs(list(given.values())),
            agreement.digest([inner.training for module in self._modules for inner in module.modules()]),
            {ranks: agreement.digest(numbers) for ranks, numbers in venue.ledger.account().items() if len(ranks) > 1},
            [agreement.checksum(tensor) for _, tensor in tensors],
            next_draw(),
        )
        answers = venue.post.roll_call("starting a call", (tuple(intent), digest))
        intents = [agreement.Intent(*each) for each, _ in answers]
        agreement.check(intents, [name for name, _ in tensors])
        wire_of(self._register.world).connect()
        venue.seed = Seed(intents[0].seed)
        return [each for _, each in answers]
