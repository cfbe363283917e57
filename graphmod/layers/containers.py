"""Layers that hold other modules. In a graph they dissolve, and each child is a step of its own."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphmod import internals, tables
from graphmod.fusion.switch import is_unfused, is_watched
from graphmod.graph.layer import Layer
from graphmod.ir import standard
from graphmod.ir.lowering import Lowering
from graphmod.ir.structure import Ref
from graphmod.layers import checks
from graphmod.runtime.direct import Mapped

_RUNS = (64, 32, 16, 8)
_codes = weakref.WeakKeyDictionary[nn.Module, dict[int, Mapped]]()


class _Now:
    """Makes at once the calls that a `Lowering` would record."""

    def child(self, name: str, module: nn.Module, value: Any) -> Any:
        # As between the nodes of a graph, what one child writes in place is not seen by the others or by the caller.
        # A compiler cannot follow the test, and drops the copies that it finds no use for.
        if torch.compiler.is_compiling() or _may_write(module):
            value = tables.map_type(Tensor, torch.clone, value)
        return module(value)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def entries(self, table: Any, length: int) -> list[Any]:
        return tables.entries(table, length)


NOW = _Now()
_Calls = Lowering | _Now


def _may_write(module: nn.Module) -> bool:
    """Whether a module is not known to leave its operand alone."""
    if not standard.is_standard_layer(module):
        return True
    if type(module) is nn.Sequential:
        for layer in module:
            if standard.makes_fresh_value(layer):
                return False
            if _may_write(layer):
                return True
        return False
    if isinstance(module, _Container) or type(module) is nn.Identity or standard.makes_fresh_value(module):
        return False
    return not standard.is_standard_module(module) or standard.writes_first_operand(module, (), {})


class _Container(Layer):
    """A subclass says in `_route` what goes to which child. That serves both to run it and to lower it."""

    _settings: tuple[str, ...] = ()

    def forward(self, input: Any) -> Any:
        return self._route(NOW, input)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self._settings)

    def _route(self, calls: _Calls, input: Any) -> Any:
        raise NotImplementedError

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:  # If the call is wrong, `forward` will say so.
            return NotImplemented
        lowering.watch.settings(self, internals.CHILDREN, *self._settings)
        return self._route(lowering, *args)

    def _adopt(self, name: str, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            hint = " Unpack it: *modules." if isinstance(module, list | tuple) else ""
            raise TypeError(f"{type(self).__name__} holds modules, not {module!r}.{hint}")
        self.add_module(name, module)


class _Branches(_Container):
    """A container whose children are numbered."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        if not modules:
            raise ValueError(f"{type(self).__name__} needs at least one module. Pass them all to its constructor.")
        for index, module in enumerate(modules):
            self._adopt(str(index), module)

    def __len__(self) -> int:
        return len(internals.children_of(self))

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(internals.children_of(self).values())

    def __getitem__(self, index: int) -> nn.Module:
        return list(internals.children_of(self).values())[index]

    def _each(self, calls: _Calls, values: list[Any]) -> list[Any]:
        """Call child `i` on value `i`."""
        pairs = zip(internals.children_of(self).items(), values, strict=True)
        return [calls.child(name, module, value) for (name, module), value in pairs]


class ParallelTable(_Branches):
    """Applies module `i` to entry `i` of a table, and lists the results."""

    def _route(self, calls: _Calls, input: Any) -> list[Any]:
        return self._each(calls, calls.entries(input, len(self)))


class ConcatTable(_Branches):
    """Applies every module to the same input, and lists the results."""

    def _route(self, calls: _Calls, input: Any) -> list[Any]:
        return self._each(calls, [input] * len(self))


def _mapped(table: "MapTable", count: int) -> Mapped:
    made = _codes.setdefault(table, {})
    if count not in made or made[count].module is not table.module or not made[count].watch.holds():
        made[count] = Mapped(table.module, count)
    return made[count]


