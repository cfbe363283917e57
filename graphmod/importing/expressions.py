"""What a `forward` computes, as expressions over its arguments, its weights and the results of its sub-modules."""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod.ir.structure import Held, Method, Site
from graphmod.tables import LITERALS, Leaf, entry, leaves, outline

_BY_VALUE = (*LITERALS, range, torch.memory_format, Held, Method)


class CannotOpen(BaseException):
    """Its message completes "It stays one node, because it ...". A user's `except Exception` must not catch this."""


@dataclass(frozen=True, slots=True)
class Argument(Leaf):
    """A tensor or number among the arguments of the `forward`, counted through their tables."""

    index: int


@dataclass(frozen=True, slots=True)
class Result(Leaf):
    """What the `forward` gets from its n-th call of a sub-module."""

    index: int


@dataclass(frozen=True, slots=True)
class Inner(Leaf):
    """A tensor among the arguments, keywords and result of a call that lies within the n-th call of a sub-module."""

    index: int
    route: tuple[tuple[nn.Module, int], ...]  # At each level a module, and which of its calls there.
    picks: tuple[tuple[Any, ...], ...]


class Span(NamedTuple):
    """The n-th call of `torch.utils.checkpoint` in a `forward`."""

    number: int
    reentrant: bool


@dataclass(eq=False, slots=True)
class Expression(Leaf):
    """`target` is a function, an `Argument`, `Result` or `Inner`, a `Held` tensor or a module."""

    target: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    tensor: bool = False  # Its value is a tensor, or a table that holds some.
    draws: bool = False  # It may draw random numbers, so it must be computed once, and in its turn.
    time: tuple[int, ...] = ()  # Expressions sort by this into the order in which the `forward` computed them.
    site: Site | None = None
    scope: str = ""  # The name of the call whose `forward` it comes from.
    span: Any = None  # The checkpoint that it lies in.

    @property
    def operands(self) -> list["Expression"]:
        return leaves((self.args, self.kwargs), Expression)

    @property
    def needs(self) -> list["Expression"]:
        """The operands that are computed whichever way a choice goes."""
        return leaves(self.args[0], Expression) if self.target is choose else self.operands


def choose(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A branch of the `forward`. As an expression's target, it computes only the side that is taken."""
    return if_true if condition else if_false


def picks_of(table: Any) -> list[tuple[Any, ...]]:
    """For each entry of a table, the function that takes it from such a table, and that function's other arguments."""
    if isinstance(table, list | tuple):
        return [(entry, index, len(table)) for index in range(len(table))]
    if isinstance(table, dict):
        return [(operator.getitem, key) for key in table]
    return [(getattr, each.name) for each in dataclasses.fields(table)]


def identity_of(value: Any) -> Hashable:
    """Equal for tables that hold the same expressions and constants."""

    def key(leaf: Any) -> Any:
        return (type(leaf), repr(leaf)) if isinstance(leaf, _BY_VALUE) else id(leaf)

    return outline(value, key)


class Pool:
    """Makes equal expressions one object, so that two ways through a `forward` can be compared by identity."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Expression] = {}
        self.labelled: dict[Any, Any] = {}  # The one target that stands for each function with dimension labels.

    @staticmethod
    def key(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        return target, identity_of((args, kwargs))

    def get(self, new: Expression, repeat: int = 0) -> Expression:
        """`repeat` tells apart equal calls on one way through, such as two of `torch.rand(3)`."""
        known = self._known.setdefault((self.key(new.target, new.args, new.kwargs), repeat), new)
        known.span = known.span or new.span
        return known


def walk(
    roots: Iterable[Expression], edges: Callable[[Expression], list[Expression]] = lambda each: each.operands
) -> list[Expression]:
    """Everything that `roots` reach, operands first. It does not recurse, since chains may be long."""
    order: list[Expression] = []
    seen: set[Expression] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        expression, finished = pending.pop()
        if finished:
            order.append(expression)
        elif expression not in seen:
            seen.add(expression)
            pending += [(expression, True), *[(operand, False) for operand in reversed(edges(expression))]]
    return order
