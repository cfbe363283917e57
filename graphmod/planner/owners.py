"""Choosing the owners of weights, so that no device has more than its share of gradients and optimizer state."""

from collections.abc import Sequence

from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Job, Workers


def balance(sizes: Sequence[float], choices: Sequence[Sequence[int]], rooms: Sequence[float] = ()) -> list[int]:
    """For each item, one of the devices in its `choices`: the least free first, then the largest to the emptiest.

    With their `rooms`, that is the one which is then filled to the least share.
    """
    loads = [0.0] * (1 + max((max(each) for each in set(map(tuple, choices))), default=0))
    owners = [0] * len(sizes)
    for item in sorted(range(len(sizes)), key=lambda item: (len(choices[item]), -sizes[item])):
        # A tie goes to the last device, since the first also gets the outputs.
        fills = {at: (loads[at] + sizes[item]) / rooms[at] for at in choices[item]} if rooms else loads
        owners[item] = min(reversed(choices[item]), key=fills.__getitem__)
        loads[owners[item]] += sizes[item]
    return owners


def choose_owners(job: Job, cluster: Cluster, meshes: Sequence[Workers]) -> list[int]:
    """For each parcel, a worker of the first task that uses it. A pin comes before that."""
    choices: dict[int, Workers] = {}
    for index in sorted(job.nodes, key=lambda index: not job.tasks[index].pinned):
        for weight in job.tasks[index].weights:
            choices.setdefault(job.weights[weight].parcel, meshes[index])
    busy = tuple(sorted({worker for mesh in set(meshes) for worker in mesh})) or (0,)
    wanted = [choices.get(parcel, busy) for parcel in range(job.parcels)]
    if cluster.ranks:  # Every rank that uses a weight holds it.
        return [mesh[0] for mesh in wanted]
    sizes = [0.0] * job.parcels
    for each in job.weights:
        sizes[each.parcel] += each.size * (1 + each.trained) + each.state
    firsts = {mesh: tuple({cluster.devices[worker]: worker for worker in mesh}.values()) for mesh in set(wanted)}
    rooms = [capacity or 1e18 for capacity in cluster.capacities] if cluster.rooms_differ() else []
    return balance(sizes, [firsts[mesh] for mesh in wanted], rooms)
