"""Drawing a repeated block once.

Copies are neighbours in a box that differ only in the numbers in their names and arguments, and that are wired alike:
within each copy, and from each to the next. Copies that run elsewhere, or where something went wrong, are kept apart.
Of those that only run elsewhere, all but the first are closed, so that a block's inside is shown once.
"""

import dataclasses
import itertools
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy

from graphmod.diagrams.model import (
    Block,
    Box,
    Diagram,
    Part,
    Placement,
    Port,
    Repeat,
    blocks_in,
    distinct_weights,
    makers_in,
    summed,
    walk,
)  # fmt: skip
from graphmod.diagrams.wording import NUMBER, spanning

_FEWEST_HIDDEN = {2: 24}  # Blocks that folding must save, by the number of copies. Two are often a coincidence.
_USUALLY_HIDDEN = 7
_MOST_PHASES = 16
_SMALL = 24  # Blocks.
_COUNTER = re.compile(r"_?\d+")

Wire = tuple[int, int] | None  # Where an operand is made: 0 for this copy or 1 for the last, and which of its values.


class _Run(NamedTuple):
    start: int
    period: int
    copies: int
    closed: bool = False


def fold_repeats(diagram: Diagram, *, eager: bool = False) -> Diagram:
    """With `eager`, as in any diagram that is not small, even a short stack of layers is folded."""
    folder = _Folder(diagram, eager or len(blocks_in(diagram.parts)) > _SMALL)
    parts = folder.fold([diagram.parts])
    return dataclasses.replace(diagram, parts=folder.rewired(parts)) if folder.alias or folder.closes else diagram


class _Folder:
    def __init__(self, diagram: Diagram, eager: bool) -> None:
        self._values, self._eager, self._may_close = diagram.values, eager, diagram.depth is None
        self.closes = False
        self.alias: dict[int, int] = {}  # For each value of a copy, that of the first copy.
        self._turns: dict[Block, dict[int, int]] = {}  # For each repeat around a block, the copy that it is in.
        self._stacks: set[int] = set()  # Repeats that only pass one value along, which needs no edge.
        self._repeats = itertools.count()
        self._originals = makers_in(diagram.parts)
        self._readers: dict[int, set[Block]] = {}
        for block in blocks_in(diagram.parts):
            for port in block.operands:
                self._readers.setdefault(port.value, set()).add(block)

    def fold(self, rows: list[list[Part]]) -> list[Part]:
        """One list for several alike: those of all the copies that the repeats further out have."""
        folded, done = list[Part](), 0
        runs = sorted(_Finder(rows[0], self._values, self._eager).runs())
        for start, period, copies, closed in [*runs, _Run(len(rows[0]), 0, 0)]:
            folded += [self._merged([row[place] for row in rows]) for place in range(done, start)]
            done = start + period * copies
            if copies > 1:
                cuts = range(start, done, period)
                body = [self._repeat([[row[cut : cut + period] for cut in cuts] for row in rows])]
            else:
                body = self.fold([row[start:done] for row in rows]) if copies else []
            folded += self._closed(body) if closed and self._may_close else body
        return folded

    def _closed(self, parts: list[Part]) -> list[Part]:
        box = parts[0] if len(parts) == 1 else Box("", "", parts=parts)
        if not isinstance(box, Box):
            return parts
        self.closes = True
        return [dataclasses.replace(box, closed=True)]

    def _repeat(self, rows: list[list[list[Part]]]) -> Part:
        number, copies = next(self._repeats), rows[0]
        for turn, copy in (pair for row in rows for pair in enumerate(row)):
            for block in blocks_in(copy):
                self._turns.setdefault(block, {})[number] = turn
        reads = [_outside_reads(copy) for copy in copies]
        carried = reads[1] & makers_in(copies[0]).keys()
        first_two = set(blocks_in([*copies[0], *copies[1]]))
        private = all(self._readers.get(value, set()) <= first_two for value in makers_in(copies[0]))
        keys = [[weight.key for weight in distinct_weights(copy)] for copy in copies]
        tied, beside = all(each == keys[0] for each in keys), reads[1] - carried  # Such as a mask that all layers read.
        if private and len(reads[0] - beside) == len(carried) == 1 and beside <= reads[0] and not (beside and tied):
            self._stacks.add(number)
        weights = distinct_weights(part for copy in copies for part in copy)
        repeat = Repeat(len(copies), bool(carried), weights, tied)
        body = self.fold([copy for row in rows for copy in row])
        if len(body) == 1 and body[0].repeat is None:
            return dataclasses.replace(body[0], name=spanning([copy[0].name for copy in copies]), repeat=repeat)
        return Box("", "", parts=body, repeat=repeat)

    def _merged(self, parts: list[Any]) -> Part:
        first = parts[0]
        if isinstance(first, Box):
            merged: Part = dataclasses.replace(first, parts=self.fold([part.parts for part in parts]))
            merged.copies = tuple(parts) if len(parts) > 1 else ()
        elif len(parts) == 1:
            return first
        else:
            merged = dataclasses.replace(first, copies=tuple(parts))
            merged.hidden = tuple(node for part in parts for node in part.hidden)
            merged.moves = summed(move for part in parts for move in part.moves)
            self.alias |= {value: own for part in parts for value, own in zip(part.made, first.made, strict=True)}
        merged.layer = spanning([part.layer for part in parts])
        merged.description = first.description and spanning([part.description for part in parts])
        return merged

    def rewired(self, parts: list[Part]) -> list[Part]:
        """With each operand taken from the copy that is shown."""
        return [
            dataclasses.replace(part, parts=self.rewired(part.parts))
            if isinstance(part, Box)
            else dataclasses.replace(part, operands=self._operands(part))
            for part in parts
        ]

    def _operands(self, block: Any) -> tuple[Port, ...]:
        groups: dict[Hashable, list[Port]] = {}
        for original in block.originals:
            for slot, port in enumerate(original.operands):
                own, other = self._turns.get(original, {}), self._turns.get(self._originals[port.value], {})
                crossed = [number for number, turn in own.items() if other.get(number, turn) != turn]
                if not self._stacks.intersection(crossed):
                    value = self.alias.get(port.value, port.value)
                    if block.copies:
                        key: Hashable = (slot, self._originals[value], bool(crossed), port.blocked)
                    else:
                        key = (value, port.blocked) if port.value in self.alias else slot
                    groups.setdefault(key, []).append(dataclasses.replace(port, carried=bool(crossed)))
        return tuple(
            dataclasses.replace(
                ports[0],
                place=spanning([port.place for port in ports]),
                value=self.alias.get(ports[0].value, ports[0].value),
                copies=tuple(port.value for port in ports),
                moves=summed(move for port in ports for move in port.moves),
            )
            for ports in groups.values()
        )


