"""What lies in each layer from left to right, and how a long view is cut into columns."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphmod.diagrams.layout.grid import Frame, Grid, Lane, Layers
from graphmod.diagrams.layout.sizes import Sizes

LOOP = 16  # How far an edge from a node to itself stands out.
_MOST_COLUMNS, _MOST_WAYS, _MOST_CUT_EDGES = 8, 3, 8


class Wall(NamedTuple):
    frame: Frame
    left: bool


Owner = Lane | Wall


class Cell(NamedTuple):
    """It reaches so far to the left and to the right of its owner's `x`."""

    owner: Owner
    left: float = 0
    right: float = 0
    node: str | None = None


@dataclass
class Row:
    """`layer` is None where it only holds the borders of boxes that a column cuts through."""

    layer: int | None
    cells: list[Cell] = field(default_factory=list)
    height: float = 0
    labels: list[tuple[Lane, int]] = field(default_factory=list)

    @property
    def frames(self) -> list[Frame]:
        return [cell.owner.frame for cell in self.cells if isinstance(cell.owner, Wall) and cell.owner.left]


def rows_of(grid: Grid, layers: Layers, sizes: Sizes, *, labels_left: bool) -> list[Row]:
    rows = [Row(layer) for layer in range(len(layers))]
    for owner in _owners(grid.root):
        item, plain = owner if isinstance(owner, Lane) else owner.frame, Cell(owner)
        for row in rows[item.first : item.last + 1]:
            row.cells.append(plain)
        if isinstance(owner, Wall):
            continue
        for layer, name in owner.nodes.items():
            size = sizes.nodes[name]
            labels = [sizes.labels.get(edge, 0j) for edge in grid.loops.get(name, ())]
            right = size.real / 2 + sum(LOOP + each.real for each in labels)
            rows[layer].cells[-1] = Cell(owner, size.real / 2, right, name)
            rows[layer].height = max(rows[layer].height, size.imag, *[each.imag for each in labels])
        for layer, edge in owner.labels.items():
            if size := sizes.labels.get(edge, 0j):
                rows[layer].cells[-1] = Cell(owner, size.real, 0) if labels_left else Cell(owner, 0, size.real)
                rows[layer].height = max(rows[layer].height, size.imag)
                rows[layer].labels.append((owner, edge))
    return rows


def _owners(frame: Frame) -> Iterator[Owner]:
    for item in frame.items:
        if isinstance(item, Frame):
            yield from (Wall(item, True), *_owners(item), Wall(item, False))
        elif isinstance(item, Lane):
            yield item


def in_columns(views: Sequence[list[Row]], cuts: Sequence[int]) -> list[list[list[Row]]]:
    """For each view, the rows of each column. Boxes close after a cut layer, and open again in the next column."""
    depths = {cut: max((frame.depth for rows in views for frame in rows[cut].frames), default=0) for cut in cuts}

    def borders(row: Row, depth: int) -> list[Row]:
        owners = [cell.owner for cell in row.cells]
        return [
            Row(None, [Cell(each) for each in owners if isinstance(each, Lane) or each.frame.depth <= level])
            for level in range(depth + 1)
        ]

    found = []
    for rows in views:
        columns = []
        for start, stop in itertools.pairwise([-1, *cuts, len(rows) - 1]):
            head = borders(rows[start], depths[start]) if start in depths else []
            tail = borders(rows[stop], depths[stop])[:0:-1] if stop in depths else []
            own = [dataclasses.replace(row, cells=list(row.cells)) for row in rows[start + 1 : stop + 1]]
            columns.append([*head, *own, *tail])
        found.append(columns)
    return found


def choose_cuts(views: Sequence[list[Row]], ends: dict[int, float], length: float, most: float) -> list[list[int]]:
    """Ways to cut into columns of at most `most`, as the layers to cut after. `ends` has the `y` of those that may be.

    For each number of columns it has the most even ones, through few edges and boxes. The best comes first.
    """
    prices, spare = {}, {}
    for layer in ends:
        edges = max(sum(isinstance(cell.owner, Lane) for cell in rows[layer].cells) for rows in views)
        frames = views[0][layer].frames
        if edges <= _MOST_CUT_EDGES:
            prices[layer] = edges + sum(3 + 3 * frame.cluster.whole for frame in frames)
            spare[layer] = 12 + 7 * edges + 20 * len(frames)  # For the edges that turn, and the boxes that open again.
    ends = {-1: 0, **{layer: ends[layer] for layer in prices}, len(views[0]): length}
    best: dict[int, tuple[float, list[int]]] = {-1: (0, [])}
    ways: list[tuple[float, list[int]]] = []
    for _ in range(_MOST_COLUMNS):
        onward: dict[int, tuple[float, list[int]]] = {}
        for (start, (price, cuts)), stop in itertools.product(best.items(), ends):
            taken = ends[stop] - ends[start] + spare.get(start, 0) + spare.get(stop, 0)
            if start < stop and taken <= most:
                option = price + prices.get(stop, 0) + 4 + 6 * (taken / most) ** 2, [*cuts, stop]
                onward[stop] = min(option, onward.get(stop, (math.inf, [])))
        if len(views[0]) in (best := onward):
            ways.append(best[len(views[0])])
        if len(ways) == _MOST_WAYS:
            break
    return [cuts[:-1] for _, cuts in sorted(ways)]
