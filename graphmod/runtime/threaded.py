"""The communicator for workers that are threads of one process. Values cross devices on copy streams."""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from graphmod.calls import losses
from graphmod.calls.call import Call
from graphmod.calls.draws import Seeded
from graphmod.calls.replicas import Weights
from graphmod.calls.whole import Aid, Turn
from graphmod.ir.codegen import Trail
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.passes.region import Region
from graphmod.passes.stages import SplitStages
from graphmod.passes.whole_stages import WholeStage, WholeStages
from graphmod.planner.schedule import Message, Pass, Transfer
from graphmod.replay.state import Replays
from graphmod.runtime import tape
from graphmod.runtime.communicator import Communicator, Payload
from graphmod.runtime.loop import Loop
from graphmod.runtime.mailbox import Mailbox, ThreadGroup
from graphmod.runtime.threads import Crew
from graphmod.runtime.weights import Broadcasts, Buffers
from graphmod.sharding.collectives import Abandoned, Group
from graphmod.sharding.transfers import move, on_device

_AHEAD = 2  # Transfers by which a worker may be ahead of those that receive from it, where no backward holds it up.


class ThreadState:
    """What the calls of one model share: its threads, and how each region's weights are copied."""

    def __init__(self, compile: dict[str, Any] | None = None, replays: Replays | None = None) -> None:
        self.replays = replays
        self.compile = compile  # The options of `torch.compile`, if each worker's share is to be compiled.
        self.crew = Crew()
        self.lock = threading.RLock()  # Two callers must not lend weights to one replica.
        self.warned: set[str] = set()  # The tables that have been reported as idle.
        self._broadcasts: weakref.WeakKeyDictionary[SplitStages, Broadcasts] = weakref.WeakKeyDictionary()

    def broadcasts(self, body: SplitStages) -> Broadcasts:
        found = self._broadcasts.get(body)
        if found is None or found.serial != body.serial:
            found = self._broadcasts[body] = Broadcasts(body)
        return found


