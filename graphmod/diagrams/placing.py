"""Adding to a diagram where its steps run, and what goes from one worker to another."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator

from graphmod.diagrams.measuring import RunReader
from graphmod.diagrams.model import (
    Block,
    Box,
    Diagram,
    Move,
    Part,
    Placement,
    Value,
    blocks_in,
    makers_in,
    summed,
    workers_on,
)  # fmt: skip
from graphmod.diagrams.plans import example_of
from graphmod.planner.consistency import WITHIN_GROUPS, WITHIN_NODES
from graphmod.planner.plan import NodePlan, Plan, Transfer

_COLLECTIVES = {"unshard": "all-gather weights", "reduce-shard": "reduce-scatter grads", "exchange": "all-to-all"}


def apply_plan(diagram: Diagram, plan: Plan) -> None:
    diagram.devices, diagram.ranks = list(plan.devices), plan.ranks
    diagram.microbatches, diagram.owned_bytes = plan.microbatches, plan.owned_bytes
    place(diagram, [(node.name, _placement(diagram, node, plan.scheduled)) for node in plan.nodes])
    _add_groups(diagram, plan)
    _attach(diagram, plan.transfers)


def apply_run(diagram: Diagram, run: RunReader) -> None:
    diagram.devices, diagram.ranks, diagram.microbatches = run.devices, run.ranks, run.microbatches
    place(diagram, run.placements())
    _derive_moves(diagram)
    if run.plan:
        _add_groups(diagram, run.plan)
    if run.plan and run.ranks and run.plan.transfers:  # Only the plan says how ranks hold the weights.
        _attach(diagram, _within_nodes(diagram, run.plan))
    else:
        _derive_copies(diagram)
    _attach(diagram, run.collectives())


def _add_groups(diagram: Diagram, plan: Plan) -> None:
    diagram.mesh, diagram.degree, diagram.parallelism = plan.mesh, plan.degree, plan.parallelism
    dims = {each.name: each.dim for each in plan.slices}
    for block in blocks_in(diagram.parts) if dims else ():
        slices = [(weight.name, dims[path]) for weight in block.weights for path in weight.paths if path in dims]
        block.placements = tuple(dataclasses.replace(each, slices=tuple(slices)) for each in block.placements)


def _within_nodes(diagram: Diagram, plan: Plan) -> Iterator[Transfer]:
    """For a run. The weights are those of the example, and what a layer exchanges grows with its result."""
    example = {name: math.prod(spec.shape) * spec.dtype.itemsize for name, spec in example_of(plan).items()}
    blocks = {block.step: block for block in blocks_in(diagram.parts)}
    for each in (each for each in plan.transfers if each.kind in WITHIN_NODES):
        scale = diagram.microbatches / plan.microbatches if each.kind in ("unshard", "reduce-shard") else 1
        if each.kind == "exchange" and example.get(each.value) and (block := blocks.get(each.value)):
            scale = sum(diagram.values[port.value].nbytes for port in block.results) / example[each.value]
        yield dataclasses.replace(each, bytes=round(each.bytes * scale), backward=round(each.backward * scale))


def _collectives(transfer: Transfer, ranks: bool) -> list[Move]:
    """By their usual names, and each pass by itself."""
    name = "all-reduce grads" if ranks and transfer.kind == "reduce" else _COLLECTIVES.get(transfer.kind, transfer.kind)
    if transfer.kind == "exchange":
        return [Move(name, transfer.bytes)]
    forward = transfer.bytes - transfer.backward
    moves = Move(name, forward, one_way=forward), Move(name, transfer.backward, backward=True)
    return [move for move in moves if move.nbytes]


def _placement(diagram: Diagram, node: NodePlan, scheduled: bool) -> Placement:
    kind, workers = node.placement, node.workers
    if scheduled and kind != "undecided" and (kind == "whole" or len(workers) == 1):
        kind, workers = "whole", workers[:1]
    elif not scheduled and tuple(diagram.devices[worker] for worker in workers[: len(node.devices)]) != node.devices:
        workers = workers_on(diagram.devices, node.devices)
    elif node.devices or not scheduled:  # It may have too few rows for all of its mesh.
        workers = workers[: len(node.devices)]
    rows = node.rows if len(node.rows) == len(workers) else ()
    return Placement(kind, workers, rows, node.reason, node.sharding, node.span is not None, node.layout)


def _names(parts: list[Part], around: tuple[str, ...] = ()) -> Iterator[tuple[Block, tuple[str, ...]]]:
    """Each block with the names that its step may have: its own, or that of a box which runs as one step."""
    for part in parts:
        if isinstance(part, Box):
            own_steps = any(isinstance(inner, Block) and inner.step == part.path for inner in part.parts)
            yield from _names(part.parts, around if own_steps else (part.path, *around))
        elif isinstance(part, Block):
            yield part, (part.step or part.path, *around)


def place(diagram: Diagram, placements: Iterable[tuple[str, Placement]]) -> None:
    """`placements` are by the names of steps, in order. The steps that a container makes itself share its name."""
    found: dict[str, list[Placement]] = {}
    for name, placement in placements:
        found.setdefault(name, []).append(placement)
    for block, names in _names(diagram.parts):
        step = next((name for name in names[: None if block.step else 1] if name in found), None)
        if step is None or block.role != "call":
            continue
        placement = found[step].pop(0) if len(found[step]) > 1 else found[step][0]
        if step != names[0]:  # That is the layout of the box's result.
            placement = dataclasses.replace(placement, layout=None)
        block.placements = (placement,)
        for value in block.made if placement.layout and "," not in placement.layout else ():
            diagram.values[value].layout = placement.layout


def _attach(diagram: Diagram, transfers: Iterable[Transfer]) -> None:
    names, makers = dict(_names(diagram.parts)), makers_in(diagram.parts)
    named: dict[str, list[Block]] = {}
    for block, aliases in names.items():
        for name in aliases if block.role == "call" else ():
            named.setdefault(name, []).append(block)
    outputs = [block for block in names if block.role == "output"]

    def comes_from(value: int | None, name: str) -> bool:
        while value is not None and name not in names[makers[value]]:
            value = diagram.values[value].passed
        return value is not None

    for transfer in transfers:
        if transfer.kind in (*WITHIN_NODES, *WITHIN_GROUPS):
            if blocks := named.get(transfer.reader):
                block = next((each for each in blocks if each.weights), blocks[0])
                block.moves = summed([*block.moves, *_collectives(transfer, diagram.ranks)])
            continue
        # A reader that is not drawn is an imported graph's check, which others there stand for, the loss or the caller.
        seated = (
            b for b in names if transfer.reader and any(each.workers == transfer.targets for each in b.placements)
        )
        readers = itertools.chain(named.get(transfer.reader, ()), outputs if transfer.sources else (), seated, outputs)
        slots = ((b, s) for b in readers for s, port in enumerate(b.operands) if comes_from(port.value, transfer.value))
        if found := next(slots, None):
            _add(*found, Move(transfer.kind, transfer.bytes))


def hoist_gathers(diagram: Diagram) -> None:
    """Show a gather where its value leaves the region, and not after the nodes that only hand it on."""
    makers, blocks = makers_in(diagram.parts), blocks_in(diagram.parts)
    reads = Counter(port.value for block in blocks for port in block.operands)
    for block in reversed(blocks):
        for slot, port in enumerate(block.operands):
            maker, passed = makers[port.value], diagram.values[port.value].passed
            earlier = next((place for place, each in enumerate(maker.operands) if each.value == passed), None)
            gathers = port.moves and all(move.kind == "gather" for move in port.moves)
            if gathers and earlier is not None and reads[port.value] == 1 and not maker.placements:
                block.operands = (
                    *block.operands[:slot],
                    dataclasses.replace(port, moves=()),
                    *block.operands[slot + 1 :],
                )
                for move in port.moves:
                    _add(maker, earlier, move)


def _add(block: Block, slot: int, move: Move) -> None:
    ports = list(block.operands)
    ports[slot] = dataclasses.replace(ports[slot], moves=summed([*ports[slot].moves, move]))
    block.operands = tuple(ports)


def _derive_moves(diagram: Diagram) -> None:
    """What a run moved follows from where its steps ran, and from the sizes that it measured."""
    makers, sent = makers_in(diagram.parts), set[tuple[int, tuple[int, ...]]]()
    for block in blocks_in(diagram.parts):
        own = block.placements[0].workers if block.placements else ()
        for slot, port in enumerate(block.operands):
            value, origin = diagram.values[port.value], diagram.origin(port.value)
            sources = makers[origin].placements[0].workers if makers[origin].placements else ()
            targets = (0,) if block.role == "output" and len(sources) > 1 else own
            if targets and value.nbytes and sources != targets and (origin, targets) not in sent:
                sent.add((origin, targets))
                if kind := _kind(diagram, value, sources, targets):
                    _add(block, slot, Move(kind, value.nbytes))


def _derive_copies(diagram: Diagram) -> None:
    """What keeps the copies of a split node's weights equal."""
    copied: set[int] = set()
    for block in blocks_in(diagram.parts):
        weights = [weight for weight in block.weights if weight.key not in copied]
        own = block.placements[0] if block.placements else None
        if weights and own and len(own.workers) > 1 and not own.sharding and not own.slices:
            copied.update(weight.key for weight in weights)
            whole = sum(each.nbytes for each in weights) * (len(own.workers) - 1)
            trained = sum(each.nbytes for each in weights if not each.frozen) * (len(own.workers) - 1)
            moves = [Move("broadcast", whole, one_way=whole), Move("reduce", trained, backward=True)]
            if diagram.ranks:
                moves = [Move("all-reduce grads", 2 * trained, backward=True)]
            block.moves = tuple(move for move in moves if move.nbytes)


def _kind(diagram: Diagram, value: Value, sources: tuple[int, ...], targets: tuple[int, ...]) -> str | None:
    """With no `sources` the value is the caller's. Every rank has that, and one worker may."""
    if not sources:
        there = value.measurement.devices if value.measurement else ()
        if diagram.ranks or (len(targets) == 1 and there in [(), (diagram.devices[targets[0]],)]):
            return None
    return "scatter" if len(targets) > max(1, len(sources)) else "gather" if len(sources) > len(targets) else "send"
