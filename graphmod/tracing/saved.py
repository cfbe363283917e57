"""One mutable thing as it was at some moment, in a form that can be compared and written back."""

import collections
import enum
import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch

from graphmod.tables import LITERALS, leaves

MAPPINGS = (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
COLLECTIONS = (list, set, collections.deque, weakref.WeakSet)


class Missing(enum.Enum):
    MISSING = enum.auto()


class Layout(enum.Enum):
    MAPPING = "keys and values in turn"
    COLLECTION = "its entries"
    VALUE = "one value"
    PRIVATE = "what means nothing in another process, such as hooks"


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, LITERALS) and old == new)


def are_identical(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


@dataclass(eq=False)
class Saved:
    """`read` gives what the thing holds as a flat list, and `write` takes such a list."""

    name: str
    layout: Layout
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], Any]
    same: Callable[[Any, Any], bool] = is_same
    may_log: bool = False
    settled: bool = False  # A later change in it does not call for a new analysis, or `fingerprint` sees that.

    def __post_init__(self) -> None:
        self.items = self.read()

    def changed(self) -> bool:
        now = self.read()
        if are_identical(self.items, now):
            return False
        return len(now) != len(self.items) or not all(map(self.same, self.items, now))

    def only_logged(self) -> bool:
        """Whether it may be a log, and has gained no tensor."""
        before = set(map(id, self.items))
        return self.may_log and not leaves([item for item in self.read() if id(item) not in before], torch.Tensor)


def as_dict(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def of_mapping(mapping: MutableMapping[Any, Any], name: str, skipped: Collection[str] = ()) -> Saved:
    def read() -> list[Any]:
        pairs = list(mapping.items())
        if skipped and any(map(mapping.__contains__, skipped)):
            pairs = [pair for pair in pairs if pair[0] not in skipped]
        return list(itertools.chain.from_iterable(pairs))

    def write(items: list[Any]) -> None:
        for key in [key for key in mapping if key not in skipped]:
            del mapping[key]
        for key, value in zip(items[::2], items[1::2], strict=True):
            mapping[key] = value

    return Saved(name, Layout.MAPPING, read, write)


def of_collection(collection: Any, name: str) -> Saved:
    def write(items: list[Any]) -> None:
        collection.clear()
        (collection.extend if hasattr(collection, "extend") else collection.update)(items)

    return Saved(name, Layout.COLLECTION, lambda: list(collection), write)


def of_attribute(owner: Any, attribute: str, name: str) -> Saved:
    def read() -> list[Any]:
        try:
            return [vars(owner)[attribute] if isinstance(owner, type) else getattr(owner, attribute)]
        except (AttributeError, KeyError, ValueError):  # An empty cell raises the last.
            return [Missing.MISSING]

    def write(items: list[Any]) -> None:
        if items[0] is Missing.MISSING:
            delattr(owner, attribute)
        else:
            setattr(owner, attribute, items[0])

    return Saved(name, Layout.VALUE, read, write)


def of_variable(scope: dict[str, Any], name: str) -> Saved:
    return Saved(repr(name), Layout.VALUE, lambda: [scope.get(name)], lambda items: scope.update({name: items[0]}))


def of_members(kind: type) -> Saved:
    """Of which attributes and methods a class has. Python adds some of its own as it goes."""

    def read() -> list[Any]:
        return [part for pair in list(vars(kind).items()) if not pair[0].startswith("__") for part in pair]

    def write(items: list[Any]) -> None:
        old, now = as_dict(items), as_dict(read())
        for name in now.keys() - old.keys():
            delattr(kind, name)
        for name, value in old.items():
            if now.get(name, Missing.MISSING) is not value:
                setattr(kind, name, value)

    return Saved(f"an attribute of {kind.__name__}", Layout.MAPPING, read, write)


def of_state(name: str, get: Callable[[], Any], put: Callable[[Any], Any], key: Callable[[Any], Any]) -> Saved:
    """Of what only gives copies of its state, which are equal if their `key`s are."""
    return Saved(name, Layout.VALUE, lambda: [get()], lambda items: put(items[0]), lambda a, b: key(a) == key(b))


def of_array(array: numpy.ndarray, name: str) -> Saved:
    return of_state(name, array.copy, functools.partial(numpy.copyto, array), numpy.ndarray.tobytes)


def of_generator(source: Any, name: str) -> Saved:
    """Of a generator of random numbers, or a Python module that acts as one."""
    if isinstance(source, numpy.random.Generator):
        bits = source.bit_generator
        return of_state(name, lambda: bits.state, functools.partial(setattr, bits, "state"), repr)
    if hasattr(source, "getstate"):
        return of_state(name, source.getstate, source.setstate, lambda state: state)
    if isinstance(source, torch.Generator):
        return of_state(name, source.get_state, source.set_state, lambda state: state.numpy().tobytes())
    return of_state(name, source.get_state, source.set_state, lambda state: (state[1].tobytes(), *state[2:]))


def of_empties(containers: list[Any], name: str) -> Saved:
    """Of many containers that are all empty now."""

    def read() -> list[Any]:
        return [(at, type(each)(each)) for at, each in enumerate(containers) if each] if any(containers) else []

    def write(items: list[Any]) -> None:
        for each in filter(None, containers):
            each.clear()
        for at, contents in items:
            containers[at].update(contents)

    return Saved(name, Layout.PRIVATE, read, write)


def of_columns(owners: list[Any], attribute: str, name: str) -> Saved:
    """Of one attribute of many objects."""
    get = operator.attrgetter(attribute)

    def write(items: list[Any]) -> None:
        for owner, item in zip(owners, items, strict=True):
            if get(owner) is not item:
                object.__setattr__(owner, attribute, item)

    return Saved(name, Layout.PRIVATE, lambda: list(map(get, owners)), write)
