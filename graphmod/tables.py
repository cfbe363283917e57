"""Tables: lists, tuples, dicts and dataclasses, nested at will. Anything else is a leaf."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

LITERALS = (bool, int, float, complex, str, bytes, type(None), type(...), torch.dtype, torch.device, torch.Size)


class Leaf:
    """The base of graphmod's own records, which stand in a table for one value and are never opened."""

    __slots__ = ()


_COMMON_LEAVES = (torch.Tensor, Leaf, int, *LITERALS)  # The likeliest first.
_SEQUENCES = (list, tuple)


def children(value: Any) -> list[Any] | None:
    """The entries of a table in order, or None for a leaf."""
    if type(value) is tuple or type(value) is list:
        return list(value)
    if type(value) is dict:
        return list(value.values())
    if isinstance(value, _COMMON_LEAVES):
        return None
    if isinstance(value, _SEQUENCES):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, slice):
        return [value.start, value.stop, value.step]
    if hasattr(type(value), "__dataclass_fields__") and not callable(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def rebuild(table: Any, items: list[Any]) -> Any:
    """A table of the same type and keys as `table`, holding `items`."""
    kind = type(table)
    if kind is list:
        return items
    if kind is dict:
        return dict(zip(table, items, strict=True))
    if kind is slice:
        return slice(*items)
    if isinstance(table, tuple):
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    result = copy.copy(table)
    if isinstance(table, list):
        result[:] = items
    elif isinstance(table, dict):
        for key, item in zip(table, items, strict=True):
            result[key] = item
    else:
        for field, item in zip(dataclasses.fields(table), items, strict=True):
            object.__setattr__(result, field.name, item)
    return result


def map_leaves(function: Callable[[Any], Any], value: Any, keep: type | tuple[type, ...] = ()) -> Any:
    """Apply `function` to each leaf, and to tables of a type in `keep`. A table with no changed entry is not copied."""
    if isinstance(value, keep) or (items := children(value)) is None:
        return function(value)
    return _with_items(value, items, [map_leaves(function, item, keep) for item in items])


def _with_items(table: Any, old: list[Any], new: list[Any]) -> Any:
    changed = torch.compiler.is_compiling() or any(map(operator.is_not, new, old))  # It cannot trace `is`.
    return rebuild(table, new) if changed else table


def map_type(kind: type | tuple[type, ...], function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the leaves of one kind."""
    if (items := children(value)) is None:
        return function(value) if isinstance(value, kind) else value
    mapped = []
    for item in items:  # Analysis spends a third of its time in these loops, so they make no call for a common leaf.
        if type(item) is tuple or not isinstance(item, _COMMON_LEAVES):
            mapped.append(map_type(kind, function, item))
        else:
            mapped.append(function(item) if isinstance(item, kind) else item)
    return _with_items(value, items, mapped)


def leaves(value: Any, kind: type | tuple[type, ...] = object) -> list[Any]:
    """The leaves of one kind, in order."""
    if type(value) is kind is torch.Tensor:
        return [value]
    if (items := children(value)) is None:
        return [value] if isinstance(value, kind) else []
    found = []
    for item in items:
        if type(item) is tuple or not isinstance(item, _COMMON_LEAVES):
            found += leaves(item, kind)
        elif isinstance(item, kind):
            found.append(item)
    return found


def refill(value: Any, items: Iterable[Any], kind: type | tuple[type, ...] = object) -> Any:
    """`value` with its leaves of one kind replaced by `items`: the inverse of `leaves`."""
    supply = iter(items)
    return map_type(kind, lambda _: next(supply), value)


def outline(value: Any, key: Callable[[Any], Any]) -> Any:
    """A hashable picture of a table's nesting, with `key(leaf)` for each leaf."""
    if (items := children(value)) is None:
        return key(value)
    return (type(value), tuple(value) if isinstance(value, dict) else None, *[outline(item, key) for item in items])


def entries(table: Any, length: int | None = None) -> list[Any]:
    """The entries of a table that a user supplied, checked: a dict gives its values, in order."""
    if not isinstance(table, list | tuple | dict):
        raise TypeError(f"expected a table (a list, tuple or dict), received {type(table).__name__}")
    if length is not None and len(table) != length:
        raise ValueError(f"expected a table of {length} entries, received one of {len(table)}")
    return list(table.values()) if isinstance(table, dict) else list(table)


def entry(table: Any, index: int, length: int) -> Any:
    """Entry `index` of a table that must have `length` entries."""
    return table[index] if type(table) is tuple and len(table) == length else entries(table, length)[index]
