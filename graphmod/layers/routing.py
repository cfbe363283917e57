"""Layers that pick, cut and join, and do no arithmetic."""

from typing import Any

import torch
from torch import Tensor

from graphmod.graph.layer import Layer
from graphmod.ir.lowering import Lowering
from graphmod.ir.structure import Ref
from graphmod.layers import checks
from graphmod.tables import entries


def _window(offset: int, length: int, size: int, unit: str) -> tuple[int, int]:
    """The start and stop of a window. A negative offset or length counts from the end."""
    start = offset + size if offset < 0 else offset
    stop = size + length + 1 if length < 0 else start + length
    if not 0 <= start <= stop <= size:
        raise IndexError(f"offset {offset} with length {length} is out of range for {unit} of length {size}")
    return start, stop


def _is_one_known_operand(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call can be answered while lowering. If it is a wrong call, `forward` will say so."""
    return len(args) == 1 and not kwargs and not isinstance(args[0], Ref)


class NarrowTable(Layer):
    """`length` entries of a table, starting at `offset`, as a list.

    A negative offset counts from the end. A length of -1 runs to the end, and -2 to one before it.
    """

    def __init__(self, offset: int, length: int = 1) -> None:
        super().__init__()
        self.offset = checks.integer(self, "offset", offset)
        self.length = checks.integer(self, "length", length)

    def forward(self, input: Any) -> list[Any]:
        items = entries(input)
        start, stop = _window(self.offset, self.length, len(items), "a table")
        return items[start:stop]

    def extra_repr(self) -> str:
        return f"offset={self.offset}, length={self.length}"

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        lowering.watch.settings(self, "offset", "length")
        return self.forward(*args) if _is_one_known_operand(args, kwargs) else NotImplemented


class SelectTable(Layer):
    """One entry of a table, by its position or by its key in a dict.

    A negative position counts from the end. In a dict, an integer is a key if there is one, and otherwise a position.
    """

    def __init__(self, index: int | str) -> None:
        super().__init__()
        self.index = index if isinstance(index, str) else checks.integer(self, "index, unless it is a string,", index)

    def forward(self, input: Any) -> Any:
        index = self.index
        if isinstance(input, dict) and index in input:
            return input[index]
        items = entries(input)
        if isinstance(index, str):
            if isinstance(input, dict):
                raise IndexError(f"no entry {index!r} in a table with keys {list(input)}")
            raise TypeError(f"expected a dict with the key {index!r}, received {type(input).__name__}")
        if not -len(items) <= index < len(items):
            raise IndexError(f"index {index} is out of range for a table of length {len(items)}")
        return items[index]

    def extra_repr(self) -> str:
        return f"index={self.index!r}"

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        lowering.watch.settings(self, "index")
        return self.forward(*args) if _is_one_known_operand(args, kwargs) else NotImplemented


class FlattenTable(Layer):
    """The leaves of a nested table as one list, depth first."""

    def forward(self, input: Any) -> list[Any]:
        return _flatten(entries(input))


def _flatten(items: list[Any]) -> list[Any]:
    flat: list[Any] = []
    for item in items:
        flat.extend(_flatten(entries(item)) if isinstance(item, list | tuple | dict) else [item])
    return flat


class JoinTable(Layer):
    """The tensors of a table, concatenated along `dim`."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = checks.integer(self, "dim", dim)

    def forward(self, input: Any) -> Tensor:
        # torch.cat checks a list well enough itself.
        return torch.cat(input if type(input) is list and input else checks.tensors(input), self.dim)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class SplitTable(Layer):
    """The slices of a tensor along `dim`, as a list. They lack that dimension."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = checks.integer(self, "dim", dim)

    def forward(self, input: Tensor) -> list[Tensor]:
        return list(checks.tensor(input).unbind(self.dim))

    def extra_repr(self) -> str:
        return f"dim={self.dim}"


class Narrow(Layer):
    """`length` slices of a tensor along `dim`, starting at `offset`, as a view.

    A negative offset counts from the end. A length of -1 runs to the end, and -2 to one before it.
    """

    def __init__(self, dim: int, offset: int, length: int = 1) -> None:
        super().__init__()
        self.dim = checks.integer(self, "dim", dim)
        self.offset = checks.integer(self, "offset", offset)
        self.length = checks.integer(self, "length", length)

    def forward(self, input: Tensor) -> Tensor:
        start, stop = _window(self.offset, self.length, checks.tensor(input).size(self.dim), "a dimension")
        return input.narrow(self.dim, start, stop - start)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, offset={self.offset}, length={self.length}"


class Select(Layer):
    """Slice `index` of a tensor along `dim`, as a view that lacks that dimension."""

    def __init__(self, dim: int, index: int) -> None:
        super().__init__()
        self.dim = checks.integer(self, "dim", dim)
        self.index = checks.integer(self, "index", index)

    def forward(self, input: Tensor) -> Tensor:
        return checks.tensor(input).select(self.dim, self.index)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, index={self.index}"
