"""The price of weights that are sharded, and gathered for use: in memory, in copies, and in waiting for the links.

As in `distributed/unsharder.py`, the weights of each use are gathered during the one before it, and its gradients are
summed and scattered during the one after.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphmod.planner.buckets import gather_buckets, gather_limit, joins_gather
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Cost, Job, Workers

_CALL_SECONDS = 1.6e-4  # The host's, for each collective.


class Gathering(NamedTuple):
    """For the weights of some tasks. Bytes are of one lane, and seconds are on the links or of `packing` them."""

    size: float = 0.0
    trained: float = 0.0
    gather: float = 0.0
    scatter: float = 0.0
    packing: float = 0.0


class Waits(NamedTuple):
    """Of one pass: the seconds of its `first` gather, its waits after that, and how early it is for the next pass."""

    first: float
    inner: float
    ahead: float

    def after(self, ahead: float) -> tuple[float, float]:
        """Its waits if the links are so far `ahead`, and how far they are then."""
        if not self.first:
            return 0.0, ahead + self.ahead
        return max(0.0, self.first - ahead) + self.inner, self.ahead


@dataclass
class _Use:
    places: list[int] = field(default_factory=list)  # Among a stage's tasks, up to the next use.
    tasks: list[int] = field(default_factory=list)  # Those that gather.
    filled: float = 0.0


def peers(job: Job, index: int, workers: Workers, spread: int | None) -> Workers:
    """The first worker and those with whom it gathers. Each lane gathers only its own slices."""
    return workers[: spread : job.lanes(index)]


def gathering(job: Job, cluster: Cluster, tasks: Sequence[int], workers: Workers, spread: int | None) -> Gathering:
    """Large weights have a collective each, and need no copy where the backend makes none."""
    users = {each: index for index in tasks for each in job.tasks[index].weights}
    users = {at: by for at, by in users.items() if len(peers(job, by, workers, spread)) <= job.weights[at].gatherable}
    weights = [job.weights[each] for each in users]
    kinds = [(job.lanes(index), job.weights[each].trained) for each, index in users.items()]
    rings = {lanes: workers[:spread:lanes] for lanes, _ in set(kinds)}
    shards = [weight.size // len(rings[lanes]) for weight, (lanes, _) in zip(weights, kinds, strict=True)]
    totals = [0.0] * len(Gathering._fields)
    for bucket in gather_buckets(kinds, shards):
        (lanes, trained), size = kinds[bucket[0]], sum(weights[place].size for place in bucket)
        seconds = cluster.collective(rings[lanes], size, beside=lanes)
        copies = 3 if len(bucket) > 1 or cluster.hardware.kind == "cpu" else 3 / len(rings[lanes])
        own = (size, size * trained, seconds, seconds * trained, _CALL_SECONDS + copies * size / cluster.bandwidth)
        totals = [total + each for total, each in zip(totals, own, strict=True)]
    return Gathering(*totals)


class Gathers:
    """Those of one stage. `costs` are its tasks', with their packing and with the room for two uses."""

    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        tasks: dict[int, Cost],
        gathered: Collection[int],
        workers: Workers,
        spread: int | None,
        *,
        recomputed: bool,
    ) -> None:
        self.costs, self._overlap = list(tasks.values()), cluster.overlap
        self._uses, self._recomputed = _uses(job, list(tasks), gathered, recomputed=recomputed), recomputed
        self._each = [gathering(job, cluster, use.tasks, workers, spread) for use in self._uses if use.tasks]
        indices = list(tasks)
        for number, (use, own) in enumerate(zip(self._uses, self._each, strict=False)):
            around = self._each[max(0, number - 1) : number] + self._each[number + 1 : number + 2] or [own]
            held = own.size + max(each.size for each in around)
            grads = own.trained + max(each.trained for each in around)
            for place in use.places:
                cost, packing = self.costs[place], own.packing * (indices[place] == use.tasks[0])
                self.costs[place] = cost._replace(
                    forward=cost.forward + packing,
                    backward=cost.backward + 2 * packing * bool(cost.backward),
                    forward_peak=cost.forward_peak + held,
                    backward_peak=cost.backward_peak + held + max(0, grads - job.gradient_bytes[indices[place]]),
                    deferred=0.0,
                )

    def waits(self, *, backward: bool) -> Waits:
        """A span's backward begins with its forward, whose last two uses are still there."""
        turns = []  # Each use's gather, its computing, and its scatter.
        for use, own in zip(self._uses, self._each or [Gathering()], strict=True):
            turns.append((own.gather, sum(self.costs[place].forward for place in use.places), 0.0))
        if backward:
            turns = turns if self._recomputed else []
            for number, (use, own) in enumerate(zip(self._uses[::-1], self._each[::-1] or [Gathering()], strict=True)):
                seconds = sum(self.costs[place].backward for place in use.places)
                kept = self._recomputed and number < 2
                turns.append((0.0 if kept or not seconds else own.gather, seconds, own.scatter))
        inner = ahead = 0.0
        for number, (gather, seconds, scatter) in enumerate(turns):
            inner += max(0.0, gather - ahead) * bool(number)
            ahead = (0.0 if gather else max(0.0, ahead)) + self._overlap * seconds - scatter
        return Waits(turns[0][0], inner, ahead)


def _uses(job: Job, tasks: list[int], gathered: Collection[int], *, recomputed: bool) -> list[_Use]:
    uses, limit = [_Use()], gather_limit(job.whole_weight_bytes, recomputed=recomputed)
    for place, index in enumerate(tasks):
        if index in gathered:
            size = sum(job.weights[each].size for each in job.tasks[index].weights) * job.lanes(index)
            if uses[-1].tasks and not joins_gather(uses[-1].filled, size, limit):
                uses.append(_Use())
            uses[-1].tasks.append(index)
            uses[-1].filled += size
        uses[-1].places.append(place)
    return uses
