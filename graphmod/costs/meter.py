"""Counting what ATen operators do: their arithmetic, the bytes that they touch, and the memory that they leave held."""

import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from graphmod import internals
from graphmod.tables import Leaf, leaves, map_type

# These touch as much of their first operand as they return or are given, however large it is.
_SPARSE_READS = frozenset({"embedding", "index_select", "index", "gather", "nll_loss_forward"})
# These reduce in place, so that one number keeps the memory of all the elements.
_UNREDUCED = frozenset({"mse_loss", "smooth_l1_loss"})
_ONLY_ALLOCATE = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})


@dataclass(frozen=True, slots=True)
class Operand(Leaf):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def extent(self) -> int:
        """The elements of memory that it spans."""
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return 1 + sum(spans) if all(self.shape) else 0


@dataclass(frozen=True)
class Operation:
    """One call of an operator, with `Operand`s for its tensors. `key` is the same for the same work in any process."""

    key: str
    function: Any = field(compare=False)
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = field(compare=False)
    flops: float = field(compare=False)
    touched: float = field(compare=False)  # Bytes read and written.
    footprint: float = field(compare=False)  # Bytes of its operands and results.


def operand_of(tensor: torch.Tensor) -> Operand:
    return Operand(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _flops(function: Any, args: Any, kwargs: Any, result: Any) -> float:
    if formula := flop_registry.get(function.overloadpacket):
        return formula(*args, **kwargs, out_val=result) * (4 if leaves(result, torch.Tensor)[0].is_complex() else 1)
    if "attention" in (name := function.overloadpacket.__name__):
        query, key = args[1:3] if "backward" in name else args[:2]
        return query.numel() * key.shape[-2] * (10 if "backward" in name else 4)
    return 0


def describe_call(function: Any, args: Any, kwargs: Any, result: Any) -> Operation:
    arguments = map_type(torch.Tensor, operand_of, (tuple(args), kwargs))
    sizes = [
        min(each.extent, torch.Size(each.shape).numel()) * each.dtype.itemsize for each in leaves(arguments, Operand)
    ]
    made = sum(each.nbytes for each in leaves(result, torch.Tensor))
    name = function.overloadpacket.__name__
    touched = made + (made if name in _SPARSE_READS else 0 if name.endswith("_like") else sum(sizes))
    flops = _flops(function, args, kwargs, result)
    return Operation(f"{function}{arguments}", function, arguments, flops, touched, made + sum(sizes))


class Meter(internals.TorchDispatchMode):
    """Notes the operators that run under it, and follows the memory that they allocate until it is freed.

    For those in `composed` it notes the simpler ones that stand in where a device has no kernel.
    """

    def __init__(self, composed: tuple[Any, ...] = ()) -> None:
        super().__init__()
        self._composed = composed
        self.operations: Counter[Operation] = Counter()
        self.calls = 0  # With those that only make a view.
        self.live: dict[int, int] = {}  # Bytes, by storage.
        self.held = self.peak = 0
        self.excused = self.lean_peak = 0  # Bytes that are `held` but count as freed, and the peak without them.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._composed:
            with self:
                return func.decompose(*args, **kwargs or {})
        result = func(*args, **(kwargs := kwargs or {}))
        with internals.no_function_modes():
            self.calls += func is not torch.ops.aten.detach.default
            if all(each.layout is torch.strided for each in leaves((args, kwargs, result), torch.Tensor)):
                self._note(func, args, kwargs, result)
        return result

    def _note(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        known = {internals.storage_id(each) for each in leaves((args, kwargs), torch.Tensor)}
        fresh = [each for each in leaves(result, torch.Tensor) if internals.storage_id(each) not in known]
        if func.is_view:
            return
        least = args[0].nbytes if func.overloadpacket.__name__ in _UNREDUCED else 0
        for tensor in fresh:
            if (key := internals.storage_id(tensor)) not in self.live:
                self.live[key] = max(tensor.untyped_storage().nbytes(), least)
                self.held += self.live[key]
                weakref.finalize(tensor.untyped_storage(), self._free, key).atexit = False
        self.peak, self.lean_peak = max(self.peak, self.held), max(self.lean_peak, self.held - self.excused)
        writes = bool(internals.written_arguments(func, args, kwargs))
        if (fresh or writes) and func.overloadpacket.__name__ not in _ONLY_ALLOCATE:
            self.operations[describe_call(func, args, kwargs, result)] += 1

    def _free(self, key: int) -> None:
        self.held -= self.live.pop(key)

    def excuse(self, tensor: torch.Tensor) -> None:
        self.excused += tensor.numel() * tensor.element_size()

    def restart(self) -> tuple[Counter[Operation], int, int]:
        """The operations, the number of calls and the peak since the last restart."""
        counted = self.operations, self.calls, self.peak
        self.operations, self.calls, self.peak, self.lean_peak = Counter(), 0, self.held, self.held
        return counted
