"""Sizes, numbers, dtypes and devices that a traced `forward` reads, in a form that shows what it does with them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy
import torch

from graphmod.importing.expressions import Expression
from graphmod.tables import map_leaves, map_type


class Follower(Protocol):
    def compute(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def decide(self, symbol: "Symbol") -> bool: ...
    def fix(self, symbol: "Symbol") -> Any: ...
    def spell(self, symbol: "Symbol") -> Any: ...


def as_python(function: numpy.ufunc, *operands: Any) -> Any:
    return function(*operands).item()


_as_python = as_python  # Pickles of imported graphs may hold this name.


class Symbol:
    """A Python value with its expression. `isinstance` takes it for the value.

    Arithmetic gives more symbols. `bool` is a branch, which the tracer follows both ways. Whatever needs the plain
    value, such as `range`, fixes it.
    """

    def __init__(self, follower: Follower, expression: Expression, value: Any, from_sizes: bool) -> None:
        self._follower, self._expression, self._value = follower, expression, value
        self._from_sizes = from_sizes  # It follows from shapes alone.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(self._value, name)):
            return getattr(self._follower.fix(self), name)
        return self._follower.compute(getattr, self, name)

    def __bool__(self) -> bool:
        return self._follower.decide(self)

    def __index__(self) -> int:
        return operator.index(self._follower.fix(self))

    def __int__(self) -> int:
        return int(self._follower.fix(self))

    def __float__(self) -> float:
        return float(self._follower.fix(self))

    def __hash__(self) -> int:
        return hash(self._follower.fix(self))

    def __format__(self, spec: str) -> str:
        return format(self._follower.spell(self), spec)

    def __str__(self) -> str:
        return str(self._follower.spell(self))

    def __repr__(self) -> str:
        return repr(self._follower.spell(self))

    def __array_ufunc__(self, function: numpy.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        """Such as `numpy.sqrt(x.size(-1))`."""
        if (
            method != "__call__"
            or options
            or function.nout != 1
            or any(type(each) is numpy.ndarray for each in operands)
        ):
            plain = [self._follower.fix(each) if isinstance(each, Symbol) else each for each in operands]
            return getattr(function, method)(*plain, **options)
        return self._follower.compute(as_python, function, *operands)

    def __deepcopy__(self, memo: Any) -> "Symbol":
        return self


class Integer(Symbol, torch.SymInt):
    """Only a `SymInt` may lead a list of sizes, as in `torch.zeros(n, 3)`."""


class Other(Symbol):
    """A symbol of any other type."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this lets a symbol pass as any argument of PyTorch's. The tracer then gets the call first."""
        raise RuntimeError("this value was kept while graphmod imported a model, and has no meaning now.")


def _define_operators() -> None:
    def method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
        def apply(symbol: Symbol, *others: Any) -> Any:
            if any(isinstance(other, list | tuple | str) for other in others) and function is operator.mul:
                return NotImplemented  # A repeated list needs the plain number.
            return symbol._follower.compute(function, *((*others, symbol) if reflected else (symbol, *others)))

        return apply

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
        setattr(Symbol, f"__{name}__", method(getattr(operator, f"__{name}__")))
        setattr(Symbol, f"__r{name}__", method(getattr(operator, f"__{name}__"), reflected=True))
    for name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
        setattr(Symbol, f"__{name}__", method(getattr(operator, name)))
    for function in (round, math.floor, math.ceil, math.trunc):
        setattr(Symbol, f"__{function.__name__}__", method(function))
    Symbol.__divmod__ = lambda a, b: (a // b, a % b)  # type: ignore[operator]


_define_operators()


class Sizes(tuple[Any, ...]):
    """A `torch.Size` of symbols."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def numel(self) -> Any:
        return functools.reduce(operator.mul, self, 1)

    def __getitem__(self, index: Any) -> Any:
        return Sizes(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def __add__(self, other: Any) -> "Sizes":
        return Sizes((*self, *other))

    def __repr__(self) -> str:
        """A whole shape in a text is for a message, so this fixes no size."""
        return f"torch.Size({[size._value if isinstance(size, Symbol) else size for size in self]})"


def spelled_out(value: Any) -> Any:
    """With a tuple for each `torch.Size`, so that its sizes count as leaves."""
    return map_type(torch.Size, tuple, value)


def map_values(function: Callable[[Any], Any], value: Any, keep: type | tuple[type, ...] = ()) -> Any:
    """`map_leaves` that also looks into sizes, since those may hold symbols."""

    def visit(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Size):
            return function(leaf)
        items = tuple(map(function, leaf))
        return torch.Size(items) if all(type(item) is int for item in items) else items

    return map_leaves(visit, value, keep)
