"""What was read from a subject, as plain data: it holds no tensor and no module.

Parts form a tree, and refer to values by their positions in the `Diagram`. Folding changes only parts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

from graphmod.tracing.shapes import Spec


@dataclass(frozen=True)
class Placement:
    """Where something runs, in the words of `NodePlan`. Workers are places in the diagram's `devices`."""

    kind: str
    workers: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    reason: str | None = None
    sharding: str | None = None
    recomputed: bool = False
    layout: str | None = None
    slices: tuple[tuple[str, int], ...] = ()  # The weights that a group divides, each with that dimension.


@dataclass(frozen=True)
class Move:
    """Bytes that change workers. The gradients of those of the forward pass go back the same way."""

    kind: str
    nbytes: int
    one_way: int = 0  # Those of the bytes for which no gradient comes back.
    backward: bool = False  # It belongs to the backward pass alone.


@dataclass(frozen=True)
class Fused:
    """Nodes that run as one operation."""

    kind: str  # Such as "one wider layer".
    paths: tuple[str, ...]
    certain: bool  # Otherwise that depends on sizes which are not known.


@dataclass(frozen=True)
class Reading:
    """The 2-norm of a tensor, and `"NaN"` or `"infinity"` if it holds one."""

    norm: float
    flaw: str | None = None


@dataclass(frozen=True)
class Weight:
    """A parameter, as one node sees it."""

    key: int  # The same wherever the parameter is shared.
    name: str
    shape: tuple[int, ...] | None  # None until a lazy module has seen an input.
    size: int
    nbytes: int
    frozen: bool
    device: str
    flaw: str | None = None  # Looked for in a run only.
    grad: Reading | None = None  # After a run's backward.
    paths: tuple[str, ...] = ()  # Its names among the subject's `named_parameters`.


@dataclass(frozen=True)
class Piece:
    """One worker's part of a gradient."""

    worker: int
    shape: tuple[int, ...]
    grad: Reading | None


@dataclass(frozen=True)
class Measurement:
    """What a run showed of a value."""

    requires_grad: bool | None
    devices: tuple[str, ...] = ()
    value: Reading | None = None  # If it is floating or complex.
    grad: Reading | None = None  # If one arrived.
    pieces: tuple[Piece, ...] = ()


@dataclass
class Value:
    """One tensor or other leaf of a table, or all of a result whose nesting is unknown."""

    form: str | None = None  # Such as `float32[batch, 20]`.
    inert: str | None = None  # Why no value of its type has a gradient.
    sources: tuple[int, ...] = ()  # The earlier values that its gradient goes on to.
    weighted: bool = False  # Its gradient also goes to weights that are not frozen.
    measurement: Measurement | None = None
    spec: Spec | None = None  # If it is a tensor.
    nbytes: int = 0  # If every size is known.
    passed: int | None = None  # The value that it is, if its node only handed that on.
    reached: bool = False  # By a gradient.
    layout: str | None = None  # Its placement within a group, such as `Shard(2)`.


@dataclass(frozen=True)
class Port:
    """A value at its place among a node's arguments or results, such as `1`, `0.mask`, or nothing if it is alone."""

    place: str
    value: int
    blocked: str | None = None  # Why no gradient goes back through it.
    moves: tuple[Move, ...] = ()
    copies: tuple[int, ...] = ()  # Around a repeated block: the value of each read that it stands for.
    carried: bool = False  # It goes from one copy of a repeated block to the next.
    measured: bool = False  # Only its size, dtype or device is read.

    @property
    def reads(self) -> tuple[int, ...]:
        return self.copies or (self.value,)


@dataclass(frozen=True)
class Alarm:
    """Something that went wrong at a node, in the `"forward"` or `"backward"` pass."""

    view: str
    text: str
    rank: int = 0  # The lowest is the likeliest cause.


@dataclass(frozen=True)
class Repeat:
    count: int
    chained: bool  # Each copy reads the one before.
    weights: tuple[Weight, ...]  # Of all copies, each once.
    tied: bool  # They all have the same weights.


@dataclass(eq=False)
class Part:
    """What blocks and boxes have in common."""

    path: str  # Dotted, as in errors, plans and runs. A box that only the diagram has lacks one.
    name: str  # Within its box.
    layer: str = ""
    module: str = ""  # The class of an imported module that was opened.
    site: str | None = None
    description: str | None = None
    attributes: tuple[tuple[str, str], ...] = ()
    pin: str | None = None
    recompute: bool = False
    spread_over: str | None = None  # The devices of a data-parallel table.
    weights: tuple[Weight, ...] = ()
    operands: tuple[Port, ...] = ()
    results: tuple[Port, ...] = ()
    alarms: tuple[Alarm, ...] = ()
    repeat: Repeat | None = None
    copies: tuple[Self, ...] = ()  # Those that it stands for, in a repeated block.

    @property
    def originals(self) -> tuple[Self, ...]:
        return self.copies or (self,)


