"""The phrases that the two views and the summary share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from graphmod.diagrams.model import Block, Diagram, Part, Placement, Weight
from graphmod.diagrams.picture import Card, Chip, Line, Tone
from graphmod.errors import count

_MOST_ENTRIES = 6  # On one edge.
_SYMMETRIC = ("add", "mul", "maximum", "minimum")  # The order of their operands says nothing.


def turns(devices: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each device, with how often it has come before."""
    seen = Counter[str]()
    for device in devices:
        yield device, seen[device]
        seen[device] += 1


def sizes(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def parameter_count(weights: Sequence[Weight]) -> str:
    """`1,210 parameters, 10 frozen`."""
    if any(weight.shape is None for weight in weights):
        return "parameters not yet initialised"
    total, frozen = sum(weight.size for weight in weights), sum(weight.size for weight in weights if weight.frozen)
    text = f"{total:,} parameter{'s' * (total != 1)}"
    return text + ("" if not frozen else ", frozen" if frozen == total else f", {frozen:,} frozen")


def sharing(diagram: Diagram) -> dict[int, str]:
    """For each block whose weights another one uses too, a phrase that says which."""
    users, phrases = diagram.users_of_weights(), {}
    for index, block in enumerate(diagram.blocks):
        groups = [users[weight.key] for weight in block.weights if len(users[weight.key]) > 1]
        if groups:
            group = max(groups, key=len)
            first = diagram.blocks[group[1] if group[0] == index else group[0]].path
            some = "weights" if len(groups) == len(block.weights) else "some weights"
            phrases[index] = f"shares {some} with {first}" + (f" and {len(group) - 2} more" if len(group) > 2 else "")
    return phrases


def placement_chips(placement: Placement) -> list[Chip]:
    how = [count(rows, "row") for rows in placement.rows] or [placement.kind] * len(placement.devices)
    pairs = zip(turns(placement.devices), how, strict=False)
    return [Chip(device, turn, f"{device}: {text}") for (device, turn), text in pairs]


def heading(part: Part) -> Card:
    """A card with what both views say of a block or box."""
    role = part.role if isinstance(part, Block) else "box"
    tooltip = part.path + (f" ({part.site})" if part.site else "")
    card = Card(role, part.name, box=part.box, tooltip=tooltip, attributes=part.attributes)
    card.weighted, card.spread = bool(part.weights), part.spread_over is not None
    if part.layer and part.layer != part.name and role != "input":
        card.lines.append(Line(part.layer.replace(" -> ", " → ")))
    if part.spread_over is not None:
        where = "all devices" if part.spread_over == "auto" else part.spread_over
        card.lines.append(Line(f"split over {where}", Tone.MARK))
    if part.pin:
        card.lines.append(Line(f"pinned to {part.pin}", Tone.MARK))
    if part.recompute:
        card.lines.append(Line("recomputed in backward", Tone.MARK))
    return card


def origin_label(diagram: Diagram, value: int) -> str:
    """A value's place in the table that it comes from, if it does."""
    results = diagram.blocks[diagram.values[value].block].results
    place = next((port.place for port in results if port.value == value), "")
    return f"from {place}: " if place and len(results) > 1 else ""


def entry_labels(diagram: Diagram, reader: Block) -> list[str]:
    """For each operand, its place in the table that is read, or else in the table that it comes from."""
    ordered = reader.layer not in _SYMMETRIC
    return [f"{p.place}: " if p.place and ordered else origin_label(diagram, p.value) for p in reader.operands]


def abridged(lines: list[Line]) -> list[Line]:
    if len(lines) <= _MOST_ENTRIES:
        return lines
    return [*lines[: _MOST_ENTRIES - 2], Line(f"... {len(lines) - _MOST_ENTRIES + 1} more", Tone.DETAIL), lines[-1]]
