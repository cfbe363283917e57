"""Matching the values of a call with a graph's declared inputs."""

from collections.abc import Sequence
from typing import Any

from graphmod.errors import GraphError, count, describe
from graphmod.ir.labels import Origin
from graphmod.ir.structure import Declared, Entry
from graphmod.tables import leaves


def _title(entry: Entry) -> str:
    return Origin(entry.name, entry.site).title(entry.target)


def bind_inputs(inputs: Sequence[Entry], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """One value for each input, in order."""
    if len(args) == len(inputs) and not kwargs:
        return args
    names = [entry.name for entry in inputs]
    takes = f"the graph takes {count(len(names), 'input')} ({', '.join(map(repr, names))})"
    if len(args) > len(names):
        raise GraphError(f"{takes}, but was given {len(args)}.")
    for keyword in kwargs:
        if keyword not in names:
            raise GraphError(f"{takes}, and none is named {keyword!r}.")
        if keyword in names[: len(args)]:
            raise GraphError(f"{_title(inputs[names.index(keyword)])} was given twice, by position and by name.")
    for entry in inputs[len(args) :]:
        if entry.name not in kwargs:
            packed = len(args) == 1 and isinstance(args[0], list | tuple) and len(args[0]) == len(names)
            hint = " Pass each input as an argument of its own: graph(*inputs)." if packed else ""
            raise GraphError(f"{takes}, but was given {len(args) + len(kwargs)}: {_title(entry)} has no value.{hint}")
    return (*args, *[kwargs[name] for name in names[len(args) :]])


def _check_shape(entry: Entry, sizes: tuple[Any, ...], value: Any) -> None:
    shape = getattr(value, "shape", None)
    if (
        shape is None
        or len(shape) != len(sizes)
        or any(isinstance(size, int) and size != actual for size, actual in zip(sizes, shape, strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise GraphError(
            f"{_title(entry)} cannot take its value.\n  expected: a tensor of shape [{wanted}]\n"
            f"  received: {describe(value)}\n  Pass that shape, or declare a size that may vary as None."
        )


def check_inputs(inputs: Sequence[Entry], values: Sequence[Any]) -> int | None:
    """Check declared shapes, and that declared batch axes agree. Returns the batch size, if any axis is declared."""
    first: tuple[Entry, int] | None = None
    for entry, value in zip(inputs, values, strict=True):
        declared = entry.target
        assert isinstance(declared, Declared)
        if (sizes := declared.sizes("batch")) is not None:
            _check_shape(entry, sizes, value)
        if (axis := declared.axis) is None:
            continue
        for shape in [leaf.shape for leaf in leaves(value) if hasattr(leaf, "shape")]:
            if not -len(shape) <= axis < len(shape):
                raise GraphError(f"{_title(entry)} has batch_dim={axis}, but its value is {describe(value)}.")
            if first is None:
                first = (entry, shape[axis])
            elif shape[axis] != first[1]:
                raise GraphError(
                    f"batch sizes disagree: {_title(entry)} has {shape[axis]} rows, and {_title(first[0])} has"
                    f" {first[1]}.\n  Give them the same number, or declare an input that has no batch axis with"
                    " batch_dim=None."
                )
    return None if first is None else first[1]
