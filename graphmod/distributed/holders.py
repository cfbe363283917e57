"""From the meshes of a program's steps to the ranks that are to hold each weight."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from graphmod.calls.experts import ExpertLayout
from graphmod.calls.sharded import sliced_dims
from graphmod.distributed.slots import Slots, find_slots
from graphmod.errors import PlanError, describe
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Ref
from graphmod.passes.meshes import Meshes
from graphmod.planner.plan import Plan
from graphmod.sharding.decision import held_tensors
from graphmod.sharding.holdings import Ranks, Sharding
from graphmod.sharding.placements import Shard, merged
from graphmod.tables import leaves
from graphmod.tracing.experts import expert_lists


class Holders(NamedTuple):
    shardings: dict[str, Sharding]  # Of weights and buffers, by name.
    homes: dict[str, int]  # For each module, by its path, the rank on which it runs when it runs whole.
    first: Ranks  # The ranks that read the first input.
    exchanges: list[Ranks]  # The ranks that hold one copy of a layer's experts.


class _Use(NamedTuple):
    """One step's use of a tensor. With a `dim`, the plan has it sharded there."""

    workers: Ranks
    dim: int | None = None
    shards: int | None = None
    gathers: bool = True  # Whether it could put shards together.
    may_be_empty: bool = False  # Whether a shard may get nothing.


def holders_of(module: nn.Module, lowered: Lowered, plan: Plan, ranks: Ranks) -> Holders:
    meshes = Meshes(plan.nodes, lowered)
    calls = [(step, meshes.of[step.ref].workers) for step in lowered.steps if step.kind is Kind.CALL]
    homes = {inner: workers[0] for step, workers in calls[::-1] for each in step.modules for inner in each.modules()}
    uses, slots = _uses(lowered, meshes), find_slots(module)
    # Ranks that gather a weight must agree on whether it has a gradient, and with experts the data decides that.
    routed = {id(each) for step, _ in calls if expert_lists(step.modules) for each in held_tensors(step.modules)}
    slices = {each: cut for each, cut in _group_slices(slots, plan).items() if id(each.tensor) not in routed}
    sparse = {id(each) for inner in module.modules() if _is_sparse(inner) for each in inner.parameters()}
    shardings = {}
    for each in slots:
        if own := list(uses.get(id(each.tensor), ())):
            cuttable = isinstance(each.tensor, nn.Parameter) and each.tensor.dim() and id(each.tensor) not in sparse
            sliced = _sliced(each.tensor.shape, own, slices.get(each), plan.degree) if cuttable else None
            shardings[each.names[0]] = sliced or Sharding(tuple(sorted({rank for use in own for rank in use.workers})))
    return Holders(
        shardings,
        {path: homes[inner] for path, inner in module.named_modules() if inner in homes},
        next((workers for step, workers in calls if set(lowered.inputs[:1]).intersection(step.operands)), ranks),
        [copy for step, _ in calls if (layout := expert_layout(step, meshes)) for copy in layout.copies],
    )


def expert_layout(step: Step, meshes: Meshes) -> ExpertLayout | None:
    ref = step.ref
    return ExpertLayout.of(step, meshes.shardings.get(ref), meshes.of[ref].workers, meshes.shards.get(ref))


def _is_sparse(module: nn.Module) -> bool:
    """A sparse gradient cannot be cut into slices."""
    return getattr(module, "sparse", False) is True


def _uses(lowered: Lowered, meshes: Meshes) -> dict[int, dict[_Use, None]]:
    """By the id of each tensor."""
    stored = {each.ref: each.read() for each in lowered.stored}
    uses: dict[int, dict[_Use, None]] = {}
    for step in lowered.steps:
        workers, sharding = meshes.of[step.ref].workers, meshes.shardings.get(step.ref)
        dims = {id(getattr(step.target, name)): dim for name, dim in (sliced_dims(step, sharding) or {}).items()}
        if layout := expert_layout(step, meshes):
            for tensor, needed in layout.needs():
                use = _Use(needed.ranks, needed.dim, needed.shards, needed.sliced, may_be_empty=True)
                uses.setdefault(id(tensor), {})[use] = None
        if expert_lists(step.modules):
            sharding = None
        for tensor in () if layout else held_tensors(step.modules):
            use = _Use(workers, dims.get(id(tensor), 0) if sharding else None, meshes.shards.get(step.ref))
            uses.setdefault(id(tensor), {})[use] = None
        for ref in stored.keys() & step.operands:
            gathers = step.kind is Kind.CALL and sharding in (None, "gathered")
            use = _Use(workers, 0 if sharding else None, meshes.shards.get(step.ref), gathers)
            uses.setdefault(id(stored[ref]), {})[use] = None
    for ref in stored.keys() & leaves(lowered.outputs, Ref):
        uses.pop(id(stored[ref]), None)  # All ranks return it.
    return uses


def _group_slices(tensors: Sequence[Slots], plan: Plan) -> dict[Slots, Shard]:
    named, found = {name: slots for slots in tensors for name in slots.names}, dict[Slots, Shard]()
    for each in plan.slices:
        if (slots := named.get(each.name)) is None:
            raise PlanError(f"the plan slices {each.name!r}, which this model does not have.\n  Plan again.")
        shape, cut = slots.tensor.shape, Shard(each.dim, merged(each.runs))
        if not 0 <= cut.dim < len(shape) or sum(cut.sizes) != shape[cut.dim] or found.setdefault(slots, cut) != cut:
            raise PlanError(
                f"the plan's slices of {each.name!r} do not make up {describe(slots.tensor)}.\n  Plan again."
            )
    return found


def _sliced(shape: torch.Size, uses: Sequence[_Use], group_slice: Shard | None, degree: int) -> Sharding | None:
    """The first layout that a use asks for, and that all can work with. The group slice is the last to be given up."""
    asked = [use for use in uses if use.dim is not None] if all(use.gathers for use in uses) else []
    for cut, places in [(group_slice, degree), (None, 1)] if group_slice and degree > 1 else [(None, 1)]:
        for use in [*asked, uses[0]._replace(dim=None)]:
            groups = [max(1, len(one.workers) // places) for one in uses]
            shards = 1 if use.dim is None else math.gcd(use.shards or 0, *groups)
            if any(len(one.workers) % (shards * places) for one in uses):
                continue
            copies = sorted({copy for one in uses for copy in Sharding(one.workers, shards=shards * places).copies})
            sharding = Sharding.of(tuple(itertools.chain(*copies)), use.dim, shards, cut, places)
            fits = use.may_be_empty or _fills(sharding, shape)
            if sharding.sliced and len(set(sharding.ranks)) == len(sharding.ranks) and fits:
                return sharding
    return None


def _fills(sharding: Sharding, shape: torch.Size) -> bool:
    """Whether it is long enough to give every shard something."""
    return sharding.dim is None or all(sharding.sizes(shape, rank)[-1] for rank in sharding.ranks[: sharding.degree])
