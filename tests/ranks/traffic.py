"""Recording what a rank really asks of `torch.distributed`."""

import contextlib

import pytest
import torch.distributed as dist

from graphmod.distributed.world import current_world
from graphmod.planner import deadlock
from graphmod.planner.schedule import Collective

# With the place of each one's `group` among its arguments.
COLLECTIVES = {
    "all_reduce": 2,
    "broadcast": 2,
    "all_to_all_single": 4,
    "all_gather_into_tensor": 2,
    "all_gather_single": 2,
    "reduce_scatter_tensor": 3,
    "reduce_scatter_single": 3,
}
ON_THE_HOST = ("isend", "irecv", "send", "recv", "all_gather_object", "broadcast_object_list")


class Traffic:
    def __init__(self):
        self.calls = []  # The name of each.
        self.data = []  # What would go through NCCL, as the deadlock check reads it.

    def collective(self, name, function):
        def noting(*args, **kwargs):
            self.calls.append(name)
            given = args[COLLECTIVES[name] :] or [kwargs.get("group")]
            group = given[0] or dist.group.WORLD
            ranks = tuple(dist.get_process_group_ranks(group))
            if len(ranks) > 1 and group is current_world()._groups.get((ranks, "data")):
                size = "" if name == "all_to_all_single" else args[0].nbytes
                self.data.append(Collective(f"{name} {size}", ranks))
            return function(*args, **kwargs)

        return noting

    def batch(self, function):
        def noting(operations):
            self.calls.append("batch_isend_irecv")
            rank, ends = dist.get_rank(), []
            for each in operations:
                sends = each.op is dist.distributed_c10d.isend
                ends.append(deadlock.PointToPoint(*(rank, each.peer)[:: 1 if sends else -1], each.tensor.nbytes))
            self.data.append(tuple(ends))
            return function(operations)

        return noting

    def other(self, name, function):
        return lambda *args, **kwargs: self.calls.append(name) or function(*args, **kwargs)

    def assert_cannot_deadlock(self):
        """All ranks call it together."""
        dist.all_gather_object(everyones := [None] * dist.get_world_size(), self.data)
        deadlock.check(dict(enumerate(everyones)))


@contextlib.contextmanager
def recorded():
    traffic = Traffic()
    with pytest.MonkeyPatch.context() as patch:
        for name in COLLECTIVES.keys() & set(dir(dist)):
            patch.setattr(dist, name, traffic.collective(name, getattr(dist, name)))
        for name in set(ON_THE_HOST) - {"isend", "irecv"}:  # A batch refuses any other function in their place.
            patch.setattr(dist, name, traffic.other(name, getattr(dist, name)))
        patch.setattr(dist, "batch_isend_irecv", traffic.batch(dist.batch_isend_irecv))
        yield traffic
