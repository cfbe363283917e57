"""Finding the batch among a call's inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphmod.devices import CPU
from graphmod.errors import GraphError
from graphmod.ir.steps import Table
from graphmod.ir.structure import Declared, Ref
from graphmod.sharding.propagation import Batch
from graphmod.tables import children, leaves
from graphmod.tracing.specs import Partition, TensorSpec


def _image_lists(value: Any, specs: dict[Ref, Any]) -> Iterator[Ref]:
    """The entries of lists of `[channels, height, width]` tensors of different sizes. Each is a sample, not a batch."""
    items = children(value) or []
    shapes = [getattr(specs[item], "shape", ()) if isinstance(item, Ref) else () for item in items]
    if len(shapes) > 1 and all(len(shape) == 3 for shape in shapes):
        channels, heights, widths = map(set, zip(*shapes, strict=True))
        if channels in ({1}, {3}, {4}) and len(heights) > 1 and len(widths) > 1:
            yield from items
    for item in items:
        yield from _image_lists(item, specs)


def _tensors(arguments: Sequence[Any], specs: dict[Ref, Any], never: frozenset[Ref]) -> list[tuple[Ref, TensorSpec]]:
    return [
        (ref, spec) for ref in leaves(arguments, Ref) if ref not in never for spec in leaves(specs[ref], TensorSpec)
    ]


def _samples(arguments: Sequence[Any], specs: dict[Ref, Any]) -> frozenset[Ref]:
    return frozenset(ref for argument in arguments for ref in _image_lists(argument, specs))


def table_batch(
    table: Table, arguments: Sequence[Any], specs: dict[Ref, Any], devices: tuple[torch.device, ...]
) -> Batch:
    """The batch of a data-parallel table is along its `dim` of the first tensor that has one."""
    never = _samples(arguments, specs)
    every = _tensors(arguments, specs, frozenset())
    home = every[0][1].device if every else CPU
    for ref, spec in _tensors(arguments, specs, never):
        if -len(spec.shape) <= table.dim < len(spec.shape):
            dim = table.dim % len(spec.shape)
            return Batch(Partition.of(spec.shape[dim], devices), spec.device, dim, ((ref, dim),), never)
    if any(spec.shape for _, spec in every) and not never:
        raise GraphError(f"{table.title} splits along dim={table.dim}, but its input is {[spec for _, spec in every]}.")
    return Batch(Partition.of(0, devices), home, 0, (), never)


def graph_batches(
    arguments: Sequence[Any], declared: Sequence[Declared], specs: dict[Ref, Any], devices: tuple[torch.device, ...]
) -> list[Batch]:
    """What the batch of a whole call may be, the likeliest first. If an input declares it, there is one answer."""
    pairs = list(zip(arguments, declared, strict=True))
    never = frozenset(ref for value, each in pairs if each.batch_dim is None for ref in leaves(value, Ref))
    never |= _samples([value for value, each in pairs if each.axis is None], specs)

    def batch(*known: tuple[Ref, int]) -> Batch:
        rows = specs[known[0][0]].shape[known[0][1]] if known else 0
        return Batch(Partition.of(rows, devices), devices[0], known[0][1] if known else 0, known, never)

    known = [
        (ref, each.axis % len(spec.shape))
        for value, each in pairs
        if each.axis is not None
        for ref, spec in _tensors([value], specs, never)
    ]
    if known:
        return [batch(*known)]
    tensors = [(ref, spec) for ref, spec in _tensors(arguments, specs, never) if spec.shape][:3]
    return [batch((ref, dim)) for ref, spec in tensors for dim in range(min(2, len(spec.shape)))] or [batch()]
