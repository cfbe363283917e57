"""Noticing, in a few microseconds, that the modules behind a lowered graph have changed."""

import copy
from operator import getitem
from typing import Any

from torch import nn

from graphmod import internals


class Watch:
    """What lowering assumed of the modules that it saw: their types, hooks and children, and some settings."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._modules: list[nn.Module] = []
        self._types: list[type] = []
        self._states: list[dict[str, Any]] = []
        self._lengths: list[int] = []
        self._owners: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._values: list[Any] = []
        self._global_hooks = [dict(hooks) for hooks in internals.GLOBAL_HOOKS]

    def module(self, module: nn.Module) -> None:
        """Assume that the module keeps its type and hooks, gains no attribute, and works in place or not as now."""
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        self._modules.append(module)
        self._types.append(type(module))
        self._states.append(vars(module))
        self._lengths.append(len(vars(module)))
        self.settings(module, *[name for name in (*internals.HOOK_TABLES, "inplace") if name in vars(module)])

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
            and list(map(getitem, self._owners, self._keys)) == self._values
            and list(map(type, self._modules)) == self._types
            and self._global_hooks == internals.GLOBAL_HOOKS
        )
