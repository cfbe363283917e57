"""The nodes of an imported graph that lie between its modules."""

import builtins
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn

from graphmod.errors import Outdated
from graphmod.importing.blocks import Block, Branch, Operation, outline_of, write_function  # noqa: F401  # Pickles name them here.
from graphmod.ir.labels import default_name
from graphmod.ir.lowering import Lowering, Openable
from graphmod.ir.structure import Composite, Method
from graphmod.tables import children, leaves


class Unforeseen(Outdated):
    """Its argument says what the `forward` does."""

    def __str__(self) -> str:
        return (
            f"the imported model does not cover this input: a forward in it {self.args[0]}.\n"
            "  Import it again with this input as the example, or keep that module closed with `depth`."
        )


def measures(target: Any, args: Any) -> bool:
    """Whether a call reads only a tensor's size, dtype or device."""
    if target is getattr:
        return args[1] in ("dtype", "device")
    return isinstance(target, Method) and target.name in ("size", "numel")


class Glue(Composite):
    """Operations of a `forward` that yield one value. It reads sizes, dtypes and devices anew at each call."""

    def __init__(
        self,
        name: str,
        block: Block,
        measured: tuple[int, ...],
        operations: tuple[str, ...],
        *,
        standard: bool = False,
        pure: bool = False,
        static: bool = False,
    ) -> None:
        self.__name__, self.block, self.measured, self.operations = name, block, measured, operations
        self.standard, self.pure, self.static = standard, pure, static
        self.function = write_function(block)  # Not at the first call, which a compiler may be following.

    def calls(self) -> Sequence[str]:
        names = []
        for line in self.block.lines:
            if isinstance(line, Branch):
                names.append("if")
            elif leaves((line.args, line.kwargs), torch.dtype):
                names.append("to")
            elif not measures(line.target, line.args):
                names.append(default_name(line.target))
        return names

    def is_guard(self) -> bool:
        return any(each.target is unforeseen or each.target is expect for each in self.block.operations())

    def outline(self) -> Hashable:
        return outline_of(self.block)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "function"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.function = write_function(self.block)


class Training(Openable):
    """A node for `module.training`, where the module was opened. Lowering makes it a constant, and watches it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._owner = (module,)  # In a tuple, it is no child: the weights in it belong to other nodes.

    @property
    def owner(self) -> nn.Module:
        return self._owner[0]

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


def rows(unbound: tuple[torch.Tensor, ...], as_list: bool) -> Any:
    return list(unbound) if as_list else unbound


def reject(kind: str, message: str) -> NoReturn:
    """Stands for a `raise` in the `forward`. `kind` names a built-in exception."""
    raise getattr(builtins, kind)(message)


def unforeseen(reason: str) -> NoReturn:
    """Stands for a way through the `forward` that could not be followed, and that no trial has taken."""
    raise Unforeseen(reason)


def sketch(value: Any, ranks: bool, lengths: bool = True) -> str:
    """What a `forward` can tell of a value without the tracer seeing: nesting, kinds, constants and perhaps ranks."""
    if isinstance(value, torch.Tensor):
        return f"{value.dim()}-D tensor" if ranks else "tensor"
    if (items := children(value)) is None:
        return "number" if type(value) in (int, float) else repr(value)
    if not lengths and type(value) is list and all(isinstance(item, torch.Tensor) for item in items):
        return "tensors"
    keys = [f"{key}=" for key in value] if isinstance(value, dict) else [""] * len(items)
    return "[" + ", ".join(key + sketch(item, ranks, lengths) for key, item in zip(keys, items, strict=True)) + "]"


def expect(value: Any, expected: str, ranks: bool, what: str, lengths: bool = True) -> None:
    if (found := sketch(value, ranks, lengths)) != expected:
        raise Outdated(
            f"{what} is not of the kind that the model was imported with.\n  expected: {expected}\n"
            f"  received: {found}\n  Import it again with such an example."
        )
