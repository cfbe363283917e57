"""Noticing, in a few microseconds, that the modules behind a lowered graph have changed."""

import copy
import itertools
import operator
from collections.abc import Callable, Mapping
from types import CellType
from typing import Any

from torch import nn

from graphmod import internals
from graphmod.tables import LITERALS

_DELETED, _EMPTY = object(), CellType()


class Watch:
    """What lowering assumed of the modules that it saw: their types, hooks and children, and some settings."""

    def __init__(self) -> None:
        self._seen: set[nn.Module] = set()
        self._modules: list[tuple[nn.Module, type, dict[str, Any], int, bool]] = []
        self._settings: list[tuple[Mapping[Any, Any], Any, Any]] = []
        self._entries: tuple[list[Any], list[Any], list[Any]] = ([], [], [])  # Each table's `get`, a key and a value.
        self._cells: list[tuple[CellType, Any]] = []
        self._tests: list[Callable[[], bool]] = []
        self._global_hooks = any(internals.GLOBAL_HOOKS)

    def module(self, module: nn.Module) -> None:
        """Assume that the module keeps its type, stays hooked or not, gains no attribute, and stays in place or not."""
        if module not in self._seen:
            self._seen.add(module)
            state = vars(module)
            self._modules.append((module, type(module), state, len(state), not any(internals.hooks_of(module))))
            if "inplace" in state:
                self.settings(module, "inplace")

    def settings(self, module: nn.Module, *names: str) -> None:
        """Assume that these attributes keep their values."""
        state = vars(module)
        self._settings += [(state, name, copy.copy(state[name])) for name in names]

    def entry(self, table: Mapping[Any, Any], key: Any) -> None:
        """Assume that a table keeps this very entry, or an equal literal, or stays without one."""
        if type(value := table.get(key, _DELETED)) in LITERALS:
            self._settings.append((table, key, value))
        else:
            for column, item in zip(self._entries, (table.get, key, value), strict=True):
                column.append(item)

    def cell(self, cell: CellType) -> None:
        """Assume that a closure's variable keeps its value."""
        self._cells.append((cell, cell.cell_contents))

    def that(self, test: Callable[[], bool]) -> None:
        """Assume that the test stays true."""
        self._tests.append(test)

    def holds(self) -> bool:
        # This runs on every call. Plain loops measure faster here than `all` or `map`.
        a, b, c, d = internals.HOOK_TABLES
        for module, kind, state, size, bare in self._modules:
            if (
                type(module) is not kind
                or len(state) != size
                or (not (state[a] or state[b] or state[c] or state[d])) is not bare
            ):
                return False
        for table, name, value in self._settings:
            # A NaN is only itself, and a tensor in a number's place cannot be compared with it.
            if (now := table.get(name, _DELETED)) is not value and (type(now) is not type(value) or now != value):
                return False
        getters, keys, values = self._entries
        if keys and not all(map(operator.is_, map(operator.call, getters, keys, itertools.repeat(_DELETED)), values)):
            return False
        for cell, value in self._cells:
            if cell == _EMPTY or cell.cell_contents is not value:
                return False
        for test in self._tests:
            if not test():
                return False
        return any(internals.GLOBAL_HOOKS) is self._global_hooks
