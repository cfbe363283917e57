"""What one rank keeps from call to call, for one lowered module."""

import weakref
from collections.abc import Hashable, Sequence

import torch

from graphmod.caches import Variants
from graphmod.calls.call import Call
from graphmod.distributed.agreement import Intent
from graphmod.distributed.buffers import BufferUpdates
from graphmod.distributed.checksums import Checksums
from graphmod.distributed.findings import Findings
from graphmod.distributed.gathers import Gathers, Itinerary
from graphmod.distributed.leaves import Leaves
from graphmod.distributed.reach import Reached
from graphmod.distributed.reducer import Reducer
from graphmod.distributed.register import Register
from graphmod.distributed.votes import digest
from graphmod.passes.context import Context
from graphmod.passes.region import Region
from graphmod.passes.stages import SplitStages
from graphmod.runtime.binding import Mode
from graphmod.sharding.decision import held_tensors
from graphmod.tables import leaves

_Itineraries = dict[Hashable, tuple[Gathers, Itinerary]]


class RankState:
    def __init__(
        self, context: Context, mode: Mode, register: Register, checksums: Checksums, reached: Reached
    ) -> None:
        self.context, self.register, self.world = context, register, register.world
        self.checksums, self.reached = checksums, reached
        steps = context.lowered.steps
        self._modules = list(dict.fromkeys(module for step in steps for module in step.modules))
        self.digest = digest([(step.origin.name, context.placer.mesh(step)) for step in steps])
        self._kind = "step" if mode.step else "run" if mode.tapped else "a plain call"
        if (mode.loss or mode.step) and mode.output:
            self._kind += " with its output"
        self._leaves = Leaves(self.world.device)
        self._reducers: Variants[Reducer] = Variants(16)
        self._buffers: weakref.WeakKeyDictionary[SplitStages, BufferUpdates] = weakref.WeakKeyDictionary()
        self._gathers: weakref.WeakKeyDictionary[SplitStages, Gathers] = weakref.WeakKeyDictionary()
        self._itineraries: weakref.WeakKeyDictionary[Region, _Itineraries] = weakref.WeakKeyDictionary()
        # Every rank adds and looks up the same keys in the same order, and so all remember the same.
        self._findings: Variants[Findings] = Variants(1024)

    def kind_of(self, call: Call) -> str:
        kind = self._kind if call.conditions.grad else f"{self._kind} under no_grad"
        return f"{kind} under autocast to {call.conditions.autocast}" if call.conditions.autocast else kind

    def layout_of(self, region: Region) -> int:
        """Equal on ranks that will send and expect the same."""
        if isinstance(region.body, SplitStages):
            return region.digest
        return digest((region.digest, [(step.is_standard(), len(self.reached.of(step))) for step in region.body.steps]))

    def intent(self, kind: str, inputs: str, region: Region) -> Intent:
        stored = leaves([each.read() for each in self.context.lowered.stored], torch.Tensor)
        trained = digest([tensor.requires_grad for tensor in [*stored, *held_tensors(self._modules)]])
        training = digest([inner.training for module in self._modules for inner in module.modules()])
        numbers = [(step.title, each.decision.numbers) for step, each in region.layout.split if each and each.splits]
        return Intent(self.digest, kind, inputs, training, trained, self.layout_of(region), numbers)

    def leaves(self) -> Leaves:
        if not self._leaves.hold():
            self._leaves, self._reducers = Leaves(self.world.device), Variants(16)
        return self._leaves

    def reducer(self, regions: Sequence[Region], leaves: Leaves, *, streamed: bool) -> Reducer:
        bodies = [region.body for region in regions]
        serials = [body.serial for body in bodies if isinstance(body, SplitStages)]
        key = (streamed, *serials) if serials and len(serials) == len(bodies) else None
        if key and (found := self._reducers.find(key, lambda _: True)):
            return found
        reducer = Reducer(regions, streamed, self.context.lowered, self.register, leaves)
        return self._reducers.add(key, reducer) if key else reducer

    def buffer_updates(self, body: SplitStages) -> BufferUpdates:
        found = self._buffers.get(body)
        if found is None or found.serial != body.serial:
            self.register.refresh()  # Some tensor may have been replaced.
            found = self._buffers[body] = BufferUpdates(body, self.register)
        return found

    def gathers(self, body: SplitStages) -> Gathers:
        found = self._gathers.get(body)
        if found is None or found.serial != body.serial:
            found = self._gathers[body] = Gathers(body, self.register)
        return found

    def itinerary(self, region: Region, gathers: Gathers, *, streamed: bool, backward: bool) -> Itinerary:
        known, key = self._itineraries.setdefault(region, {}), (streamed, backward)
        if key not in known or known[key][0] is not gathers:
            program = region.wiring.program(streamed)
            known[key] = gathers, gathers.itinerary(program.backward if backward else program.forward)
        return known[key][1]

    def findings(self, key: Hashable) -> Findings | None:
        return None if key is None else self._findings.find(key, lambda _: True)

    def remember(self, key: Hashable, findings: Findings) -> None:
        if key is not None:
            self._findings.add(key, findings)