class MapTable(_Container):
    """Applies one module, with one set of weights, to every entry of a table, and lists the results."""

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._adopt("module", module)

    def forward(self, input: Any) -> Any:
        """A table whose length only a call shows is fused here, in runs of a few fixed lengths."""
        if torch.compiler.is_compiling() or is_unfused() or is_watched() or torch.jit.is_tracing():
            return self._route(NOW, input)
        items, results = tables.entries(input), list[Any]()
        for count in _RUNS if all(type(item) is Tensor for item in items) else ():
            while len(items) >= count and (code := _mapped(self, count).code):
                try:
                    results += code.function(*items[:count])
                except Exception as error:
                    error.add_note(f"in the entries {len(results)} to {len(results) + count - 1} of a MapTable")
                    raise
                items = items[count:]
        return results + self._route(NOW, items)

    _lower = _Container._lower  # It still describes `forward`.

    def _route(self, calls: _Calls, input: Any) -> Any:
        if isinstance(input, Ref):  # Only a run will show how many entries there are.
            return NotImplemented
        return [calls.child(str(index), self.module, item) for index, item in enumerate(tables.entries(input))]


class Concat(_Branches):
    """Applies every module to the same input, and concatenates the results along `dim`."""

    _settings = ("dim",)

    def __init__(self, dim: int, *modules: nn.Module) -> None:
        dim = checks.integer(self, "dim", dim)
        super().__init__(*modules)
        self.dim = dim

    def _route(self, calls: _Calls, input: Any) -> Any:
        return calls.call(torch.cat, (self._each(calls, [input] * len(self)), self.dim), {})


class DepthConcat(_Branches):
    """As `Concat`, with each result centred in zeros to the largest size in every other dimension.

    Where the padding is odd, the extra cell goes last.
    """

    _settings = ("dim",)

    def __init__(self, dim: int, *modules: nn.Module) -> None:
        dim = checks.integer(self, "dim", dim)
        super().__init__(*modules)
        self.dim = dim

    def _route(self, calls: _Calls, input: Any) -> Any:
        return calls.call(pad_and_cat, (self._each(calls, [input] * len(self)), self.dim), {})


def pad_and_cat(table: Any, dim: int) -> Tensor:
    pieces = checks.tensors(table)
    rank = pieces[0].dim()
    if any(piece.dim() != rank for piece in pieces):
        raise ValueError(f"expected results with the same number of dimensions, received {checks.listed(pieces)}")
    if not -rank <= dim < rank:
        raise IndexError(f"dimension {dim} is out of range for results of {checks.listed(pieces)}")
    largest = [max([piece.size(axis) for piece in pieces]) for axis in range(rank)]
    padded = []
    for piece in pieces:
        gaps = [0 if axis == dim % rank else largest[axis] - piece.size(axis) for axis in reversed(range(rank))]
        widths = [width for gap in gaps for width in (gap // 2, gap - gap // 2)]
        padded.append(functional.pad(piece, widths) if any(gap != 0 for gap in gaps) else piece)
    return torch.cat(padded, dim)


class Parallel(_Branches):
    """Applies module `i` to slice `i` of a tensor along `in_dim`, and concatenates the results along `out_dim`.

    The slices lack `in_dim`, and there must be one for each module.
    """

    _settings = ("in_dim", "out_dim")

    def __init__(self, in_dim: int, out_dim: int, *modules: nn.Module) -> None:
        in_dim, out_dim = checks.integer(self, "in_dim", in_dim), checks.integer(self, "out_dim", out_dim)
        super().__init__(*modules)
        self.in_dim, self.out_dim = in_dim, out_dim

    def _route(self, calls: _Calls, input: Any) -> Any:
        slices = [calls.call(take_slice, (input, self.in_dim, index, len(self)), {}) for index in range(len(self))]
        return calls.call(torch.cat, (self._each(calls, slices), self.out_dim), {})


def take_slice(value: Any, dim: int, index: int, count: int) -> Tensor:
    if checks.tensor(value).size(dim) != count:
        raise ValueError(
            f"expected {count} slices along dimension {dim}, one for each module, received shape {list(value.shape)}"
        )
    return value.select(dim, index)
