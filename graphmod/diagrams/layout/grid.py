"""A view as lanes that run straight down through layers, and links that step from one lane to another between layers.

Each rank has a layer for its nodes. Before that come layers for the borders of the boxes that open there, and after it
those for the boxes that close. Then comes a layer that holds only edges and their labels.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from graphmod.diagrams.layout.ranks import ranks_of
from graphmod.diagrams.sheet import Cluster, Sheet

_BETWEEN = math.inf

Slot = tuple[int, float]  # A rank, and a layer's place in it: 0 for the nodes.


@dataclass(eq=False)
class Item:
    """It takes up the layers from `first` to `last`. Items of one frame lie from left to right by their `key`."""

    frame: "Frame | None"
    first: int
    last: int
    key: float = 0
    turn: float = math.inf  # Of its first node, or of the one that its edge leads to.

    def outwards(self) -> Iterator["Item"]:
        item: Item | None = self
        while item:
            yield item
            item = item.frame

    @property
    def place(self) -> tuple[float, ...]:
        return tuple(each.key for each in self.outwards())[::-1]


@dataclass(eq=False, kw_only=True)
class Frame(Item):
    """A box, or all of a view."""

    cluster: Cluster
    depth: int
    items: list[Item] = field(default_factory=list)


@dataclass(eq=False)
class Lane(Item):
    """A piece of an edge, or a chain of nodes with the edges between them."""

    nodes: dict[int, str] = field(default_factory=dict)  # By layer.
    labels: dict[int, int] = field(default_factory=dict)  # By layer, the edge whose label lies beside it.


@dataclass(eq=False)
class Link:
    """An edge's step from `layer` to the next."""

    edge: int
    layer: int
    upper: Lane
    lower: Lane


class Layers:
    """All views have the same, so that their rows and boxes line up."""

    def __init__(self, sheet: Sheet) -> None:
        self.ranks = ranks_of(sheet)
        self._spans: dict[str, tuple[Slot, Slot]] = {}
        twins: dict[int, list[Cluster]] = {}
        for cluster in (each for view in sheet.views for each in view.clusters() if each is not view):
            twins.setdefault(cluster.number, []).append(cluster)
        for number in sorted(twins, reverse=True):
            spans = [self._span(item) for cluster in twins[number] for item in cluster.items]
            (first, opening), (last, closing) = min(each[0] for each in spans), max(each[1] for each in spans)
            self._spans |= {cluster.name: ((first, opening - 1), (last, closing + 1)) for cluster in twins[number]}
        count = len(set(self.ranks.values()))
        slots: set[Slot] = {slot for span in self._spans.values() for slot in span}
        slots |= {(rank, 0) for rank in range(count)} | {(rank, _BETWEEN) for rank in range(count - 1)}
        self._numbers = {slot: number for number, slot in enumerate(sorted(slots))}
        self.between = [self._numbers[rank, _BETWEEN] for rank in range(count - 1)]  # After each rank.
        self.of_nodes = {self._numbers[rank, 0] for rank in range(count)}

    def __len__(self) -> int:
        return len(self._numbers)

    def _span(self, item: Cluster | str) -> tuple[Slot, Slot]:
        return ((self.ranks[item], 0), (self.ranks[item], 0)) if isinstance(item, str) else self._spans[item.name]

    def span(self, item: Cluster | str) -> tuple[int, int]:
        first, last = self._span(item)
        return self._numbers[first], self._numbers[last]


class Grid:
    """`ways` has the links of each edge, from the top down. `loops` has a node's edges to itself."""

    def __init__(self, sheet: Sheet, view: Cluster, layers: Layers) -> None:
        self.root = Frame(None, 0, len(layers) - 1, cluster=view, depth=0)
        self.frames: list[Frame] = []
        self.ways: dict[int, list[Link]] = {}
        self.loops: dict[str, list[int]] = {}
        self._layers, self._stops, self._turns = layers, dict[str, Lane](), sheet.turns
        self._add_items(self.root)
        for number, edge in enumerate(sheet.edges):
            if edge.upper == edge.lower and edge.upper in self._stops:
                self.loops.setdefault(edge.upper, []).append(number)
            elif edge.upper in self._stops:
                self._add_edge(number, edge.upper, edge.lower)
        self.links = [link for way in self.ways.values() for link in way]
        self.lanes = self._chained()
        for item in (*self.lanes, *self.frames[:0:-1]):
            assert item.frame
            item.frame.items.append(item)
            item.frame.turn = min(item.frame.turn, item.turn)

    def _add_items(self, frame: Frame) -> None:
        self.frames.append(frame)
        for item in frame.cluster.items:
            first, last = self._layers.span(item)
            if isinstance(item, str):
                self._stops[item] = Lane(frame, first, last, turn=self._turns[item], nodes={first: item})
            else:
                self._add_items(Frame(frame, first, last, cluster=item, depth=frame.depth + 1))

    def _add_edge(self, number: int, upper: str, lower: str) -> None:
        """It has a piece in each box that it leaves, or enters by the top. One that has begun it enters by the side."""
        start, end = self._stops[upper], self._stops[lower]
        left, entered = ([each for each in stop.outwards() if isinstance(each, Frame)] for stop in (start, end))
        common = next(frame for frame in left if frame in entered)
        pieces, free = list[Lane](), end.first - 1
        for frame in entered[: entered.index(common)]:
            if start.last < frame.first <= free:
                pieces.append(Lane(frame, frame.first, free, turn=end.turn))
                free = frame.first - 1
        stops = [start]
        for frame in left[: left.index(common) + 1]:
            if stops[-1].last < min(frame.last, free):
                stops.append(Lane(frame, stops[-1].last + 1, min(frame.last, free), turn=end.turn))
        stops += [*reversed(pieces), end]
        self.ways[number] = [Link(number, a.last, a, b) for a, b in itertools.pairwise(stops)]
        # Its label goes outside the boxes that it crosses, if it can.
        between = self._layers.between[self._layers.ranks[upper] : self._layers.ranks[lower]]
        spots = [(stop, next((at for at in between if stop.first <= at <= stop.last), None)) for stop in stops[1:-1]]
        stop, layer = min(((s, at) for s, at in spots if at is not None), key=lambda spot: len(spot[0].place))
        stop.labels[layer] = number

    def _chained(self) -> list[Lane]:
        """Lanes of one box that only lead to each other become one."""
        downs, ups = dict[Lane, int](), dict[Lane, int]()
        for link in self.links:
            downs[link.upper], ups[link.lower] = downs.get(link.upper, 0) + 1, ups.get(link.lower, 0) + 1
        heads = {lane: lane for lane in (*self._stops.values(), *downs)}
        for link in sorted(self.links, key=lambda link: link.layer):
            if downs[link.upper] == ups[link.lower] == 1 and link.upper.frame is link.lower.frame:
                head = heads[link.lower] = heads[link.upper]
                head.last, head.turn = link.lower.last, min(head.turn, link.lower.turn)
                head.nodes |= link.lower.nodes
                head.labels |= link.lower.labels
        for link in self.links:
            link.upper, link.lower = heads[link.upper], heads[link.lower]
        return list(dict.fromkeys(heads.values()))