class ThreadCommunicator(Communicator):
    """A message leaves as soon as it is made. Unless a region is streamed, autograd sees across all of them."""

    bundles = True

    def __init__(self, call: Call, team: ThreadState) -> None:
        super().__init__(call)
        self._team = team
        self._mailbox: Mailbox
        self._devices: Mapping[int, torch.device] = {}
        self._copies: dict[int, dict[int, torch.Tensor]] = {}
        self._buffers: Buffers
        self._side_by_side: WholeStages | None = None
        self._unreceived: dict[int, collections.deque[list[Message]]] | None = None

    def run(self, region: Region, values: dict[Ref, Any]) -> dict[Ref, Any]:
        if isinstance(region.body, WholeStages):
            return self._run_whole(region, region.body, values)
        self._mailbox = Mailbox()
        try:
            return self._run_split(region, region.body, values)
        finally:
            self._mailbox.clear()
            self._copies, self._buffers, self._unreceived = {}, Buffers(()), None

    def send(self, message: Message, payload: Payload, *, gradient: bool = False) -> None:
        self._mailbox.put((message, gradient), payload)

    def receive(self, message: Message, *, gradient: bool = False) -> Payload:
        return self._mailbox.take((message, gradient))

    def transfer(self, worker: int, transfer: Transfer) -> None:
        if self._unreceived is None:
            return
        for message in transfer.values:
            if message.receiver == worker and message.source:
                self._mailbox.put(message, None)
        pending = self._unreceived[worker]
        if sent := [message for message in transfer.values if message.sender == worker and message.source]:
            pending.append(sent)
        for message in pending.popleft() if len(pending) > _AHEAD else ():
            self._mailbox.take(message)

    def group(self, during: Pass, workers: tuple[int, ...], worker: int) -> Group:
        return ThreadGroup(self._mailbox, during, workers, worker)

    def weights(self, worker: int, microbatch: int) -> Weights:
        if self._mailbox.failed:
            raise Abandoned
        return self._buffers.beside(self._copies[worker], worker, microbatch, self._devices[worker])

    def run_whole(self, stage: WholeStage, operands: list[Any], others: dict[Any, Any], trail: Trail | None) -> Any:
        return stage.run(Turn(self.call, trail, self._seeded if self._side_by_side else None), operands)

    def pack(self, message: Message, value: Any) -> Payload:
        return Payload(None, [value])

    def _run_split(self, region: Region, body: SplitStages, values: dict[Ref, Any]) -> dict[Ref, Any]:
        partitions = [port.partition for port in region.wiring.ports if port.partition]
        self._devices = {
            worker: device
            for partition in partitions
            for worker, device in zip(partition.workers, partition.devices, strict=True)
        }
        streamed, broadcasts = self.streams(region), self._team.broadcasts(body)
        self._copies, self._buffers = broadcasts.run(self._devices, as_leaves=streamed), Buffers(broadcasts.buffers)
        inputs: list[tuple[torch.Tensor, tape.GradientBox]] = []
        if streamed:
            routed, inputs = tape.cut({ref: values[ref] for ref, _ in region.wiring.entries})
            values = values | routed
        loop = Loop(region, self.call, values, taped=streamed, streamed=streamed)
        loop.enter(self)
        self._perform(loop, side_by_side=len(self._devices) > 1)
        for group in broadcasts.buffers:
            group.write(self._buffers.updated(group, group.workers[0]))
        outputs = loop.outputs(loop.results, region.layout.specs)
        if region.layout.loss:
            assert loop.loss_kind
            home, (dtype, _, differentiable) = region.layout.specs[region.layout.loss.ref].device, loop.loss_kind
            terms = [move(loop.terms[shard], home) for shard in sorted(loop.terms)]
            outputs[region.layout.loss.ref], scale = losses.total_of(losses.add(terms), dtype)
            if streamed and differentiable:
                loop.leave(self)
                self._buffers = Buffers(())
                self._deliver(broadcasts.reduce(self._copies), [(each, box.take()) for each, box in inputs], scale)
        return outputs

    def _deliver(
        self, weights: list[tuple[Any, Any]], inputs: list[tuple[Any, Any]], scale: torch.Tensor | None
    ) -> None:
        if scale is not None:
            scales = functools.cache(functools.partial(move, scale))
            for _, grad in weights:
                if grad is not None:
                    grad.mul_(scales(grad.device))
            inputs = [(each, None if grad is None else grad * scales(grad.device)) for each, grad in inputs]
        tape.accumulate(weights, inputs)
        self.streamed = True

    def _run_whole(self, region: Region, body: WholeStages, values: dict[Ref, Any]) -> dict[Ref, Any]:
        loop = Loop(region, self.call, values, taped=False, streamed=False)
        if len(body.stages) > 1:
            self._mailbox = Mailbox()
            self._devices = {stage.worker: stage.device for stage in body.stages if stage.device}
        self._side_by_side = body if body.side_by_side and not self.call.conditions.serial else None
        if self._side_by_side:
            self._perform(loop, side_by_side=True)
        else:
            for stage in body.order:
                loop.run(self, body.stages[stage].worker, [Pass(False, stage, 0)])
        return {ref: loop.results[ref, 0] for ref in body.outputs}

    def _perform(self, loop: Loop, *, side_by_side: bool) -> None:
        wiring, streamed = loop.region.wiring, loop.streamed
        if side_by_side and not self.call.conditions.serial:
            workers = wiring.workers
            lists = [wiring.instructions(worker, streamed=streamed) for worker in workers]
            if not self.call.conditions.grad and wiring.microbatches > 1:
                self._unreceived = {worker: collections.deque() for worker in workers}
            devices = [self._devices[worker] for worker in workers]
            self._team.crew.run(lambda at: loop.run(self, workers[at], lists[at]), devices, self._mailbox.fail)
            return
        for each in wiring.program(streamed).forward:
            for worker in wiring.outlines[each.stage].mesh.workers if isinstance(each, Pass) else ():
                with on_device(self._devices[worker]):
                    loop.run(self, worker, [each])

    def _seeded(self, step: Step, device: torch.device, stored: list[Any], modes: bool) -> tuple[Aid, list[Any]]:
        """Workers that run side by side would race for one generator."""
        if not modes:
            return contextlib.nullcontext, stored
        give_up = functools.partial(setattr, self._side_by_side, "side_by_side", False)
        return functools.partial(Seeded, self.call.seed, device, step, give_up), stored
