"""The axes of a mesh, from the outermost: pipeline stages, replicas, shards of weights, and a group."""

import math
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple

from graphmod.errors import PlanError, count

if TYPE_CHECKING:
    from graphmod.planner.plan import Plan

PARALLELISMS = ("tensor+sequence", "sequence", "tensor")
NAMES = ("pipeline", "replicate", "shard", *PARALLELISMS)
_MOST_STAGES = 64


class Axes(NamedTuple):
    """A mesh of all workers. Weights that a group does not slice can be `sharded` over its workers too."""

    pipeline: int
    replicate: int
    shard: int
    degree: int
    parallelism: str | None
    sharded: bool

    @property
    def data(self) -> int:
        """How many groups share out the rows."""
        return self.replicate * self.shard

    @property
    def spread(self) -> int:
        """How many neighbouring workers hold one copy of the sharded weights."""
        return self.shard * self.degree

    @property
    def strategy(self) -> str:
        if self.data == self.degree == 1:
            return "pipeline" if self.pipeline > 1 else "single"
        if self.pipeline == self.data == 1:
            return self.parallelism or ""
        if self.pipeline == self.degree == 1 and 1 in (self.replicate, self.shard):
            return "sharded" if self.sharded else "data"
        return "mixed"

    @property
    def sizes(self) -> dict[str, int]:
        names = (*NAMES[:3], self.parallelism or "")
        return {name: size for name, size in zip(names, self[:4], strict=True) if size > 1}


def in_words(mesh: Mapping[str, int]) -> str:
    return " x ".join(f"{name} {size}" for name, size in mesh.items())


def check_names(mesh: Any) -> None:
    if not isinstance(mesh, Mapping):
        raise PlanError(f"`mesh` is a dict of axes and their sizes, such as {{'shard': 4, 'tensor': 2}}; not {mesh!r}.")
    for name, size in mesh.items():
        if name not in NAMES:
            raise PlanError(f"`mesh` has the unknown axis {name!r}. Use some of {', '.join(map(repr, NAMES))}.")
        if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
            raise PlanError(
                f"the size of the axis {name!r} in `mesh` is a whole number of at least 1, not {size!r}."
                " Leave an axis out to have it chosen."
            )
    if len(named := [name for name in PARALLELISMS if mesh.get(name, 1) > 1]) > 1:
        raise PlanError(
            f"`mesh` has both {named[0]!r} and {named[1]!r}, and a plan has one kind of group."
            " Name one of them: 'tensor+sequence' does both on the same workers."
        )


def fixed_axes(strategy: str, mesh: Mapping[str, int] | None, workers: int, *, ranks: bool) -> dict[str, int]:
    """What a strategy or a `mesh` asks for."""
    named = {"shard": workers} if strategy == "sharded" else {strategy: workers} if strategy in PARALLELISMS else {}
    fixed = named or {name: int(mesh[name]) for name in NAMES if mesh and name in mesh}
    if workers % (product := math.prod(fixed.values())):
        raise PlanError(
            f"the mesh {in_words(fixed)} has {count(product, 'worker')}, which does not divide the plan's"
            f" {count(workers, 'device')}.\n  Change its sizes, or leave an axis out to have it chosen."
        )
    if fixed.get("shard", 1) > 1 and not ranks:
        raise PlanError(
            "weights can be sharded only across ranks. In one process each has one owner, and owners are spread.\n"
            "  Run under graphmod.launch or torchrun, or describe Hardware(ranks=True)."
        )
    return fixed


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def all_axes(fixed: Mapping[str, int], workers: int, machine: int, *, ranks: bool) -> Iterator[Axes]:
    """The meshes that agree with what is `fixed`. Free shards span a `machine`, or all the workers of a stage."""
    named = [(name, fixed[name]) for name in PARALLELISMS if fixed.get(name, 1) > 1]
    free = [(name, size) for size in _divisors(workers)[1:] for name in PARALLELISMS if name not in fixed]
    groupings: list[tuple[str | None, int]] = [*named] or [(None, 1), *free]
    for parallelism, degree in groupings:
        for pipeline in _divisors(workers // degree):
            if pipeline != fixed.get("pipeline", min(pipeline, _MOST_STAGES)):
                continue
            data = workers // degree // pipeline
            shards = {1, math.gcd(data, max(1, machine // degree)), data} if ranks else {1}
            if "shard" in fixed or "replicate" in fixed:
                shards = {fixed.get("shard") or data // fixed["replicate"]} - {0}
            for shard in sorted(shards):
                replicate = fixed.get("replicate", data // shard)
                if replicate * shard == data and (ranks or shard == 1):
                    yield (axes := Axes(pipeline, replicate, shard, degree, parallelism, shard > 1))
                    if ranks and shard == 1 and parallelism == "sequence" and "shard" not in fixed:
                        yield axes._replace(sharded=True)


def axes_of(plan: "Plan") -> dict[str, int]:
    """Empty unless the nodes' workers form a mesh. Nodes that run whole may have only one of their stage's."""
    seats = {node.workers for node in plan.nodes}
    widest = max(map(len, seats), default=0)
    stages = [each for each in seats if len(each) == widest]
    used = {worker for each in stages for worker in each}
    if len(used) != widest * len(stages) or any(1 < len(each) < widest or not used.issuperset(each) for each in seats):
        return {}
    data, lanes = max(1, widest // plan.degree), 1 if plan.slices else plan.degree
    # Weights that a group does not slice are sharded over its workers too, and so have more shards.
    shards = [(node.shards or widest) // lanes for node in plan.nodes if node.sharding == "gathered"]
    shard = max(1, min([data, *shards])) if shards else 1
    return Axes(len(stages), data // shard, shard, plan.degree, plan.parallelism, shard > 1).sizes
