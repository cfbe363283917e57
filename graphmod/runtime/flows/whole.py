"""A flow of steps that see the whole batch, each on one worker."""

import functools
import itertools
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch

from graphmod.ir.codegen import Builder
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.planner.schedule import Seat, form_segments, order_actions
from graphmod.runtime.flows.compiling import Share, Stretch, stretches
from graphmod.runtime.flows.context import Context
from graphmod.runtime.flows.layout import FlowLayout
from graphmod.runtime.flows.turns import SeatedCall, WholeSegment
from graphmod.runtime.flows.venue import Venue
from graphmod.runtime.whole import tap
from graphmod.text import printable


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
        self.workers = sorted(set(self.makers.values()))
        # Whether the workers of one process run it side by side, once that is known. No mode can seed compiled code.
        self.threads: bool | None = None if context.compile is None else False

        hidden, places = self._hidden_needs(), {step.ref: place for place, step in enumerate(steps)}
        needs = [{places[ref] for ref in step.operands if ref in places} | hidden[at] for at, step in enumerate(steps)]
        outlines = form_segments(self._seats(), needs, eager=True)
        homes = {steps[place].ref: index for index, outline in enumerate(outlines) for place in outline.steps}
        exported = {
            *self.outputs,
            *(ref for step in steps for ref in step.operands if homes.get(ref) != homes[step.ref]),
        }
        made = [self._write([steps[place] for place in each.steps], each.seat, devices, exported) for each in outlines]
        order = [action.segment for action in order_actions(outlines, 1, streamed=False) if not action.backward]
        self.segments = [made[index] for index in order]
        self.branches = any(
            earlier not in outlines[later].needs and made[earlier].worker != made[later].worker
            for earlier, later in itertools.pairwise(order)
        )
        self._last_use = {(ref, each.worker): each for each in self.segments for ref in [*each.results, *each.operands]}
        received: set[tuple[Hashable, int]] = set()
        for index in order:
            awaited = [homes[steps[need].ref] for place in outlines[index].steps for need in hidden[place]]
            values = [(ref, homes[ref]) for ref in made[index].operands if ref in homes]
            for key, source in [*values, *zip(awaited, awaited, strict=True)]:
                sender, receiver = made[source], made[index]
                if sender.worker != receiver.worker and (key, receiver.worker) not in received:
                    received.add((key, receiver.worker))
                    sender.sends.append((key, receiver.worker))
                    receiver.receives.append((key, sender.worker))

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

    def _seats(self) -> list[Seat]:
        """A tap goes with the step that it follows."""
        seats: dict[Ref, Seat] = {}
        for step in self.steps:
            followed = seats.get(step.operands[0]) if step.kind is Kind.TAP else None
            seats[step.ref] = followed or Seat((self.makers[step.ref],), self._context.seats[step.ref].span)
        return list(seats.values())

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
