"""Programs, as data: which nodes form a stage, and the one order of all passes and transfers.

The runtime, the simulator, `model.code` and the deadlock check all read what is made here. With three stages and four
micro-batches, one-forward-one-backward is:

    worker 0   F0 F1 F2       B0 F3 B1    B2    B3
    worker 1      F0 F1    B0 F2 B1 F3 B2    B3
    worker 2         F0 B0 F1 B1 F2 B2 F3 B3

The other schedules are in `chunks.py`. Each works for any stages, and gains most where they are seated to suit it.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from graphmod.planner.chunks import BACKWARD, FORWARD, Chunk, order_turns

SCHEDULES = ("1f1b", "interleaved", "zero-bubble")


class Mesh(NamedTuple):
    """The workers that share a node. Nodes of one `span` are a checkpointed region: they run again in backward."""

    workers: tuple[int, ...]
    span: int | None = None


@dataclass
class Stage:
    """Nodes of one mesh that run without waiting for anything in between."""

    mesh: Mesh
    nodes: list[int]
    needs: set[int]  # Earlier stages.
    depth: int = 0  # How often a micro-batch changes workers from here to the end, on the longest way.


class Pass(NamedTuple):
    """Forward or backward of one stage on one micro-batch. Its workers make the collectives inside it together.

    Backward may come in two halves. The second makes gradients of weights alone, and communicates nothing.
    """

    backward: bool
    stage: int
    microbatch: int
    half: Literal["input", "weights"] | None = None


@dataclass(eq=False, slots=True)
class Message:
    """A value, or some rows of it, on its way from one forward pass to another. Its gradient goes the opposite way."""

    name: str
    sender: int
    receiver: int
    source: Pass | None  # None for a value from before the program.
    target: Pass


class Transfer(NamedTuple):
    """Sends and receives that each worker posts as one batch, so that those which cross cannot wait for each other."""

    values: tuple[Message, ...]
    gradients: tuple[Message, ...]


class Collective(NamedTuple):
    """A collective between passes, such as the all-reduce of a bucket of gradients."""

    name: str
    workers: tuple[int, ...]


Instruction = Pass | Transfer | Collective


class Program(NamedTuple):
    """The instructions of all workers, in one order. Each worker takes its own from it, which rules out a deadlock.

    In a streamed program `forward` has every pass, and `backward` only what returns the gradients of values from
    before it.
    """

    stages: Sequence[Stage]
    forward: list[Instruction]
    backward: list[Instruction]


def even_sizes(rows: int, parts: int) -> list[int]:
    size, extra = divmod(rows, parts)
    return [size + (part < extra) for part in range(parts)]


def form_stages(meshes: Sequence[Mesh], needs: Sequence[Collection[int]], *, eager: bool) -> list[Stage]:
    """Group nodes, given in program order with the earlier nodes that each needs.

    A node joins its mesh's latest stage unless that would make the stage wait for something new. With `eager`, a stage
    also ends at a node that other workers need, so that branches overlap in both passes.
    """
    wanted = {need for node, each in enumerate(needs) for need in each if meshes[need].workers != meshes[node].workers}
    stages: list[Stage] = []
    home: list[int] = []
    waited: list[int] = []  # For each stage, a bit for itself and for each that it comes after.
    latest: dict[Mesh, int] = {}
    for node, mesh in enumerate(meshes):
        sources, index = {home[need] for need in needs[node]}, latest.get(mesh)
        if index is None or any(not waited[index] >> source & 1 for source in sources):
            index = latest[mesh] = len(stages)
            stages.append(Stage(mesh, [], set()))
            waited.append(1 << index)
            for source in sources:
                waited[index] |= waited[source]
        stages[index].nodes.append(node)
        stages[index].needs |= sources - {index}
        home.append(index)
        if eager and node in wanted and mesh.span is None:
            del latest[mesh]
    for stage in reversed(stages):
        for needed in (stages[index] for index in stage.needs):
            needed.depth = max(needed.depth, stage.depth + (needed.mesh.workers != stage.mesh.workers))
    return stages


def _all_forward_first(stages: Sequence[Stage], microbatches: int) -> list[tuple[int, int]]:
    pairs = itertools.product(range(len(stages)), range(microbatches))
    return sorted(pairs, key=lambda pair: (pair[1] - stages[pair[0]].depth, pair[0]))


def _one_forward_one_backward(stages: Sequence[Stage], microbatches: int) -> list[list[Pass]]:
    """Groups of passes, in order. A stage holds at most `depth + 1` micro-batches at a time."""
    ticks: defaultdict[int, list[Pass]] = defaultdict(list)
    for batch in range(microbatches):
        for index, stage in enumerate(stages):
            ticks[2 * batch - stage.depth].append(Pass(False, index, batch))
            ticks[2 * batch + stage.depth + 1].append(Pass(True, index, batch))

    def turn(each: Pass) -> tuple[bool, int]:
        return each.backward, -each.stage if each.backward else each.stage

    return [sorted(ticks[tick], key=turn) for tick in sorted(ticks)]


def form_chunks(stages: Sequence[Stage]) -> list[list[int]]:
    """The stages that the same workers run between two transfers, each list after those that it needs."""
    members: defaultdict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
    for index, stage in enumerate(stages):
        members[-stage.depth, stage.mesh.workers].append(index)
    return [members[key] for key in sorted(members)]


def _chunk_by_chunk(stages: Sequence[Stage], microbatches: int, *, split: bool) -> list[list[Pass]]:
    """A stage that runs again in backward is not split: it would keep what it was meant to drop."""
    members = form_chunks(stages)
    homes = {index: chunk for chunk, own in enumerate(members) for index in own}
    needs = [{homes[need] for index in own for need in stages[index].needs} for own in members]
    chunks = [Chunk(stages[own[0]].mesh.workers, frozenset(needs[at] - {at})) for at, own in enumerate(members)]
    halved = [split and stage.mesh.span is None for stage in stages]

    def passes(kind: int, chunk: int, batch: int) -> list[Pass]:
        if kind == FORWARD:
            return [Pass(False, index, batch) for index in members[chunk]]
        if kind == BACKWARD:
            return [Pass(True, index, batch, "input" if halved[index] else None) for index in reversed(members[chunk])]
        return [Pass(True, index, batch, "weights") for index in reversed(members[chunk]) if halved[index]]

    groups = order_turns(tuple(chunks), microbatches, split=any(halved))
    return [[each for turn in group for each in passes(*turn)] for group in groups]


def _rounds(stages: Sequence[Stage], groups: Iterable[list[Pass]]) -> list[list[Pass]]:
    """The same passes in rounds, with one at most for each worker."""
    rounds: list[list[Pass]] = []
    for group in groups:
        free: dict[int, int] = {}  # For each worker, the first round in which it has no pass yet.
        first = len(rounds)
        for each in group:
            workers = stages[each.stage].mesh.workers
            place = max(free.get(worker, first) for worker in workers)
            free.update(dict.fromkeys(workers, place + 1))
            if place == len(rounds):
                rounds.append([])
            rounds[place].append(each)
    return rounds


def schedule(
    stages: Sequence[Stage], microbatches: int, messages: Iterable[Message], *, streamed: bool, name: str = "1f1b"
) -> Program:
    """Order all passes, with each transfer right after the passes that make its values.

    A `streamed` program follows the schedule `name`. Otherwise all of forward comes first, and backward mirrors it.
    """
    made: defaultdict[Pass | None, list[Message]] = defaultdict(list)
    for message in messages:
        if message.sender != message.receiver:
            made[message.source].append(message)
            if message.source is not None:
                for half in (None, "input"):
                    made[Pass(True, message.target.stage, message.target.microbatch, half)].append(message)

    def with_transfers(rounds: Iterable[list[Pass]]) -> list[Instruction]:
        instructions: list[Instruction] = []
        for passes in rounds:
            instructions += passes
            values = [message for each in passes if not each.backward for message in made.get(each, ())]
            gradients = [message for each in passes if each.backward for message in made.get(each, ())]
            if values or gradients:
                instructions.append(Transfer(tuple(values), tuple(gradients)))
        return instructions

    backward: list[Instruction] = []
    if streamed and (name == "1f1b" or microbatches == 1):
        forward = with_transfers(_rounds(stages, _one_forward_one_backward(stages, microbatches)))
    elif streamed:
        groups = _chunk_by_chunk(stages, microbatches, split=name == "zero-bubble")
        forward = with_transfers(_rounds(stages, groups))
    else:
        order = _all_forward_first(stages, microbatches)
        forward = with_transfers([Pass(False, *pair)] for pair in order)
        backward = with_transfers([Pass(True, *pair)] for pair in reversed(order))
    if entering := tuple(made.get(None, ())):
        forward.insert(0, Transfer(entering, ()))
        backward.append(Transfer((), entering))
    return Program(stages, forward, backward)


def by_worker(
    stages: Sequence[Stage], instructions: Iterable[Instruction], only: int | None = None
) -> defaultdict[int, list[Instruction]]:
    """Each worker's own instructions, or those of `only` one. Its transfers have just the messages that it handles."""
    own: defaultdict[int, list[Instruction]] = defaultdict(list)
    for instruction in instructions:
        if isinstance(instruction, Transfer):
            parts: defaultdict[int, tuple[list[Message], list[Message]]] = defaultdict(lambda: ([], []))
            for kind, messages in enumerate(instruction):
                for message in messages:
                    for worker in (message.sender, message.receiver):
                        if only in (None, worker):
                            parts[worker][kind].append(message)
            for worker, (values, gradients) in parts.items():
                own[worker].append(Transfer(tuple(values), tuple(gradients)))
            continue
        workers = stages[instruction.stage].mesh.workers if isinstance(instruction, Pass) else instruction.workers
        for worker in workers if only is None else {only}.intersection(workers):
            own[worker].append(instruction)
    return own
