"""A flow of steps that see the whole batch, each on one worker and on the user's own modules."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.ir.codegen import Builder, Code
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.planner.schedule import Seat, form_segments, order_actions
from graphmod.runtime.call import Call, gather, mark_trail
from graphmod.runtime.flows.compiling import Share, Stretch, stretches
from graphmod.runtime.flows.context import Context
from graphmod.runtime.flows.layout import FlowLayout
from graphmod.runtime.flows.venue import Venue
from graphmod.runtime.recompute import recomputed
from graphmod.runtime.whole import WholeCall, lending, tap
from graphmod.text import printable


@dataclass
class Turn:
    """One run of a segment. In a span, `replay` gathers how to repeat each step, and later it is all that there is."""

    venue: Venue | None
    replay: dict[Step, Callable[..., Any]] | None = None


class SeatedCall:
    """A whole step on its worker. A weight that lives elsewhere is copied to it."""

    def __init__(
        self, step: Step, worker: int, device: torch.device, context: Context, function: Callable[..., Any]
    ) -> None:
        self._step, self._worker, self._device = step, worker, device
        self._stored = [place for place, ref in enumerate(step.operands) if ref in context.stored]
        self._lent = [place for place, ref in enumerate(step.operands) if ref in context.protection.lent]
        self._whole = WholeCall(step, function, device, (), [], borrowed=True)

    def __call__(self, turn: Turn, *operands: Any) -> Any:
        if turn.venue is None:
            assert turn.replay is not None
            return turn.replay[self._step](*operands)
        call = turn.venue.call
        stored = [operands[place] for place in self._stored]
        aid, stored = turn.venue.surroundings(self._step, self._worker, stored, not self._whole.shuns_modes())
        own = dict(zip(self._stored, stored, strict=True))

        def run(*values: Any) -> Any:
            with aid():
                return self._whole.run(self._device, *values)

        def again(*values: Any) -> Any:
            return run(*[self._fetch(None, own.get(place, value)) for place, value in enumerate(values)])

        if turn.replay is not None:
            turn.replay[self._step] = again
        function = (
            recomputed([self._step], run, [self._device]) if self._step.recompute and turn.replay is None else run
        )
        fetch = functools.partial(self._fetch, call)
        given = [value if at in self._lent else fetch(own.get(at, value)) for at, value in enumerate(operands)]
        result = lending(call, fetch, self._lent, function, given) if self._lent else function(*given)
        mark_trail(call.trail, self._step, result)
        return result

    def _fetch(self, call: Call | None, value: Any) -> Any:
        return gather(call, value, self._device, self._whole.keeps_lengths)


@dataclass
class WholeSegment:
    worker: int
    device: torch.device
    steps: list[Step]
    span: bool
    code: Code
    operands: list[Ref]
    results: list[Ref]
    unmoved: Collection[Ref]  # Operands that a step fetches for itself, even in a span.
    receives: list[tuple[Hashable, int]] = field(default_factory=list)  # A value, or a sign that a segment has run.
    sends: list[tuple[Hashable, int]] = field(default_factory=list)

    def compute(self, venue: Venue, values: list[Any]) -> Any:
        if not self.span or not torch.is_grad_enabled():
            return self.code(Turn(venue), *values)
        replay: dict[Step, Callable[..., Any]] = {}
        first, code = [Turn(venue, replay)], self.code  # Backward must not hold the venue, which leads back to it.
        here = zip(self.operands, values, strict=True)
        values = [each if ref in self.unmoved else gather(venue.call, each, self.device, True) for ref, each in here]

        def run(*given: Any) -> Any:
            return code(first.pop() if first else Turn(None, replay), *given)

        return recomputed(self.steps, run, [self.device])(*values)


class WholeFlow:
    """`changeable` are the inputs that a step might change for those after it, such as a cache."""

    def __init__(
        self, layout: FlowLayout, context: Context, devices: tuple[torch.device, ...], changeable: Collection[Ref]
    ) -> None:
        self.layout, self._changeable, self._context = layout, changeable, context
        steps = self.steps = layout.after
        self.makers = {step.ref: context.seats[step.ref].workers[0] for step in steps}
        self.inputs = list(dict.fromkeys(ref for step in steps for ref in step.operands if ref not in self.makers))
        self.stored, self.lent = context.stored, context.protection.lent
        self.readers: dict[Ref, list[int]] = {ref: [] for ref in self.inputs}  # The workers that read each.
        for ref, worker in dict.fromkeys((ref, self.makers[step.ref]) for step in steps for ref in step.operands):
            self.readers.get(ref, []).append(worker)
        self.outputs = [ref for ref in self.makers if context.last_read.get(ref, -1) >= layout.stop]
        seats: dict[Ref, Seat] = {}
        for step in steps:
            followed = seats.get(step.operands[0]) if step.kind is Kind.TAP else None
            seats[step.ref] = followed or Seat((self.makers[step.ref],), context.seats[step.ref].span)
        hidden = self._hidden_needs()
        places = {step.ref: place for place, step in enumerate(steps)}
        needs = [{places[ref] for ref in step.operands if ref in places} | hidden[at] for at, step in enumerate(steps)]
        outlines = form_segments(list(seats.values()), needs, eager=True)
        homes = {steps[place].ref: index for index, outline in enumerate(outlines) for place in outline.steps}
        shared = {ref for step in steps for ref in step.operands if homes.get(ref) != homes[step.ref]}
        made = [
            self._write([steps[place] for place in each.steps], each.seat, devices, {*shared, *self.outputs})
            for each in outlines
        ]
        order = [action.segment for action in order_actions(outlines, 1, streamed=False) if not action.backward]
        self.segments = [made[index] for index in order]
        self.branches = any(
            earlier not in outlines[later].needs and made[earlier].worker != made[later].worker
            for earlier, later in itertools.pairwise(order)
        )
        # Whether the workers of one process run it side by side, once that is known. No mode can seed compiled code.
        self.threads: bool | None = None if context.compile is None else False
        self.workers = sorted(set(self.makers.values()))
        self._last_use: dict[tuple[Ref, int], WholeSegment] = {}
        linked: set[tuple[Hashable, int]] = set()
        for index in order:
            segment = made[index]
            self._last_use |= {(ref, segment.worker): segment for ref in [*segment.results, *segment.operands]}
            sources: dict[Hashable, int] = {ref: homes[ref] for ref in segment.operands if ref in homes}
            sources |= {(at := homes[steps[need].ref]): at for place in outlines[index].steps for need in hidden[place]}
            for key, source in sources.items():
                if made[source].worker != segment.worker and (key, segment.worker) not in linked:
                    linked.add((key, segment.worker))
                    made[source].sends.append((key, segment.worker))
                    segment.receives.append((key, made[source].worker))

    def __str__(self) -> str:
        parts = []
        if refused := self.layout.refused:
            parts.append(printable(f"# {refused.verdict.step.title} runs whole, because it {refused.verdict.reason}"))
        for segment in self.segments:
            lines = [f"# On {segment.device} (worker {segment.worker})", *["# Runs again in backward"] * segment.span]
            sent = [(self._context.names[key], worker) for key, worker in segment.sends if isinstance(key, Ref)]
            lines += [printable(f"# Sends {name} to worker {worker}") for name, worker in sent]
            parts.append("\n".join([*lines, segment.code.source.replace("def forward", "def segment", 1)]))
        return "\n\n".join(parts)

    def run(self, venue: Venue, values: dict[Ref, Any]) -> dict[Ref, Any]:
        return venue.run_whole(self, values)

    def advance(self, venue: Venue, segment: WholeSegment, held: dict[Ref, Any], like: Callable[[Any], Any]) -> None:
        """Run one segment on the values that its worker has, and drop those which the worker needs no more."""
        stop, worker = self.layout.stop, segment.worker
        for key, sender in segment.receives:
            value = venue.port.take((stop, key, worker), sender, functools.partial(like, key))
            if isinstance(key, Ref):
                held[key] = value
        held.update(zip(segment.results, segment.compute(venue, [held[ref] for ref in segment.operands]), strict=True))
        for key, receiver in segment.sends:
            venue.port.put((stop, key, receiver), receiver, held[key] if isinstance(key, Ref) else None)
        for ref in {*segment.operands, *segment.results}:
            if self._last_use[ref, worker] is segment and not (ref in self.outputs and self.makers[ref] == worker):
                del held[ref]

    def _hidden_needs(self) -> list[set[int]]:
        """Steps that share state keep their order, though no edge joins them."""
        groups = {step: index for index, group in enumerate(self._context.entangled) for step in group}
        latest: dict[Hashable, int] = {}
        needs = []
        for place, step in enumerate(self.steps):
            state: list[Hashable] = [id(buffer) for module in step.modules for buffer in module.buffers()]
            if not step.is_standard():
                inner = [each for module in step.modules for each in module.modules()]
                state += [*inner, *set(step.operands).intersection(self._changeable)]
                state += [("group", groups[step])] if step in groups else []
            needs.append({latest[key] for key in state if key in latest})
            latest.update(dict.fromkeys(state, place))
        return needs

    def _write(self, steps: list[Step], seat: Seat, devices: Any, exported: Collection[Ref]) -> WholeSegment:
        worker, span, inside = seat.workers[0], seat.span is not None, {step.ref for step in steps}
        operands = list(dict.fromkeys(ref for step in steps for ref in step.operands if ref not in inside))
        builder = Builder(self._context.names)
        turn = builder.placeholder("turn")
        for ref in operands:
            builder.input(ref)
        context, kept = self._context, operands if span else ()

        def compilable(step: Step) -> bool:
            changes = not step.is_standard() and not set(step.operands).isdisjoint(self._changeable)
            return context.compile is not None and step.kind is Kind.CALL and not step.recompute and not changes

        for step in stretches(steps, compilable, exported):
            if isinstance(step, Stretch):
                plain = step.function(context.names, context.protection.endangered, lambda module: module)
                joined = Share(step, plain, context.compile or {}).as_step(step)
                seated = SeatedCall(joined, worker, devices[worker], context, joined.target)
                node = builder.call(
                    seated, f"compiled {step.name}", turn, *[builder.values[ref] for ref in step.operands]
                )
                builder.unpack(builder.attribute_to(joined, node), step.results)
                continue
            name, given = step.origin.name, [builder.values[ref] for ref in step.operands]
            if step.kind is Kind.CHECK:
                node = builder.call(step.target, f"check_{name}", *builder.argument(step.args))
            elif step.kind is Kind.TAP:
                node = builder.function(tap, *given, name=name)
            else:
                seated = SeatedCall(step, worker, devices[worker], context, context.protection.function(step, kept))
                node = builder.attribute_to(step, builder.call(seated, name, turn, *given))
            builder.values[step.ref] = node
        results = [step.ref for step in steps if step.ref in exported]
        unmoved = self._context.stored | self._context.protection.lent
        return WholeSegment(worker, devices[worker], steps, span, builder.finish(results), operands, results, unmoved)
