"""The backward view: the forward diagram with its edges reversed, and a sum wherever a value was read more than once.

A gradient passes along an edge if the value depends on something that wants one (an input or a weight), and an output
depends on the value, both by way of differentiable calls. What a run measured overrules what is inferred.
"""

import functools
import math

from graphmod.diagrams import wording
from graphmod.diagrams.model import Block, Diagram, Port, Value
from graphmod.diagrams.picture import Arrow, Card, Chip, Line, Picture, Tone

_MOST_WEIGHTS = 4  # That a card lists one by one.
_MOST_ROWS = 4  # Of pieces.


class _Gradients:
    """Which values get a gradient, and from which blocks."""

    def __init__(self, diagram: Diagram) -> None:
        self._diagram = diagram
        self.wanted: list[bool] = []
        self._causes: dict[int, str] = {}  # Why a value wants no gradient.
        for index, value in enumerate(diagram.values):
            self.wanted.append(self._wants(value))
            if not self.wanted[index]:
                self._causes[index] = value.inert or self._cause(diagram.blocks[value.block])
        self.reached = [False] * len(diagram.values)
        self.senders: set[tuple[int, int]] = set()  # A block, and a value that it gives a gradient to.
        for index, block in enumerate(diagram.blocks):
            if block.role == "output":
                self._send(index, block.operands[0].value)
        for index in reversed(range(len(diagram.values))):
            value = diagram.values[index]
            if diagram.differentiated and value.measurement:
                self.reached[index] = value.measurement.norm is not None
            for source in value.sources if self.reached[index] else ():
                self._send(value.block, source)

    def flows(self, block: int, value: int) -> bool:
        return (block, value) in self.senders and self.reached[value]

    def why_not(self, reader: int, value: int) -> str:
        """Why a block gives no gradient to one of its operands."""
        values = self._diagram.values
        if value in self._causes:
            return self._causes[value]
        results = [port.value for port in self._diagram.blocks[reader].results]
        if results and all(values[result].inert for result in results):
            return f"result is {values[results[0]].inert}"
        if results and (any(self.reached[each] for each in results) or not any(self.wanted[each] for each in results)):
            return "detached"
        return "none arrives"

    def _wants(self, value: Value) -> bool:
        if value.measurement:
            return value.measurement.requires_grad
        is_input = self._diagram.blocks[value.block].role == "input"
        return not value.inert and (is_input or value.weighted or any(self.wanted[each] for each in value.sources))

    def _cause(self, block: Block) -> str:
        """Why a block's floating result wants no gradient: it cut one off, or there was none to begin with."""
        causes = [self._causes.get(port.value) for port in block.operands]
        if not all(causes) or not all(weight.frozen for weight in block.weights):
            return "detached"
        if block.weights or "frozen" in causes:
            return "frozen"
        return next((cause for cause in causes if cause and cause != "not a tensor"), "constant")

    def _send(self, block: int, value: int) -> None:
        if self.wanted[value]:
            self.reached[value] = True
            self.senders.add((block, value))


def backward_view(diagram: Diagram) -> Picture:
    gradients, shared = _Gradients(diagram), wording.sharing(diagram)
    cards = [_card(diagram, gradients, index, shared.get(index)) for index in range(len(diagram.blocks))]
    uses = [
        (index, port, label)
        for index, block in enumerate(diagram.blocks)
        for port, label in zip(block.operands, wording.entry_labels(diagram, block), strict=True)
    ]
    terms: dict[int, list[int]] = {}
    for index, port, _ in uses:
        if gradients.flows(index, port.value):
            terms.setdefault(port.value, []).append(index)

    arrows: dict[tuple[int, int, bool], Arrow] = {}

    def connect(source: int, target: int, idle: bool = False) -> Arrow:
        return arrows.setdefault((source, target, idle), Arrow(source, target, idle=idle))

    @functools.cache
    def sum_for(number: int) -> int:
        """Made at its first term, so that the arrows come in the forward view's order and are laid out alike."""
        value = diagram.values[number]
        maker, readers = diagram.blocks[value.block], [diagram.blocks[reader] for reader in terms[number]]
        tooltip = f"the sum of {len(readers)} gradients of {maker.path}"
        cards.append(Card("sum", "Σ", box=diagram.common_box(readers), tooltip=tooltip))
        _describe(connect(len(cards) - 1, value.block), wording.origin_label(diagram, number), value, measured=True)
        return len(cards) - 1

    for index, port, label in uses:
        value = diagram.values[port.value]
        if not gradients.flows(index, port.value):
            why = gradients.why_not(index, port.value)
            connect(index, value.block, idle=True).lines.append(Line(f"{label}no gradient\n({why})", Tone.DETAIL))
        elif len(terms[port.value]) > 1:
            _describe(
                connect(index, sum_for(port.value)),
                label if label.startswith(f"{port.place}:") else "",
                value,
                measured=False,
            )
        else:
            _describe(connect(index, value.block), label, value, measured=True)
    for arrow in arrows.values():
        arrow.lines = wording.abridged(arrow.lines)
    return Picture("backward", cards, list(map(wording.heading, diagram.boxes)), list(arrows.values()))


