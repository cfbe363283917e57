"""The exact search, after Tarnawski et al. (2020).

A *prefix* is a set of units that holds the predecessors of each. A contiguous placement is a chain of prefixes from
none to all, and a stage is the difference of two. Its load depends only on those two, so the fewest stages under a
limit are a shortest path, found here breadth first.
"""

import numpy as np
from numpy.typing import NDArray

from graphmod.planner.search.budget import Budget
from graphmod.planner.search.problem import Placement, Problem

MOST_PREFIXES = 150_000
MOST_CELLS = 80_000_000
"""Bounds the tables, which have a byte for each prefix and unit or net."""
ROWS, COLUMNS = 128, 2048
"""Pairs of prefixes are compared in blocks that fit a cache."""
BARRED = 2.0**60

Indices = NDArray[np.intp]


def list_prefixes(problem: Problem, budget: Budget) -> list[int] | None:
    """Every prefix as a bit mask, the empty one first. None if there are too many."""
    most = min(MOST_PREFIXES, MOST_CELLS // (len(problem) + len(problem.nets)))
    if len(problem) >= most:
        return None
    needs = [sum(1 << other for other in others) for others in problem.predecessors]
    prefixes = []
    stack = [(0, [unit for unit, mask in enumerate(needs) if not mask])]
    while stack:
        prefix, ready = stack.pop()
        prefixes.append(prefix)
        # Each subset of the ready units makes another prefix.
        if len(prefixes) + (1 << len(ready)) - 1 > most or budget.spent:
            return None
        for position, unit in enumerate(ready):
            grown = prefix | 1 << unit
            freed = [other for other in problem.successors[unit] if needs[other] & grown == needs[other]]
            stack.append((grown, ready[position + 1 :] + freed))
            budget.spend(2 + len(problem.successors[unit]) / 4)
    return prefixes


class Lattice:
    """Tables with a column for each prefix, in order of time."""

    def __init__(self, problem: Problem, prefixes: list[int], budget: Budget) -> None:
        self.problem, self.budget = problem, budget
        width = len(problem) // 8 + 1
        packed = np.frombuffer(b"".join(mask.to_bytes(width, "little") for mask in prefixes), np.uint8)
        holds = np.unpackbits(packed.reshape(-1, width).T.copy(), axis=0, count=len(problem), bitorder="little")
        time, memory = np.zeros(len(prefixes)), np.zeros(len(prefixes))
        for unit, row in enumerate(holds):
            time += row * float(problem.time[unit])
            memory += row * problem.memory[unit]
        order = np.lexsort((holds.sum(axis=0), time))
        self.holds, self.time, self.memory = holds.take(order, axis=1).view(bool), time[order], memory[order]

        # How many ends of each net a prefix holds, or 0 if it holds all; and the cost of the nets that it so cuts.
        widest = max((len(net.units) for net in problem.nets), default=0)
        self.ends = np.zeros((len(problem.nets), len(prefixes)), np.min_scalar_type(widest))
        self.cut = np.zeros(len(prefixes))
        for row, (cost, units) in zip(self.ends, problem.nets, strict=True):
            self.holds[list(units)].sum(axis=0, dtype=row.dtype, out=row)
            row[row == len(units)] = 0
            self.cut += (row > 0) * float(cost)
        self.costs = np.array([net.cost for net in problem.nets], float)
        budget.spend(len(prefixes) * (len(problem) + len(problem.nets)) / 150 + 10 * problem.size)

    def cut_under(self, limit: int) -> Placement | None:
        """A placement that fits with no load above `limit`. None if there is none, or if the budget ran out."""
        devices, whole = self.problem.devices, len(self.time) - 1
        peaks = np.full(whole + 1, np.inf)
        peaks[0] = 0
        parents = np.zeros(whole + 1, np.intp)
        frontier: Indices = np.zeros(1, np.intp)
        # A prefix is of use only if the devices before it can do its work, and those after it the rest.
        done, to_do = self.time + self.cut, self.time[whole] - self.time + self.cut
        to_hold = self.memory[whole] - self.memory
        for used in range(1, devices + 1):
            spare = devices - used
            useful = np.isinf(peaks) & (done <= float(used * limit)) & (to_do <= float(spare * limit))
            targets = np.flatnonzero(useful & (to_hold <= (spare and spare * self.problem.capacity)))
            self.budget.spend(30 + whole / 200)
            for row in range(0, len(frontier), ROWS):
                sources = frontier[row : row + ROWS]
                near = (targets > sources[0]) & (self.time[targets] <= self.time[sources[-1]] + limit)
                self._advance(sources, targets[near], limit, peaks, parents)
                if self.budget.spent:
                    return None
            frontier = targets[np.isfinite(peaks[targets])]
            if np.isfinite(peaks[whole]):
                return self._trace(parents)
            if not len(frontier):
                break
        return None

    def _advance(
        self, sources: Indices, targets: Indices, limit: int, peaks: NDArray[np.float64], parents: Indices
    ) -> None:
        """Record, for each target, the stage from a source that reaches it with the lowest peak."""
        if not len(targets):
            return
        holds, ends = self.holds[:, sources], self.ends[:, sources]
        # A target must contain the source. Of the core that all sources share, its last units imply the rest.
        holders = holds.sum(axis=1)
        core = (holders == len(sources)).tolist()
        holders[[a for a, b in self.problem.arcs if core[b]]] = 0
        units = np.flatnonzero(holders)
        # A stage pays for the cuts at both its ends, except that a net in both cuts is paid once, or not at all if
        # the stage has no part in it: that is, if both prefixes hold as many of its ends.
        nets = np.flatnonzero(ends.any(axis=1))
        states = [(net, count) for net in nets for count in np.unique(ends[net]) if count]
        state_nets = np.array([net for net, _ in states], np.intp)
        state_counts = np.array([count for _, count in states], ends.dtype)[:, None]
        weights = np.concatenate([np.full(len(units), BARRED), -self.costs[nets], -self.costs[state_nets]])
        left = np.concatenate([holds[units], ends[nets] > 0, ends[state_nets] == state_counts]) * weights[:, None]
        self.budget.spend(100 + self.problem.size / 3 + 8 * len(nets))

        for column in range(0, len(targets), COLUMNS):
            block = targets[column : column + COLUMNS]
            lacks = ~self.holds[np.ix_(units, block)]
            cuts, counts = self.ends[np.ix_(nets, block)] > 0, self.ends[np.ix_(state_nets, block)]
            right = np.concatenate([lacks, cuts, counts == state_counts])
            matter = right.any(axis=1)
            loads = right[matter].T.astype(float) @ left[matter]
            loads += self.cut[sources] - self.time[sources]
            loads += (self.cut[block] + self.time[block])[:, None]
            if self.memory[-1] > self.problem.capacity:
                loads[self.memory[block, None] - self.memory[sources] > self.problem.capacity] = BARRED
            np.maximum(loads, peaks[sources], out=loads)
            best = loads.argmin(axis=1)
            reached = loads[np.arange(len(block)), best]
            better = (reached <= limit) & (reached < peaks[block])
            peaks[block[better]], parents[block[better]] = reached[better], sources[best[better]]
            self.budget.spend(80 + right.size / 120 + loads.size * (100 + int(matter.sum())) / 20_000)

    def _trace(self, parents: Indices) -> Placement:
        chain = [len(parents) - 1]
        while parent := int(parents[chain[-1]]):
            chain.append(parent)
        return [int(stage) for stage in (~self.holds[:, chain]).sum(axis=1)]
