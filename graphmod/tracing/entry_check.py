"""The entry check: one flat comparison that tells whether anything that a program relies on has changed."""

import itertools
import operator
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.tables import LITERALS
from graphmod.tracing.mirror import settings_of

_TENSOR_FACTS = operator.attrgetter("shape", "dtype", "device", "requires_grad", internals.GRADIENT_HOOKS[0])
_COMPARABLE = (*LITERALS, types.FunctionType, types.BuiltinFunctionType)
_DEVICE = operator.attrgetter("device")
_FUNCTION = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__")
_CELL = operator.attrgetter("cell_contents")


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _COMPARABLE)


class EntryCheck:
    """Add what is to be watched, and `seal` it. `holds` then runs no Python code for any of it.

    It may also fail when a value other than a float is replaced by an equal one. That costs only a closer look.
    """

    def __init__(self, *, only_devices: bool = False) -> None:
        self._tensor_facts = _DEVICE if only_devices else _TENSOR_FACTS
        self._containers: list[Collection[Any]] = []  # Their lengths.
        self._contents: list[Iterable[Any]] = []
        self._empty: list[Collection[Any]] = []
        self._states: list[dict[str, Any]] = []  # Those with only constants in them, for which `==` is quick.
        self._objects: list[Any] = []  # Their classes.
        self._scopes: list[Mapping[str, Any]] = []
        self._names: list[str] = []
        self._functions: list[types.FunctionType] = []
        self._cells: list[types.CellType] = []
        self._tensors: dict[int, torch.Tensor] = {}
        self._seen: dict[int, Any] = {}
        self._sealed: tuple[list[Any], list[Any], list[Any]] = ([], [], [])

    def contents(self, container: Collection[Any]) -> None:
        """A list, set or dict keeps its entries."""
        if id(container) in self._seen:
            return
        self._seen[id(container)] = container
        self._containers.append(container)
        self._contents.append(container)
        if isinstance(container, Mapping):
            self._contents.append(container.values())

    def members(self, kind: type) -> None:
        """A class keeps its attributes."""
        if id(kind) not in self._seen:
            self._seen[id(kind)] = kind
            self._values(vars(kind))

    def instance(self, value: Any) -> None:
        """An object keeps its class and attributes."""
        self._objects.append(value)
        self.contents(vars(value))

    def name(self, scope: Mapping[str, Any], name: str) -> None:
        """A variable or attribute keeps its value, or stays missing."""
        self._scopes.append(scope)
        self._names.append(name)

    def function(self, function: types.FunctionType) -> None:
        """A function keeps its code, defaults and attributes."""
        self._functions.append(function)
        self.contents(vars(function))

    def cell(self, cell: types.CellType) -> None:
        self._cells.append(cell)

    def tensor(self, tensor: torch.Tensor) -> None:
        """It keeps its shape, dtype, device, hooks and need of a gradient."""
        if not nn.parameter.is_lazy(tensor) and not tensor.is_nested:
            self._tensors[id(tensor)] = tensor

    def tensors_of(self, module: nn.Module) -> None:
        """A module keeps its own parameters and buffers."""
        for table in internals.tensor_tables(module):
            self._values(table)
            for tensor in table.values():
                if tensor is not None:
                    self.tensor(tensor)

    def module(self, module: nn.Module) -> None:
        """A module, leaving its children's insides aside, keeps its class, settings, hooks, children and tensors."""
        if id(module) in self._seen:
            return
        self._seen[id(module)] = module
        self._objects.append(module)
        self.tensors_of(module)
        for table in internals.hooks_of(module):
            self._values(table)
        settings = settings_of(module)
        if all(map(_is_constant, settings.values())) and not isinstance(module, nn.RNNBase):
            self._states.append(vars(module))
            for name, value in settings.items():
                if isinstance(value, int | float | complex | tuple) and name != "training":
                    self.name(vars(module), name)  # 1 is equal to 1.0, and to a tensor.
        else:
            self._values(vars(module))
        for value in settings.values():
            if isinstance(value, torch.Tensor):
                self.tensor(value)
        self._values(internals.children_of(module))

    def seal(self) -> "EntryCheck":
        for table in internals.GLOBAL_HOOKS:
            self._values(table)
        self._getters = [scope.get for scope in self._scopes]
        self._sealed = self._identities(), self._facts(), list(map(dict, self._states))
        return self

    def holds(self) -> bool:
        identities, facts, states = self._sealed
        try:
            if any(self._empty) or self._states != states or self._facts() != facts:
                return False
            found = self._identities()
            if all(map(operator.is_, found, identities)):
                return True
            pairs = itertools.compress(zip(found, identities, strict=True), map(operator.is_not, found, identities))
            return all(type(new) is float and type(old) is float and new.hex() == old.hex() for new, old in pairs)
        except (ValueError, RuntimeError):  # A cell has been emptied, or a setting has become a tensor.
            return False

    def _values(self, table: Mapping[Any, Any]) -> None:
        if len(table):
            self._containers.append(table)
            self._contents += [table, table.values()]
        else:
            self._empty.append(table)

    def _identities(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(self._contents),
            *map(type, self._objects),
            *map(operator.call, self._getters, self._names),
            *map(_CELL, self._cells),
            *itertools.chain.from_iterable(map(_FUNCTION, self._functions)),
        ]

    def _facts(self) -> list[Any]:
        with internals.no_function_modes():
            return [*map(len, self._containers), *map(self._tensor_facts, self._tensors.values())]