def _norm(norm: float) -> str:
    return f"norm {norm:.3g}"


def _describe(arrow: Arrow, label: str, value: Value, *, measured: bool) -> None:
    """A run knows a value's whole gradient, and not the terms of its sum."""
    label = label.replace("from ", "to ", 1) if label.startswith("from ") else label
    parts = [(label + (value.form or "")).removesuffix(": ")]
    if measured and value.measurement and value.measurement.norm is not None:
        parts.append(_norm(value.measurement.norm))
    if any(parts):
        arrow.lines.append(Line("\n".join(filter(None, parts))))


def _card(diagram: Diagram, gradients: _Gradients, index: int, shared: str | None) -> Card:
    block = diagram.blocks[index]
    card = wording.heading(block)
    ports = block.operands if block.role == "output" else block.results
    card.idle = not any(gradients.reached[port.value] for port in ports)
    if block.role == "output":
        card.title = "gradOutput" + block.name.removeprefix("output")
    elif block.role == "input":
        card.title = f"gradInput {block.name}"
        if card.idle:
            inert = all(diagram.values[port.value].inert for port in ports)
            card.lines.append(Line("None" if inert else "zeros", Tone.DETAIL))
    card.lines += _weight_lines(block, card.idle)
    if shared and not card.idle and not all(weight.frozen for weight in block.weights):
        card.lines.append(Line(f"{shared}: gradients add up", Tone.MARK))
    if block.description:
        card.lines.append(Line(block.description, Tone.REMARK))
    card.chips = [chips for placement in block.placements if (chips := wording.placement_chips(placement))]
    routes = block.role == "call" and block.box is None and not block.placements  # Its pieces are shown further on.
    if not routes and (pieces := [row for port in block.results if (row := _pieces(port, diagram.values[port.value]))]):
        card.chips = pieces[:_MOST_ROWS]
    return card


def _pieces(port: Port, value: Value) -> list[Chip]:
    """Each worker's part of the gradient at one of a block's results."""
    pieces, place = value.measurement.pieces if value.measurement else (), f"entry {port.place}\n" * bool(port.place)
    return [
        Chip(device, turn, f"{place}{device}: {wording.sizes(piece.shape)}\n{_norm(piece.norm)}")
        for piece, (device, turn) in zip(pieces, wording.turns(piece.device for piece in pieces), strict=True)
    ]


def _weight_lines(block: Block, idle: bool) -> list[Line]:
    frozen, trained = [w for w in block.weights if w.frozen], [w for w in block.weights if not w.frozen]
    lines = []
    if trained and idle:
        lines.append(Line(f"no gradient reaches {wording.parameter_count(trained)}", Tone.DETAIL))
    elif len(trained) > _MOST_WEIGHTS:
        norms = [weight.norm for weight in trained if weight.norm is not None]
        total = f", {_norm(math.hypot(*norms))}" if norms else ""
        lines.append(Line(f"∂ {wording.parameter_count(trained)}{total}", Tone.GRADIENT))
    else:
        for weight in trained:
            shape = "" if weight.shape is None else f" {wording.sizes(weight.shape)}"
            norm = "" if weight.norm is None else f", {_norm(weight.norm)}"
            lines.append(Line(f"∂ {weight.name}{shape}{norm}", Tone.GRADIENT))
    if frozen:
        which = ", ".join(weight.name for weight in frozen) if len(frozen) <= 2 else f"{len(frozen)} tensors"
        lines.append(Line(f"no gradient for {which} (frozen)", Tone.DETAIL))
    return lines
