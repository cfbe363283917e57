"""A placement that changes one unit at a time, with its loads kept up to date."""

from collections import Counter

from graphmod.planner.search.problem import Placement, Problem, Score


class Walk:
    """The peak ignores every device but one, so moves are judged by a smooth energy instead.

    It is the sum over devices of `(load / scale) ** power / power`, plus `penalty` for each byte that does not fit.
    """

    def __init__(self, problem: Problem, start: Placement, scale: int, power: float, penalty: float) -> None:
        self.problem, self.scale, self.power, self.penalty = problem, scale, power, penalty
        self.place, self.loads, self.usage = list(start), problem.loads(start), problem.usage(start)
        self.overfull = {device for device, used in enumerate(self.usage) if used > problem.capacity}
        self._record()
        # For each unit: its nets of two ends as (other end, cost), and the rest as (cost, other ends, ends by device).
        self.pairs: list[list[tuple[int, int]]] = [[] for _ in start]
        self.shared: list[list[tuple[int, int, dict[int, int]]]] = [[] for _ in start]
        for cost, units in problem.nets:
            if len(units) == 2:
                self.pairs[units[0]].append((units[1], cost))
                self.pairs[units[1]].append((units[0], cost))
            else:
                link = (cost, len(units) - 1, dict(Counter(start[unit] for unit in units)))
                for unit in units:
                    self.shared[unit].append(link)

    def span(self, unit: int) -> tuple[int, int]:
        """The lowest and highest device that the arcs allow `unit`."""
        place, low, high = self.place, 0, self.problem.devices - 1
        for other in self.problem.predecessors[unit]:
            if place[other] > low:
                low = place[other]
        for other in self.problem.successors[unit]:
            if place[other] < high:
                high = place[other]
        return low, high

    def weigh(self, unit: int, new: int) -> tuple[float, int, int]:
        """If `unit` moved to `new`: the rise in energy, and the loads of the devices that it left and joined."""
        problem, place, loads, scale, power = self.problem, self.place, self.loads, self.scale, self.power
        old, time = place[unit], problem.time[unit]
        left, joined = loads[old] - time, loads[new] + time
        for other, cost in self.pairs[unit]:
            there = place[other]
            left += cost if there == old else -cost
            joined += -cost if there == new else cost
        for cost, others, held in self.shared[unit]:
            staying, waiting = held[old] - 1, held.get(new, 0)
            left += cost * ((staying > 0) - (staying < others))
            joined += cost * ((waiting < others) - (waiting > 0))
        rise = (left / scale) ** power + (joined / scale) ** power
        rise = (rise - (loads[old] / scale) ** power - (loads[new] / scale) ** power) / power
        if need := problem.memory[unit]:
            if (excess := self.usage[new] + need - problem.capacity) > 0:
                rise += self.penalty * min(need, excess)
            if (excess := self.usage[old] - problem.capacity) > 0:
                rise -= self.penalty * min(need, excess)
        return rise, left, joined

    def move(self, unit: int, new: int, left: int, joined: int) -> None:
        """Move `unit`, given the loads from `weigh`."""
        old, loads, peak = self.place[unit], self.loads, self.score.peak
        self.at_peak += (left >= peak) + (joined >= peak) - (loads[old] >= peak) - (loads[new] >= peak)
        self.place[unit], loads[old], loads[new] = new, left, joined
        for _, _, held in self.shared[unit]:
            held[old] -= 1
            held[new] = held.get(new, 0) + 1
        if need := self.problem.memory[unit]:
            self.usage[old] -= need
            self.usage[new] += need
            if self.usage[old] <= self.problem.capacity:
                self.overfull.discard(old)
            if self.usage[new] > self.problem.capacity:
                self.overfull.add(new)

    def keep_if_best(self) -> None:
        if self.score.overflow:
            if self._overflow() < self.score.overflow:
                self._record()
        elif not self.at_peak and not self.overfull:
            self._record()

    def _overflow(self) -> float:
        return sum(self.usage[device] - self.problem.capacity for device in sorted(self.overfull))

    def _record(self) -> None:
        self.best, self.score = list(self.place), Score(self._overflow(), max(self.loads))
        # Counting the devices at or above the best peak spares a pass over all of them after each move.
        self.at_peak = self.loads.count(self.score.peak)
