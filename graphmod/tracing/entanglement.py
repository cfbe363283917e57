"""Finding the steps that talk to each other outside the graph, through Python state that they share.

No edge orders such steps, so they must run in program order and in one process. This goes by the names in the
user's code. What is only added to, such as a log, or only read, such as a configuration, entangles nothing.
"""

from collections.abc import Hashable, Sequence

import networkx

from graphmod.ir.steps import Step
from graphmod.tables import leaves
from graphmod.tracing.snapshot import Snapshot


def entangled(steps: Sequence[Step]) -> list[list[Step]]:
    """Groups of two or more steps, each in program order, in which one may write what another reads."""
    accesses = {
        place: Snapshot(leaves((step.target, step.args, step.kwargs))).accesses()
        for place, step in enumerate(steps)
        if not step.is_standard()
    }
    state = set().union(*[written for _, written in accesses.values()])
    state &= set().union(*[read & state for read, _ in accesses.values()])
    first: dict[Hashable, int] = {}
    groups = networkx.utils.UnionFind(accesses)
    for place, (read, written) in accesses.items():
        for item in (read | written) & state:
            groups.union(place, first.setdefault(item, place))
    ordered = sorted(sorted(group) for group in groups.to_sets() if len(group) > 1)
    return [[steps[place] for place in group] for group in ordered]
