"""Closing boxes: to the depth that was asked for, and further until a diagram is small enough to lay out and read."""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator

from graphmod.diagrams.model import (
    Block,
    Box,
    Diagram,
    Part,
    Port,
    blocks_in,
    joined_weights,
    makers_in,
    summed,
    walk,
)  # fmt: skip

_LONGEST_CONTENTS = 36
_MOST_BLOCKS, _MOST_GROUPS = 400, 60
_MOST_LENGTH = 2000
_MOST_EDGES = 6  # For each block.
_FEWEST_BLOCKS = 12  # With fewer, closing boxes has hidden too much, and groups tell more.
_GROUPS = (20, 12, 6)  # To cut a long list into: fewer where the groups are densely connected.


def limit_depth(parts: list[Part], depth: int) -> list[Part]:
    """Mark as closed each box that is inside `depth` others."""
    return [
        dataclasses.replace(part, parts=limit_depth(part.parts, depth - 1), closed=part.closed or depth <= 0)
        if isinstance(part, Box)
        else part
        for part in parts
    ]


def collapse(parts: list[Part]) -> list[Part]:
    """With a block in place of each box that is marked as closed."""
    return [
        part
        if not isinstance(part, Box)
        else as_block(part)
        if part.closed
        else dataclasses.replace(part, parts=collapse(part.parts))
        for part in parts
    ]


def merge_lone_boxes(parts: list[Part]) -> list[Part]:
    """A box that is only a name, and holds only a repeated part, gives that its name: `layers.0…11`."""
    merged: list[Part] = []
    for part in parts:
        if isinstance(part, Box):
            part = dataclasses.replace(part, parts=merge_lone_boxes(part.parts))
            bare = not (part.layer or part.module or part.repeat or part.alarms)
            if bare and len(part.parts) == 1 and part.parts[0].repeat:
                part = dataclasses.replace(part.parts[0], name=".".join(filter(None, [part.name, part.parts[0].name])))
        merged.append(part)
    return merged


def as_block(box: Box) -> Block:
    blocks = blocks_in(box.parts)
    made = tuple(value for block in blocks for value in block.made)
    inside, reads = set(made), dict[tuple[int, bool], list[Port]]()
    for port in (port for block in blocks for port in block.operands if port.value not in inside):
        reads.setdefault((port.value, port.carried), []).append(port)
    # An operand that has a place among the box's own keeps it, and its turn.
    places = {port.value: port.place for port in reversed(box.operands)}
    turns = {port.value: turn for turn, port in reversed(list(enumerate(box.operands)))}
    operands = [_as_one(ports, places.get(value, "")) for (value, _), ports in reads.items()]
    operands.sort(key=lambda port: turns.get(port.value, len(turns)))
    fields = {each.name: getattr(box, each.name) for each in dataclasses.fields(Part)}
    moves = [move for each in blocks for port in each.operands if port.value in inside for move in port.moves]
    block = Block(**fields, made=made, moves=summed([*moves, *[move for each in blocks for move in each.moves]]))
    block.imported = all(each.imported for each in blocks)
    block.hidden = tuple(node for each in blocks for node in each.nodes)
    copies = [Block(each.path, each.name, weights=each.weights) for each in _copies(box)]
    block.weights, block.copies = copies[0].weights, tuple(copies) if len(copies) > 1 else ()
    block.name, block.contents = box.name or _span(box.parts), _contents(box, len(copies))
    block.operands, block.placements = tuple(operands), tuple(dict.fromkeys(p for b in blocks for p in b.placements))
    block.alarms += tuple(
        dataclasses.replace(alarm, text=f"{part.path}: {alarm.text}")
        for part in walk(box.parts)
        for alarm in part.alarms
    )
    if not box.results:  # Only the diagram has this box.
        block.results = tuple(Port("", value) for value in made)
        block.role = blocks[0].role if len({each.role for each in blocks}) == 1 else "call"
    return block


def _copies(part: Part) -> tuple[Part, ...]:
    """A box that was made after reading has no copies of its own. Each is then known by its last part."""
    if part.path or not isinstance(part, Box):
        return part.originals
    columns = []
    for inner in part.parts:
        copies, count = _copies(inner), inner.repeat.count if inner.repeat else 1
        columns.append([copies[start : start + count] for start in range(0, len(copies), count)])
    rows = [list(itertools.chain(*row)) for row in zip(*columns, strict=True)]
    return tuple(Part(row[-1].path, "", weights=joined_weights(row)) for row in rows)


