"""What a node's function or module refers to, other than through its arguments."""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.graph.sites import is_library
from graphmod.graph.taken import Taken, assume
from graphmod.ir.labels import Origin
from graphmod.ir.structure import Entry
from graphmod.tables import LITERALS, children, leaves, map_leaves, map_type
from graphmod.tracing.bytecode import names_in

_DEPTH = 6


class Captures:
    """A walk through closures, globals and attributes. It makes sizes plain on its way, since no edit can reach them.

    `weights` are the parameters that it reached through a function, each with the name and module that led there.
    """

    def __init__(self, target: Any, arguments: Any) -> None:
        self.weights: dict[nn.Parameter, tuple[str, nn.Module | None]] = {}
        self._target = target
        self._seen: dict[int, Any] = {}
        for root in [target, *leaves(arguments)]:
            self._visit(root, "", None, (), 0)

    def _visit(self, value: Any, path: str, owner: nn.Module | None, names: Any, depth: int) -> None:
        """`names` are those that the nearest function mentions. `path` is empty until a function has been passed."""
        if isinstance(value, nn.Parameter) and path:
            self.weights.setdefault(value, (path, owner))
        if isinstance(value, (torch.Tensor, type, types.ModuleType, *LITERALS)) or depth > _DEPTH:
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._function(value, path, depth)
        elif isinstance(value, types.MethodType):
            code = getattr(value.__func__, "__code__", None)
            self._visit(value.__self__, path or "self", owner, names_in(code) if code else (), depth + 1)
        elif isinstance(value, functools.partial):
            for part in (value.func, value.args, value.keywords):
                self._lose(part)
                self._visit(part, path, owner, names, depth)
        elif isinstance(value, nn.Module):
            self._module(value, path, owner or value, names, depth)
        elif (items := children(value)) is not None:
            for item in items:
                self._visit(item, path, owner, names, depth + 1)
        elif hasattr(value, "__dict__") and not type(value).__module__.startswith(("torch", "graphmod")):
            if isinstance(call := getattr(type(value), "__call__", None), types.FunctionType):  # noqa: B004
                path, names = path or "self", [*names, *names_in(call.__code__)]
            for name in vars(value).keys() & names:
                self._member(vars(value), name, f"{path}.{name}", owner, names, depth)

    def _function(self, function: types.FunctionType, path: str, depth: int) -> None:
        code = function.__code__
        if is_library(code):
            return
        names = names_in(code)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                self._plain(cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
                self._visit(cell.cell_contents, name, None, names, depth + 1)
        for name in function.__globals__.keys() & names:
            self._member(function.__globals__, name, name, None, names, depth)
        self._plain(function.__defaults__, functools.partial(setattr, function, "__defaults__"))
        self._visit((function.__defaults__, function.__kwdefaults__), "a default argument", None, names, depth)

    def _module(self, module: nn.Module, path: str, owner: nn.Module, names: Any, depth: int) -> None:
        """Of a module that a function refers to, the members that it names count, or all if it names none."""
        if internals.CHILDREN not in vars(module):  # It is still being made.
            return
        members = internals.children_of(module) | internals.parameters_of(module)
        named = members.keys() & names if path else ()
        reads_settings = path and not named and not vars(module).keys().isdisjoint(names)
        for name in () if reads_settings else named or members:
            self._visit(members[name], path and f"{path}.{name}", owner, names, depth)
        for name in vars(module).keys() - internals.BOOKKEEPING:
            self._plain(vars(module)[name], functools.partial(vars(module).__setitem__, name))
            if name in names:
                self._visit(vars(module)[name], f"{path}.{name}", owner, names, depth + 1)

    def _member(self, table: Any, name: str, path: str, owner: nn.Module | None, names: Any, depth: int) -> None:
        self._plain(table[name], functools.partial(table.__setitem__, name))
        self._visit(table[name], path, owner, names, depth + 1)

    def _lose(self, value: Any) -> bool:
        shallow = children(value) or [value]  # A table of the user's may be huge, or hold itself.
        numbers = [each for each in shallow if isinstance(each, Taken)]
        for number in numbers:
            assume(number.use(), self._target)
        return bool(numbers)

    def _plain(self, value: Any, assign: Callable[[Any], None]) -> None:
        if self._lose(value) and isinstance(value, Taken | tuple):
            plain = map_type(Taken, lambda number: number.plain, value)
            assign(tuple(plain) if type(value).__module__.startswith("graphmod") and children(value) else plain)


def weights_of(entry: Entry) -> dict[nn.Parameter, tuple[str, nn.Module | None]]:
    """The parameters that a stored node's functions close over."""
    functions = [leaf for leaf in leaves((entry.target, entry.args, entry.kwargs)) if not isinstance(leaf, nn.Module)]
    return Captures(None, list(filter(callable, functions))).weights


def rebound(entry: Entry, copies: dict[int, Any]) -> Entry:
    """The entry for a deep copy of its graph. `copies` has what was copied, by the id of the original."""

    def is_stale(entry: Entry) -> str | None:
        found = weights_of(entry).items()
        return next((path for weight, (path, owner) in found if id(weight) in copies or id(owner) in copies), None)

    def swap(leaf: Any) -> Any:
        if isinstance(leaf, nn.Module | torch.Tensor):
            return copies.get(id(leaf), leaf)
        if not isinstance(leaf, types.FunctionType) or id(leaf) in swapping:
            return leaf
        swapping.add(id(leaf))
        cells = tuple(map(swap_cell, leaf.__closure__ or ()))
        twin = types.FunctionType(leaf.__code__, leaf.__globals__, None, map_leaves(swap, leaf.__defaults__), cells)
        twin.__kwdefaults__ = map_leaves(swap, leaf.__kwdefaults__)
        return twin

    def swap_cell(cell: types.CellType) -> types.CellType:
        with contextlib.suppress(ValueError):  # An empty cell.
            if (value := map_leaves(swap, cell.cell_contents)) is not cell.cell_contents:
                return types.CellType(value)
        return cell

    if not is_stale(entry):
        return entry
    swapping: set[int] = set()
    target, args, kwargs = map_leaves(swap, (entry.target, entry.args, entry.kwargs))
    if path := is_stale(entry := dataclasses.replace(entry, target=target, args=args, kwargs=kwargs)):
        raise GraphError(
            f"{Origin(entry.name, entry.site).title(target)} cannot be copied: its function would go on using the"
            f" original's `{path}`.\n  Pass that as an argument: gm.apply(function, node, weight)."
        )
    return entry