@dataclass(eq=False)
class Box(Part):
    """A nested graph, a container, or parts that the diagram groups."""

    parts: list[Part] = field(default_factory=list)
    closed: bool = False  # It is to be shown as one block.
    region: Placement | None = None  # Of the split steps in it.
    loose: bool = False  # It only shortens a list.
    omitted: int = 0  # Nodes of its own that are left out.


@dataclass(eq=False)
class Block(Part):
    """An input, an output, or a call that is not opened."""

    role: str = "call"
    contents: str = ""  # What is in it, if it is a closed box.
    made: tuple[int, ...] = ()  # Its results, and any values on the way to them.
    imported: bool = False  # It was found in a `forward`, and not declared.
    operations: tuple[str, ...] = ()  # Those that such a node joins into one.
    step: str | None = None  # The name that plans know its work by.
    placements: tuple[Placement, ...] = ()  # Several where the layers in a closed container differ.
    moves: tuple[Move, ...] = ()  # Of its weights and their gradients, or within it.
    fused: Fused | None = None
    hidden: tuple["Block", ...] = ()  # Those in a closed box and in its copies.

    @property
    def nodes(self) -> tuple["Block", ...]:
        """All that it stands for, as they were read."""
        return self.hidden or self.originals


def walk(parts: Iterable[Part]) -> Iterator[Part]:
    """In the order of the forward pass, with a box before what is in it."""
    for part in parts:
        yield part
        if isinstance(part, Box):
            yield from walk(part.parts)


def blocks_in(parts: Iterable[Part]) -> list[Block]:
    return [part for part in walk(parts) if isinstance(part, Block)]


def makers_in(parts: Iterable[Part]) -> dict[int, Block]:
    return {value: block for block in blocks_in(parts) for value in block.made}


def distinct_weights(parts: Iterable[Part]) -> tuple[Weight, ...]:
    """Of all their blocks and those blocks' copies, each once."""
    found = [weight for block in blocks_in(parts) for each in block.originals for weight in each.weights]
    return tuple({weight.key: weight for weight in found}.values())


def joined_weights(parts: Iterable[Part]) -> tuple[Weight, ...]:
    """Those of a box around the parts, each once, and named after the first part that has it."""
    found: dict[int, Weight] = {}
    for part in parts:
        for weight in part.weights:
            found.setdefault(
                weight.key, replace(weight, name=f"{part.name}.{weight.name}" if part.name else weight.name)
            )
    return tuple(found.values())


def workers_on(roster: list[str], devices: Iterable[str]) -> tuple[int, ...]:
    """Places in a list of each worker's device. A device named again means its next worker, which may be added."""
    found: list[int] = []
    for device in devices:
        free = [worker for worker, each in enumerate(roster) if each == device and worker not in found]
        if not free:
            roster.append(device)
        found.append(free[0] if free else len(roster) - 1)
    return tuple(found)


def summed(moves: Iterable[Move]) -> tuple[Move, ...]:
    """One move of each kind and pass."""
    totals: dict[tuple[str, bool], Move] = {}
    for move in moves:
        before = totals.get(key := (move.kind, move.backward), Move(move.kind, 0))
        totals[key] = replace(move, nbytes=before.nbytes + move.nbytes, one_way=before.one_way + move.one_way)
    return tuple(totals.values())


@dataclass
class Diagram:
    """Values are in the order of the forward pass."""

    title: str | None = None
    parts: list[Part] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    weights: tuple[Weight, ...] | None = None  # Each once. A plan does not know them.
    devices: list[str] = field(default_factory=list)  # Of each worker.
    ranks: bool = False  # Each worker is a process.
    microbatches: int = 1
    mesh: dict[str, int] = field(default_factory=dict)
    degree: int = 1  # Workers in a group.
    parallelism: str | None = None  # How a group divides its work.
    owned_bytes: tuple[tuple[str, int], ...] = ()
    differentiated: bool = False  # It is of a run, after backward.
    modules: dict[str, str] = field(default_factory=dict)  # The classes of an imported model's modules, by path.
    depth: int | None = None  # How many levels of boxes the user wants open.

    def layout(self, value: int) -> str | None:
        """A node that is no step hands a value on as it is."""
        while not (own := self.values[value]).layout and own.passed is not None:
            value = own.passed
        return own.layout

    def origin(self, value: int) -> int:
        """The value as it was computed, before any node handed it on."""
        while (passed := self.values[value].passed) is not None:
            value = passed
        return value
