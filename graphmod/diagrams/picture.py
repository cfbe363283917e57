"""One view of a `Diagram`: all its words and connections, and nothing of how they look."""

import enum
from dataclasses import dataclass, field


class Tone(enum.Enum):
    """What a line of text is for."""

    PLAIN = enum.auto()
    DETAIL = enum.auto()
    REMARK = enum.auto()
    MARK = enum.auto()
    GRADIENT = enum.auto()


@dataclass(frozen=True)
class Line:
    text: str
    tone: Tone = Tone.PLAIN


@dataclass(frozen=True)
class Chip:
    """Some words in a worker's colour. Where a device is named more than once, `turn` tells its workers apart."""

    device: str
    turn: int
    text: str


@dataclass
class Card:
    """A node of the picture, or the heading of a box. Its role is that of a block, or `"sum"` or `"box"`."""

    role: str
    title: str
    lines: list[Line] = field(default_factory=list)
    chips: list[list[Chip]] = field(default_factory=list)  # In rows.
    box: int | None = None
    tooltip: str = ""
    attributes: tuple[tuple[str, str], ...] = ()
    weighted: bool = False
    idle: bool = False  # No gradient passes through it.
    spread: bool = False  # It is a data-parallel table.


@dataclass
class Arrow:
    """From one card to another, the way that the data flows."""

    source: int
    target: int
    lines: list[Line] = field(default_factory=list)
    idle: bool = False


@dataclass
class Picture:
    view: str  # "forward" or "backward".
    cards: list[Card]
    boxes: list[Card]
    arrows: list[Arrow]