def _span(parts: list[Part]) -> str:
    blocks = blocks_in(parts)
    first, last = parts[0] if parts[0].path else blocks[0], parts[-1] if parts[-1].path else blocks[-1].originals[-1]
    start = first.originals[0].name if first.repeat else first.name
    return f"{start} … {last.originals[-1].name if last.repeat else last.name}"


def _contents(box: Box, copies: int) -> str:
    """The kinds of one copy's layers, or of many their number."""
    blocks = blocks_in(box.parts)
    omitted = sum(len(part.originals) * part.omitted for part in walk([box]) if isinstance(part, Box))
    nodes = (sum(len(block.nodes) for block in blocks) + omitted) // copies
    kinds = ", ".join(re.split(r"[ (]", block.layer)[0] for block in blocks) if nodes == len(blocks) else ""
    return kinds if 0 < len(kinds) <= _LONGEST_CONTENTS else f"{nodes:,} node{'s' * (nodes > 1)}"


def _as_one(ports: list[Port], place: str) -> Port:
    """Several reads of one value. The sum of their gradients is made inside."""
    blocked = ports[0].blocked if all(port.blocked for port in ports) else None
    copies = tuple(dict.fromkeys(value for port in ports for value in port.copies))
    moves = summed(move for port in ports for move in port.moves)
    return dataclasses.replace(ports[0], place=place, blocked=blocked, moves=moves, copies=copies)


def fit(diagram: Diagram, length: int = _MOST_LENGTH) -> Diagram:
    """With boxes marked as closed, the innermost first, and if need be with new ones around long lists of parts.

    `length` bounds that of all edges together, in rows.
    """
    if is_small(collapse(diagram.parts), _MOST_BLOCKS, length):
        return diagram
    parts, fewest = _deepest_small(diagram.parts, _MOST_BLOCKS, length), _FEWEST_BLOCKS
    for groups in _GROUPS:
        if is_small(shown := collapse(parts), _MOST_BLOCKS, length) and len(blocks_in(shown)) >= fewest:
            break
        parts, fewest = _deepest_small(grouped(diagram.parts, groups), _MOST_GROUPS, length), 0
    return dataclasses.replace(diagram, parts=parts)


def _deepest_small(parts: list[Part], blocks: int, length: int) -> list[Part]:
    best = limit_depth(parts, 0)
    for depth in range(1, _depth(parts) + 1):
        if not is_small(collapse(deeper := limit_depth(parts, depth)), blocks, length):
            break
        best = deeper
    return best


def _depth(parts: list[Part]) -> int:
    return max((1 + _depth(part.parts) for part in parts if isinstance(part, Box)), default=0)


def is_small(parts: list[Part], most_blocks: int, most_length: int) -> bool:
    if len(blocks := blocks_in(parts)) > most_blocks:
        return False
    makers, rows, length, edges = makers_in(parts), dict[Block, int](), 0, 0
    for block in blocks:
        above = {makers[port.value] for port in block.operands if not port.carried}
        rows[block] = max((rows[each] + 1 for each in above), default=0)
        edges += len(above)
        length += sum(rows[block] - rows[each] for each in above)
    return length <= most_length and (edges <= _MOST_EDGES * len(blocks) or edges <= _MOST_BLOCKS // 4)


def grouped(parts: list[Part], groups: int) -> list[Part]:
    """With each long list cut into about so many loose boxes."""
    inner = [dataclasses.replace(p, parts=grouped(p.parts, groups)) if isinstance(p, Box) else p for p in parts]
    return _shortened(inner, groups)


def _shortened(parts: list[Part], groups: int) -> list[Part]:
    if len(parts) <= groups * 1.5:
        return parts
    runs = _runs(parts, math.ceil(len(parts) / groups))
    return [run[0] if len(run) == 1 else _group(run, groups) for run in runs]


def _group(run: list[Part], groups: int) -> Box:
    return Box("", _span(run), parts=_shortened(run, groups), loose=True)


def _runs(parts: list[Part], size: int) -> Iterator[list[Part]]:
    """Inputs and outputs are kept apart from calls."""
    for _, alike in itertools.groupby(parts, lambda part: part.role if isinstance(part, Block) else "call"):
        run = list(alike)
        yield from (run[start : start + size] for start in range(0, len(run), size))
