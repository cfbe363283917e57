"""Working out a `Formula`: when a graph is declared again, when it is lowered, or as it runs."""

import operator
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from graphmod.ir.structure import Formula, Method
from graphmod.tables import LITERALS, leaves

_SIZE = Method("size")
BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
UNARY = ("neg", "pos", "abs")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ARITY = {"size": 2, "ndim": 1, "dtype": 1, "mode": 2} | dict.fromkeys(BINARY + COMPARISONS, 2) | dict.fromkeys(UNARY, 1)


def terms(formula: Any) -> list[Any]:
    """What a formula starts from: nodes and numbers."""
    return [term for each in formula.operands for term in terms(each)] if isinstance(formula, Formula) else [formula]


def evaluate(formula: Any, resolve: Callable[[Any], Any], call: Callable[..., Any], training: bool) -> Any:
    """`resolve` gives what a term stands for, and `call(function, *operands)` makes each operation."""
    if not isinstance(formula, Formula):
        return resolve(formula)
    if formula.name == "mode":
        return formula.operands[0 if training else 1]
    operands = [evaluate(each, resolve, call, training) for each in formula.operands]
    if formula.name == "size":
        return call(_SIZE, *operands)
    if formula.name in ("ndim", "dtype"):
        return call(getattr, *operands, formula.name)
    return call(getattr(operator, formula.name), *operands)


def digest(modules: Iterable[nn.Module]) -> int:
    """Changes if one of these is swapped for a module that may give other shapes."""
    parts = []
    for inner in (inner for module in modules for inner in module.modules()):
        settings = [
            (name, value)
            for name, value in vars(inner).items()
            if name != "training" and name[0] != "_" and all(isinstance(leaf, LITERALS) for leaf in leaves(value))
        ]
        shapes = [each.shape for each in inner.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
        parts.append(repr((type(inner).__name__, sorted(settings), shapes)))
    return zlib.crc32("".join(sorted(parts)).encode())
