"""The nodes of an imported graph that lie between its modules."""

import builtins
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import nn

from graphmod.errors import GraphError
from graphmod.ir.lowering import Lowering, Openable
from graphmod.ir.structure import Ref
from graphmod.tables import Leaf, children, map_type


class Unforeseen(GraphError):
    """Its argument says what the `forward` does."""

    def __str__(self) -> str:
        return (
            f"the imported model does not cover this input: a forward in it {self.args[0]}.\n"
            "  Import it again with this input as the example, or keep that module closed with `depth`."
        )


@dataclass(frozen=True, slots=True)
class Operation(Leaf):
    """Puts the result of a call in the place `result`. `Ref`s in the arguments read other places."""

    result: int
    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Block(Leaf):
    lines: tuple["Operation | Branch", ...]
    value: Any

    def run(self, values: dict[int, Any]) -> Any:
        def read(ref: Ref) -> Any:
            return values[ref.index]

        for line in self.lines:
            if isinstance(line, Branch):
                values[line.result] = (line.if_true if read(line.condition) else line.if_false).run(values)
            else:
                args, kwargs = map_type(Ref, read, (line.args, line.kwargs))
                values[line.result] = line.target(*args, **kwargs)
        return map_type(Ref, read, self.value)


@dataclass(frozen=True, slots=True)
class Branch(Leaf):
    result: int
    condition: Ref
    if_true: Block
    if_false: Block


class Glue(Leaf):
    """Operations of a `forward` that yield one value. It reads sizes, dtypes and devices anew at each call.

    `measured` has the places of the operands of which it reads nothing else, and `operations` the names of those
    operations that give tensors.
    """

    def __init__(self, name: str, block: Block, measured: tuple[int, ...], operations: tuple[str, ...]) -> None:
        self.__name__, self.block, self.measured, self.operations = name, block, measured, operations

    def __call__(self, *operands: Any) -> Any:
        return self.block.run(dict(enumerate(operands)))


class Training(Openable):
    """A node for `module.training`, where the module was opened. Lowering makes it a constant, and watches it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._owner = (module,)  # In a tuple, it is no child: the weights in it belong to other nodes.

    def forward(self) -> bool:
        return self._owner[0].training

    def train(self, mode: bool = True) -> Self:
        """An edited graph holds this node, but no longer the module."""
        self._owner[0].training = mode
        return super().train(mode)

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        lowering.watch.settings(self._owner[0], "training")
        return self.forward()


def on_copy(function: Callable[..., Any], tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """What `function` would make of the tensor in place."""
    function(copy := tensor.clone(), *args, **kwargs)
    return copy


def reject(kind: str, message: str) -> NoReturn:
    """Stands for a `raise` in the `forward`. `kind` names a built-in exception."""
    raise getattr(builtins, kind)(message)


def unforeseen(reason: str) -> NoReturn:
    """Stands for a way through the `forward` that could not be followed, and that no trial has taken."""
    raise Unforeseen(reason)


def sketch(value: Any, ranks: bool) -> str:
    """What a `forward` can tell of a value without the tracer seeing: nesting, kinds, constants and perhaps ranks."""
    if isinstance(value, torch.Tensor):
        return f"{value.dim()}-D tensor" if ranks else "tensor"
    if (items := children(value)) is None:
        return "number" if type(value) in (int, float) else repr(value)
    keys = [f"{key}=" for key in value] if isinstance(value, dict) else [""] * len(items)
    return "[" + ", ".join(key + sketch(item, ranks) for key, item in zip(keys, items, strict=True)) + "]"


def expect(value: Any, expected: str, ranks: bool, what: str) -> None:
    if (found := sketch(value, ranks)) != expected:
        raise GraphError(
            f"{what} is not of the kind that the model was imported with.\n  expected: {expected}\n"
            f"  received: {found}\n  Import it again with such an example."
        )
