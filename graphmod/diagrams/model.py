"""What was read from a subject, as plain data: it holds no tensor and no module.

Blocks, boxes and values refer to each other by their positions in the `Diagram`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Placement:
    """Where something runs, in the words of `NodePlan`."""

    kind: str
    devices: tuple[str, ...] = ()
    rows: tuple[int, ...] = ()
    reason: str | None = None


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
    norm: float | None = None  # Of its gradient, after a run's backward.


@dataclass(frozen=True)
class Piece:
    """One worker's part of a gradient."""

    device: str
    shape: tuple[int, ...]
    norm: float


@dataclass(frozen=True)
class Measurement:
    """What a run showed of a value."""

    requires_grad: bool
    devices: tuple[str, ...] = ()
    norm: float | None = None  # Of its gradient, if one arrived.
    pieces: tuple[Piece, ...] = ()


@dataclass
class Value:
    """One tensor or other leaf of a table, or all of a result whose nesting is unknown."""

    block: int
    form: str | None = None  # Such as `float32[batch, 20]`.
    inert: str | None = None  # Why no value of its type has a gradient.
    sources: tuple[int, ...] = ()  # The earlier values that its gradient goes on to.
    weighted: bool = False  # Its gradient also goes to weights that are not frozen.
    measurement: Measurement | None = None


@dataclass(frozen=True)
class Port:
    """A value at its place among a node's arguments or results, such as `1`, `0.mask`, or nothing if it is alone."""

    place: str
    value: int


@dataclass
class Part:
    """What blocks and boxes have in common."""

    path: str  # Dotted, as in errors, plans and runs.
    name: str  # Within its box.
    layer: str = ""
    box: int | None = None
    site: str | None = None
    description: str | None = None
    attributes: tuple[tuple[str, str], ...] = ()
    pin: str | None = None
    recompute: bool = False
    spread_over: str | None = None  # The devices of a data-parallel table.
    weights: tuple[Weight, ...] = ()
    results: tuple[Port, ...] = ()


@dataclass
class Box(Part):
    """A nested graph or container that is opened."""


@dataclass
class Block(Part):
    """An input, an output, or a call that is not opened."""

    role: str = "call"
    operands: tuple[Port, ...] = ()
    placements: tuple[Placement, ...] = ()  # Several where the layers in a closed container differ.


@dataclass
class Diagram:
    """Blocks and values are in the order of the forward pass, and a box comes before those in it."""

    title: str | None = None
    blocks: list[Block] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    weights: tuple[Weight, ...] | None = None  # Each once. A plan does not know them.
    workers: tuple[str, ...] = ()  # A plan's devices.
    owned_bytes: tuple[tuple[str, int], ...] = ()
    differentiated: bool = False  # It is of a run, after backward.

    def boxes_around(self, part: Part) -> list[int]:
        """From the outermost inwards."""
        around = []
        while part.box is not None:
            around.append(part.box)
            part = self.boxes[part.box]
        return around[::-1]

    def common_box(self, parts: Iterable[Part]) -> int | None:
        """The innermost box that holds them all."""
        levels = zip(*map(self.boxes_around, parts), strict=False)
        return next((level[0] for level in reversed(list(levels)) if len(set(level)) == 1), None)

    def users_of_weights(self) -> dict[int, list[int]]:
        """The blocks that use each weight, by its key."""
        users: dict[int, list[int]] = {}
        for index, block in enumerate(self.blocks):
            for weight in block.weights:
                users.setdefault(weight.key, []).append(index)
        return users
