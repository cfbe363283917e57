"""Each node's rank: every edge leads to a higher one. A block has one rank in all views."""

import graphlib
from collections import defaultdict

from graphmod.diagrams.sheet import Sheet

_MOST_DETOUR = 12  # Ranks by which an input's or an output's edge may grow, so that it lines up with the others.

Key = float | str  # A block's turn, the name of a sum or fork, or that of a box for its last rank.


def ranks_of(sheet: Sheet) -> dict[str, int]:
    """A source is as late as it can be, near what reads it. All else is as early as it can be.

    What reads from a box comes after all of it. A box begins after all that it reads, unless that would make the
    picture longer.
    """
    keys: dict[str, Key] = {name: name if turn % 1 else turn for name, turn in sheet.turns.items()}
    around: dict[str, list[str]] = {sheet.root.name: []}
    for cluster in sheet.root.clusters():
        names = [item if isinstance(item, str) else item.name for item in cluster.items]
        around |= {name: [*around[cluster.name], cluster.name] for name in names}
    above: dict[Key, dict[Key, int]] = {key: {} for key in keys.values()}  # With the least number of ranks between.
    reads = defaultdict[str, list[Key]](list)  # Of each box.
    for edge in (edge for edge in sheet.edges if edge.upper != edge.lower):
        left = next((box for box in around[edge.upper] if box not in around[edge.lower]), None)
        above[keys[edge.lower]][left or keys[edge.upper]] = 1
        above.setdefault(left or keys[edge.upper], {})
        for box in set(around[edge.lower]) - set(around[edge.upper]):
            reads[box].append(keys[edge.upper])
    boxes = defaultdict[Key, set[str]](set)
    for name, key in keys.items():
        boxes[key].update(around[name])
        for end in above.keys() & around[name]:
            above[end][key] = 0
    order = list(graphlib.TopologicalSorter(above).static_order())

    ranks: dict[Key, int] = {}
    for key in order:
        ranks[key] = max((ranks[each] + step for each, step in above[key].items()), default=0)
    limits: dict[Key, int] = {}
    for key in reversed(order):
        ranks[key] = limits.get(key, ranks[key])
        limits |= {each: min(limits.get(each, ranks[key]), ranks[key] - step) for each, step in above[key].items()}
    latest: dict[str, int] = {}
    for key, own in boxes.items():
        latest |= {box: min(latest.get(box, ranks[key]), ranks[key]) for box in own}
    ranks |= {keys[name]: 0 for view in sheet.views for name in view.top if ranks[keys[name]] <= _MOST_DETOUR}
    for key in sorted(order, key=ranks.__getitem__):
        if above[key]:
            floors = [min(latest[box], max((ranks[each] + 1 for each in reads[box]), default=0)) for box in boxes[key]]
            ranks[key] = max([*floors, *[ranks[each] + step for each, step in above[key].items()]])
    ends = [keys[name] for view in sheet.views for name in view.bottom]
    last = max((ranks[key] for key in ends), default=0)
    ranks |= {key: last for key in ends if last - ranks[key] <= _MOST_DETOUR}
    dense = {rank: place for place, rank in enumerate(sorted({ranks[key] for key in keys.values()}))}
    return {name: dense[ranks[key]] for name, key in keys.items()}
