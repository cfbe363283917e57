"""What an imported graph takes for granted of its model, and the error once that no longer holds."""

import enum
import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.importing.source import is_hooked
from graphmod.ir.watch import Watch
from graphmod.tables import LITERALS

_VALUES = (*LITERALS, numpy.generic, range, set, frozenset, enum.Enum)


class Unset(enum.Enum):
    """An enum, so that it is itself in a copy of the graph."""

    UNSET = enum.auto()


def setting(module: nn.Module, name: str) -> Any:
    """The module's attribute as it is stored, on itself or on its class. No property is run."""
    for table in (vars(module), *map(vars, type(module).__mro__)):
        if name in table:
            return table[name]
    members = (*internals.tensor_tables(module), internals.children_of(module))
    return next((table[name] for table in members if name in table), Unset.UNSET)


def is_data(value: Any) -> bool:
    """Whether it can be compared by its contents alone."""
    if type(value) in (list, tuple, dict):
        return all(map(is_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (*_VALUES, numpy.ndarray))


def frozen(value: Any) -> Any:
    """A copy that later edits do not reach. Objects of other kinds stay themselves."""
    if type(value) is dict:
        return {key: frozen(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(frozen, value))
    return value.copy() if isinstance(value, numpy.ndarray | set) else value


def _same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(then) is dict:
        return type(now) is dict and _same(list(now.items()), list(then.items()))
    if type(then) in (list, tuple):
        return type(now) is type(then) and len(now) == len(then) and all(map(_same, now, then))
    if isinstance(then, numpy.ndarray):
        alike = isinstance(now, numpy.ndarray) and (now.shape, now.dtype) == (then.shape, then.dtype)
        return alike and now.tobytes() == then.tobytes()
    if isinstance(now, _VALUES) and isinstance(then, _VALUES):
        return bool(now == then or (now != now and then != then))  # A NaN equals nothing.
    return False


def _keeps(module: nn.Module, name: str, value: Any) -> bool:
    return _same(setting(module, name), value)


def _outdated(change: str) -> NoReturn:
    raise GraphError(f"since the model was imported, {change}.\n  Call from_module again.")


@dataclass(frozen=True)
class Assumptions:
    """What the nodes between the modules took for granted. `path`s are only for messages."""

    opened: tuple[tuple[str, nn.Module], ...] = ()
    settings: tuple[tuple[str, nn.Module, str, Any], ...] = ()  # `frozen` attributes, and opened sub-modules.
    containers: tuple[tuple[str, nn.Module, tuple[str, ...]], ...] = ()

    def check(self, watch: Watch) -> None:
        """Once `watch` sees a change, the graph is lowered, and this is checked, again."""
        for path, module in self.opened:
            watch.module(module)
            if is_hooked(module):
                _outdated(f"{path or 'the model'!r} has been given a hook, which its nodes would not call")
        for path, module, name, value in self.settings:
            if not _keeps(module, name, value):
                _outdated(f"{f'{path}.{name}'.lstrip('.')!r} has changed")
            if type(vars(module).get(name, Unset.UNSET)) in LITERALS:
                watch.settings(module, name)
            elif not isinstance(value, nn.Module):  # The graph watches all tables of children.
                watch.that(functools.partial(_keeps, module, name, value))
        for path, module, names in self.containers:
            if tuple(internals.children_of(module)) != names:
                _outdated(f"{path!r} has gained or lost a module")
