"""The simulator: a candidate's step time and peak memory, from numbers alone."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Candidate, Job
from graphmod.planner.memory import Usage, memory_use
from graphmod.planner.program import SimulatedProgram
from graphmod.planner.timing import Timing, time_step
from graphmod.planner.unequal import choose_shares, levels

SCHEDULED_MARGIN = 1.15


@dataclass(eq=False)
class Outcome:
    program: SimulatedProgram
    timing: Timing
    usage: list[Usage]

    @property
    def candidate(self) -> Candidate:
        return self.program.candidate

    @property
    def time(self) -> float:
        return self.timing.total

    @cached_property
    def fullest(self) -> int:
        """The worker that comes nearest to its limit, or with no limits, that holds most."""
        capacities = self.program.cluster.capacities
        return max(range(len(self.usage)), key=lambda at: self.usage[at].peak / (capacities[at] or 1e30))

    @property
    def margin(self) -> float:
        """When tensors are freed depends on timing, so a plan fits only if this many times its peak would."""
        return SCHEDULED_MARGIN if self.program.scheduled else 1.05

    @property
    def needed(self) -> float:
        return self.usage[self.fullest].peak * self.margin

    @property
    def load(self) -> float:
        """The share of the fullest device's memory that is needed."""
        capacity = self.program.cluster.capacities[self.fullest]
        return self.needed / capacity if capacity else 0.0

    @property
    def fits(self) -> bool:
        return self.load <= 1


def simulate(job: Job, cluster: Cluster, candidate: Candidate) -> Outcome:
    if shares := choose_shares(job, cluster, candidate):
        cluster = dataclasses.replace(cluster, shares=shares, degree=job.degree)
    program = SimulatedProgram(job, cluster, candidate)
    usage = memory_use(program)
    for level in reversed(levels(shares)[:-1]) if shares else ():
        less = memory_use(SimulatedProgram(job, dataclasses.replace(cluster, level=level), candidate))
        # Workers on one device hold as much as the one with most rows makes them.
        full = {cluster.pool(worker) for worker, share in enumerate(shares) if share > level}
        usage = [each if cluster.pool(worker) in full else less[worker] for worker, each in enumerate(usage)]
    return Outcome(program, time_step(program), usage)
