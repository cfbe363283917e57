"""What the forward and the backward view have in common: a card for each part, in the same boxes."""

import abc
from collections.abc import Iterable

from graphmod.diagrams import wording
from graphmod.diagrams.model import (
    Block,
    Box,
    Diagram,
    Move,
    Part,
    Placement,
    Port,
    Repeat,
    blocks_in,
    makers_in,
    summed,
)
from graphmod.diagrams.picture import Arrow, Card, Chip, Line, Picture, Tone

_SYMMETRIC = ("add", "add_", "mul", "mul_", "maximum", "minimum")  # The order of their operands says nothing.
_SHARDINGS = {
    "columns": "weights sharded by columns",
    "rows": "weights sharded by rows",
    "gathered": "weights sharded",
    "experts": "experts on different workers",
}
_MOST_ALARMS = 3


class View(abc.ABC):
    """Makes `picture`. `blocks` and `boxes` give each part's place among its cards or boxes."""

    name: str

    def __init__(self, diagram: Diagram) -> None:
        self.diagram, self.picture = diagram, Picture(self.name)
        self.blocks: dict[Block, int] = {}
        self.boxes: dict[Box, int] = {}
        self._makers = makers_in(diagram.parts)
        self._places: dict[Block, dict[int, str]] = {}  # Of each value among its maker's results.
        self._users: dict[int, dict[Block, None]] = {}
        for block in blocks_in(diagram.parts):
            for node in block.nodes:
                for weight in node.weights:
                    self._users.setdefault(weight.key, {})[node] = None
        self._entries: dict[tuple[int, int, bool, bool], tuple[list[list[Line]], list[Move]]] = {}
        self._add_parts(diagram.parts, None, None)
        self._add_arrows()
        for (maker, reader, idle, carried), (entries, moves) in self._entries.items():
            totals = [wording.move_line(move, Tone.MOVE) for move in summed(moves)]
            self.picture.arrows.append(Arrow(maker, reader, [*wording.abridged(entries), *totals], idle, carried))

    def card(self, block: Block, region: Placement | None = None) -> Card:
        """In a `region`, the box says how the rows are shared."""
        card = self._heading(block, block.role)
        card.stacked = block.repeat is not None
        if block.contents:
            card.lines.insert(
                min(len(card.lines), bool(block.layer or block.module)), Line(block.contents, Tone.DETAIL)
            )
        teams = dict.fromkeys(placement.workers for placement in block.placements)
        card.workers = next(iter(teams)) if len(teams) == 1 else ()
        for placement in block.placements:
            told = region and (placement.kind, placement.rows) == (region.kind, region.rows)
            if not told and (chips := wording.placement_chips(self.diagram, placement)) and chips not in card.chips:
                card.chips.append(chips)
        if len(card.chips) > wording.MOST_CHIPS:
            card.chips = [[Chip(None, wording.worker_names(self.diagram, sorted(set().union(*teams))))]]
        self._complete(card, block)
        marks = [_SHARDINGS[each.sharding] for each in block.placements if each.sharding]
        if any(move.kind == "all-gather weights" for move in block.moves):  # That says as much.
            marks = [mark for mark in marks if mark != _SHARDINGS["gathered"]]
        for each in () if block.contents else block.placements:
            marks += wording.slice_lines(each)
            if each.layout and "," in each.layout:  # Otherwise its edges say so.
                marks.append(f"gives {each.layout}")
        marks += ["recomputed in backward" for each in block.placements if each.recomputed and not block.recompute]
        card.lines += [Line(mark, Tone.MARK) for mark in dict.fromkeys(marks)]
        card.lines += wording.fusion_lines(block)
        card.lines += self._remarks(block)
        return card

    @abc.abstractmethod
    def label(self, maker: Block, reader: Block, port: Port) -> list[Line]:
        """The words for one operand, but for its moves. The page also asks for those between closed boxes."""

    @abc.abstractmethod
    def moves(self, block: Block) -> Iterable[Move]:
        """What a block's workers send each other in this pass."""

    @abc.abstractmethod
    def _complete(self, card: Card, block: Block) -> None:
        """Add what this view says of a block."""

    @abc.abstractmethod
    def _add_arrows(self) -> None: ...

    def _add_block(self, block: Block, box: int | None, region: Placement | None) -> None:
        card = self.card(block, region)
        card.box, card.turn = box, len(self.blocks)
        self.blocks[block] = len(self.picture.cards)
        self.picture.cards.append(card)

    def _add_parts(self, parts: list[Part], box: int | None, region: Placement | None) -> None:
        for part in parts:
            if isinstance(part, Block):
                self._add_block(part, box, region)
            elif isinstance(part, Box):
                self.boxes[part] = len(self.picture.boxes)
                self.picture.boxes.append(card := self._box_card(part))
                card.box = box
                self._add_parts(part.parts, self.boxes[part], part.region or region)

    def _box_card(self, box: Box) -> Card:
        card = self._heading(box, "box")
        card.stacked = box.repeat is not None
        if box.region:
            card.title, card.spread = card.title or wording.region_title(self.diagram, box.region), True
            card.chips = [wording.placement_chips(self.diagram, box.region)]
            card.lines = [line for line in card.lines if not line.text.startswith("split over ")]
        card.lines += self._remarks(box)
        return card

    def _heading(self, part: Part, role: str) -> Card:
        tooltip = (part.path or part.name) + (f" ({part.site})" if part.site else "")
        card = Card(role, part.name, tooltip=tooltip, attributes=part.attributes)
        if isinstance(part, Block) and part.copies:
            card.tooltip += f", and {len(part.copies) - 1:,} more up to {part.copies[-1].path}"
        card.weighted, card.spread = bool(part.weights), part.spread_over is not None
        layer = part.layer
        if (joined := layer.partition(" with "))[1] and part.name.rstrip("_0123456789") == joined[0]:
            layer = f"with {joined[2]}"
        if layer and part.name != (layer.lower() if role == "box" else layer) and role != "input":
            card.lines.append(Line(layer.replace(" -> ", " → ")))
        if part.repeat:
            card.lines += _repeat_lines(part.repeat)
        if part.module:  # A box begins with its count.
            card.lines.insert(role == "box" and bool(part.repeat), Line(part.module))
        if part.spread_over is not None:
            where = "all devices" if part.spread_over == "auto" else part.spread_over
            card.lines.append(Line(f"split over {where}", Tone.MARK))
        if part.pin:
            card.lines.append(Line(f"pinned to {part.pin}", Tone.MARK))
        if part.recompute:
            card.lines.append(Line("recomputed in backward", Tone.MARK))
        return card

    def _remarks(self, part: Part) -> list[Line]:
        """What went wrong in the other pass is only mentioned."""
        lines = [Line(part.description, Tone.REMARK)] if part.description else []
        alarms = part.alarms[:_MOST_ALARMS]
        return lines + [Line(each.text, Tone.ALARM if each.view == self.name else Tone.FLAW) for each in alarms]

    def sharing(self, block: Block) -> str | None:
        """A phrase that says which other blocks use its weights, if any do."""
        users = [self._users.get(weight.key, {}) for weight in block.weights]
        inside = set(block.nodes if block.weights else ())
        others = [len(each) - len(each.keys() & inside) for each in users]
        if not any(others):
            return None
        most = max(others)
        first = next(each for each in users[others.index(most)] if each not in inside)
        some = "weights" if all(others) else "some weights"
        return f"shares {some} with {first.path or first.name}" + f" and {most - 1} more" * (most > 1)

    def _connect(
        self,
        maker: int,
        reader: int,
        lines: list[Line],
        moves: Iterable[Move] = (),
        *,
        idle: bool = False,
        carried: bool = False,
    ) -> None:
        """Values with the same ends share an arrow, which gives the total of their bytes."""
        entries, moved = self._entries.setdefault((maker, reader, idle, carried), ([], []))
        entries += [lines] if lines else []
        moved += moves

    def _place_in_reader(self, reader: Block, port: Port) -> str:
        return "" if reader.layer in _SYMMETRIC else port.place

    def _place_in_maker(self, maker: Block, port: Port, word: str) -> str:
        if maker not in self._places:
            self._places[maker] = {each.value: each.place for each in maker.results if len(maker.results) > 1}
        places = [place for value in port.reads if (place := self._places[maker].get(value))]
        return f"{word} {wording.spanning(places)}" if places else ""

    def _form(self, place: str, value: int) -> list[Line]:
        text = ": ".join(filter(None, [place, self.diagram.values[value].form]))
        lines = [Line(text)] if text else []
        if layout := self.diagram.layout(value):
            # The gradient of a replicated value is the sum of its copies' gradients.
            lines.append(Line("Partial" if (self.name, layout) == ("backward", "Replicate") else layout, Tone.MARK))
        return lines


def _repeat_lines(repeat: Repeat) -> list[Line]:
    lines = [Line(f"\N{MULTIPLICATION SIGN} {repeat.count:,}{' in a row' * repeat.chained}", Tone.COUNT)]
    if repeat.weights and repeat.tied:
        lines.append(Line("sharing their weights", Tone.MARK))
    elif repeat.weights:
        lines.append(Line(f"{wording.parameter_count(repeat.weights)} in all", Tone.DETAIL))
    return lines
