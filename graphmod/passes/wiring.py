"""Inserting the communication between the stages of a region, and scheduling it."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.groups import Groups
from graphmod.passes.layout import Layout
from graphmod.passes.split_stage import Wanted
from graphmod.passes.stages import SplitStages
from graphmod.passes.whole_stages import WholeStages
from graphmod.planner.schedule import Instruction, Message, Program, Stage, by_worker, schedule
from graphmod.sharding.redistribute import ANYWHERE, Ends, Forwarding, Redistribution, Route
from graphmod.tables import leaves, map_type
from graphmod.tracing.specs import Count, Partition, TensorSpec

Home = Callable[[Ref], int]  # The worker that has a value which is not split.


@dataclass
class Inlet:
    """How a stage gets a value: by a route, or with none, as it is in this process."""

    ref: Ref | None  # None for a sign that another stage has run.
    route: Route | None
    outside: bool  # It is from before the region.
    onward: list[Route] = field(default_factory=list)  # To later stages of the same workers.


@dataclass
class Ports:
    """What a stage receives and sends. Its first `inlets` are its operands."""

    partition: Partition | None
    inlets: list[Inlet] = field(default_factory=list)
    outlets: defaultdict[Ref | None, list[Route]] = field(default_factory=lambda: defaultdict(list))


class Wiring:
    """The routes of one region for some sizes, and its programs. `entries` bring the values from before it."""

    def __init__(self, outlines: Sequence[Stage], ports: list[Ports], microbatches: int, context: Context) -> None:
        self.outlines, self.ports, self.microbatches, self._context = outlines, ports, microbatches, context
        self.entries: list[tuple[Ref, Route]] = []
        self.messages: list[Message] = []
        self.workers = sorted({worker for outline in outlines for worker in outline.mesh.workers})
        self._routes = 0
        self._programs: dict[bool, Program] = {}
        self._own: dict[tuple[bool, bool], defaultdict[int, list[Instruction]]] = {}

    def program(self, streamed: bool) -> Program:
        if streamed not in self._programs:
            self._programs[streamed] = schedule(
                self.outlines, self.microbatches, self.messages, streamed=streamed, name=self._context.placer.schedule
            )
        return self._programs[streamed]

    def instructions(self, worker: int, *, streamed: bool, backward: bool = False) -> list[Instruction]:
        if (key := (streamed, backward)) not in self._own:
            program = self.program(streamed)
            every = program.backward if backward else program.forward
            self._own[key] = by_worker(self.outlines, every, self._context.rank)
        return self._own[key][worker]

    def ends(self, name: str, source: int | None, target: int, home: int) -> Ends:
        self._routes += 1
        return Ends(name, self._routes, source, target, home, self._context.rank)

    def add(self, route: Route) -> Route:
        self.messages += route.messages
        return route


def wire_split(
    body: SplitStages,
    layout: Layout,
    wanted: Callable[[Wanted], Any],
    context: Context,
    home: Home,
    groups: Groups | None,
) -> Wiring:
    """`wanted` gives the specs in which a stage reads an operand."""
    ports = [Ports(layout.partitions[stage.steps[0].ref]) for stage in body.stages]
    wiring = Wiring([stage.outline for stage in body.stages], ports, layout.partition.microbatches, context)
    makers = {ref: index for index, stage in enumerate(body.stages) for ref in stage.results}
    received: dict[Hashable, tuple[int, Inlet]] = {}
    for index, (stage, port) in enumerate(zip(body.stages, ports, strict=True)):
        partition = port.partition
        assert partition
        for operand in stage.operands:
            ref, name, key = operand.ref, context.names[operand.ref], (operand.ref, partition, operand.axes)
            port.inlets.append(inlet := Inlet(ref, None, ref not in makers))
            if ref in context.stored:
                continue
            specs = wanted(operand)
            pieces = groups.piece_shapes(ref, layout.partitions[ref]) if groups and ref in makers else []
            if key in received:  # It has come to these workers already.
                source, first = received[key]
                held = map_type((TensorSpec, Count), functools.partial(dataclasses.replace, partition=partition), specs)
                inlet.route = wiring.add(
                    Redistribution(wiring.ends(name, source, index, ANYWHERE), held, specs, partition, pieces)
                )
                first.onward.append(inlet.route)
                continue
            ends = wiring.ends(name, makers.get(ref), index, home(ref))
            inlet.route = wiring.add(Redistribution(ends, layout.specs[ref], specs, partition, pieces))
            if inlet.outside:
                wiring.entries.append((ref, inlet.route))
            else:
                ports[makers[ref]].outlets[ref].append(inlet.route)
            if layout.partitions.get(ref) != partition:
                received[key] = index, inlet
    return wiring


def wire_whole(body: WholeStages, specs: dict[Ref, Any], context: Context, home: Home) -> Wiring:
    """In one process every worker can read the values from before the region, and so `specs` may be empty."""
    ports = [Ports(None) for _ in body.stages]
    wiring = Wiring([stage.outline for stage in body.stages], ports, 1, context)
    makers = {ref: index for index, stage in enumerate(body.stages) for ref in stage.results}
    received: dict[tuple[Ref, int], tuple[int, Inlet]] = {}
    for index in body.order:
        stage, port = body.stages[index], ports[index]
        for ref in stage.operands:
            name, worker = context.names[ref], stage.worker
            port.inlets.append(inlet := Inlet(ref, None, ref not in makers))
            if (ref, worker) in received:
                source, first = received[ref, worker]
                inlet.route = wiring.add(Forwarding(wiring.ends(name, source, index, worker), worker))
                first.onward.append(inlet.route)
            elif ref in makers:
                sender = body.stages[makers[ref]].worker
                inlet.route = wiring.add(Forwarding(wiring.ends(name, makers[ref], index, sender), worker))
                ports[makers[ref]].outlets[ref].append(inlet.route)
                if sender != worker:
                    received[ref, worker] = index, inlet
            elif context.rank is not None and (route := _entry(wiring, ref, specs[ref], index, context, home(ref))):
                inlet.route = wiring.add(route)
                wiring.entries.append((ref, route))
                received[ref, worker] = index, inlet
        for ref, name, holder in [each for step in stage.steps for each in context.lacking(step, stage.worker)]:
            if (ref, stage.worker) not in received:
                route = wiring.add(Forwarding(wiring.ends(name, None, index, holder), stage.worker))
                port.inlets.append(inlet := Inlet(ref, route, True))
                wiring.entries.append((ref, route))
                received[ref, stage.worker] = index, inlet
        for earlier in sorted(body.follows[index]):
            if (sender := body.stages[earlier].worker) != stage.worker:
                route = wiring.add(Forwarding(wiring.ends("its turn", earlier, index, sender), stage.worker))
                port.inlets.append(Inlet(None, route, False))
                ports[earlier].outlets[None].append(route)
    return wiring


def _entry(wiring: Wiring, ref: Ref, specs: Any, stage: int, context: Context, home: int) -> Route | None:
    """Across ranks: a gather of shards, or a send from the rank that has the value."""
    worker, name = wiring.outlines[stage].mesh.workers[0], context.names[ref]
    if home not in (ANYWHERE, worker):
        return Forwarding(wiring.ends(name, None, stage, home), worker)
    if not any(spec.partition for spec in leaves(specs, (TensorSpec, Count))):
        return None
    whole = map_type(TensorSpec, lambda spec: dataclasses.replace(spec, axis=None), specs)
    partition = Partition.over(1, (worker,), context.placer.devices)
    return Redistribution(wiring.ends(name, None, stage, ANYWHERE), specs, whole, partition)
