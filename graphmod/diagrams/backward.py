"""The backward view: the forward one with its edges reversed, and a sum wherever a value was read more than once."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from graphmod.diagrams import wording
from graphmod.diagrams.model import Block, Diagram, Move, Placement, Port, Reading, blocks_in
from graphmod.diagrams.picture import Card, Chip, Line, Tone
from graphmod.diagrams.views import View

_MOST_WEIGHTS = 4  # That a card lists one by one.
_MOST_SUMS = 4  # Of one block's results. More share one sign.
_MOST_ROWS = 4  # Of pieces.


class Backward(View):
    name = "backward"

    def __init__(self, diagram: Diagram) -> None:
        self._terms: dict[int, list[tuple[Block, Port]]] = {}
        for block in blocks_in(diagram.parts):
            for port in block.operands:
                self._terms.setdefault(port.value, []).extend([] if port.blocked else [(block, port)])
        self.sums: dict[int, int] = {}  # The card of each value's sum.
        self._hidden: dict[Block, set[Block]] = {}
        super().__init__(diagram)

    def _add_block(self, block: Block, box: int | None, region: Placement | None) -> None:
        super()._add_block(block, box, region)
        counts = {
            value: Counter(read for _, port in self._terms.get(value, ()) for read in port.reads)
            for value in block.made
        }
        summed = [value for value, reads in counts.items() if max(reads.values(), default=0) > 1]
        for values in [summed] if len(summed) > _MOST_SUMS else [[value] for value in summed]:
            self.sums |= dict.fromkeys(values, len(self.picture.cards))
            terms = f"sum of {max(counts[values[0]].values())}" if len(values) == 1 else "sums of the"
            tooltip, turn = f"the {terms} gradients of {wording.all_names(block)}", len(self.blocks) - 0.5
            self.picture.cards.append(Card("sum", "Σ", tooltip=tooltip, turn=turn))

    def _add_arrows(self) -> None:
        """web/edges.js makes the same sums and arrows, for whichever boxes are closed."""
        self._seat_sums()
        joined: set[int] = set()
        for block, index in self.blocks.items():
            for port in block.operands:
                maker, moves = self._makers[port.value], wording.returned(port.moves)
                if port.blocked or port.value not in self.sums:
                    lines = self.label(maker, block, port)
                    self._connect(
                        self.blocks[maker], index, lines, moves, idle=bool(port.blocked), carried=port.carried
                    )
                    continue
                if port.value not in joined:
                    joined.add(port.value)
                    self._connect(self.blocks[maker], self.sums[port.value], self.sum_label(maker, port))
                self._connect(self.sums[port.value], index, self.term_label(block, port), moves, carried=port.carried)

    def label(self, maker: Block, reader: Block, port: Port) -> list[Line]:
        lines, place = [Line("from the next copy", Tone.MARK)] * port.carried, self._place_in_reader(reader, port)
        if not port.blocked:
            return lines + self._gradient(place or self._place_in_maker(maker, port, "to"), port.value, port.reads)
        place = place or self._place_in_maker(maker, port, "from")
        return [*lines, Line(f"{place}{': ' * bool(place)}no gradient\n({port.blocked})", Tone.DETAIL)]

    def term_label(self, reader: Block, port: Port) -> list[Line]:
        """From a reader to a sum. A run knows a value's whole gradient, and not the terms."""
        lines = [Line("from the next copy", Tone.MARK)] * port.carried
        return lines + self._form(self._place_in_reader(reader, port), port.value)

    def sum_label(self, maker: Block, port: Port) -> list[Line]:
        """From a sum to the value's maker. Where that is a box of the page, the reads inside it are left out."""
        if maker not in self._hidden:
            self._hidden[maker] = set(() if maker in self.blocks else maker.hidden)
        ports = [each for reader, each in self._terms[port.value] if reader.nodes[0] not in self._hidden[maker]]
        reads = [read for each in ports for read in each.reads]
        return self._gradient(self._place_in_maker(maker, replace(port, copies=tuple(reads)), "to"), port.value, reads)

    def _seat_sums(self) -> None:
        readers: dict[tuple[int, Block], set[int]] = {}
        for value, card in self.sums.items():
            readers.setdefault((card, self._makers[value]), set()).update(self.blocks[b] for b, _ in self._terms[value])
        for (card, maker), found in readers.items():
            self.picture.cards[card].box = self.picture.box_between(self.blocks[maker], found)

    def _gradient(self, place: str, value: int, reads: Iterable[int]) -> list[Line]:
        measured = filter(None, (self.diagram.values[read].measurement for read in reads))
        return [*self._form(place, value), *filter(None, [wording.norms(each.grad for each in measured)])]

    def _complete(self, card: Card, block: Block) -> None:
        values = [self.diagram.values[p.value] for p in (block.operands if block.role == "output" else block.results)]
        card.idle = not any(value.reached for value in values)
        if block.role == "output":
            card.title = "gradOutput" + block.name.removeprefix("output")
        elif block.role == "input":
            card.title = f"gradInput {block.name}"
            if card.idle:
                card.lines.append(Line("None" if all(value.inert for value in values) else "zeros", Tone.DETAIL))
        card.lines += _weight_lines(block, card.idle)
        if not card.idle:
            if (shared := self.sharing(block)) and not all(weight.frozen for weight in block.weights):
                card.lines.append(Line(f"{shared}:\ngradients add up", Tone.MARK))
            card.lines += [wording.move_line(move, Tone.MARK) for move in self.moves(block)]
        routes = block.role == "call" and not block.placements  # Its pieces are shown further on.
        if not routes and not block.copies and (pieces := list(filter(None, map(self._pieces, block.results)))):
            card.chips, card.workers = pieces[:_MOST_ROWS], ()

    def moves(self, block: Block) -> tuple[Move, ...]:
        return wording.returned(block.moves)

    def _pieces(self, port: Port) -> list[Chip]:
        """Each worker's part of the gradient at one of a block's results."""
        measured, place = self.diagram.values[port.value].measurement, f"entry {port.place}\n" * bool(port.place)
        if not measured or len(measured.pieces) > wording.MOST_CHIPS:
            return []
        chips = []
        for piece in measured.pieces:
            worker, norm = piece.worker, wording.norms([piece.grad])
            name = wording.worker_name(self.diagram, worker)
            chips.append(
                Chip(worker, f"{place}{name}: {wording.sizes(piece.shape)}" + (f"\n{norm.text}" if norm else ""))
            )
        return chips


