"""A declared graph as plain data. It is flat, so copying and pickling it never recurse along its edges."""

import operator
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from graphmod.tables import Leaf


@dataclass(frozen=True, slots=True)
class Ref(Leaf):
    """An earlier value: an entry of a `Structure`, or an input or step of a lowered graph."""

    index: int

    # Every step hashes many, and this way enters no Python function.
    __hash__ = property(operator.attrgetter("index.__hash__"))


@dataclass(frozen=True, slots=True)
class Held(Leaf):
    """A module, parameter or buffer that the graph holds under this attribute name."""

    key: str


@dataclass(frozen=True, slots=True)
class Method(Leaf):
    """A target that calls the named method of its first argument."""

    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@dataclass(frozen=True, slots=True)
class Formula(Leaf):
    """An argument that comes from a node's size or dtype, or from the graph's mode. `value` is that when declared."""

    name: str
    operands: tuple[Any, ...]  # Nodes, numbers and formulas.
    value: Any


class Composite(Leaf):
    """A target that stands for several operations, which graphmod has written out as one plain function."""

    FILE: ClassVar[str] = "<graphmod composite>"  # What tracebacks call that function's file.

    function: Callable[..., Any]
    """From the operands to the value."""
    measured: tuple[int, ...] = ()
    """The places of the operands of which it reads only sizes, dtypes and devices."""
    standard: bool = False
    """It runs no code of the user's, writes no operand, makes tensors only where its operands are, and takes a branch
    on a dtype, device or layout only to raise an error."""
    pure: bool = False
    """It runs no code of the user's, so what it calls follows from its operands' shapes, dtypes and devices."""
    static: bool = False
    """In no branch does it read a tensor's values into Python, or make a tensor whose shape depends on them."""
    operations: tuple[str, ...] = ()
    """The names of those that give tensors."""

    def __call__(self, *operands: Any) -> Any:
        return self.function(*operands)

    def calls(self) -> Sequence[str]:
        """The names of all that it does, but for reading sizes, dtypes and devices. A branch is an `"if"`."""
        return ["if"]

    def is_guard(self) -> bool:
        """Whether it may find that the steps after it do not suit the call."""
        return False

    def outline(self) -> Hashable:
        """Equal for those that do the same."""
        return self


@dataclass(frozen=True, slots=True)
class Site(Leaf):
    """The line that declared a node."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@dataclass(frozen=True, slots=True)
class Declared(Leaf):
    """The target of an input: the arguments of `Input`."""

    shape: tuple[int | None, ...] | None = None
    dtype: torch.dtype | None = None
    batch_dim: int | str | None = "auto"

    @property
    def axis(self) -> int | None:
        """The batch axis, if one was declared. It is negative only where the rank is unknown."""
        if isinstance(self.batch_dim, int):
            return self.batch_dim if self.shape is None else self.batch_dim % (len(self.shape) + 1)
        return 0 if self.batch_dim == "auto" and self.shape is not None else None

    def sizes(self, batch: Any) -> tuple[Any, ...] | None:
        """The whole shape, with `batch` on the batch axis."""
        if self.shape is None or self.axis is None:
            return self.shape
        return (*self.shape[: self.axis], batch, *self.shape[self.axis :])


@dataclass(frozen=True, slots=True)
class Marks(Leaf):
    """What a user can say about a node, apart from its name."""

    description: str | None = None
    attributes: tuple[tuple[str, str], ...] = ()  # For Graphviz.
    device: str | None = None
    recompute: bool = False


@dataclass(frozen=True, slots=True)
class Entry(Leaf):
    """One node. `Ref`, `Held` and `Formula` may sit anywhere in its arguments."""

    name: str
    target: Declared | Held | Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    site: Site | None = None
    marks: Marks = field(default_factory=Marks)
    named: bool = False  # The user chose the name.
    token: int | None = None  # Lets the `Node` that made this entry find it again.


@dataclass(frozen=True, slots=True)
class Assumption(Leaf):
    """A size that went where no edit can follow it: into the target of entry `first` `alone`, or any from there on."""

    formula: Formula
    site: Site | None
    first: int
    alone: bool


@dataclass(frozen=True)
class Structure(Leaf):
    """Entries in the order of their declaration, which is the order in which they run."""

    entries: tuple[Entry, ...]
    inputs: tuple[int, ...]
    outputs: Any  # A `Ref`, or a table of them.
    assumptions: tuple[Assumption, ...] = ()
    digest: int | None = None  # Of the modules for which the sizes in formulas and assumptions hold, if there are any.

    def __setstate__(self, state: Any) -> None:
        """Pickles of version 1 hold a list."""
        vars(self).update(zip(("entries", "inputs", "outputs"), state, strict=True) if type(state) is list else state)
