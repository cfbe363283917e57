"""The one loop: a worker runs its instructions of a region's program, over either communicator."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from graphmod.calls import losses
from graphmod.calls.call import Call
from graphmod.calls.randomness import RandomStream
from graphmod.calls.shard import ShardContext
from graphmod.ir.codegen import Trail
from graphmod.ir.structure import Ref
from graphmod.passes.region import Region
from graphmod.passes.split_stage import SplitStage
from graphmod.passes.stages import SplitStages
from graphmod.passes.whole_stages import WholeStage
from graphmod.passes.wiring import Inlet
from graphmod.planner.schedule import Instruction, Message, Pass, Transfer
from graphmod.runtime.bundles import Bundle, bundles
from graphmod.runtime.communicator import Communicator, Payload
from graphmod.runtime.halves import WeightHalf
from graphmod.runtime.tape import Record, detached
from graphmod.sharding.collectives import within
from graphmod.sharding.redistribute import Rows, Sending
from graphmod.sharding.shards import Shards
from graphmod.sharding.transfers import move, ready_event, transfer
from graphmod.tables import leaves, refill
from graphmod.tracing.specs import Count, TensorSpec


class Loop:
    """One run of a region, on `values`.

    When `taped`, backward runs pass by pass, and otherwise it is left to autograd. If the run is `streamed`, those
    passes are among the forward instructions.
    """

    def __init__(self, region: Region, call: Call, values: dict[Ref, Any], *, taped: bool, streamed: bool) -> None:
        self.region, self.streamed, self._call, self._values, self._taped = region, streamed, call, values, taped
        self._unpacked: dict[Message, torch.Tensor] = {}  # What has come in a bundle, and has yet to be read.
        self.retain = False  # Whether backward keeps the records.
        self.records: dict[tuple[int, int, int] | None, Record] = {}  # By stage, micro-batch and worker.
        self._halves: dict[tuple[int, int, int], WeightHalf] = {}  # Likewise, between the two halves of backward.
        self.results: dict[tuple[Ref, int], Any] = {}  # By shard.
        self.originals: dict[tuple[Ref, int], Any] = {}  # The same with their history, in a guarded call.
        self.terms: dict[int, torch.Tensor] = {}  # Of the loss, by shard.
        self.loss_kind: tuple[torch.dtype, int, bool] | None = None  # Dtype, length of a term, need of a gradient.

    def enter(self, communicator: Communicator) -> None:
        """Send what this process has of the values from before the region."""
        record = self._record(None, retain=not isinstance(self.region.body, SplitStages))
        entries = [(ref, route) for ref, route in self.region.wiring.entries if ref in self._values]
        sendings = [route.send_all(communicator.template(self._values[ref])) for ref, route in entries]
        self._send(communicator, record, sendings)

    def leave(self, communicator: Communicator) -> None:
        """The backward of `enter`."""
        self._backward(communicator, None)

    def run(self, communicator: Communicator, worker: int, instructions: Iterable[Instruction]) -> None:
        for each in instructions:
            if isinstance(each, Pass):
                communicator.attempt(functools.partial(self._pass, communicator, worker, each), each)
            elif isinstance(each, Transfer):
                communicator.transfer(worker, each)
            else:
                communicator.collective(each)

    def outputs(self, results: dict[tuple[Ref, int], Any], specs: dict[Ref, Any]) -> dict[Ref, Any]:
        """The results of split steps, as tables of `Shards` of these specs. A piece on another rank is None."""
        found = {}
        for ref in self.region.body.outputs:
            shards = range(len(self.region.layout.partitions[ref].sizes))
            rows = [leaves(results[ref, shard]) if (ref, shard) in results else None for shard in shards]
            here, items = next(filter(None, rows), None), leaves(specs[ref])
            for place, spec in enumerate(items):
                if isinstance(spec, TensorSpec | Count):
                    items[place] = Shards([row and row[place] for row in rows], spec)
                elif here:
                    items[place] = here[place]
            found[ref] = refill(specs[ref], items)
        return found

    def release(self) -> None:
        """Keep only what backward needs."""
        self._values, self.results, self.originals, self.terms = {}, {}, {}, {}
        self._halves = {}

    def _record(self, key: tuple[int, int, int] | None, *, retain: bool = False) -> Record | None:
        if not self._taped:
            return None
        self.records[key] = Record([], retain)
        return self.records[key]

    def _pass(self, communicator: Communicator, worker: int, during: Pass) -> None:
        stage, partition = self.region.body.stages[during.stage], self.region.wiring.ports[during.stage].partition
        key = (during.stage, during.microbatch, worker)
        try:
            if during.half == "weights":
                self._halves.pop(key).run()
            elif during.backward:
                if during.half and isinstance(stage, SplitStage):
                    half = self._halves[key] = WeightHalf(unread=stage.follows_declared)
                    # A debugger follows autograd, and gathered weights are gone before the second half.
                    self.records[key].later = None if self._call.guarded or stage.gatherings else half
                with within(communicator.group(during, stage.outline.mesh.workers, worker)):
                    self._backward(communicator, key)
            elif isinstance(stage, SplitStage):
                self._forward(communicator, worker, during, stage)
            else:
                self._forward_whole(communicator, during, stage)
        except Exception as error:
            if partition:
                place = stage.outline.mesh.workers.index(worker)
                note = f"  on {partition.devices[place]}, shard {place + 1} of {partition.width}, worker {worker}"
                if partition.microbatches > 1:
                    note += f", micro-batch {during.microbatch + 1} of {partition.microbatches}"
                if during.half == "weights":
                    note += f", in the weight half of the backward pass up to {stage.steps[-1].title}"
                error.add_note(note)
            raise

    def _backward(self, communicator: Communicator, key: tuple[int, int, int] | None) -> None:
        record = self.records[key] if self.retain else self.records.pop(key)
        communicator.differentiate(record, retain=self.retain)

    def _trail(self, record: Record | None) -> Trail | None:
        return self._call.trail if record is None or self._call.trail is None else record.trail

    def _forward(self, communicator: Communicator, worker: int, during: Pass, stage: SplitStage) -> None:
        port, workers = self.region.wiring.ports[during.stage], stage.outline.mesh.workers
        record = self._record((during.stage, during.microbatch, worker))
        index = during.microbatch * len(workers) + workers.index(worker)
        shard = self._shard(communicator, during, stage, index, self._trail(record))
        operands = [self._receive(communicator, record, inlet, index) for inlet in port.inlets]
        for place, inlet in enumerate(port.inlets):
            if inlet.route is None:
                operands[place] = shard.weights.get(id(operands[place]), operands[place])
        results = dict(zip(stage.results, stage.run(shard, operands), strict=True))
        if shard.loss and shard.loss.ref in results:
            part = results.pop(shard.loss.ref)  # Each worker of a group has all of the group's.
            self._note_loss(record, index, part / shard.lanes.size if shard.lanes else part, shard.counted)
        self._hand_on(communicator, record, during, index, results)

    def _shard(
        self, communicator: Communicator, during: Pass, stage: SplitStage, index: int, trail: Trail | None
    ) -> ShardContext:
        call, body, partition = self._call, self.region.body, self.region.wiring.ports[during.stage].partition
        assert isinstance(body, SplitStages) and partition
        worker, device, workers = partition.workers[index], partition.devices[index], stage.outline.mesh.workers
        group, lanes = communicator.group(during, workers, worker), None
        (number, lane), first = divmod(index, partition.degree), stage.steps[0].ref.index
        if partition.degree > 1:
            lanes = group.subgroup(partition.group_of(worker), apart=True)
            group = group.subgroup(workers[lane :: partition.degree])
            random = RandomStream.in_group(call.seed, device, lane, first, number)
        else:
            random = RandomStream(call.seed, device, first, number)
        return ShardContext(
            number,
            partition.lane(lane),
            body.replicas[worker],
            communicator.weights(worker, during.microbatch),
            group,
            random,
            trail,
            bool(call.conditions.autocast),
            call.guarded,
            self.region.layout.loss,
            lanes,
            self.region.groups,
            gather=communicator.gather,
        )

    def _forward_whole(self, communicator: Communicator, during: Pass, stage: WholeStage) -> None:
        inlets, count = self.region.wiring.ports[during.stage].inlets, len(stage.operands)
        record = self._record((during.stage, 0, stage.worker), retain=stage.is_opaque)
        values = [self._receive(communicator, record, inlet, 0) for inlet in inlets]
        others = {inlet.ref: value for inlet, value in zip(inlets[count:], values[count:], strict=True)}
        made = communicator.run_whole(stage, values[:count], others, self._trail(record))
        self._hand_on(communicator, record, during, 0, dict(zip(stage.results, made, strict=True)))

    def _note_loss(self, record: Record | None, index: int, part: torch.Tensor, counted: losses.Counted | None) -> None:
        differentiable = part.requires_grad
        if record and self.streamed:
            factor = self._call.factor
            if isinstance(factor, torch.Tensor) and differentiable:
                record.seed(part, move(factor, part.device).reshape(()))
            elif differentiable:
                record.seed(part, torch.full_like(part, factor))  # type: ignore[arg-type]
            part = part.detach()
        elif record:
            part = record.keep(part)
        self.terms[index] = term = losses.term_of(part, counted)
        self.loss_kind = part.dtype, len(term), differentiable

    def _hand_on(
        self, communicator: Communicator, record: Record | None, during: Pass, index: int, results: dict[Ref, Any]
    ) -> None:
        if outlets := self.region.wiring.ports[during.stage].outlets:
            sendings = [route.send(index, results.get(ref)) for ref, routes in outlets.items() for route in routes]  # type: ignore[arg-type]
            self._send(communicator, record, sendings)
        for ref in results.keys() & self.region.body.outputs:
            value = results[ref]
            if record and self._call.guarded:
                self.originals[ref, index] = value
            if record:
                value = detached(value) if self.streamed else record.keep(value)
            self.results[ref, index] = value

    def _send(self, communicator: Communicator, record: Record | None, sendings: Iterable[Sending]) -> None:
        outgoing = [(message, value) for sending in sendings for message, _, value in sending]
        alone = len(outgoing) < 2 or not communicator.bundles
        for places in zip(range(len(outgoing))) if alone else bundles(outgoing):
            (message, value), bundle = outgoing[places[0]], None
            if len(places) > 1:
                messages, tensors = zip(*[outgoing[place] for place in places], strict=True)
                value = (bundle := Bundle(messages, tensors)).pack(tensors)
                for other in messages[1:]:
                    communicator.send(other, Payload(bundle, []))
            if isinstance(message, Rows):
                payload = Payload(bundle, [value], (), None if value.device == message.device else ready_event(value))
            elif record or message.sender != message.receiver:
                payload = communicator.pack(message, value)
            else:
                payload = Payload(None, [value])
            communicator.send(message, record.send(message, payload) if record else payload)

    def _take(self, communicator: Communicator, record: Record | None, message: Message) -> Any:
        if message in self._unpacked:
            return self._unpacked.pop(message)
        payload = communicator.receive(message)
        if isinstance(payload.wrapping, Bundle) and not payload.tensors:
            first = payload.wrapping.messages[0]
            self._unpacked[first] = self._take(communicator, record, first)
            return self._unpacked.pop(message)
        if isinstance(message, Rows):
            payload = payload._replace(tensors=[transfer(payload.tensors[0], message.device, payload.ready)])
        if record:
            payload = record.receive(message, payload)
        if not isinstance(payload.wrapping, Bundle):
            return communicator.unpack(payload)
        self._unpacked.update(payload.wrapping.unpack(payload.tensors[0]))
        return self._unpacked.pop(message)

    def _receive(self, communicator: Communicator, record: Record | None, inlet: Inlet, index: int) -> Any:
        if inlet.route is None:
            return self._values[inlet.ref]  # type: ignore[index]

        template = inlet.route.wanted
        if inlet.outside and inlet.ref in self._values:
            template = communicator.template(self._values[inlet.ref])
        try:
            value = inlet.route.receive(index, functools.partial(self._take, communicator, record), template)
        except torch.OutOfMemoryError as error:
            error.add_note(f"in receiving {inlet.route.messages[0].name!r}, for {self._reader(inlet).title}")
            raise
        if inlet.onward:
            self._send(communicator, record, [route.send(index, value) for route in inlet.onward])
        return value

    def _reader(self, inlet: Inlet) -> Any:
        steps: Sequence[Any] = self.region.body.stages[inlet.route.messages[0].target.stage].steps  # type: ignore[union-attr]
        return next((step for step in steps if inlet.ref in step.operands), steps[0])
