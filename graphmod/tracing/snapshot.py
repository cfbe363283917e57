"""The Python state that a call can reach: saved, compared and put back."""

import collections
import contextlib
import functools
import io
import logging
import operator
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from graphmod import internals
from graphmod.tables import LITERALS, Leaf, leaves
from graphmod.tracing.bytecode import names_in, names_read, names_written
from graphmod.tracing.mirror import EXECUTOR, settings_of

_DEPTH = 6  # References followed from a module or function.
_WIDTH = 256  # The entries of a longer container are saved, but not followed.
_ATTRIBUTES, _UNNAMED = "its attributes", "what it refers to"
_MISSING = object()
_CACHES = internals.RNN_CACHES | {EXECUTOR}
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_INERT = (*LITERALS, torch.Tensor, Leaf, io.IOBase, logging.Logger)


@functools.cache
def _is_users(module_name: str | None) -> bool:
    """Whether code from that Python module is the user's own, and not a library's."""
    if module_name == "__main__":
        return True
    if not module_name or module_name.partition(".")[0] in ("torch", "graphmod", *sys.stdlib_module_names):
        return False
    return not (getattr(sys.modules.get(module_name), "__file__", None) or "").startswith(_LIBRARIES)


def _same_items(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(
        a is b or (type(a) is type(b) and isinstance(a, LITERALS) and a == b) for a, b in zip(old, new, strict=True)
    )


@dataclass
class _Saved:
    """One mutable thing, as a flat list of what it holds."""

    name: str
    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], Any]
    may_log: bool = False
    settled: bool = False  # A later change in it does not call for a new analysis, or `fingerprint` sees that.

    def __post_init__(self) -> None:
        self.items = self.read()

    def changed(self) -> bool:
        return not _same_items(self.items, self.read())

    def only_logged(self) -> bool:
        """Whether it may be a log, and has gained no tensor."""
        before = set(map(id, self.items))
        return self.may_log and not leaves([item for item in self.read() if id(item) not in before], torch.Tensor)


