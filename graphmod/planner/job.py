"""A training step as numbers: what the planner knows of a graph, and the placements that it weighs."""

import bisect
import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from graphmod.planner.plan import WeightSlices

Workers = tuple[int, ...]


class Cost(NamedTuple):
    """Of one node for some number of rows, in seconds and bytes. Peaks count only what the pass itself allocates."""

    forward: float = 0.0
    backward: float = 0.0
    forward_host: float = 0.0  # The part of `forward` that holds the interpreter's lock.
    output: float = 0.0
    fresh: float = 0.0  # The part of `output` that is no view of an operand.
    saved: float = 0.0  # Kept for backward, besides operands and output.
    forward_peak: float = 0.0
    backward_peak: float = 0.0  # With the gradients of operands and weights.
    lean_peak: float = 0.0  # The same if each weight's gradient, once made, replaces a copy of that weight.
    deferred: float = 0.0  # The share of `backward` that can be left to a weight half.
    waiting: float = 0.0  # What is then kept for that half: layers' inputs, and their results' gradients.

    arithmetic: float = 0.0  # The share of its time that goes to arithmetic, and not to reading and writing.


@dataclass(eq=False)
class Curve:
    """Costs at a few numbers of rows, in rising order, and straight lines in between."""

    rows: tuple[int, ...]
    costs: tuple[Cost, ...]
    _known: dict[int, Cost] = field(default_factory=dict)

    def at(self, rows: int) -> Cost:
        if rows not in self._known:
            high = min(bisect.bisect_left(self.rows, rows), len(self.rows) - 1)
            low = max(high - 1, 0)
            share = 1 if low == high else (rows - self.rows[low]) / (self.rows[high] - self.rows[low])
            pairs = zip(self.costs[low], self.costs[high], strict=True)
            self._known[rows] = Cost(*[first + (second - first) * share for first, second in pairs])
        return self._known[rows]


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer. Modules that must keep their tensors on one device form a `parcel`."""

    size: int
    parcel: int
    trained: bool = False
    state: float = 0.0  # The optimizer's bytes.
    update: float = 0.0  # The optimizer's seconds.
    cast: float = 0.0  # The bytes of the copy that autocast keeps of it while a step lasts.
    sliced: bool = False  # Each lane of a group holds a slice of it, and these figures are of the largest.
    calling: float = 0.0  # The part of `update` that a smaller piece takes too.
    gatherable: float = math.inf  # Over how many workers it can be sharded. Otherwise each has all of it.

    def update_of(self, share: float) -> float:
        return self.update * share + min(self.calling, self.update) * (1 - share)


@dataclass(frozen=True, eq=False)
class Task:
    """A node or an input. It refers to others by their places in `Job.tasks`."""

    name: str
    layer: str
    curve: Curve
    rows: int = 1  # In its batch.
    reads: tuple[int, ...] = ()
    weights: tuple[int, ...] = ()
    specs: str = ""  # Its shapes and dtypes, in words.
    given: bool = False  # It is an input.
    home: int | None = None  # The worker whose device an input is on already.
    known: bool = True  # Otherwise its shapes, and so its costs, are a guess.
    reason: str | None = None  # Why it needs the whole batch.
    copied: bool = False  # It has no rows, and each of its workers computes all of it.
    meets: bool = False  # It needs all shards at once, and so has no micro-batches.
    needs_grad: bool = False
    saves: frozenset[int] = frozenset()  # The values that it keeps for backward: operands, or its own.
    alias: int | None = None  # The operand whose memory its result shares.
    overwrites: bool = False  # It works in place on that operand.
    mesh: Workers | None = None  # Where the user has put it.
    pinned: bool = False
    group: int = 0  # Tasks of one group have one mesh.
    entangled: bool = False  # Its group shares Python state, so that mesh has one worker.
    borrowed: float = 0.0  # Bytes of operands that the user's code first gets copies of, if it runs whole.
    recomputed: bool = False  # At the user's wish. Its curve allows for that.
    is_loss: bool = False
    features: tuple[int, int] | None = None  # Inputs and outputs of a layer that can be sharded by rows or columns.
    gatherable: int = 0  # Over how many workers its weights can be divided along their first dimension.
    experts: int = 0  # How many it has that can be put on different ranks.
    routed: tuple[float, float] = (0.0, 0.0)  # The bytes that go to those, and that come back.
    strays: bool = False  # It trains tensors that none of its modules hold.
    layout: str | None = None  # The placement of its value within a group.
    collectives: tuple[tuple[str, float, float], ...] = ()  # In its groups: each kind's bytes in forward and backward.

    @property
    def whole(self) -> Cost:
        return self.curve.at(self.rows)

    @property
    def time(self) -> float:
        return self.whole.forward + self.whole.backward


@dataclass(eq=False)
class Job:
    """`tasks` has the inputs first, and then the nodes in program order.

    Where groups divide a task, each of its rows counts once for each lane, and costs what one lane does for it. So its
    workers share out its rows like any other's.
    """

    tasks: list[Task]
    weights: list[Weight]
    parcels: int
    outputs: tuple[int, ...]  # What is put together for the caller.
    training: bool
    streams: bool  # Whether the loss is a sum over rows, so that backward can start before the last micro-batch.
    scratch: tuple[float, float] = (0.0, 0.0)  # The optimizer's temporaries: times its largest weight, and times all.
    degree: int = 1
    parallelism: str | None = None
    slices: tuple[WeightSlices, ...] = ()

    def lanes(self, index: int) -> int:
        """Into how many slices a group cuts a task's weights."""
        return self.degree if any(self.weights[each].sliced for each in self.tasks[index].weights) else 1

    @cached_property
    def weight_bytes(self) -> float:
        return sum(each.size for each in self.weights)

    @cached_property
    def whole_weight_bytes(self) -> float:
        return sum(each.size * (self.degree if each.sliced else 1) for each in self.weights)

    @cached_property
    def nodes(self) -> range:
        return range(sum(task.given for task in self.tasks), len(self.tasks))

    @cached_property
    def rows(self) -> int:
        return max((task.rows for task in self.tasks), default=1)

    @cached_property
    def readers(self) -> list[list[int]]:
        readers: list[list[int]] = [[] for _ in self.tasks]
        for index in self.nodes:
            for source in self.tasks[index].reads:
                readers[source].append(index)
        return readers

    @cached_property
    def users(self) -> list[list[int]]:
        """The tasks that use each weight."""
        users: list[list[int]] = [[] for _ in self.weights]
        for index in self.nodes:
            for weight in self.tasks[index].weights:
                users[weight].append(index)
        return users

    @cached_property
    def gradient_bytes(self) -> list[int]:
        """For each task, of the weights that it trains."""
        sizes = [weight.size * weight.trained for weight in self.weights]
        return [sum(sizes[index] for index in task.weights) for task in self.tasks]

    @cached_property
    def lasting_bytes(self) -> list[float]:
        """For each task, its share of its weights with their gradients and optimizer state."""
        pairs = zip(self.weights, self.users, strict=True)
        shares = [(weight.size * (1 + weight.trained) + weight.state) / max(1, len(users)) for weight, users in pairs]
        return [sum(shares[index] for index in task.weights) for task in self.tasks]

    @cached_property
    def seconds(self) -> list[float]:
        """For each task, both passes over the whole batch and its share of the optimizer's step."""
        shares = [weight.update / max(1, len(users)) for weight, users in zip(self.weights, self.users, strict=True)]
        return [task.time + sum(shares[index] for index in task.weights) for task in self.tasks]

    @cached_property
    def arithmetic(self) -> float:
        """The share of the passes' time that goes to arithmetic."""
        return sum(task.time * task.whole.arithmetic for task in self.tasks) / (
            sum(task.time for task in self.tasks) or 1
        )

    def follows(self, index: int) -> bool:
        """Whether a node belongs with what it reads: it is the loss, or only a check that nothing reads."""
        task = self.tasks[index]
        return task.is_loss or not (task.weights or self.readers[index] or index in self.outputs)

    @cached_property
    def crossing_bytes(self) -> list[float]:
        """For each task, of the nodes' values that are made up to it and read after it."""
        changes = [0.0] * len(self.tasks)
        for index in self.nodes:
            if self.readers[index]:
                changes[index] += self.tasks[index].whole.output
                changes[self.readers[index][-1]] -= self.tasks[index].whole.output
        return list(itertools.accumulate(changes))

    @cached_property
    def kept_bytes(self) -> list[float]:
        """For each task, what it makes of the whole batch that lasts until backward."""
        saved = {value for task in self.tasks for value in task.saves}
        for index in reversed(self.nodes):
            if index in saved and (alias := self.tasks[index].alias) is not None:
                saved.add(alias)
        return [task.whole.saved + task.whole.fresh * (index in saved) for index, task in enumerate(self.tasks)]


@dataclass(frozen=True)
class Candidate:
    """A placement. `meshes` has the workers of each task, and is empty for an input."""

    strategy: str
    description: str
    meshes: tuple[Workers, ...]
    microbatches: int = 1
    shares: tuple[float, ...] = field(default=(), kw_only=True)  # Of the rows. By default they match the speeds.
    spans: dict[int, int] = field(default_factory=dict)
    shardings: dict[int, str] = field(default_factory=dict)
    schedule: str = "1f1b"
    spread: int | None = None  # So many neighbouring workers hold one copy of a gathered weight. By default, all.
