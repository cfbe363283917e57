"""The Python values that a `forward` has read, each with the way to it, so that they can be looked up again."""

import collections
import contextlib
import enum
import functools
import operator
import os
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import nn

from graphmod import internals
from graphmod.importing.patching import unpatched
from graphmod.ir.watch import Watch
from graphmod.tables import LITERALS

_VALUES = (*LITERALS, numpy.generic, range, enum.Enum, torch.memory_format, torch.layout)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_STORED = (types.MemberDescriptorType, types.GetSetDescriptorType)
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}


class Unset(enum.Enum):
    """An enum, so that it is itself in a copy of the graph."""

    UNSET = enum.auto()


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` that asks the value nothing."""
    return issubclass(type(value), kinds)


def is_data(value: Any) -> bool:
    """Whether it is compared by value, and has nothing in it that could change."""
    return all(map(is_data, value)) if type(value) in (tuple, frozenset) else is_a(value, _VALUES)


def is_wrapper(value: Any) -> bool:
    return type(value) in _WRAPPERS or (type(value) is types.BuiltinMethodType and is_a(value.__self__, (dict, list)))


def _tables(owner: Any) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Where its attributes may be stored, in order, each with what has that table."""
    if not is_a(owner, type) and (own := getattr(owner, "__dict__", None)) is not None:
        yield own, own
    for kind in owner.__mro__ if is_a(owner, type) else type(owner).__mro__:
        if kind is not object:
            yield kind, vars(kind)
    if is_a(owner, nn.Module):
        for table in (*internals.tensor_tables(owner), internals.children_of(owner)):
            yield table, table


def attribute(owner: Any, name: str) -> Any:
    """The attribute as it is stored, on the object or on its class. No property is run."""
    for _, table in _tables(owner):
        if name in table:
            if type(found := table[name]) in _STORED and not is_a(owner, type):
                return getattr(owner, name, Unset.UNSET)
            return found
    return Unset.UNSET


def _item(table: Any, key: Any) -> Any:
    if is_a(table, dict):
        return dict.get(table, key, Unset.UNSET)
    return table[key] if -len(table) <= key < len(table) else Unset.UNSET


def _cell(function: types.FunctionType, name: str) -> Any:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    with contextlib.suppress(KeyError, ValueError):  # An empty cell raises the latter.
        return cells[name].cell_contents
    return Unset.UNSET


def _answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    try:
        return function(*arguments)
    except Exception:
        return Unset.UNSET


LOOKUPS: dict[str, Callable[[Any, Any], Any]] = {
    "attribute": attribute,
    "item": _item,
    "variable": _item,
    "global": lambda function, name: function.__globals__.get(name, Unset.UNSET),
    "cell": _cell,
    "inherited": lambda owner, key: vars(type(owner).__mro__[key[0]]).get(key[1], Unset.UNSET),
    "type": lambda owner, _: type(owner),
    "answer": _answer,
    "context": lambda variable, _: _answer(variable.get, ()),
    "environment": lambda _, name: os.environ.get(name) if name else tuple(os.environ.items()),
}


def contents(value: Any) -> list[Any]:
    """All that a container or a namespace holds. Keys and values alternate."""
    if is_a(value, _SEQUENCES):
        return sorted(value, key=repr) if is_a(value, (set, frozenset)) else list(value)
    if is_wrapper(value):
        return [getattr(value, name) for name in _WRAPPERS.get(type(value), ("__self__",))]
    if is_a(value, (dict, types.MappingProxyType)):
        pairs = list(value.items())
    elif is_a(value, (type, types.ModuleType)):
        tables = [table for _, table in _tables(value)]
        pairs = [pair for table in tables for pair in list(table.items()) if not pair[0].startswith(("__", "_abc_"))]
    else:
        pairs = list(getattr(value, "__dict__", {}).items())
    return [part for pair in pairs for part in pair]


def mark_of(value: Any) -> Any:
    """What can be compared in another process too."""
    if is_data(value):
        return value
    if is_a(value, (numpy.ndarray, bytearray)):
        return ["array", numpy.shape(value), str(numpy.asarray(value).dtype), numpy.asarray(value).tobytes()]
    if is_a(value, (nn.Module, torch.Tensor)):  # Another may take its place, and the graph follows.
        return ["module" if is_a(value, nn.Module) else "tensor"]
    if type(value) is types.FunctionType:
        return ["function", value.__code__.co_name, value.__code__.co_firstlineno]
    named = is_a(value, (type, types.BuiltinFunctionType, types.ModuleType))
    return [type(value).__name__, value.__name__ if named else None]


def _same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(then) in (list, tuple):
        return type(now) is type(then) and len(now) == len(then) and all(map(_same, now, then))
    alike = is_data(now) and is_data(then) and isinstance(now, str) == isinstance(then, str)
    return alike and bool(now == then or (now != now and then != then))  # A NaN equals nothing.


@dataclass(eq=False)
class Fact:
    """A value, and what was read from it. A copy has only the `mark`, since it speaks of a copy of the model."""

    mark: Any
    value: Any = Unset.UNSET
    reads: dict[tuple[str, Any], "Fact"] = field(default_factory=dict)  # By the lookup and its key.
    whole: list["Fact"] | None = None  # For its `contents`, if they were read.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"value": Unset.UNSET}

    def is_of(self, value: Any, exactly: bool) -> bool:
        """A container or a configuration may be replaced by one that reads the same."""
        if not _same(mark_of(value), self.mark):
            return False
        if not exactly or self.value is Unset.UNSET or is_data(value) or is_a(value, (nn.Module, numpy.ndarray)):
            return True
        if type(value) is types.FunctionType:
            return value.__code__ == self.value.__code__
        understood = (self.reads or self.whole is not None or is_a(value, (dict, *_SEQUENCES))) and not callable(value)
        return value is self.value or (bool(understood) and type(value) is type(self.value))


def _name(owner: str, lookup: str, key: Any) -> str:
    if lookup == "item":
        return f"{owner}[{key!r}]"
    if lookup == "environment":
        return f"os.environ[{key!r}]" if key else "os.environ"
    if lookup in ("attribute", "inherited"):
        return f"{owner}.{key if lookup == 'attribute' else key[1]}".lstrip(".")
    return key if lookup in ("variable", "global", "cell") else owner


def _keeps_contents(value: Any, then: list[Any]) -> bool:
    return len(now := contents(value)) == len(then) and all(map(operator.is_, now, then))


def _keeps(lookup: Callable[[Any, Any], Any], owner: Any, key: Any, then: Any) -> bool:
    return _same(lookup(owner, key), then)


class Comparison:
    """Looks facts up again. If none has changed, `watch` will tell when one may have."""

    def __init__(self, watch: Watch | None = None, *, exactly: bool = True) -> None:
        self._watch, self._exactly = watch, exactly
        self._seen: dict[Any, Any] = {}
        self.pairs: list[tuple[Fact, Any]] = []  # Each with the value that it has now.

    def change(self, fact: Fact, value: Any, name: str) -> str | None:
        """The name of something that is no longer as it was read."""
        pending = collections.deque([(fact, value, name)])
        while pending:
            fact, value, name = pending.popleft()
            value = unpatched(value)
            if not self._is_new((id(fact), id(value)), value):
                continue
            if not fact.is_of(value, self._exactly):
                return name
            self.pairs.append((fact, value))
            for (lookup, key), inner in fact.reads.items():
                pending.append((inner, found := LOOKUPS[lookup](value, key), _name(name, lookup, key)))
                if self._watch and self._is_new((id(value), lookup, key), value):
                    self._watch_read(self._watch, value, lookup, key, found)
            if fact.whole is not None:
                if len(items := contents(value)) != len(fact.whole):
                    return name
                pending += [(inner, item, name) for inner, item in zip(fact.whole, items, strict=True)]
                lasting = is_a(value, (tuple, frozenset)) or is_wrapper(value)
                if self._watch and not lasting and self._is_new(id(value), value):
                    self._watch.that(functools.partial(_keeps_contents, value, items))
            if self._watch and is_a(value, (numpy.ndarray, bytearray)):
                self._watch.that(functools.partial(fact.is_of, value, False))
        return None

    def _is_new(self, key: Any, keep: Any) -> bool:
        new = key not in self._seen
        self._seen[key] = keep
        return new

    def _watch_read(self, watch: Watch, owner: Any, lookup: str, key: Any, found: Any) -> None:
        if lookup == "attribute":
            if is_a(owner, nn.Module) and is_a(found, nn.Module) and key not in vars(owner):
                return  # The graph watches all tables of children.
            for holder, table in _tables(owner):
                if self._is_new((id(holder), key), holder):
                    watch.entry(table, key)
                if key in table:
                    if table[key] is not found:  # A slot.
                        watch.that(functools.partial(_keeps, attribute, owner, key, found))
                    break
        elif lookup == "cell":
            watch.cell(owner.__closure__[owner.__code__.co_freevars.index(key)])
        elif lookup == "type" and is_a(owner, nn.Module):
            watch.module(owner)
        elif lookup == "inherited":
            watch.entry(vars(type(owner).__mro__[key[0]]), key[1])
        elif lookup == "global":
            watch.entry(owner.__globals__, key)
        elif lookup in ("item", "variable") and type(owner) is dict:
            watch.entry(owner, key)
        elif not is_a(owner, tuple):
            watch.that(functools.partial(_keeps, LOOKUPS[lookup], owner, key, found))