def _outside_reads(parts: list[Part]) -> set[int]:
    return {port.value for block in blocks_in(parts) for port in block.operands} - makers_in(parts).keys()


def _seats(parts: list[Part]) -> list[Placement]:
    return [placement for block in blocks_in(parts) for placement in block.placements]


class _Finder:
    """Finds the repeats in one list of parts, those that hide the most first."""

    def __init__(self, parts: list[Part], values: list[Any], eager: bool) -> None:
        self._parts, self._values, self._eager = parts, values, eager
        self._blocks = [blocks_in([part]) for part in parts]
        self._before = [0, *itertools.accumulate(map(len, self._blocks))]
        self._made: dict[int, tuple[int, int]] = {}  # Each value's part, and its turn among all values made here.
        self._first: list[int] = []
        for place, blocks in enumerate(self._blocks):
            self._first.append(len(self._made))
            for value in (value for block in blocks for value in block.made):
                self._made[value] = (place, len(self._made))

    def runs(self) -> Iterator[_Run]:
        if len(self._parts) < 2 or (self._before[-1] <= _USUALLY_HIDDEN and not self._eager):
            return
        taken = numpy.zeros(len(self._parts), bool)
        for start, stop, period in self._candidates():
            while (free := start + numpy.flatnonzero(~taken[start:stop])).size >= 2 * period:
                start = int(free[0])
                end = start + int(numpy.argmax(numpy.append(taken[start:stop], True)))
                run = self._best(start, end, period)
                if worth := self._is_worth(run):
                    taken[run.start : run.start + period * run.copies] = True
                    yield from self._by_state(run)
                start = min(end, run.start + period * (run.copies if worth else max(1, run.copies - 1)))

    def _candidates(self) -> list[tuple[int, int, int]]:
        """Stretches in which the parts, wiring aside, recur with some period."""
        numbers: dict[Hashable, int] = {}
        kinds = numpy.array([numbers.setdefault(self._kind(part), len(numbers)) for part in self._parts])
        found, periods = [], dict[tuple[int, int], int]()
        for period in range(1, len(kinds) // 2 + 1):
            edges = numpy.flatnonzero(numpy.diff(kinds[:-period] == kinds[period:], prepend=False, append=False))
            starts, stops = edges[::2], edges[1::2] + period
            for start, stop in zip(
                *[each[stops - starts >= 2 * period].tolist() for each in (starts, stops)], strict=True
            ):
                # Wiring may have a longer period than the parts, but hardly one that is many times longer.
                if period <= _MOST_PHASES * periods.setdefault((start, stop), period):
                    found.append((start, stop, period))
        return sorted(found, key=lambda each: (self._before[each[0] + each[2]] - self._before[each[1]], each[2]))

    def _best(self, start: int, stop: int, period: int) -> _Run:
        """Of the places to begin at, the one with the most copies and the fewest edges between them."""
        ranked = []
        for first in range(start, min(start + min(period, _MOST_PHASES), stop - 2 * period + 1)):
            wiring, end = self._wiring(first, first + period, period) or [], first + period
            if self._wiring(first, first, period) == [wire if wire and not wire[0] else None for wire in wiring]:
                while end + period <= stop and self._wiring(first, end, period) == wiring:
                    end += period
            copies, carried = (end - first) // period, len({wire for wire in wiring if wire and wire[0]})
            ranked.append(((-copies, carried, not self._parts[first].weights), _Run(first, period, copies)))
        return min(ranked)[1] if ranked else _Run(stop, period, 0)

    def _wiring(self, first: int, start: int, period: int) -> list[Wire] | None:
        """Of the copy at `start`, in a run that begins at `first`. None if it reads further back in the run."""
        wires: list[Wire] = []
        for port in (p for blocks in self._blocks[start : start + period] for block in blocks for p in block.operands):
            place, turn = self._made.get(port.value, (-1, 0))
            if first <= place < start - period:
                return None
            back = int(place < start)
            wires.append((back, turn - self._first[start - back * period]) if place >= first else None)
        return wires

    def _is_worth(self, run: _Run) -> bool:
        if run.copies < 2:
            return False
        hidden = self._before[run.start + run.period * run.copies] - self._before[run.start + run.period]
        if hidden >= _FEWEST_HIDDEN.get(run.copies, _USUALLY_HIDDEN):
            return True
        copy, wiring = (
            self._parts[run.start :][: run.period],
            self._wiring(run.start, run.start + run.period, run.period),
        )
        stacked = any(part.weights for part in copy) and any(wire and wire[0] for wire in wiring or ())
        return self._eager and stacked and (run.copies > 2 or any(isinstance(part, Box) for part in copy))

    def _by_state(self, run: _Run) -> Iterator[_Run]:
        copies = {
            at: self._parts[at : at + run.period]
            for at in range(run.start, run.start + run.period * run.copies, run.period)
        }
        for _, alike in itertools.groupby(copies, lambda at: self._state(copies[at])):
            stages = [(seats, list(group)) for seats, group in itertools.groupby(alike, lambda at: _seats(copies[at]))]
            # The one to stay open is not cut in two by a stage's end, if there is such a one.
            shown = min(stages, key=lambda stage: len({each.workers for each in stage[0]}) > 1)[1]
            for _, starts in stages:
                if len(starts) > 1 or starts is not shown:
                    yield _Run(starts[0], run.period, len(starts), closed=starts is not shown)

    def _kind(self, part: Any) -> Hashable:
        layer = part.layer if part.weights else NUMBER.sub("0", part.layer)
        words = (_COUNTER.sub("", part.name), layer, NUMBER.sub("0", part.description or ""), part.attributes)
        if isinstance(part, Box):
            return words, part.spread_over, tuple(map(self._kind, part.parts))
        forms = tuple(self._values[value].form for value in part.made)
        return words, part.role, len(part.operands), forms, tuple(weight.shape for weight in part.weights)

    def _state(self, parts: list[Part]) -> list[Any]:
        state: list[Any] = []
        for part in walk(parts):
            state += [part.pin, part.recompute, part.alarms and part, [weight.frozen for weight in part.weights]]
            if isinstance(part, Block):
                values = [self._values[port.value] for port in part.results]
                readings = [r for value in values if (seen := value.measurement) for r in (seen.value, seen.grad)]
                state += [[value.reached for value in values], [r and r.flaw for r in readings]]
        return state
