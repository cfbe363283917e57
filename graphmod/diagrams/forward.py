"""The forward view."""

from graphmod.diagrams import wording
from graphmod.diagrams.model import Block, Diagram, Part
from graphmod.diagrams.picture import Arrow, Card, Line, Picture, Tone


def forward_view(diagram: Diagram) -> Picture:
    shared = wording.sharing(diagram)
    cards = [_card(block, shared.get(index)) for index, block in enumerate(diagram.blocks)]
    arrows: dict[tuple[int, int], Arrow] = {}
    for index, block in enumerate(diagram.blocks):
        for port, label in zip(block.operands, wording.entry_labels(diagram, block), strict=True):
            value = diagram.values[port.value]
            arrow = arrows.setdefault((value.block, index), Arrow(value.block, index))
            if text := (label + value.form if value.form else label.removesuffix(": ")):
                arrow.lines.append(Line(text))
    for arrow in arrows.values():
        arrow.lines = wording.abridged(arrow.lines)
    return Picture("forward", cards, [_card(box, None) for box in diagram.boxes], list(arrows.values()))


def _card(part: Part, shared: str | None) -> Card:
    card = wording.heading(part)
    if isinstance(part, Block) and part.weights:
        card.lines.append(Line(wording.parameter_count(part.weights), Tone.DETAIL))
    if shared:
        card.lines.append(Line(shared, Tone.MARK))
    if part.description:
        card.lines.append(Line(part.description, Tone.REMARK))
    for placement in part.placements if isinstance(part, Block) else ():
        if placement.reason and not (placement.reason == "is pinned" and part.pin):
            card.lines.append(Line(f"{placement.kind}, as it {placement.reason}", Tone.REMARK))
        if (chips := wording.placement_chips(placement)) and chips not in card.chips:
            card.chips.append(chips)
    return card
