"""One view of a `Diagram`: all its words and connections, and nothing of how they look."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field


class Tone(enum.StrEnum):
    """What a line of text is for."""

    PLAIN = enum.auto()
    DETAIL = enum.auto()
    REMARK = enum.auto()
    MARK = enum.auto()
    GRADIENT = enum.auto()
    COUNT = enum.auto()  # Of a repeated block.
    FUSED = enum.auto()
    MOVE = enum.auto()  # Bytes that change workers.
    FLAW = enum.auto()  # A NaN or infinity.
    ALARM = enum.auto()  # Where things first went wrong.


@dataclass(frozen=True)
class Line:
    text: str
    tone: Tone = Tone.PLAIN


@dataclass(frozen=True)
class Chip:
    """Some words in a worker's colour, or in none if they are about many."""

    worker: int | None
    text: str


@dataclass
class Card:
    """A node of the picture, or the heading of a box. Its role is that of a block, or `"sum"`, `"fork"` or `"box"`."""

    role: str
    title: str
    lines: list[Line] = field(default_factory=list)
    chips: list[list[Chip]] = field(default_factory=list)  # In rows.
    box: int | None = None
    tooltip: str = ""
    attributes: tuple[tuple[str, str], ...] = ()
    workers: tuple[int, ...] = ()  # It has the colour of one, or a stripe with those of several.
    weighted: bool = False
    idle: bool = False  # No gradient passes through it.
    spread: bool = False  # It is a data-parallel table or region.
    stacked: bool = False  # It stands for several copies.
    turn: float = 0  # Its block's place in the forward pass. A sum or fork has a half more than its value's maker.
    family: str = ""  # In a compact picture, such as "norm", or "sign" for arithmetic.

    @property
    def label(self) -> str:
        return dict(self.attributes).get("label", self.title)

    @property
    def alarmed(self) -> bool:
        return any(line.tone is Tone.ALARM for line in self.lines)


@dataclass
class Arrow:
    """From a value's maker to its reader. In the backward view, the head is at the maker's end."""

    maker: int
    reader: int
    lines: list[Line] = field(default_factory=list)
    idle: bool = False
    carried: bool = False  # To the next copy of a repeated block.

    def has(self, tone: Tone) -> bool:
        return any(line.tone is tone for line in self.lines)


@dataclass
class Picture:
    """Cards are in the order of the forward pass, and a box comes before those in it."""

    view: str  # "forward" or "backward".
    cards: list[Card] = field(default_factory=list)
    boxes: list[Card] = field(default_factory=list)
    arrows: list[Arrow] = field(default_factory=list)

    def drop_repeated_labels(self) -> None:
        """Of the arrows from one card that have the same shapes, only the first keeps them."""
        seen = set()
        for arrow in self.arrows:
            key = arrow.maker, tuple(line for line in arrow.lines if line.tone is Tone.PLAIN)
            if key in seen:
                arrow.lines = [line for line in arrow.lines if line.tone is not Tone.PLAIN]
            seen.add(key)

    def boxes_around(self, card: Card) -> list[int]:
        """From the outermost inwards."""
        around = []
        while card.box is not None:
            around.append(card.box)
            card = self.boxes[card.box]
        return around[::-1]

    def box_between(self, maker: int, readers: Collection[int]) -> int | None:
        """The innermost box that holds all the readers, or the maker and any reader."""
        choices = [self._common(readers), *[self._common([maker, reader]) for reader in readers]]
        return next(reversed(max(choices, key=len)), None)

    def _common(self, cards: Collection[int]) -> list[int]:
        levels = zip(*[self.boxes_around(self.cards[card]) for card in cards], strict=False)
        return [level[0] for level in levels if len(set(level)) == 1]
