"""Opening as many boxes as fit on a page: first those around a fault or a repeated block, then from the outside in."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator

from graphmod.diagrams.closing import as_block, grouped, is_small
from graphmod.diagrams.layout import Layout
from graphmod.diagrams.model import Box, Part, blocks_in, walk
from graphmod.diagrams.wording import NUMBER

PAGE = 1600  # Points, each way.
_STRETCH = 1.1  # It may be so much larger to show all of a repeated block,
_MOST_STRETCH = 1.2  # and so much if it would otherwise show none of its inside.
_MOST_BLOCKS, _MOST_LENGTH = 160, 800  # More would not fit, and is not worth laying out.
_GROUPS = (12, 6, 3)  # To cut a long list into: fewer where the groups lie side by side.
_TRIALS = 30

LayOut = Callable[[list[Part]], Layout]


def fit_whole(parts: list[Part], lay_out: LayOut, *, last_try: bool = False) -> Layout | None:
    """With every box open that is not marked as closed, if that fits."""
    boxes = set(_openable(parts))
    return _fitting(parts, boxes, lay_out, _STRETCH * PAGE if last_try and any(box.repeat for box in boxes) else PAGE)


def _fitting(parts: list[Part], opened: set[Box], lay_out: LayOut, most: float = PAGE) -> Layout | None:
    if not is_small(shown := _shown(parts, opened), _MOST_BLOCKS, _MOST_LENGTH):
        return None
    layout = lay_out(shown)
    return layout if _side(layout) <= most else None


def _side(layout: Layout) -> float:
    return max(layout.size.real, layout.size.imag)


def fit_most(parts: list[Part], lay_out: LayOut) -> Layout:
    """Long lists are cut into groups, which open like boxes."""
    for groups in _GROUPS:
        if best := _fitting(tree := grouped(_with_closed_joined(parts), groups), set(), lay_out):
            break
    else:
        return lay_out(_shown(tree, set()))
    around = {inner: box for box in _openable(tree) for inner in box.parts}
    opened, refused = set[Box](), list[set[Box]]()
    trials = itertools.count(1)
    for step in _steps(tree):
        boxes = {box for box in step if box not in opened and (box not in around or around[box] in opened)}
        if not boxes or boxes in refused:
            continue
        first_repeat = any(box.repeat for box in boxes) and not any(box.repeat for box in opened)
        if layout := _fitting(
            tree, opened | boxes, lay_out, _MOST_STRETCH * PAGE if first_repeat else max(PAGE, _side(best))
        ):
            best, opened = layout, opened | boxes
        else:
            refused.append(boxes)
        if next(trials) == _TRIALS:
            break
    # Where a list's groups cannot all open, the first few show what it is made of.
    for box in _openable(tree):
        in_sight = box not in opened and (box not in around or around[box] in opened)
        if in_sight and box.loose and not any(isinstance(part, Box) and part.loose for part in box.parts):
            if not (layout := _fitting(tree, opened | {box}, lay_out, max(PAGE, _side(best)))):
                break
            best, opened = layout, opened | {box}
    return best


def _openable(parts: list[Part]) -> Iterator[Box]:
    for part in parts:
        if isinstance(part, Box) and not part.closed:
            yield part
            yield from _openable(part.parts)


def _shown(parts: list[Part], opened: set[Box]) -> list[Part]:
    shown: list[Part] = []
    for part in parts:
        if not isinstance(part, Box):
            shown.append(part)
        elif part not in opened:
            shown.append(as_block(part))
        elif part.loose:
            shown += _shown(part.parts, opened)
        else:
            shown.append(dataclasses.replace(part, parts=_shown(part.parts, opened)))
    return shown


def _with_closed_joined(parts: list[Part]) -> list[Part]:
    """The further stages of a repeated block can then be shown as one."""
    joined: list[Part] = []
    for closed, group in itertools.groupby(parts, lambda part: isinstance(part, Box) and part.closed):
        run = [dataclasses.replace(p, parts=_with_closed_joined(p.parts)) if isinstance(p, Box) else p for p in group]
        joined += [Box("", "", parts=run, loose=True)] if closed and len(run) > 1 else run
    return joined


def _steps(parts: list[Part]) -> Iterator[list[Box]]:
    """The boxes to try next. One of each build opens alone. Otherwise those with like names open together."""
    paths: dict[Box, list[Box]] = {part: [part] for part in parts if isinstance(part, Box)}
    for box in _openable(parts):
        paths |= {inner: [*paths[box], inner] for inner in box.parts if isinstance(inner, Box)}
    boxes = sorted(_openable(parts), key=lambda box: len(paths[box]))
    stages = [box for box in boxes if box.loose and all(isinstance(each, Box) and each.closed for each in box.parts)]

    def groups_in(parts: list[Part]) -> list[Box]:
        return [part for part in parts if isinstance(part, Box) and part.loose and part not in stages]

    def way_to(box: Box) -> Iterator[list[Box]]:
        for each in paths[box]:
            yield from ([each], groups_in(each.parts))

    builds: dict[Hashable, list[Box]] = {}
    for box in sorted((box for box in boxes if not box.loose), key=lambda box: not any(b.repeat for b in paths[box])):
        builds.setdefault(_build(box), []).append(box)
    by_depth = sorted(builds.values(), key=lambda alike: len(paths[alike[0]]))
    firsts = [alike[0] for alike in by_depth]
    repeats = {box: box.repeat.count * len(blocks_in(box.parts)) for box in firsts if box.repeat}
    faulty = [box for box in boxes if any(part.alarms for part in box.parts)]
    within = [box for box in firsts if any(each in repeats for each in paths[box])]
    samples = [alike[0] for alike in by_depth if len(alike) > 1]
    yield groups_in(parts)
    for box in (*faulty, *sorted(repeats, key=lambda box: -repeats[box]), *within):
        yield from way_to(box)
    yield stages
    for box in samples:
        yield from way_to(box)
    peers: dict[Hashable, list[Box]] = {}
    for box in (box for box in boxes if not box.loose):
        peers.setdefault((len(paths[box]), NUMBER.sub("", box.name).strip("…_"), box.module), []).append(box)
    for alike in peers.values():
        yield from (alike, [each for box in alike for each in groups_in(box.parts)], stages)


def _build(box: Box) -> Hashable:
    """Equal for boxes that differ only in sizes."""
    return tuple(NUMBER.sub("", part.layer).partition(",")[0] for part in walk(box.parts))