def _with_norms(text: str, readings: Iterable[Reading | None]) -> Line:
    if (norms := wording.norms(readings)) is None:
        return Line(text, Tone.GRADIENT)
    return Line(f"{text}, {norms.text}", Tone.FLAW if norms.tone is Tone.FLAW else Tone.GRADIENT)


def _together(readings: list[Reading]) -> Reading | None:
    flaw = min((each.flaw for each in readings if each.flaw), default=None)
    return Reading(math.hypot(*[each.norm for each in readings]), flaw) if readings else None


def _weight_lines(block: Block, idle: bool) -> list[Line]:
    frozen = [weight for weight in block.weights if weight.frozen]
    copies = [[weight for weight in copy.weights if not weight.frozen] for copy in block.originals]
    trained, lines = copies[0], []
    each = " each" if block.repeat and not block.repeat.tied else ""
    if trained and idle:
        lines.append(Line(f"no gradient reaches {wording.parameter_count(trained)}{each}", Tone.DETAIL))
    elif len(trained) > _MOST_WEIGHTS:
        totals = [_together([weight.grad for weight in copy if weight.grad]) for copy in copies]
        lines.append(_with_norms(f"∂ {wording.parameter_count(trained)}{each}", totals))
    else:
        for weights in zip(*copies, strict=True):
            shape = "" if weights[0].shape is None else f" {wording.sizes(weights[0].shape)}"
            lines.append(_with_norms(f"∂ {weights[0].name}{shape}", [weight.grad for weight in weights]))
    if frozen:
        which = ", ".join(weight.name for weight in frozen) if len(frozen) <= 2 else f"{len(frozen)} tensors"
        lines.append(Line(f"no gradient for {which} (frozen)", Tone.DETAIL))
    return lines
