"""The phrases that the views and the summary share."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from graphmod.diagrams.model import Block, Diagram, Move, Placement, Reading, Weight, blocks_in, summed
from graphmod.diagrams.picture import Chip, Line, Tone
from graphmod.errors import count
from graphmod.planner.axes import in_words
from graphmod.planner.report import format_ranges
from graphmod.text import format_bytes

NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e-?\d+)?)")
MOST_CHIPS = 4  # In a row. More workers than that are named together.
_MOST_LINES = 8  # On one edge.
_MOST_IN_LEGEND = 16
_MIRRORED = {"scatter": "gather", "gather": "scatter"}


def spanning(texts: Sequence[str]) -> str:
    """One text for several that differ in their numbers: `entry 0…99 of 100`."""
    columns = [NUMBER.split(text) for text in texts]
    if len({tuple(column[::2]) for column in columns}) > 1:
        return f"{texts[0]} … {texts[-1]}"
    return "".join(each[0] if len(set(each)) == 1 else _range(each) for each in zip(*columns, strict=True))


def _range(numbers: Sequence[str]) -> str:
    return f"{min(numbers, key=float)}…{max(numbers, key=float)}"


def all_names(block: Block) -> str:
    """Its dotted name, or those of its first and last copies."""
    return " … ".join([block.path or block.name, *[last.path for last in block.copies[-1:]]])


def sizes(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def parameter_count(weights: Sequence[Weight]) -> str:
    """`1,210 parameters, 10 frozen`."""
    if any(weight.shape is None for weight in weights):
        return "parameters not yet initialised"
    total, frozen = sum(weight.size for weight in weights), sum(weight.size for weight in weights if weight.frozen)
    text = f"{total:,} parameter{'s' * (total != 1)}"
    return text + ("" if not frozen else ", frozen" if frozen == total else f", {frozen:,} frozen")


def norms(readings: Iterable[Reading | None]) -> Line | None:
    """`norm 3.52`, or for several copies the least and the greatest. A flaw is named instead."""
    found = [each for each in readings if each]
    if flaws := sorted({each.flaw for each in found if each.flaw}):
        return Line(f"holds {' and '.join(flaws)}", Tone.FLAW)
    ends = [f"{pick(each.norm for each in found):.3g}" for pick in (min, max)] if found else []
    return Line(f"norm {' … '.join(dict.fromkeys(ends))}", Tone.DETAIL) if ends else None


def worker_name(diagram: Diagram, worker: int) -> str:
    """`cuda:1`; `cpu #1` where a device is named twice; `rank 1` where workers are processes."""
    device = diagram.devices[worker]
    return f"rank {worker}" if diagram.ranks else f"{device} #{worker}" if diagram.devices.count(device) > 1 else device


def worker_names(diagram: Diagram, workers: Sequence[int]) -> str:
    if len(workers) > MOST_CHIPS or (diagram.ranks and len(workers) > 1):
        return f"{'ranks' if diagram.ranks else 'workers'} {format_ranges(workers)}"
    return ", ".join(worker_name(diagram, worker) for worker in workers)


def shares(rows: Sequence[int]) -> str:
    """`3+2 rows`, or of many, `2 or 3 rows each`."""
    if len(rows) <= MOST_CHIPS:
        return f"{'+'.join(map(str, rows))} rows" if rows else "split"
    return f"{' or '.join(map(str, sorted(set(rows))))} row{'s' * (max(rows) > 1)} each"


def placement_chips(diagram: Diagram, placement: Placement) -> list[Chip]:
    workers = placement.workers
    if len(workers) == 1:
        return [Chip(workers[0], worker_name(diagram, workers[0]))]
    if (degree := diagram.degree) > 1 and placement.rows and len(workers) <= MOST_CHIPS * degree:
        groups = [(workers[first : first + degree], placement.rows[first]) for first in range(0, len(workers), degree)]
        return [Chip(None, f"{worker_names(diagram, group)}: {count(rows, 'row')}") for group, rows in groups]
    if len(workers) > (2 if placement.kind == "copied" else MOST_CHIPS):
        together = shares(placement.rows) if placement.rows else placement.kind
        return [Chip(None, f"{worker_names(diagram, workers)}: {together}")]
    how = [count(rows, "row") for rows in placement.rows] or [placement.kind] * len(workers)
    return [Chip(worker, f"{worker_name(diagram, worker)}: {text}") for worker, text in zip(workers, how, strict=False)]


def fusion_lines(block: Block) -> list[Line]:
    """`fused with up: one wider layer`. A closed box gives the number of such nodes."""
    if not (groups := [node.fused for node in block.nodes if node.fused]):
        return []
    certain = all(each.certain for each in groups)
    if block.contents:
        return [Line(f"{count(len(groups), 'node')} fused{'' if certain else ' if small'}", Tone.FUSED)]
    first, paths = next(node for node in block.nodes if node.fused), groups[0].paths
    others = sorted({len(each.paths) - 1 for each in groups})
    if len(others) > 1:
        company = f"{others[0]:,}…{others[-1]:,} others"
    elif len(paths) <= 3:
        box = first.path.removesuffix(first.name)
        company = " and ".join(path.removeprefix(box) for path in paths if path != (first.step or first.path))
    else:
        company = count(len(paths) - 1, "other")
    kinds, copies = Counter(each.kind for each in groups), len(block.nodes)
    ways = [kind + f"\nin {number:,} of {copies:,} copies" * (number < copies) for kind, number in kinds.items()]
    return [Line("\n".join([f"fused{'' if certain else ' if small,'} with {company}:", *ways]), Tone.FUSED)]


def move_line(move: Move, tone: Tone) -> Line:
    return Line(f"{move.kind} {format_bytes(move.nbytes)}", tone)


def returned(moves: Iterable[Move]) -> tuple[Move, ...]:
    """A gradient goes back the way that its value came."""
    back = [move for move in moves if move.nbytes > move.one_way]
    return summed(Move(_MIRRORED.get(move.kind, move.kind), move.nbytes - move.one_way) for move in back)


def abridged(entries: list[list[Line]]) -> list[Line]:
    """The lines of each value on an edge. Of many, the first and last stay, and whatever has a flaw.

    The page merges edges as its boxes close, so web/edges.js has a copy of this.
    """
    if len(entries) > 2 and len(entries[0]) == 1 and all(entry == entries[0] for entry in entries):
        return [Line(f"{len(entries):,} \N{MULTIPLICATION SIGN} {entries[0][0].text}", entries[0][0].tone)]
    lines = [line for entry in entries for line in entry]
    if len(lines) <= _MOST_LINES or len(entries) < 4:
        return lines
    hidden = [line for entry in entries[2:-1] for line in entry if line.tone is Tone.FLAW]
    gap = Line(f"… {len(entries) - 3:,} more", Tone.DETAIL)
    return [*entries[0], *entries[1], gap, *list(dict.fromkeys(hidden))[:2], *entries[-1]]


def legend(diagram: Diagram) -> list[Chip]:
    """Past the palette's end, colours come round again, and the rest are named together."""
    workers = range(len(diagram.devices))
    named = workers if len(workers) <= _MOST_IN_LEGEND else workers[: _MOST_IN_LEGEND - 1]
    chips = [Chip(w, worker_name(diagram, w) + f" ({diagram.devices[w]})" * diagram.ranks) for w in named]
    return chips + [Chip(None, f"{len(workers) - len(named)} more")] * (len(named) < len(workers))


def footnote(diagram: Diagram) -> str | None:
    notes = []
    if len(diagram.mesh) > 1:
        notes.append(f"Mesh: {in_words(diagram.mesh)}.")
    if diagram.microbatches > 1:
        notes.append(f"{diagram.microbatches} micro-batches. Rows and bytes are those of a whole step.")
    if any(block.copies and block.moves for block in blocks_in(diagram.parts)):
        notes.append("In a repeated block, bytes are totals over its copies.")
    return "\n".join(notes) or None


def region_title(diagram: Diagram, region: Placement) -> str:
    if diagram.degree == 1:
        return "data-parallel"
    return f"{'data- and ' * (len(region.workers) > diagram.degree)}{diagram.parallelism}-parallel"


def slice_lines(placement: Placement) -> list[str]:
    """`weight, bias: Shard(0)`."""
    names: dict[int, list[str]] = {}
    for name, dim in placement.slices:
        names.setdefault(dim, []).append(name)
    return [
        f"{', '.join(own) if len(own) <= 2 else count(len(own), 'weight')}: Shard({dim})" for dim, own in names.items()
    ]
