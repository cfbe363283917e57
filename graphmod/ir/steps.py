"""A lowered graph: a flat list of calls, with known containers opened and known tables dissolved."""

import enum
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from graphmod.ir import standard
from graphmod.ir.labels import Origin
from graphmod.ir.structure import Ref
from graphmod.tables import Leaf, leaves, map_type


class Kind(enum.Enum):
    CALL = "calls the user's module or function"
    CHECK = "checks the shapes of a nested graph's inputs"
    TAP = "gives a value a gradient of its own, for a `Run`"
    ENTER = "finds the batch that a data-parallel table splits"
    LEAVE = "returns a data-parallel table's result to the input's device"


_LOOK_AT_SHAPES = (Kind.CHECK, Kind.ENTER)


@dataclass(frozen=True)
class Table(Leaf):
    """One call of a `DataParallelTable`."""

    devices: str | tuple[str, ...]
    dim: int
    batch: Ref  # The value of its ENTER step.
    title: str


@dataclass(frozen=True, eq=False)
class Step(Leaf):
    ref: Ref
    kind: Kind
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: Origin
    table: Table | None = None
    pin: str | None = None
    recompute: bool = False

    @cached_property
    def operands(self) -> tuple[Ref, ...]:
        """The values in the arguments, each once."""
        return tuple(dict.fromkeys(leaves((self.args, self.kwargs), Ref)))

    @cached_property
    def reads(self) -> tuple[Ref, ...]:
        """Every value that must be there before this step."""
        return self.operands if self.table is None or self.kind is Kind.ENTER else (*self.operands, self.table.batch)

    @cached_property
    def modules(self) -> tuple[nn.Module, ...]:
        return tuple(dict.fromkeys(leaves((self.target, self.args, self.kwargs), nn.Module)))

    @property
    def title(self) -> str:
        return self.origin.title(self.target)

    def writable(self) -> list[torch.Tensor]:
        """The tensors of its modules that it may change."""
        inner = [each for module in self.modules for each in module.modules()]
        weights = not self.is_standard() or any(getattr(each, "max_norm", None) is not None for each in inner)
        return [
            each for module in self.modules for each in (*module.buffers(), *(module.parameters() if weights else ()))
        ]

    def is_standard(self) -> bool:
        return self.kind is not Kind.CALL or standard.is_standard_call(self.target, self.args, self.kwargs)


@dataclass(frozen=True)
class Stored(Leaf):
    """A parameter or buffer that is an operand. It is read from its graph at each call."""

    ref: Ref
    owner: nn.Module
    key: str

    def read(self) -> Any:
        return getattr(self.owner, self.key)


@dataclass(eq=False)
class Lowered:
    inputs: list[Ref] = field(default_factory=list)
    stored: list[Stored] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: Any = None
    names: dict[Ref, str] = field(default_factory=dict)
    parts: dict[Ref, frozenset[Ref]] = field(default_factory=dict)  # For an input that is a table of other inputs.
    taps: dict[str, Any] = field(default_factory=dict)  # Each node's value, by its dotted name.
    tokens: dict[int, list[str]] = field(default_factory=dict)  # The names that each `Node` goes by.
    # Where tables were left out: for each step that was in one, a number for that table, and its `dim`.
    table_dims: dict[Ref, tuple[int, int]] = field(default_factory=dict)

    @property
    def constrained(self) -> bool:
        """Whether the user has said where any of it runs."""
        return any(step.table or step.pin for step in self.steps)

    @cached_property
    def intermediates(self) -> list[Ref]:
        """The outputs that steps have made, and that other steps read too."""
        calls = [step for step in self.steps if step.kind is Kind.CALL]
        read = {ref for step in calls for ref in step.operands}.intersection(step.ref for step in self.steps)
        return [] if self.taps else [ref for ref in dict.fromkeys(leaves(self.outputs, Ref)) if ref in read]

    def last_reads(self) -> dict[Ref, int]:
        """The place of the last step that reads each value. Outputs and taps are read after all steps."""
        reads = {ref: place for place, step in enumerate(self.steps) for ref in step.reads}
        return reads | dict.fromkeys(leaves([self.outputs, self.taps], Ref), len(self.steps))

    def lent_inputs(self) -> set[Ref]:
        """The inputs that only the user's own code reads. It may change them, as in plain PyTorch."""
        kept = set(leaves([self.outputs, self.taps], Ref))
        for step in self.steps:
            if step.kind not in _LOOK_AT_SHAPES and (step.recompute or step.is_standard()):
                kept.update(step.operands)
        return set(self.inputs) - kept


def count_readers(steps: Sequence[Step], kept: Iterable[Ref]) -> Counter[Ref]:
    """How often each value is read. `kept` are read after `steps`."""
    calls = [(step.args, step.kwargs) for step in steps if step.kind not in _LOOK_AT_SHAPES]
    return Counter([*leaves(calls, Ref), *kept])


def private_values(steps: Sequence[Step], readers: Counter[Ref]) -> set[Ref]:
    """The values that their one reader may overwrite, because nothing else can share their memory."""
    return {step.ref for step in steps if readers[step.ref] <= 1 and standard.makes_fresh_value(step.target)}


class Invocation:
    """A step's call, as a function of its operands. Module arguments may be swapped, for their replicas."""

    def __init__(self, step: Step, swap: Callable[[nn.Module], nn.Module] = lambda module: module) -> None:
        self._operands = step.operands
        self._target, self._args, self._kwargs = map_type(nn.Module, swap, (step.target, step.args, step.kwargs))
        self._as_given = (
            not step.kwargs and all(isinstance(arg, Ref) for arg in step.args) and step.args == step.operands
        )

    def __call__(self, *operands: Any) -> Any:
        if self._as_given:
            return self._target(*operands)
        values = dict(zip(self._operands, operands, strict=True))
        args, kwargs = map_type(Ref, values.__getitem__, (self._args, self._kwargs))
        return self._target(*args, **kwargs)
