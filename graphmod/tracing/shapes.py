"""Shapes and dtypes of nodes as they are declared, with the batch and other sizes left free.

A call is tried with several values for each free size, and a size that is the same each time is fixed. The first two
trials must succeed. The others find sizes that only look fixed, and may fail:

    tiny      `x[:, :5]` is shorter than 5 for a short sequence
    huge      a convolution of stride 160 gives one frame for any short signal
    unequal   two inputs' lengths need not be the same, and either may be the longer
"""

import itertools
import math
import os
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.caches import Variants
from graphmod.devices import CPU
from graphmod.errors import dtype_name
from graphmod.ir.standard import is_standard_call
from graphmod.ir.structure import Composite, Declared, Ref
from graphmod.tables import LITERALS, Leaf, leaves, map_leaves, map_type, outline, refill
from graphmod.tracing.kernels import empty
from graphmod.tracing.mirror import settings_of
from graphmod.tracing.sandbox import NeedsInput, Outcome, try_call
from graphmod.tracing.standins import StandIns

_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)), Composite.FILE)
_ABOUT_STAND_INS = re.compile(r"meta|device|cuda|cpu|data pointer|storage|numpy|grad", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Free(Leaf):
    """A size, or another Python value, that varies. It holds its value in each trial, or None where that failed."""

    values: tuple[Any, ...]

    @property
    def is_batch(self) -> bool:
        return self.values[:2] == BATCH.values[:2]

    def __repr__(self) -> str:
        return "batch" if self.is_batch else "?"


BATCH, ANY = Free((12, 20, 1, 1536, 12, 12)), Free((64, 96, 1, 49152, 64, 64))
_TINY = 2
_BUDGET = 5000  # Calls in a trial that may fail. A loop over a huge size ends there.
_known: Variants[list[Any]] = Variants(4096)  # Long graphs repeat their layers.
_unequal = itertools.cycle(range(128, 512, 32))


@dataclass(frozen=True, slots=True)
class Spec(Leaf):
    """What is known of a tensor before a graph runs."""

    sizes: tuple[int | Free, ...]
    dtype: torch.dtype
    assumed: bool = False  # The dtype goes back to an input that declared none.

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The sizes, with None for one that is free."""
        return tuple(size if isinstance(size, int) else None for size in self.sizes)

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(repr, self.sizes))}]"


class Mismatch(Exception):
    """The call fails on operands of these shapes, whatever their free sizes."""


def _any_size() -> Free:
    own = next(_unequal)
    return Free((*ANY.values[:-2], own, 640 - own))


def spec_of_input(declared: Declared) -> Spec | None:
    if (sizes := declared.sizes(BATCH)) is None:
        return None
    dtype = declared.dtype or torch.get_default_dtype()
    return Spec(
        tuple(_any_size() if size is None else size for size in sizes),
        dtype,
        declared.dtype is None,
    )


class _Inference:
    def __init__(self, target: Callable[..., Any], arguments: Any) -> None:
        self.target, self.arguments = target, arguments
        self.specs: list[Spec] = leaves(arguments, Spec)
        self.free: list[Free] = [size for spec in self.specs for size in spec.sizes if isinstance(size, Free)]
        self.free += leaves(arguments, Free)
        plain = map_type((Spec, Free), lambda _: Ref(0), arguments)
        self.standard = is_standard_call(target, *plain)

    def key(self) -> Hashable:
        """All that the result of a standard call depends on."""
        target: Hashable = self.target
        if isinstance(self.target, nn.Module):
            layers = [
                (path, type(each), repr(settings_of(each)))
                for path, each in self.target.named_modules(remove_duplicate=False)
            ]
            tensors = [*self.target.named_parameters(), *self.target.named_buffers()]
            target = (*layers, *[(path, each.shape, each.dtype) for path, each in tensors])
        return target, torch.get_default_dtype(), outline(self.arguments, lambda leaf: (type(leaf), leaf))

    def attempt(self, value_of: Callable[[Free], Any], dtype: torch.dtype | None, budget: float = math.inf) -> Outcome:
        def make(leaf: Any) -> Any:
            if isinstance(leaf, Spec):
                shape = tuple(value_of(size) if isinstance(size, Free) else size for size in leaf.sizes)
                return empty(shape, dtype if dtype and leaf.assumed and leaf.dtype.is_floating_point else leaf.dtype)
            return value_of(leaf) if isinstance(leaf, Free) else leaf

        def arguments() -> Any:
            return map_leaves(make, self.arguments)

        return try_call(
            self.target, arguments, StandIns(CPU, budget=budget), _described, grad=False, standard=self.standard
        )

    def trial(self, number: int, dtype: torch.dtype | None) -> Outcome:
        if any(free.values[number] is None for free in self.free):
            return Outcome(error=NotImplementedError())
        return self.attempt(lambda free: free.values[number], dtype, _BUDGET if number > _TINY else math.inf)

    def first_trial(self, dtype: torch.dtype | None) -> Outcome:
        """Also gives each lazy module on the way its weights, unless their shape would hang on a free size."""
        while isinstance(lazy := (outcome := self.trial(0, dtype)).error, NeedsInput):
            others = [self.trial(number, dtype).error for number in range(1, len(BATCH.values))]
            widths = [_widths(other) for other in others if isinstance(other, NeedsInput)]
            if not isinstance(others[0], NeedsInput) or any(each != _widths(lazy) for each in widths):
                break
            internals.initialise_lazy(lazy.module, *lazy.call)
        return outcome

    def dtypes(self) -> list[torch.dtype | None]:
        """What an input that declared no dtype may turn out to hold."""
        if not any(spec.assumed for spec in self.specs):
            return [None]
        weights = [weight.dtype for module in leaves(self.target, nn.Module) for weight in module.parameters()]
        others = [tensor.dtype for tensor in leaves(self.arguments, (torch.Tensor, Spec))]
        return list(
            dict.fromkeys([*weights[:1], None, *others, torch.int64, torch.bool, torch.complex64, torch.float32])
        )

    def hangs_on_lengths(self, error: BaseException) -> bool:
        """Whether the error is about sizes declared as None, which may have to divide or match in any way."""
        layer = self.standard and isinstance(self.target, nn.Module) and any(True for _ in self.target.parameters())
        if layer or all(free.is_batch for free in self.free):
            return False
        longer = self.attempt(lambda free: free.values[0 if free.is_batch else 1], self.dtypes()[0]).error
        return str(longer) != str(error)

    def works_at_some_size(self, error: BaseException) -> bool:
        """Whether other values of the free sizes would do, such as those that the error itself mentions."""
        numbers = {int(number) for number in re.findall(r"\d+", str(error))}
        numbers |= {size for spec in self.specs for size in spec.shape if size}
        tries = [*sorted(numbers - {0, 1})[:8], 2, 256]
        for number in tries if self.free else ():
            for everywhere in (True, False):

                def value_of(free: Free, number: int = number, everywhere: bool = everywhere) -> Any:
                    changed = isinstance(free.values[0], int) and (everywhere or not free.is_batch)
                    return number if changed else free.values[0]

                if not self.attempt(value_of, self.dtypes()[0]).error:
                    return True
        return False


def _described(result: Any) -> Any:
    """A tensor's spec in one trial. What is neither a tensor nor a literal cannot be described."""
    if not all(isinstance(leaf, (torch.Tensor, *LITERALS)) for leaf in leaves(result)):
        raise NotImplementedError
    return map_type(torch.Tensor, lambda tensor: Spec(tuple(tensor.shape), tensor.dtype), result)


def _widths(lazy: NeedsInput) -> Any:
    """The sizes of its input that a lazy module takes its weights' shapes from."""
    shapes = [tuple(tensor.shape) for tensor in leaves(lazy.call, torch.Tensor)]
    if isinstance(lazy.module, nn.LazyLinear):
        return [shape[-1:] for shape in shapes]
    standard = type(lazy.module).__module__.startswith("torch.nn.")
    return [shape[1:2] if standard else shape[1:] for shape in shapes]


def _is_mistake(outcome: Outcome) -> bool:
    """Whether PyTorch itself refused the call, and not because of the stand-ins."""
    if isinstance(error := outcome.error, NotImplementedError) or not isinstance(error, Exception):
        return False
    return outcome.raised_in.startswith(_LIBRARIES) and not _ABOUT_STAND_INS.search(str(error))


def _merge(versions: tuple[Any, ...], tried: list[bool], assumed: bool) -> Any:
    """`versions` are from the trials that succeeded, which `tried` marks."""

    def size(*values: Any) -> Any:
        supply = iter(values)
        fixed = all(value == values[0] for value in values)
        return values[0] if fixed else Free(tuple(next(supply) if each else None for each in tried))

    if not isinstance(versions[0], Spec):
        return size(*versions)
    sizes = tuple(size(*each) for each in zip(*[spec.sizes for spec in versions], strict=True))
    return Spec(sizes, versions[0].dtype, assumed)


def _nesting(result: Any) -> Any:
    return outline(result, lambda leaf: len(leaf.sizes) if isinstance(leaf, Spec) else type(leaf))


def infer(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The specs of a call's result, from arguments that hold specs, or None if they cannot be known.

    Raises `Mismatch` if the call is sure to fail.
    """
    inference = _Inference(target, (args, kwargs))
    if not inference.standard:
        return _infer(inference)
    key = inference.key()
    return (_known.find(key, lambda _: True) or _known.add(key, [_infer(inference)]))[0]


def _infer(inference: _Inference) -> Any:
    errors = []
    for dtype in inference.dtypes():
        first = inference.first_trial(dtype)
        if not first.error:
            break
        if not _is_mistake(first):
            return None
        errors.append(first.error)
    else:
        if inference.hangs_on_lengths(errors[0]) or inference.works_at_some_size(errors[0]):
            return None
        raise Mismatch(" ".join([str(errors[0]), *getattr(errors[0], "__notes__", ())[:1]])) from errors[0]
    outcomes: dict[tuple[Any, ...], Outcome] = {}
    results, tried = [], []
    for number in range(len(BATCH.values)):
        values = tuple(free.values[number] for free in inference.free)
        if values not in outcomes:
            outcomes[values] = inference.trial(number, dtype) if number else first
        outcome = outcomes[values]
        alike = not outcome.error and _nesting(outcome.result) == _nesting(first.result)
        if not alike and (number < _TINY or (number > _TINY and not outcome.error)):
            return None
        tried.append(alike)
        results += [outcome.result] * alike
    assumed = any(spec.assumed for spec in inference.specs)
    merged = [_merge(versions, tried, assumed) for versions in zip(*map(leaves, results), strict=True)]
    return refill(first.result, merged)


def concrete(spec: Spec, rows: int) -> tuple[int, ...]:
    """A shape that the spec allows."""
    return tuple(size if isinstance(size, int) else rows if size.is_batch else size.values[0] for size in spec.sizes)
