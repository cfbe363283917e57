"""The placement problem as plain lists, and its cost model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

Placement = list[int]
"""The device of each unit. In a contiguous one, no arc leads to a lower device."""

Arc = tuple[int, int]


class Net(NamedTuple):
    """A tensor. It costs each device that holds some, but not all, of the units that make or read it."""

    cost: int
    units: tuple[int, ...]


class Score(NamedTuple):
    """Lower is better, and fitting comes before speed."""

    overflow: float
    peak: int


@dataclass(frozen=True)
class Problem:
    """Units to place, each made of one or more nodes.

    Times and costs are whole ticks, few enough that their sums are exact in float64 in any order.
    """

    devices: int
    capacity: float
    time: list[int]
    memory: list[float]
    nets: list[Net]
    arcs: list[Arc]
    """`(a, b)`: the device of `a` may not come after the device of `b`."""
    unit_of: list[int]
    """For each node, its unit."""
    heads: list[int]
    """For each unit, the node that the others joined."""

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def size(self) -> int:
        """The work of one pass over the problem."""
        return len(self.unit_of) // 8 + len(self) + len(self.arcs) + sum(len(net.units) for net in self.nets)

    @cached_property
    def successors(self) -> list[list[int]]:
        return self._by_unit(self.arcs)

    @cached_property
    def predecessors(self) -> list[list[int]]:
        return self._by_unit((b, a) for a, b in self.arcs)

    @cached_property
    def nets_of(self) -> list[list[int]]:
        return self._by_unit((unit, index) for index, net in enumerate(self.nets) for unit in net.units)

    @cached_property
    def floor(self) -> int:
        """No placement has a lower peak."""
        return max(max(self.time), -(-sum(self.time) // self.devices))

    @cached_property
    def ceiling(self) -> int:
        """No placement has a higher peak."""
        return sum(self.time) + sum(net.cost for net in self.nets)

    def _by_unit(self, pairs: Iterable[tuple[int, int]]) -> list[list[int]]:
        lists: list[list[int]] = [[] for _ in self.time]
        for unit, item in pairs:
            lists[unit].append(item)
        return lists

    def loads(self, placement: Placement) -> list[int]:
        loads = [0] * self.devices
        for device, time in zip(placement, self.time, strict=True):
            loads[device] += time
        for cost, units in self.nets:
            if len(holders := {placement[unit] for unit in units}) > 1:
                for device in holders:
                    loads[device] += cost
        return loads

    def usage(self, placement: Placement) -> list[float]:
        usage = [0.0] * self.devices
        for device, memory in zip(placement, self.memory, strict=True):
            usage[device] += memory
        return usage

    def score(self, placement: Placement) -> Score:
        overflow = sum(used - self.capacity for used in self.usage(placement) if used > self.capacity)
        return Score(overflow, max(self.loads(placement)))

    def to_nodes(self, placement: Placement) -> list[int]:
        return [placement[unit] for unit in self.unit_of]

    def from_nodes(self, devices: Sequence[int]) -> Placement:
        return [devices[head] for head in self.heads]

    def merge(self, into: Sequence[int]) -> "Problem":
        """The problem in which each unit joins the unit `into[unit]`, which itself stays where it is."""
        numbers = {head: number for number, head in enumerate(dict.fromkeys(into))}
        new = [numbers[head] for head in into]
        time, memory = [0] * len(numbers), [0.0] * len(numbers)
        for unit, number in enumerate(new):
            time[number] += self.time[unit]
            memory[number] += self.memory[unit]
        costs: dict[tuple[int, ...], int] = {}
        for cost, units in self.nets:
            if cost and len(ends := tuple(sorted({new[unit] for unit in units}))) > 1:
                costs[ends] = costs.get(ends, 0) + cost
        return Problem(
            devices=self.devices,
            capacity=self.capacity,
            time=time,
            memory=memory,
            nets=[Net(cost, ends) for ends, cost in costs.items()],
            arcs=sorted({(new[a], new[b]) for a, b in self.arcs if new[a] != new[b]}),
            unit_of=[new[unit] for unit in self.unit_of],
            heads=[self.heads[head] for head in numbers],
        )
