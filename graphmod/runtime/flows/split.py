"""A flow of split steps. Like a region, it is a transaction: a failure leaves the model as it was."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.analysis.forms import Form
from graphmod.ir.structure import Ref
from graphmod.planner.schedule import Action, order_actions
from graphmod.runtime import blame
from graphmod.runtime.call import Trail
from graphmod.runtime.flows.addends import Addend, Plain, add_up
from graphmod.runtime.flows.circle import Circle
from graphmod.runtime.flows.layout import FlowLayout
from graphmod.runtime.flows.post import Port, new_token
from graphmod.runtime.flows.segments import SplitSegment
from graphmod.runtime.flows.venue import Job, Venue
from graphmod.runtime.flows.wiring import Wiring
from graphmod.runtime.guard import Worker
from graphmod.runtime.shards import Shards
from graphmod.runtime.threads import on_device
from graphmod.runtime.transfers import move
from graphmod.tables import leaves, refill


@dataclass
class _Pass:
    """The state of one run of the flow."""

    venue: Venue
    operands: dict[Ref, Any]
    streamed: bool
    updated: dict[int, tuple[torch.Tensor, SplitSegment]]  # Buffers by their ids, each with a segment that updates it.
    pieces: dict[tuple[Ref, int], Any] = field(default_factory=dict)
    addends: dict[int, Addend] = field(default_factory=dict)
    buffers: dict[tuple[int, int], dict[int, torch.Tensor]] = field(default_factory=dict)  # By worker and micro-batch.


class SplitFlow:
    """`given` are the values whose gradients leave the call: its inputs and stored tensors.

    A flow `may_stream`, and run backward itself, only if the caller finds it `worthwhile`.
    """

    def __init__(self, layout: FlowLayout, wiring: Wiring, given: set[Ref], worthwhile: bool) -> None:
        self.layout, self._wiring, self._segments = layout, wiring, wiring.segments
        self.inputs, self.outputs = wiring.inputs, wiring.outputs
        self._workers = sorted({worker for segment in self._segments for worker in segment.workers})
        self._states = [(segment, call.state) for segment in self._segments for call in segment.calls]
        earlier = leaves([layout.forms[ref] for ref in self.inputs if ref not in given], Form)
        self.may_stream = (
            worthwhile
            and layout.loss is not None
            and layout.forms[layout.loss.ref].requires_grad
            and not any(form.requires_grad for form in earlier)
            and not any(decision.verdict.strays for _, decision in layout.region if decision)
        )
        self._actions = functools.cache(functools.partial(_actions_of, wiring, layout.microbatches))

    def __str__(self) -> str:
        return "\n\n".join(map(str, self._segments))

    def run(self, venue: Venue, values: dict[Ref, Any]) -> dict[Ref, Any]:
        streamed = self.may_stream and venue.call.factor is not None
        weights: dict[int, list[torch.Tensor]] = {worker: [] for worker in self._workers if venue.post.is_local(worker)}
        for segment in self._segments:
            if here := [worker for worker in segment.workers if worker in weights]:
                used = [tensor for call in segment.calls for tensor in call.state.tensors()]
                for worker in here:
                    weights[worker] += used + leaves([values[ref] for ref in segment.stored], torch.Tensor)
                for call in segment.calls:
                    call.sync()
        routed = venue.begin({ref: values[ref] for ref, _ in self._wiring.entries}, weights, streamed=streamed)
        updated = {id(tensor): (tensor, segment) for segment, held in self._states for tensor in held.updated()}
        state = _Pass(venue, {ref: values[ref] for ref in self.inputs} | routed, streamed, updated)

        def prepare() -> None:
            port = Port(venue.post, venue.port.token, detached=streamed)
            for ref, route in self._wiring.entries:
                route.send_all(port, venue.template(state.operands[ref]))
            venue.port.token = port.token

        def report() -> dict[int, Any]:
            return {shard: addend.plain() for shard, addend in state.addends.items()}

        work = functools.partial(self._work, state)
        addends = venue.perform(Job(self._workers, prepare, work, report))
        self._commit(state)
        results = {ref: self._collect(state, ref) for ref in self.outputs}
        if loss := self.layout.loss:
            if not addends:  # In a rehearsal, no other rank reports.
                form = self.layout.forms[loss.ref]
                addends = {0: Plain(0.0, form.dtype, None, 1, form.requires_grad)}
            total, scale = add_up(addends, {} if streamed else state.addends, venue.device)
            differentiable = any(each.differentiable for each in addends.values())
            results[loss.ref] = venue.summed(loss.ref, total, differentiable, scale if streamed else None)
        return results

    def _work(self, state: _Pass, only: int | None) -> None:
        actions = self._actions(only, state.streamed)
        last = max(place for place, (action, _) in enumerate(actions) if not action.backward)
        waiting: dict[tuple[int, int], Callable[[], None] | None] = {}
        for place, (action, number) in enumerate(actions):
            try:
                with on_device(state.venue.devices[number]) if only is None else contextlib.nullcontext():
                    if not action.backward:
                        waiting[action[1:]] = self._forward(state, number, action)
                    elif backward := waiting.pop(action[1:]):
                        backward()
            except Exception as error:
                cut = self._segments[action.segment].cut
                batch = f", micro-batch {action.microbatch + 1} of {cut.microbatches}" * (cut.microbatches > 1)
                error.add_note(f"  on {state.venue.devices[number]}, worker {number}{batch}")
                raise
            if place == last and state.streamed:
                state.venue.seal()

    def _forward(self, state: _Pass, number: int, action: Action) -> Callable[[], None] | None:
        """Returns the backward pass, if that is to run on its own."""
        venue, segment = state.venue, self._segments[action.segment]
        place = segment.workers.index(number)
        shard = action.microbatch * segment.cut.width + place
        port = Port(venue.post, new_token(), detached=True) if state.streamed else venue.port
        trail = Trail() if state.streamed else venue.call.trail
        key: Hashable = (self.layout.stop, action.segment, action.microbatch)
        worker = Worker(
            shard,
            segment.cut,
            {},
            Circle(port, key, segment.workers, place),
            venue.seed,
            trail,
            bool(venue.call.conditions.autocast),
            functools.partial(self._lend, state, number, action.microbatch),
            loss=self.layout.loss,
        )
        paced = not venue.call.conditions.grad
        if paced:
            self._wait_for_readers(port, action, place)
        results = segment.run(worker, port, lambda ref: venue.template(state.operands[ref]))
        if paced:
            self._release_makers(port, action, place)
        state.pieces.update({(ref, shard): results[ref] for ref in self.outputs if ref in results})
        part = results.get(self.layout.loss.ref) if self.layout.loss else None
        if part is not None:
            state.addends[shard] = Addend(part, worker.counted)
        if not state.streamed:
            return None
        assert trail is not None
        return functools.partial(_backward, port.token, part, venue.call.factor, trail)

    def _wait_for_readers(self, port: Port, action: Action, place: int) -> None:
        """With no backward to hold it up, a fast stage would run ahead, and its results would pile up."""
        segment = self._segments[action.segment]
        if (earlier := action.microbatch - segment.outline.depth - 1) >= 0:
            for index, reader in enumerate(self._segments):
                if action.segment in reader.outline.needs and reader.workers != segment.workers:
                    key = (self.layout.stop, "read", action.segment, index, earlier, place)
                    port.take(key, reader.workers[place % len(reader.workers)], lambda: None)

    def _release_makers(self, port: Port, action: Action, place: int) -> None:
        segment = self._segments[action.segment]
        for index in segment.outline.needs:
            maker = self._segments[index]
            awaited = action.microbatch + maker.outline.depth + 1 < segment.cut.microbatches
            for other in range(place, len(maker.workers), len(segment.workers)):
                if awaited and maker.workers != segment.workers:
                    key = (self.layout.stop, "read", index, action.segment, action.microbatch, other)
                    port.put(key, maker.workers[other], None)

    def _lend(self, state: _Pass, number: int, microbatch: int, originals: list[torch.Tensor]) -> list[torch.Tensor]:
        copies, updated = state.venue.lend(number, originals), state.updated
        own = state.buffers.setdefault((number, microbatch), {})
        for place, key in enumerate(map(id, originals)):
            if key in updated:
                copies[place] = own[key] = own[key] if key in own else copies[place].clone()
        return copies

    def _commit(self, state: _Pass) -> None:
        """Every shard made the same updates, so the first one's are the whole batch's."""
        state.venue.commit(
            [
                (tensor, segment.workers[0], state.buffers.get((segment.workers[0], 0), {}).get(key))
                for key, (tensor, segment) in state.updated.items()
            ]
        )

    def _collect(self, state: _Pass, ref: Ref) -> Any:
        forms, cut = self.layout.forms[ref], self.layout.cuts[ref]
        rows = [
            leaves(state.pieces[ref, shard]) if (ref, shard) in state.pieces else None
            for shard in range(len(cut.sizes))
        ]

        def column(place: int, form: Any) -> Any:
            return Shards([row and row[place] for row in rows], form) if getattr(form, "cut", None) else form

        return refill(forms, [column(place, form) for place, form in enumerate(leaves(forms))])


def _actions_of(wiring: Wiring, microbatches: int, only: int | None, streamed: bool) -> list[tuple[Action, int]]:
    """What one worker does, or all of them, in order."""
    actions = order_actions([segment.outline for segment in wiring.segments], microbatches, streamed=streamed)
    workers = [[each for each in segment.workers if only in (None, each)] for segment in wiring.segments]
    return [(action, each) for action in actions if streamed or not action.backward for each in workers[action.segment]]


def _backward(token: Any, part: torch.Tensor | None, factor: Any, trail: Trail) -> None:
    roots, grads = [token], [torch.empty_like(token)]
    if part is not None:
        roots.append(part)
        grads.append(
            torch.ones_like(part) * (move(factor, part.device) if isinstance(factor, torch.Tensor) else factor)
        )
    # It waits for other workers, which it must not do on a thread that autograd shares between them.
    with torch.autograd.set_multithreading_enabled(False):
        blame.backward(roots, grads, trail)
