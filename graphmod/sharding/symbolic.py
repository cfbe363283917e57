"""Extending a proof from the sizes at which it was made to a family of sizes.

The steps are run once more on fake tensors whose sizes are symbols. That yields the conditions under which they make
the same calls. The proof carries over to any sizes that meet those, for the whole batch and for each shard, provided
that the number of rows only ever multiplies one dimension of a tensor and is used for nothing but sizes.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.sharding.proof import SIZED
from graphmod.tables import leaves, outline
from graphmod.tracing import calls
from graphmod.tracing.declarations import following
from graphmod.tracing.experts import without_data
from graphmod.tracing.trace import UNIT

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class NotGeneral(Exception):
    """The proof holds only for the sizes at which it was made."""


def symbols_in(value: Any) -> list[Any]:
    """The symbolic numbers in a table, also those in a `torch.Size`."""
    items = [item for leaf in leaves(value) for item in (leaf if isinstance(leaf, torch.Size) else [leaf])]
    return [item for item in items if isinstance(item, SYMBOLS)]


class SymbolicRun(TorchFunctionMode):
    """One run on fake tensors, with a symbol for each of `hints`. If `with_rows`, the first is the number of rows."""

    def __init__(self, hints: Sequence[int], *, with_rows: bool) -> None:
        super().__init__()
        self._sizes = internals.SymbolicSizes(hints)
        self.symbols = self._sizes.symbols
        self._rows = self._sizes.expression(self.symbols[0]) if with_rows else None
        self.names: list[str] = []  # Of the calls so far, as a script has them.
        self.arguments: list[Hashable] = []  # For each, where it has symbolic numbers, and which.
        self._inside = 0

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Within the block, new tensors are fake. PyTorch logs what it cannot fake, which is no concern of a user's."""
        logger, outer = logging.getLogger(internals.FAKE_TENSOR_LOG), following.mode
        level, following.mode = logger.level, self
        logger.setLevel(logging.CRITICAL)
        try:
            with self._sizes.faking(), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            logger.setLevel(level)
            following.mode = outer

    def conditions(self) -> Callable[[Sequence[int]], bool]:
        """Whether the run would have gone the same way with these values of the symbols."""
        return self._sizes.conditions()

    def formula(self, size: int | torch.SymInt) -> Callable[[Sequence[int]], int]:
        """A size, as a function of the symbols' values."""
        return self._sizes.formula(size)

    def spelled(self, value: Any) -> Hashable:
        """Equal for tables that have the same symbolic numbers in the same places."""

        def key(leaf: Any) -> Hashable:
            if isinstance(leaf, torch.Size):
                return tuple(map(key, leaf))
            return self._sizes.expression(leaf) if isinstance(leaf, SYMBOLS) else None

        return outline(value, key)

    def unit(self, function: Callable[..., Any], local: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._inside:
            self.names.append(UNIT)
        self._inside += 1
        try:
            return without_data(function, local)(*args, **kwargs)
        finally:
            self._inside -= 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), internals.all_keywords(func, kwargs)
        result = func(*args, **kwargs)
        if calls.is_metadata(name) or name in (internals.ASSERT_ALL, internals.FLATTEN_RNN):
            return result
        if not self._inside:
            self.names.append(name)
            self.arguments.append(self.spelled((args, kwargs)))
        if self._rows is not None:
            self._check_rows(name, symbols_in((args, kwargs)), leaves(result, torch.Tensor))
        return result

    def _check_rows(self, name: str, numbers: list[Any], results: list[torch.Tensor]) -> None:
        counting = [number for number in map(self._sizes.expression, numbers) if self._has_rows(number)]
        if counting and name not in SIZED and name != "arange":
            raise NotGeneral(f"{name} takes the number of rows")
        for tensor in results:
            dims = [size for size in map(self._sizes.expression, tensor.shape) if self._has_rows(size)]
            if len(dims) > 1 or (counting and not dims):
                raise NotGeneral(f"{name} does not keep the rows in one dimension")
            counting += dims
        for size in counting:
            each = size / self._rows
            if self._has_rows(each) or not each.is_integer:
                raise NotGeneral(f"{name} has a size that is no multiple of the rows")

    def _has_rows(self, expression: Any) -> bool:
        return self._rows in getattr(expression, "free_symbols", ())