class Snapshot:
    """The attributes of modules, and the containers, closures and globals that their code and hooks refer to."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.iterator: str | None = None  # Where there is one. It could not be put back.
        self._read = {_UNNAMED}  # The names of what the code may read, and so are no logs.
        self._written: set[str] = set()
        self._places: set[tuple[int, str]] = set()  # Containers and variables, by id, with what the code calls them.
        self._class_attributes: list[tuple[type, str]] = []
        self._holders: set[int] = set()  # Modules and objects, any of whose attributes may be state.
        self._saved: list[_Saved] = []
        self._seen: dict[int, Any] = {}
        self._outside: list[tuple[Any, str, int]] = []
        for root in roots:
            self._visit(root, "its arguments", _DEPTH, own=True, direct=True)
        while self._outside:  # Last, so that what a module holds too counts as that module's own.
            self._visit(*self._outside.pop(), own=False)
        self._visit(internals.parametrization_cache(), "the cache of parametrizations", 1, own=True)

    @property
    def seeds(self) -> bool:
        """Whether any of the user's code that was reached may set PyTorch's seed."""
        return not self._read.isdisjoint(map(repr, ("manual_seed", "manual_seed_all", "set_rng_state")))

    @property
    def names_read(self) -> list[str]:
        return list(self._read)

    def accesses(self) -> tuple[set[Hashable], set[Hashable]]:
        """The state that the code may read, and that which it may write, going by the names in it."""
        shared = [  # `self.count += 1` leaves the class's own default alone.
            (kind, name)
            for kind, name in self._class_attributes
            if not self._read.isdisjoint(map(repr, (kind.__name__, "type", "__class__", "cls")))
        ]

        def named(names: set[str]) -> set[Hashable]:
            places: set[Hashable] = {place for place, name in self._places if name in names}
            places |= {(id(kind), name) for kind, name in shared if repr(name) in names}
            return places | {(holder, name) for holder in self._holders for name in names}

        return named(self._read - {_UNNAMED}), named(self._written)

    def restore(self) -> str | None:
        """Undo every change. Returns the name of something that was written, logs aside."""
        written = None
        for saved in self._saved:
            if saved.changed():
                if saved.only_logged() and saved.name not in self._read:
                    saved.settled = True  # It will grow with each call, which must not count as a change.
                elif written is None:
                    written = self._blame(saved)
                saved.write(saved.items)
        return written

    def surroundings(self) -> Callable[[], bool]:
        """A test that nothing has changed since, leaving aside what `fingerprint` covers, and logs."""
        watched = [saved for saved in self._saved if not saved.settled]
        return lambda: not any(saved.changed() for saved in watched)

    @staticmethod
    def _blame(saved: _Saved) -> str:
        if saved.name != _ATTRIBUTES:
            return saved.name
        old, new = (dict(zip(items[::2], items[1::2], strict=True)) for items in (saved.items, saved.read()))
        return next(
            (f"{key!r}" for key in old | new if old.get(key, _MISSING) is not new.get(key, _MISSING)), saved.name
        )

    def _visit(self, value: Any, name: str, depth: int, *, own: bool, direct: bool = False) -> None:
        """`own` state belongs to a module. A `direct` object is looked into even if its class is a library's."""
        if isinstance(value, dict | list | set | collections.deque):
            self._places.add((id(value), name))
        if isinstance(value, _INERT) or id(value) in self._seen or depth < 0:
            return
        self._seen[id(value)] = value
        inner: Iterable[Any] = ()
        if isinstance(value, nn.Module):
            self._module(value, depth)
        elif isinstance(value, dict):
            self._mapping(value, name).may_log = not own
            inner = value.values()
        elif isinstance(value, list | set | collections.deque):
            refill = value.update if isinstance(value, set) else value.extend
            self._saved.append(_Saved(name, lambda: list(value), lambda old: (value.clear(), refill(old)), not own))
            inner = value
        elif isinstance(value, types.BuiltinFunctionType):
            inner = [value.__self__] if isinstance(value.__self__, list | set | dict | collections.deque) else []
            name = f"the object of {name}"
        elif isinstance(value, Iterator):
            self.iterator = name
        elif isinstance(value, tuple):
            inner = value
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and not value.dtype.hasobject and value.nbytes < 1 << 20:
                self._state(name, value.copy, functools.partial(numpy.copyto, value), numpy.ndarray.tobytes)
        elif isinstance(value, random.Random | numpy.random.RandomState | numpy.random.Generator):
            self.generator(value, name)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial | type | types.ModuleType):
            self._code(value, depth)
        elif hasattr(type(value), "cache_clear"):
            self._outside.append((getattr(value, "__wrapped__", None), name, depth - 1))
        elif direct or _is_users(type(value).__module__) or isinstance(value, types.SimpleNamespace):
            self._object(value, name, depth, own)
        if len(inner := list(inner)) <= _WIDTH:
            for item in inner:
                self._visit(item, name, depth - 1, own=own, direct=direct)

    def generator(self, source: Any, name: str) -> None:
        """Also cover a generator of random numbers, or a Python module that acts as one."""
        if isinstance(source, numpy.random.Generator):
            bits = source.bit_generator
            self._state(name, lambda: bits.state, functools.partial(setattr, bits, "state"), repr)
        elif hasattr(source, "getstate"):
            with contextlib.suppress(NotImplementedError):  # The system's source has no state.
                self._state(name, source.getstate, source.setstate, hash)
        elif isinstance(source, torch.Generator):
            self._state(name, source.get_state, source.set_state, lambda state: state.numpy().tobytes())
        else:
            self._state(name, source.get_state, source.set_state, lambda state: (state[1].tobytes(), *state[2:]))
        self._saved[-1].settled = True  # Others draw from it between calls.

    def _state(self, name: str, get: Callable[[], Any], put: Callable[[Any], Any], key: Callable[[Any], Any]) -> None:
        state = get()
        self._saved.append(_Saved(name, lambda: [name, repr(key(get()))], lambda _: put(state)))

    def _mapping(self, mapping: dict[Any, Any], name: str, *, in_module: bool = False) -> _Saved:
        skipped = _CACHES if in_module else ()

        def read() -> list[Any]:
            return [part for pair in list(mapping.items()) if pair[0] not in skipped for part in pair]

        def write(items: list[Any]) -> None:
            for key in [key for key in mapping if key not in skipped]:
                del mapping[key]
            for key, value in zip(items[::2], items[1::2], strict=True):
                mapping[key] = value

        self._saved.append(saved := _Saved(name, read, write, settled=in_module))
        return saved

    def _attribute(self, owner: Any, attribute: str, name: str, depth: int) -> Any:
        def write(items: list[Any]) -> None:
            delattr(owner, attribute) if items[0] is _MISSING else setattr(owner, attribute, items[0])

        def read() -> list[Any]:
            try:
                return [vars(owner).get(attribute, _MISSING) if isinstance(owner, type) else getattr(owner, attribute)]
            except (AttributeError, ValueError):  # An empty cell raises the latter.
                return [_MISSING]

        if isinstance(owner, type):
            self._class_attributes.append((owner, attribute))
        else:
            self._places.add((id(owner), repr(name)))
        self._saved.append(saved := _Saved(repr(name), read, write))
        self._outside.append((saved.items[0], repr(name), depth - 1))

    def _module(self, module: nn.Module, depth: int) -> None:
        self._holders.add(id(module))
        tables = (*internals.tensor_tables(module), internals.children_of(module))
        for mapping in (vars(module), *tables, *filter(None, internals.hooks_of(module))):
            if isinstance(mapping, dict):
                self._mapping(mapping, _ATTRIBUTES, in_module=True)
        for child in module.children():
            self._visit(child, "", depth, own=True)
        for name, value in settings_of(module).items():
            self._visit(value, repr(name), depth - 1, own=True, direct=True)
        for hooks in (*internals.hooks_of(module), *internals.GLOBAL_HOOKS):
            for hook in hooks.values():
                self._outside.append((hook, "a hook's state", depth - 1))
                if not isinstance(hook, types.FunctionType | types.MethodType) and id(hook) not in self._seen:
                    self._seen[id(hook)] = hook
                    self._code(hook, depth) if isinstance(hook, functools.partial) else self._object(
                        hook, "", depth, False
                    )
        self._outside.append((type(module), "", depth))

    def _object(self, value: Any, name: str, depth: int, own: bool) -> None:
        if type(value).__module__.startswith("graphmod."):
            return
        if isinstance(state := getattr(value, "__dict__", None), dict):
            self._holders.add(id(value))
            self._mapping(state, name or "a hook's state")
            for key, item in list(state.items())[:_WIDTH]:
                self._visit(item, repr(key), depth - 1, own=own)
        if _is_users(type(value).__module__):
            for slot in getattr(type(value), "__slots__", ()):
                self._attribute(value, slot, slot, depth)
        self._outside.append((type(value), "", depth - 1))

    def _code(self, value: Any, depth: int) -> None:
        """Follow what a function or class refers to."""
        reached: list[Any] = []
        if isinstance(value, functools.partial):
            reached = [value.func, *value.args, *value.keywords.values()]
            if isinstance(value.func, types.FunctionType):
                bound = dict(
                    zip(value.func.__code__.co_varnames[: value.func.__code__.co_argcount], value.args, strict=False)
                )
                reached = [value.func, *value.args[len(bound) :]]
                self._outside += [(item, repr(name), depth - 1) for name, item in (bound | value.keywords).items()]
        elif isinstance(value, types.MethodType):
            reached = [value.__func__]
            self._visit(value.__self__, "its object", depth - 1, own=False, direct=True)
        elif isinstance(value, type) and _is_users(value.__module__):
            for name, item in list(vars(value).items()):
                if isinstance(item, types.FunctionType | staticmethod | classmethod | property):
                    if name not in ("__init__", "__repr__"):
                        reached.append(getattr(item, "fget", None) or getattr(item, "__func__", item))
                elif not name.startswith("__"):
                    self._attribute(value, name, name, depth)
            reached += value.__bases__
        elif isinstance(value, types.FunctionType) and not (value.__module__ or "").startswith("graphmod."):
            for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
                self._attribute(cell, "cell_contents", name, depth)
            code, given = value.__code__, value.__defaults__ or ()
            defaults = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(given), strict=False))
            self._outside += [
                (item, repr(name), depth - 1) for name, item in (defaults | (value.__kwdefaults__ or {})).items()
            ]
            self._read.update(map(repr, names_read(code)))
            if _is_users(value.__module__):
                self._written.update(map(repr, names_written(code)))
                self._globals(value.__globals__, names_in(code), depth)
        self._outside += [(item, _UNNAMED, depth - 1) for item in reached]

    def _globals(self, scope: dict[str, Any], names: list[str], depth: int) -> None:
        for name in [name for name in names if name in scope]:
            value = scope[name]
            if not isinstance(value, types.ModuleType):
                self._places.add((hash((id(scope), name)), repr(name)))
                put = functools.partial(operator.setitem, scope, name)
                self._saved.append(_Saved(repr(name), lambda n=name: [scope.get(n)], lambda old, put=put: put(old[0])))  # type: ignore[misc]
                self._outside.append((value, repr(name), depth - 1))
            elif depth > 0 and _is_users(value.__name__):
                self._globals(vars(value), names, depth - 2)
