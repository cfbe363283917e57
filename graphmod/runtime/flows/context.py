"""What all the flows of one program have in common."""

import functools
from collections.abc import Callable
from typing import Any

from graphmod.analysis.entanglement import entangled
from graphmod.analysis.forms import Cut
from graphmod.ir.steps import Lowered, Step
from graphmod.runtime.call import Team
from graphmod.runtime.flows.seating import Seating
from graphmod.runtime.protection import Protection
from graphmod.runtime.region import ShardCall
from graphmod.runtime.replicas import Replicas

Specialise = Callable[[ShardCall], Callable[..., Any]]


class Context:
    """With a `rank`, only that worker is in this process. `specialise` may put another call in place of a shard's."""

    def __init__(
        self,
        lowered: Lowered,
        seating: Seating,
        team: Team,
        rank: int | None = None,
        specialise: Specialise | None = None,
    ) -> None:
        self.lowered, self.names, self.seats = lowered, lowered.names, seating.seats
        self.specialise: Specialise = specialise or (lambda call: call)
        self.compile = team.compile
        self.protection = Protection(lowered)
        self.stored = self.protection.stored
        self.last_read = lowered.last_reads()
        self._team, self._rank = team, rank

    @functools.cached_property
    def entangled(self) -> list[list[Step]]:
        return entangled(self.lowered.steps)

    def replicas(self, cut: Cut) -> dict[int, Replicas]:
        return self._team.replicas(cut, self._rank)
