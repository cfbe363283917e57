"""`Plan`: where a graph's weights live and its nodes run, what that is predicted to cost, and why it was chosen."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from graphmod.planner import axes, consistency, plan_file, report


@dataclass(frozen=True)
class NodePlan:
    """Where one node, or one layer of an opened container, runs for the example.

    `placement` is `"split"`, with `rows` on each of `devices`; `"copied"`, where each of them computes all of it;
    `"whole"`, on one device; or `"undecided"` until a call shows its input. A scheduled plan is run from `workers`,
    `span` and `sharding` alone.
    """

    name: str
    layer: str
    placement: str
    devices: tuple[str, ...] = ()
    rows: tuple[int, ...] = ()
    reason: str | None = None
    reads: tuple[str, ...] = ()  # The names of the nodes and inputs whose values it takes.
    workers: tuple[int, ...] = ()  # Those that share it, as places in the plan's `devices`, in rising order.
    span: int | None = None  # Nodes of one span keep no activations, and run again together in backward.
    sharding: str | None = None  # How its workers divide its weights, across ranks.
    shards: int | None = None  # Into how many parts, if they are also replicated. By default, one for each worker.
    layout: str | None = None  # The placement of its value within a group, in words, such as "Shard(1)".


@dataclass(frozen=True)
class WeightSlices:
    """How the workers of a group divide a parameter. `runs` goes along `dim`, as `(place in the group, length)`."""

    name: str
    dim: int
    runs: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Forecast:
    """What one worker is predicted to do in a step. Workers of one process on one device report the same memory."""

    worker: int
    device: str
    busy: float  # Seconds.
    peak_bytes: int
    capacity: int | None = None


@dataclass(frozen=True)
class Activity:
    """A stage of one worker's predicted step, in seconds from the step's start.

    `kind` is `"forward"`, `"backward"`, `"recompute"`, `"transfer"`, `"reduce"` for a sum of gradients, or
    `"optimizer"`. Where backward is split, `"backward"` is its input half and `"weights"` the other. `microbatch` is
    None for what is done once for the whole batch. `chunk` counts a worker's separate parts of a pipeline, from 0.
    """

    worker: int
    kind: str
    microbatch: int | None
    start: float
    stop: float
    nodes: tuple[str, ...] = ()
    chunk: int = 0


@dataclass(frozen=True)
class Transfer:
    """Bytes that go from some workers to others in a step, summed over its micro-batches.

    In a `"scatter"`, `"gather"` or `"send"`, `value` is the node or input whose value moves forward and `reader` the
    first node that needs it there; any gradient goes back the same way. An input has no `sources`, and an output no
    `reader`. In the other kinds both are one node: the `"broadcast"` of its weights and the `"reduce"` of their
    gradients; the `"unshard"` (all-gather) of sharded weights and the `"reduce-shard"` (reduce-scatter) of their
    gradients; the `"exchange"` (all-to-all) of a layer sharded by rows, columns or experts, which backward mirrors; and
    within its groups, in both passes, an
    `"all-gather"`, `"reduce-scatter"`, `"all-reduce"` or `"all-to-all"`.
    """

    kind: str
    value: str
    reader: str
    sources: tuple[int, ...]
    targets: tuple[int, ...]
    bytes: int
    backward: int = 0  # Those of the bytes that the backward pass sends.


@dataclass(frozen=True)
class Alternative:
    """A placement that was simulated and lost."""

    strategy: str
    description: str
    step_time: float
    peak_bytes: int  # On its fullest device.
    reason: str


@dataclass(frozen=True)
class Plan:
    """What `plan` returns. Print it to see where each node runs, at what predicted cost, and what else was tried.

    `owners` gives the device of each module that holds tensors, by its path. Rows, times and sizes are an account of
    the example: a call with other shapes, or in another mode, is analysed anew.
    """

    strategy: str
    devices: tuple[str, ...]
    nodes: tuple[NodePlan, ...] = field(repr=False)
    owners: tuple[tuple[str, str], ...] = field(repr=False)
    owned_bytes: tuple[tuple[str, int], ...] = field(repr=False)  # Of weights, gradients and optimizer state.
    reason: str | None = None  # Why "auto" chose this.
    loss: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    # What the module was opened as, if it was. Like the loss, it is not stored.
    opened: Any = field(default=None, compare=False, repr=False, kw_only=True)
    microbatches: int = 1
    ranks: bool = False  # Each worker is a process.
    step_time: float | None = None  # Seconds, with the optimizer's step. None if no shape was known.
    costs: str | None = None  # "estimated" or "measured".
    forecasts: tuple[Forecast, ...] = field(default=(), repr=False)
    timeline: tuple[Activity, ...] = field(default=(), repr=False)
    transfers: tuple[Transfer, ...] = field(default=(), repr=False)
    alternatives: tuple[Alternative, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)  # What the predictions rest on.
    # For each input and node: its name, its shapes and dtypes as text, and whether it gets a gradient.
    values: tuple[tuple[str, str, bool], ...] = field(default=(), repr=False)
    outputs: tuple[str, ...] = field(default=(), repr=False)  # The names of the values that a call returns.
    fingerprint: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # Each part of the graph, and what it is.
    schedule: str = "1f1b"  # The order of a pipeline's passes in `step`.
    # So many neighbouring workers of a node are a group. They have the same rows, and divide the work on those.
    degree: int = 1
    parallelism: str | None = None  # How: "tensor", "sequence" or "tensor+sequence".
    slices: tuple[WeightSlices, ...] = field(default=(), repr=False)
    shares: tuple[float, ...] = field(default=(), repr=False)  # Of the rows, for each worker, if they are not equal.

    @property
    def scheduled(self) -> bool:
        """Whether nodes run on their `workers`. Otherwise a call splits what it can, and the rest follows weights."""
        spans = any(node.span is not None for node in self.nodes)
        plain = self.strategy in ("single", "data") and self.microbatches == self.degree == 1
        return self.ranks or not plain or spans or bool(self.shares)

    @property
    def mesh(self) -> dict[str, int]:
        """The axes that are longer than 1, as `mesh=` takes them. Empty if the nodes' workers form no mesh."""
        return axes.axes_of(self)

    def __str__(self) -> str:
        return report.describe_plan(self)

    def to_json(self) -> str:
        """The plan as text, without its loss."""
        return plan_file.write(self)

    @staticmethod
    def from_json(text: str | bytes) -> "Plan":
        """The inverse of `to_json`. Give the loss to `parallelize` again."""
        plan = plan_file.read(text, Plan)
        consistency.check(plan)
        return plan
