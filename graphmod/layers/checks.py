"""What layers require of their constructor arguments and their operands."""

import numbers
from typing import Any

import torch
from torch import Tensor, nn

from graphmod.tables import entries


def integer(layer: nn.Module, name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{type(layer).__name__}'s {name} is an integer, not {value!r}.")
    return int(value)


def flag(layer: nn.Module, name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{type(layer).__name__}'s {name} is True or False, not {value!r}.")
    return value


def tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"expected a tensor, received {type(value).__name__}")
    return value


def tensors(table: Any, length: int | None = None) -> list[Tensor]:
    """The entries of a table that holds tensors only, and at least one."""
    items = entries(table, length)
    if not items:
        raise ValueError("expected a table of tensors, received an empty one")
    for index, item in enumerate(items):
        if not isinstance(item, Tensor):
            raise TypeError(f"expected a table of tensors, received one whose entry {index} is {type(item).__name__}")
    return items


def alike(table: Any, length: int | None = None) -> list[Tensor]:
    """As `tensors`, where all broadcast to the shape of one of them.

    That admits a bias or a gate, and refuses `[batch]` with `[batch, 1]`, which would give `[batch, batch]`.
    """
    items = tensors(table, length)
    shapes = [item.shape for item in items]
    for shape in shapes:
        if shape != shapes[0] and not _one_covers_all(shapes):
            raise ValueError(f"expected tensors that broadcast to the shape of one of them, received {listed(items)}")
    return items


def listed(items: list[Tensor]) -> str:
    """The shapes of tensors, for a message."""
    return "shapes " + ", ".join(str(list(item.shape)) for item in items)


def _one_covers_all(shapes: list[torch.Size]) -> bool:
    return any(all(_covers(large, small) for small in shapes) for large in shapes)


def _covers(large: torch.Size, small: torch.Size) -> bool:
    pairs = zip(reversed(large), reversed(small), strict=False)
    return len(small) <= len(large) and all(size == whole or size == 1 for whole, size in pairs)
