"""From the meshes of a program's steps to the ranks that are to hold each weight."""

from typing import NamedTuple

import torch
from torch import nn

from graphmod.calls.sharded import sliced_dims
from graphmod.distributed.placing import Place
from graphmod.distributed.slots import find_slots
from graphmod.ir.steps import Kind, Lowered
from graphmod.ir.structure import Ref
from graphmod.passes.meshes import Meshes
from graphmod.sharding.decision import held_tensors
from graphmod.tables import leaves


class Holders(NamedTuple):
    places: dict[str, Place]  # Of weights and buffers, by name.
    homes: dict[str, int]  # For each module, by its path, the rank on which it runs when it runs whole.
    first: tuple[int, ...]  # The ranks that read the first input.


def holders_of(module: nn.Module, lowered: Lowered, meshes: Meshes, ranks: tuple[int, ...]) -> Holders:
    calls = [(step, meshes.of[step.ref].workers) for step in lowered.steps if step.kind is Kind.CALL]
    homes = {inner: workers[0] for step, workers in calls[::-1] for each in step.modules for inner in each.modules()}
    return Holders(
        _places(module, lowered, meshes),
        {path: homes[inner] for path, inner in module.named_modules() if inner in homes},
        next((workers for step, workers in calls if set(lowered.inputs[:1]).intersection(step.operands)), ranks),
    )


def _places(module: nn.Module, lowered: Lowered, meshes: Meshes) -> dict[str, Place]:
    """Every rank that uses a weight holds it. It is sliced only if all of its uses would slice it alike."""
    stored = {each.ref: each.read() for each in lowered.stored}
    wanted: dict[int, set[Place]] = {}
    for step in lowered.steps:
        workers, sharding = meshes.of[step.ref].workers, meshes.shardings.get(step.ref)
        dims = {id(getattr(step.target, name)): dim for name, dim in (sliced_dims(step, sharding) or {}).items()}
        if any(getattr(inner, "sparse", False) is True for each in step.modules for inner in each.modules()):
            sharding = None  # A sparse gradient cannot be cut into slices.
        for tensor in held_tensors(step.modules):
            dim = dims.get(id(tensor), 0) if sharding and isinstance(tensor, nn.Parameter) else None
            fits = (
                dim is not None
                and tensor.layout is torch.strided
                and tensor.dim()
                and tensor.shape[dim] >= len(workers)
            )
            wanted.setdefault(id(tensor), set()).add((workers, dim if fits and len(workers) > 1 else None))
        for ref in stored.keys() & step.operands:
            wanted.setdefault(id(stored[ref]), set()).add((workers, None))
    for ref in stored.keys() & leaves(lowered.outputs, Ref):
        wanted.pop(id(stored[ref]), None)  # All ranks return it.

    def merged(places: set[Place]) -> Place:
        return (
            places.pop() if len(places) == 1 else (tuple(sorted({rank for ranks, _ in places for rank in ranks})), None)
        )

    return {each.names[0]: merged(wanted[id(each.tensor)]) for each in find_slots(module) if id(each.tensor) in wanted}
