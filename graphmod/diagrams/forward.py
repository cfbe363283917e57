"""The forward view."""

from graphmod.diagrams import wording
from graphmod.diagrams.model import Block, Move, Port
from graphmod.diagrams.picture import Card, Line, Tone
from graphmod.diagrams.views import View

_MOST_REASONS = 2


class Forward(View):
    name = "forward"

    def _complete(self, card: Card, block: Block) -> None:
        if block.weights:
            each = " each" * bool(block.repeat and not block.repeat.tied)
            card.lines.append(Line(wording.parameter_count(block.weights) + each, Tone.DETAIL))
        if shared := self.sharing(block):
            card.lines.append(Line(shared, Tone.MARK))
        reasons = [each for each in block.placements if each.reason and not (each.reason == "is pinned" and block.pin)]
        if block.contents and len(reasons) < len(block.placements):  # It does not hold for all that is in the box.
            reasons = []
        card.lines += [Line(f"{each.kind}, as it {each.reason}", Tone.REMARK) for each in reasons[:_MOST_REASONS]]
        card.lines += [wording.move_line(move, Tone.MARK) for move in self.moves(block)]

    def moves(self, block: Block) -> list[Move]:
        return [move for move in block.moves if not move.backward]

    def _add_arrows(self) -> None:
        for block, index in self.blocks.items():
            for port in block.operands:
                maker = self._makers[port.value]
                self._connect(
                    self.blocks[maker], index, self.label(maker, block, port), port.moves, carried=port.carried
                )

    def label(self, maker: Block, reader: Block, port: Port) -> list[Line]:
        lines = [Line("to the next copy", Tone.MARK)] * port.carried
        lines += self._form(
            self._place_in_reader(reader, port) or self._place_in_maker(maker, port, "from"), port.value
        )
        lines += [Line("for its size only", Tone.DETAIL)] * port.measured
        measured = filter(None, (self.diagram.values[value].measurement for value in port.reads))
        return [*lines, *filter(None, [wording.norms(each.value for each in measured)])]
