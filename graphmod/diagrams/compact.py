"""A view as a figure for a paper: one short label a node, and few words on edges."""

import dataclasses
import math
from collections.abc import Iterator

from graphmod.diagrams.model import Block, Box, Part, blocks_in
from graphmod.diagrams.palette import WORKERS
from graphmod.diagrams.picture import Arrow, Card, Line, Picture, Tone
from graphmod.diagrams.shorthand import TIMES, is_unit, right_operands, shorthand
from graphmod.diagrams.views import View
from graphmod.diagrams.wording import move_line, worker_names

_KEPT = (Tone.MOVE, Tone.FLAW, Tone.ALARM)
_MOST_OF = 0.7
_SHARED = Line("shared weights", Tone.MARK)


def with_units_closed(parts: list[Part]) -> list[Part]:
    """An imported convolution with its norm and activation is one node, as in any figure of a ResNet."""
    return [
        dataclasses.replace(part, parts=with_units_closed(part.parts), closed=part.closed or is_unit(part.parts))
        if isinstance(part, Box)
        else part
        for part in parts
    ]


def without_wrappers(parts: list[Part]) -> list[Part]:
    """A box around most of an imported model says nothing. It lends its name to the boxes in it that have a number."""
    most = _MOST_OF * sum(block.role == "call" for block in blocks_in(parts))

    def opened(parts: list[Part], name: str) -> Iterator[Part]:
        for part in parts:
            if isinstance(part, Box) and name and part.name[:1].isdigit() and not part.repeat:
                part = dataclasses.replace(part, name=f"{name}.{part.name}")
            blocks = blocks_in(part.parts) if isinstance(part, Box) else []
            plain = not (part.repeat or part.alarms or part.description or part.attributes or part.layer)
            if isinstance(part, Box) and plain and len(blocks) >= most and all(each.imported for each in blocks):
                yield from opened(part.parts, part.name.rpartition(".")[2])
            else:
                yield part

    return list(opened(parts, ""))


def condensed(view: View) -> Picture:
    old = view.picture
    picture = Picture(old.view, list(old.cards), list(old.boxes))
    for box, index in view.boxes.items():
        picture.boxes[index] = _card(old.boxes[index], box)
    for block, index in view.blocks.items():
        picture.cards[index] = _card(old.cards[index], block)
        if len(view.diagram.devices) > len(WORKERS) and block.weights and picture.cards[index].workers:
            teams = sorted(picture.cards[index].workers)  # Their colours would not tell.
            picture.cards[index].lines.append(Line(worker_names(view.diagram, teams), Tone.DETAIL))
        if view.sharing(block) and _SHARED not in picture.cards[index].lines:
            picture.cards[index].lines.append(_SHARED)
        if not old.cards[index].idle:
            picture.cards[index].lines += [move_line(move, Tone.MARK) for move in view.moves(block)]
        if block.role != "call":
            picture.cards[index].title = _terminal(block, old.view)
    picture.arrows = [dataclasses.replace(each, lines=_kept(each.lines)) for each in old.arrows]
    if old.view == "forward":
        _mark_second_operands(view, picture)
        _add_forks(view, picture)
        _name_values(view, picture)
    return picture


def _kept(lines: list[Line]) -> list[Line]:
    sharded = [line for line in lines if line.tone is Tone.MARK and line.text.startswith("Shard(")]
    return [*dict.fromkeys(sharded), *[line for line in lines if line.tone in _KEPT and not line.text.startswith("∂")]]


def _card(card: Card, part: Part) -> Card:
    label, family, _ = shorthand(part)
    card = dataclasses.replace(card, title=label, family=family, lines=_kept(card.lines), chips=[])
    if isinstance(part, Block) and part.placements:
        card.workers = tuple(dict.fromkeys(worker for each in part.placements for worker in each.workers))
    if repeat := part.repeat:
        count = f"{TIMES} {repeat.count:,}" + " in parallel" * (not repeat.chained)
        if isinstance(part, Block):
            card.title = f"{label} {count}"
        else:
            card.lines.insert(0, Line(count, Tone.COUNT))
        card.lines += [_SHARED] * bool(repeat.weights and repeat.tied)
    return card


def _terminal(block: Block, view: str) -> str:
    name = block.name.removeprefix("output ") if block.name.removeprefix("output ")[:1].isalpha() else block.name
    return name if view == "forward" else f"∂ {name}"


def _mark_second_operands(view: View, picture: Picture) -> None:
    """The edge of what stands to the right of a sign, such as what is subtracted, has the sign too."""
    makers = {value: index for block, index in view.blocks.items() for value in block.made}
    seconds = {
        (makers[port.value], index): shorthand(block).label
        for block, index in view.blocks.items()
        for port in right_operands(block)
    }
    for arrow in picture.arrows:
        if sign := seconds.get((arrow.maker, arrow.reader)):
            arrow.lines.append(Line(sign))


def _add_forks(view: View, picture: Picture) -> None:
    """A value with several readers is one line, which forks at a dot where the backward view has its sum."""
    makers = {value: index for block, index in view.blocks.items() for value in block.made}
    taken: dict[tuple[int, int], set[int]] = {}
    for block, index in view.blocks.items():
        for port in block.operands:
            if not port.carried:
                taken.setdefault((makers[port.value], index), set()).add(port.value)
    forks: dict[tuple[int, frozenset[int]], list[Arrow]] = {}
    for arrow in picture.arrows:
        if not arrow.carried:
            forks.setdefault((arrow.maker, frozenset(taken[arrow.maker, arrow.reader])), []).append(arrow)
    for arrows in forks.values():
        _fork(picture, arrows)


def _fork(picture: Picture, arrows: list[Arrow]) -> None:
    """Those that go on into one box stay one line until they are in it."""
    if len(arrows) < 2:
        return
    maker, fork = arrows[0].maker, len(picture.cards)
    source, box = picture.cards[maker], picture.box_between(maker, [arrow.reader for arrow in arrows])
    turn = (source.turn + math.floor(source.turn) + 1) / 2
    picture.cards.append(card := Card("fork", source.title, box=box, tooltip=source.tooltip, turn=turn))
    # What all its readers get alike is said before the dot.
    together = len({picture.cards[arrow.reader].workers for arrow in arrows}) == 1
    shared = [line for arrow in arrows for line in arrow.lines if line.tone is Tone.MOVE and together]
    flaws = list(dict.fromkeys(line for arrow in arrows for line in arrow.lines if line.tone is Tone.FLAW))
    picture.arrows.append(Arrow(maker, fork, [*flaws, *shared]))
    around, inner = picture.boxes_around(card), dict[int, list[Arrow]]()
    for arrow in arrows:
        arrow.maker, arrow.lines = fork, [line for line in arrow.lines if line not in shared]
        if entered := [each for each in picture.boxes_around(picture.cards[arrow.reader]) if each not in around]:
            inner.setdefault(entered[0], []).append(arrow)
    for each in inner.values():
        _fork(picture, each)


def _name_values(view: View, picture: Picture) -> None:
    """A sign or an activation has no room for the name that its user gave it, which goes on its first edge."""
    names = {index: shorthand(block).aside for block, index in view.blocks.items()}
    for arrow in picture.arrows:
        name, reader = names.pop(arrow.maker, None), picture.cards[arrow.reader]
        if name and not (reader.role == "output" and reader.title == name):
            arrow.lines.insert(0, Line(name, Tone.REMARK))
