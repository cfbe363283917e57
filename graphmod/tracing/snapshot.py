"""The Python state that a call can reach: saved, compared and put back."""

import contextlib
import functools
import io
import itertools
import logging
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import nn

from graphmod import internals
from graphmod.tables import LITERALS, Leaf
from graphmod.tracing import saved
from graphmod.tracing.bytecode import names_in, names_read, names_written
from graphmod.tracing.mirror import EXECUTOR, settings_of
from graphmod.tracing.saved import Layout, Saved
from graphmod.tracing.specs import Distributed

_DEPTH = 6  # References followed from a module or function.
_WIDTH = 256  # The entries of a longer container are saved, but not followed.
_MANY = 32  # Modules.
_ATTRIBUTES, _UNNAMED = "its attributes", "what it refers to"
PARAMETRIZATIONS = "the cache of parametrizations"
_HOOKS, _OF_A_TENSOR = "its hooks", "an attribute of a tensor"
_CONTAINERS = (*saved.MAPPINGS, *saved.COLLECTIONS)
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


class Snapshot:
    """The attributes of modules, and the containers, closures and globals that their code and hooks refer to."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.iterator: str | None = None  # Where there is one. It could not be put back.
        self._read = {_UNNAMED}  # The names of what the code may read, and so are no logs.
        self._written: set[str] = set()
        self._places: set[tuple[int, str]] = set()  # Containers and variables, by id, with what the code calls them.
        self._class_attributes: list[tuple[type, str]] = []
        self._holders: set[int] = set()  # Modules and objects, any of whose attributes may be state.
        self.entries: list[Saved] = []
        self.modules: list[nn.Module] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []  # Each with what the code calls it.
        self._empties: list[Any] = []
        self._tables: dict[Saved, dict[Any, Any]] = {}  # Those of the modules.
        self._restored: list[Any] | None = None  # What they all held after the latest `restore`.
        self._caches: list[tuple[Any, int]] = []  # Each `lru_cache`, with its misses so far.
        self._seen: dict[int, Any] = {}
        self._outside: list[tuple[Any, str, int]] = []
        for root in roots:
            self._into_libraries = not callable(root)  # An argument, such as a cache, may have objects inside.
            self._visit(root, "its arguments", _DEPTH, own=True, direct=True)
        self._into_libraries = False
        while self._outside:  # Last, so that what a module holds too counts as that module's own.
            self._visit(*self._outside.pop(), own=False)
        self._visit(internals.parametrization_cache(), PARAMETRIZATIONS, 1, own=True)
        for table in internals.GLOBAL_HOOKS:
            self._machinery(table)
        self._add(saved.of_empties(self._empties, f"{_HOOKS}, or {_OF_A_TENSOR}")).settled = True
        self._add(saved.of_columns(self.modules, "__class__", "the class of a module")).settled = True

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
        written, entries = None, self.entries
        # A deep model is restored after each of its blocks, so its many tables are first compared in one go.
        if untouched := self._restored is not None and saved.are_identical(self._restored, self._contents()):
            entries = list(itertools.filterfalse(self._tables.__contains__, entries))
        with internals.no_function_modes():
            for entry in filter(Saved.changed, entries):
                if entry.only_logged() and entry.name not in self._read:
                    entry.settled = True  # It will grow with each call, which must not count as a change.
                elif written is None:
                    written = self._blame(entry)
                entry.write(entry.items)
        for cache, misses in self._caches if written else ():  # It may remember that it has done what is now undone.
            if cache.cache_info().misses != misses:
                cache.cache_clear()
        if not untouched and len(self.modules) > _MANY:
            self._restored = self._contents()
        return written

    def _contents(self) -> list[Any]:
        """Each table's keys, then its values, and the table itself to mark their end."""
        tables = self._tables.values()
        parts = zip(tables, map(dict.values, tables), zip(tables), strict=True)
        return list(itertools.chain.from_iterable(itertools.chain.from_iterable(parts)))

    def surroundings(self) -> Callable[[], bool]:
        """A test that nothing has changed since, leaving aside what `fingerprint` covers, and logs."""
        watched = [entry for entry in self.entries if not entry.settled]
        return lambda: not any(map(Saved.changed, watched))

    @staticmethod
    def _blame(entry: Saved) -> str:
        if entry.name != _ATTRIBUTES:
            return entry.name
        old, new, missing = saved.as_dict(entry.items), saved.as_dict(entry.read()), saved.Missing.MISSING
        return next((f"{key!r}" for key in old | new if old.get(key, missing) is not new.get(key, missing)), entry.name)

    def _visit(self, value: Any, name: str, depth: int, *, own: bool, direct: bool = False) -> None:
        """`own` state belongs to a module. A `direct` object is looked into even if its class is a library's."""
        if isinstance(value, _CONTAINERS):
            self._places.add((id(value), name))
        if isinstance(value, torch.Tensor):
            self._tensor(value, name)
        if isinstance(value, _INERT) or id(value) in self._seen or depth < 0:
            return
        self._seen[id(value)] = value
        inner: Iterable[Any] = ()
        if isinstance(value, nn.Module):
            self._module(value, depth)
        elif isinstance(value, saved.MAPPINGS):
            self._add(saved.of_mapping(value, name)).may_log = not own
            inner = value.values()
        elif isinstance(value, saved.COLLECTIONS):
            self._add(saved.of_collection(value, name)).may_log = not own
            inner = value
        elif isinstance(value, types.BuiltinFunctionType):
            inner = [value.__self__] if isinstance(value.__self__, _CONTAINERS) else []
            name = f"the object of {name}"
        elif isinstance(value, Iterator):
            self.iterator = name
        elif isinstance(value, tuple):
            inner = value
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and not value.dtype.hasobject and value.nbytes < 1 << 20:
                self._add(saved.of_array(value, name))
        elif isinstance(value, random.Random | numpy.random.RandomState | numpy.random.Generator):
            self.generator(value, name)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial | type | types.ModuleType):
            self._code(value, depth)
        elif hasattr(type(value), "cache_clear"):
            self._caches.append((value, value.cache_info().misses))
            self._outside.append((getattr(value, "__wrapped__", None), name, depth - 1))
        elif direct or _is_users(type(value).__module__) or isinstance(value, types.SimpleNamespace):
            self._object(value, name, depth, own)
        inner = list(inner)
        for item in inner if len(inner) <= _WIDTH else [each for each in inner if isinstance(each, nn.Parameter)]:
            self._visit(item, name, depth - 1, own=own, direct=direct)

    def generator(self, source: Any, name: str) -> None:
        """Also cover a generator of random numbers, or a Python module that acts as one."""
        with contextlib.suppress(NotImplementedError):  # The system's source has no state.
            self._add(saved.of_generator(source, name)).settled = True  # Others draw from it between calls.

    def with_generators(self) -> "Snapshot":
        """Also cover Python's and NumPy's own."""
        for source in (random, numpy.random):
            self.generator(source, "a generator of random numbers that is not PyTorch's")
        return self

    def _add(self, entry: Saved) -> Saved:
        self.entries.append(entry)
        return entry

    def _attribute(self, owner: Any, attribute: str, name: str, depth: int) -> None:
        if isinstance(owner, type):
            self._class_attributes.append((owner, attribute))
        else:
            self._places.add((id(owner), repr(name)))
        entry = self._add(saved.of_attribute(owner, attribute, repr(name)))
        self._outside.append((entry.items[0], repr(name), depth - 1))

    def _machinery(self, table: Any) -> None:
        """One of PyTorch's tables of hooks and the like, of which most are empty."""
        if not table:
            self._empties.append(table)
        else:
            entry = saved.of_mapping(table, _HOOKS) if isinstance(table, dict) else saved.of_collection(table, _HOOKS)
            self._add(entry).layout, entry.settled = Layout.PRIVATE, True

    def _tensor(self, tensor: torch.Tensor, name: str) -> None:
        if id(tensor) in self._seen:
            return
        self._seen[id(tensor)] = tensor
        self.tensors.append((name, tensor))
        if vars(tensor):
            skipped = tensor.FIELDS if isinstance(tensor, Distributed) else ()
            self._add(saved.of_mapping(vars(tensor), _OF_A_TENSOR, skipped)).settled = True
        else:
            self._empties.append(vars(tensor))

    def _module(self, module: nn.Module, depth: int) -> None:
        self._holders.add(id(module))
        self.modules.append(module)
        state, tables = vars(module), internals.tensor_tables(module)
        for mapping in (state, *tables, internals.children_of(module)):
            if isinstance(mapping, dict):
                (entry := self._add(saved.of_mapping(mapping, _ATTRIBUTES, _CACHES))).settled = True
                self._tables[entry] = mapping
        for name in internals.MACHINERY:
            if name in state:
                self._machinery(state[name])
        for name, tensor in [pair for table in tables for pair in table.items() if pair[1] is not None]:
            self._tensor(tensor, repr(name))
        for child in module.children():
            self._visit(child, "", depth, own=True)
        for name, value in settings_of(module).items():
            self._visit(value, repr(name), depth - 1, own=True, direct=True)
        for hooks in (*internals.hooks_of(module), *internals.GLOBAL_HOOKS):
            for hook in hooks.values():
                self._hook(hook, depth)
        self._outside.append((type(module), "", depth))

    def _hook(self, hook: Any, depth: int) -> None:
        self._outside.append((hook, "a hook's state", depth - 1))
        if isinstance(hook, types.FunctionType | types.MethodType) or id(hook) in self._seen:
            return
        self._seen[id(hook)] = hook
        if isinstance(hook, functools.partial):
            self._code(hook, depth)
        else:
            self._object(hook, "", depth, False)

    def _object(self, value: Any, name: str, depth: int, own: bool) -> None:
        if type(value).__module__.startswith("graphmod."):
            return
        if isinstance(state := getattr(value, "__dict__", None), dict):
            self._holders.add(id(value))
            self._add(saved.of_mapping(state, name or "a hook's state"))
            for key, item in list(state.items())[:_WIDTH]:
                self._visit(item, repr(key), depth - 1, own=own, direct=self._into_libraries)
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
            self._add(saved.of_members(value)).settled = True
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
                self._visit(vars(value), f"an attribute of {value.__name__}", 1, own=True)
                self._globals(value.__globals__, names_in(code), depth)
        self._outside += [(item, _UNNAMED, depth - 1) for item in reached]

    def _globals(self, scope: dict[str, Any], names: list[str], depth: int) -> None:
        for name in [name for name in names if name in scope]:
            value = scope[name]
            if not isinstance(value, types.ModuleType):
                self._places.add((hash((id(scope), name)), repr(name)))
                self._add(saved.of_variable(scope, name))
                self._outside.append((value, repr(name), depth - 1))
            elif depth > 0 and _is_users(value.__name__):
                self._globals(vars(value), names, depth - 2)
