"""Noticing, in a few microseconds, that the modules behind a lowered graph have changed."""

import copy
from itertools import chain
from operator import getitem, itemgetter
from typing import Any

from torch import nn

from graphmod import internals

_hook_tables = itemgetter(*internals.HOOK_TABLES)


class Watch:
    """What lowering assumed of the modules that it saw: their types, hooks and children, and some settings."""

    def __init__(self) -> None:
        self._modules: dict[nn.Module, None] = {}
        self._types: list[type] = []
        self._states: list[dict[str, Any]] = []
        self._lengths: list[int] = []
        self._unhooked: list[dict[str, Any]] = []
        self._owners: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._global_hooks = any(internals.GLOBAL_HOOKS)

    def module(self, module: nn.Module) -> None:
        """Assume that the module keeps its type and hooks, gains no attribute, and works in place or not as now."""
        if module in self._modules:
            return
        self._modules[module] = None
        self._types.append(type(module))
        self._states.append(state := vars(module))
        self._lengths.append(len(state))
        if any(_hook_tables(state)):
            self.settings(module, *internals.HOOK_TABLES)
        else:
            self._unhooked.append(state)
        if "inplace" in state:
            self.settings(module, "inplace")

    def settings(self, module: nn.Module, *names: str) -> None:
        """Assume that these attributes keep their values."""
        for name in names:
            value = vars(module)[name]
            self._owners.append(vars(module))
            self._keys.append(name)
            self._values.append(dict(value) if isinstance(value, dict) else copy.copy(value))

    def holds(self) -> bool:
        # This runs on every call, so each loop is left to C.
        return (
            list(map(len, self._states)) == self._lengths
            and not any(chain.from_iterable(map(_hook_tables, self._unhooked)))
            and list(map(getitem, self._owners, self._keys)) == self._values
            and list(map(type, self._modules)) == self._types
            and any(internals.GLOBAL_HOOKS) is self._global_hooks
        )
