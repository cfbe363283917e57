"""Finding out which Python values a `forward` reads: settings, globals, closure variables and the environment.

Python reports each line that the model's code is about to run, and its chains, such as `self.config.sizes["low"]`, are
looked up here first. Objects of ordinary classes also report their own attributes, however those are asked for. Any
other container that goes where no chain leads, as into `sum`, counts as read in whole.
"""

import contextlib
import contextvars
import datetime
import functools
import gc
import io
import logging
import os
import re
import sys
import sysconfig
import time
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import nn

from graphmod import internals
from graphmod.importing.facts import LOOKUPS, Fact, Unset, attribute, contents, is_a, is_data, is_wrapper, mark_of
from graphmod.importing.interception import current
from graphmod.importing.lines import Chain, Line, Variable, lines_of
from graphmod.importing.patching import patched, unpatched
from graphmod.importing.symbols import Symbol
from graphmod.ir.structure import Site
from graphmod.tables import children

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})
_INERT = (torch.Tensor, numpy.ndarray, logging.Logger, io.IOBase, type(os.environ), Symbol)
_OUTSIDE = (time.time, time.time_ns, time.monotonic, time.perf_counter, time.process_time, time.localtime, open, input)
_OUTSIDE += (os.urandom, os.stat, os.listdir, os.path.exists, os.path.isfile, os.path.isdir)  # type: ignore[assignment]
_OUTSIDE += tuple(vars(datetime.datetime)[name] for name in ("now", "utcnow"))
_OUTSIDE_METHODS = {"read_text", "read_bytes", "exists", "is_file", "read", "readline"}
_QUERY = re.compile("(is|are|get)_|.*_enabled$")
# These are tried both ways, or are about an argument, or are asked in order to put things back.
_NO_QUERY = re.compile(".*(grad|inference|compiling|exporting|tracing|scripting|rng|available|capturing|tensor)")
_ENVIRONMENT = {type(os.environ).__getitem__.__code__, type(os.environ).__iter__.__code__}


@functools.cache
def _origin(module_name: str | None) -> str:
    """Whose code it is: "ours" for Python, PyTorch, NumPy and graphmod, a "library"'s or the "user"'s."""
    top = (module_name or "").partition(".")[0]
    file = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    standard = top in sys.stdlib_module_names and (not file or file.startswith(sysconfig.get_path("stdlib")))
    if standard or top in ("torch", "numpy", "graphmod", "_pytest"):  # pytest rewrites `assert` to call its own code.
        return "ours"
    return "library" if file.startswith(_INSTALLED) and top != "__main__" else "user"


def _home(value: Any) -> str:
    if type(value) is types.FunctionType:
        return _origin(value.__globals__.get("__name__"))
    if is_a(value, types.ModuleType):
        return _origin(value.__name__)
    return _origin((value if is_a(value, type) else type(value)).__module__)


def _is_identity_blind(value: Any) -> bool:
    """Whether it is a symbol for something of which there is only one, and which `is` would thus tell apart."""
    return is_a(value, Symbol) and isinstance(value, torch.dtype | torch.device | bool)


@dataclass
class _Frame:
    frame: types.FrameType
    function: Fact | None
    line: Line = field(default_factory=Line)
    chained: set[tuple[int, str]] = field(default_factory=set)  # The attributes that the line's chains take.
    leaving: list[Fact] = field(default_factory=list)  # Unless a function that is followed takes them.


class Reader:
    """Collects the facts of one module's `forward`, over all ways through it."""

    def __init__(self, module: nn.Module) -> None:
        self.root = Fact(mark_of(module), module)
        self.outside = Fact(None)  # The environment.
        self.local: list[Fact] = []  # Not reached from the module, such as a library's globals.
        self.objection: str | None = None
        self._module = module
        self._paths = {id(inner): path for path, inner in module.named_modules()}
        self._facts: dict[int, Fact] = {id(module): self.root}
        self._libraries: set[Fact] = set()  # A library's own state. Its registries may grow.
        self._gone: set[Fact] = set()
        self._functions: dict[types.CodeType, list[Fact]] = {}
        self._frames: list[_Frame] = []
        self._patches = contextlib.ExitStack()
        self._patched: set[type] = set()
        self._busy = False

    @contextlib.contextmanager
    def reading(self, given: list[Any]) -> Iterator[None]:
        """Around one way through. Meanwhile `trace` is to be Python's trace function whenever the model's code runs."""
        with self._patches:
            if internals.derived_attributes(self._module):
                self._leave(self._read(self.root, "attribute", internals.HOOK_TABLES[1]))
            for fact in list(self._facts.values()):
                self._ask_to_report(type(fact.value))
            for value in given:
                if not is_data(value) and not is_a(value, (*_INERT, nn.Module)):
                    self._leave(self._root_for(value, library=False))
            try:
                yield
            finally:
                self._patched.clear()
                self._frames.clear()

    def settle(self) -> None:
        """Take a library's state as it is between calls, since it may mark in it that a call is under way."""
        for fact in list(self._libraries):
            for (lookup, key), inner in list(fact.reads.items()):
                if (value := unpatched(LOOKUPS[lookup](fact.value, key))) is not inner.value:
                    fact.reads[lookup, key] = Fact(mark_of(value), value)

    # Facts.

    def _fact(self, value: Any, library: bool) -> Fact:
        if is_data(value := unpatched(value)):
            return Fact(value, value)
        if (fact := self._facts.get(id(value))) is None:
            fact = self._facts[id(value)] = Fact(mark_of(value), value)
            if library and _home(value) != "user":
                self._libraries.add(fact)
            self._ask_to_report(type(value))
            if type(value) is types.FunctionType:
                self._functions.setdefault(value.__code__, []).append(fact)
            elif is_wrapper(value):
                self._leave(fact)
            elif type(value) is contextvars.ContextVar:
                self._leave(self._read(fact, "context", None))
            elif hasattr(type(value), "cache_info"):
                self._cached(fact)
            elif is_a(value, Iterator) and not is_a(value, _INERT):
                self._object("advances an iterator")
        return fact

    def _cached(self, cache: Fact) -> None:
        """What a function of the user's has cached may be a configuration."""
        function = self._read(cache, "attribute", "__wrapped__").value
        if type(function) is not types.FunctionType or _home(function) != "user":
            return
        if not function.__code__.co_argcount:
            self._leave(self._read(cache, "answer", ()))
            return
        for held in gc.get_referents(cache.value):
            for value in held.values() if type(held) is dict else [held]:
                if is_a(value, (dict, types.SimpleNamespace)) or (_home(value) != "ours" and not callable(value)):
                    self._object("takes an object from a cache")

    def _root_for(self, value: Any, library: bool) -> Fact:
        if id(value) not in self._facts:
            self.local.append(self._fact(value, library))
        return self._facts[id(value)]

    def _read(self, owner: Fact, lookup: str, key: Any) -> Fact:
        if (lookup, key) not in owner.reads:
            value = LOOKUPS[lookup](owner.value, key)
            if is_a(owner.value, nn.Module) and (is_a(value, torch.Tensor) or key == "training"):
                return Fact(None, value)  # The graph reads these anew.
            owner.reads[lookup, key] = self._fact(value, owner in self._libraries)
        return owner.reads[lookup, key]

    def _known(self, value: Any) -> Fact | None:
        """Objects that the call itself has made have no facts."""
        if id(value) in self._paths and id(value) not in self._facts:
            fact = self.root
            for name in self._paths[id(value)].split("."):
                fact = self._read(fact, "attribute", name)
        return self._facts.get(id(value))

    def _read_whole(self, fact: Fact) -> list[Fact]:
        if fact in self._libraries and is_a(fact.value, dict):
            return [self._read(fact, "item", key) for key in list(fact.value) if is_data(key)]
        opaque = type(fact.value) in (types.BuiltinFunctionType, contextvars.ContextVar) and not is_wrapper(fact.value)
        if opaque or (fact in self._libraries and is_a(fact.value, set)):
            return []
        if fact.whole is None:
            fact.whole = []
            fact.whole += [self._fact(item, fact in self._libraries) for item in contents(fact.value)]
        return fact.whole

    def _leave(self, fact: Fact) -> None:
        """From here on, only the value itself can report what is read of it."""
        value = fact.value
        if fact in self._gone or is_data(value) or is_a(value, (*_INERT, nn.Module, types.FunctionType)):
            return
        self._gone.add(fact)
        if is_a(value, (type, types.ModuleType)):
            unseen = _home(value) == "user"
        else:
            unseen = type(value) not in self._patched or is_a(value, (dict, list, tuple, set)) or is_wrapper(value)
        for inner in self._read_whole(fact) if unseen else ():
            if not is_a(inner.value, types.ModuleType):
                self._leave(inner)

    def passed(self, value: Any) -> None:
        """A table that goes into the graph is read with all that is in it."""
        if (items := children(value)) is not None:
            if fact := self._facts.get(id(value)):
                self._read_whole(fact)
                for name in getattr(type(value), "__slots__", ()):
                    self._read(fact, "attribute", name)
            for item in items:
                self.passed(item)

    def _object(self, reason: str) -> None:
        frame = self._frames[-1].frame if self._frames else None
        site = f" ({Site(frame.f_code.co_filename, frame.f_lineno)})" if frame else ""
        self.objection = self.objection or reason + site

    # What objects report.

    def _ask_to_report(self, kind: type) -> None:
        special = (*_INERT, nn.Module, type, types.ModuleType, functools.partial)
        if kind in self._patched or issubclass(kind, special) or kind.__module__.startswith(("torch", "typing")):
            return
        plain: Callable[[Any, str], Any] = kind.__getattribute__

        def __getattribute__(owner: Any, name: str) -> Any:
            if current.listener is not None and current.listener.reader is self:
                self.attribute(owner, name)
            return plain(owner, name)

        with contextlib.suppress(TypeError):  # A built-in class cannot be changed.
            self._patches.enter_context(patched([(kind, "__getattribute__", __getattribute__)]))
            self._patched.add(kind)

    def attribute(self, owner: Any, name: str) -> None:
        if self._busy or (self._frames and (id(owner), name) in self._frames[-1].chained):
            return
        self._busy = True
        try:
            if (fact := self._known(owner)) and name == "__dict__":
                for inner in self._read_whole(fact):
                    self._leave(inner)
            elif fact and not name.startswith("__"):
                self._leave(self._read(fact, "attribute", name))
        finally:
            self._busy = False

    @property
    def in_message(self) -> bool:
        return bool(self._frames) and self._frames[-1].line.is_message

    @property
    def makes_list(self) -> bool:
        """Whether the line may ask for a length only because `list` or `tuple` does, to reserve room."""
        names = {chain.name for chain in self._frames[-1].line.chains} if self._frames else set()
        return not names.isdisjoint(("list", "tuple")) and names.isdisjoint(("len", "reversed"))

    def made(self, value: Any) -> None:
        """The line that is running has got this value from a call."""
        if self._frames and self._frames[-1].line.tests_identity and _is_identity_blind(value):
            self._object("compares a dtype, device or flag with `is`, where `==` could be followed")

    # What Python reports.

    def trace(self, frame: types.FrameType, event: str, value: Any) -> Any:
        if self._busy or (event != "call" and (not self._frames or self._frames[-1].frame is not frame)):
            return None
        if event == "call" and _origin(frame.f_globals.get("__name__")) == "ours":
            if frame.f_code in _ENVIRONMENT and self._frames:
                self._read(self.outside, "environment", frame.f_locals.get("key"))
            return None
        self._busy = True
        try:
            if event == "call":
                self._enter(frame)
            elif event == "line":
                self._line(self._frames[-1])
            elif event == "return":
                self._return(self._frames[-1], value)
        finally:
            self._busy = False
        return self.trace

    def _enter(self, frame: types.FrameType) -> None:
        code, values = frame.f_code, frame.f_locals
        given = [values.get(name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        if self._frames and (caller := self._frames[-1]).frame is frame.f_back:
            for fact in [self._facts.get(id(value)) for value in given]:
                if fact in caller.leaving:
                    caller.leaving.remove(fact)
        if code not in self._functions and given and (owner := self._known(given[0])):
            for depth, kind in enumerate(type(owner.value).__mro__):  # Reached by `super()`, or by an operator.
                if code.co_name in vars(kind) and code.co_name != "__getattribute__" and _home(kind) != "ours":
                    self._read(owner, "inherited", (depth, code.co_name))
        functions = self._functions.get(code, [])
        for function in functions:
            for name in ("__defaults__", "__kwdefaults__"):
                if not is_data(tuple(contents(getattr(function.value, name) or ()))):
                    self._read_whole(self._read(function, "attribute", name))
        own = [each for each in functions if each.value.__globals__ is frame.f_globals]
        self._frames.append(_Frame(frame, own[0] if own else None))

    def _end_line(self, state: _Frame) -> None:
        while state.leaving:
            self._leave(state.leaving.pop())

    def _return(self, state: _Frame, value: Any) -> None:
        self._frames.pop()
        self.made(value)
        code, values = state.frame.f_code, state.frame.f_locals
        if code.co_name == "__getattr__" and code.co_argcount == 2 and self._frames:
            table, name = (values[each] for each in code.co_varnames[:2])
            if is_a(table, dict) and (id(table), name) in self._frames[-1].chained:
                state.leaving = [fact for fact in state.leaving if fact.value is not dict.get(table, name)]
        self._end_line(state)
        if code.co_name == "__getattribute__" and (owner := self._known(values.get(code.co_varnames[0]))):
            # It may have taken another attribute than it was asked for, and nothing reports that.
            for name in [*values.values(), *code.co_consts]:
                if type(name) is str and not name.startswith("__") and ("attribute", name) not in owner.reads:
                    self._leave(self._read(owner, "attribute", name))

    def _line(self, state: _Frame) -> None:
        self._end_line(state)
        state.line, state.chained = lines_of(state.frame.f_code).get(state.frame.f_lineno) or Line(), set()
        values = state.frame.f_locals
        for chain in state.line.chains:
            self._follow(state, chain, values)

    def _variable(self, state: _Frame, chain: Chain, values: dict[str, Any]) -> tuple[Fact | None, Any]:
        name, scope = chain.name, state.frame.f_globals
        if not chain.is_global:
            value = values.get(name, Unset.UNSET)
            if name in state.frame.f_code.co_freevars and name != "__class__":
                for function in [each for functions in self._functions.values() for each in functions]:
                    if name in function.value.__code__.co_freevars and LOOKUPS["cell"](function.value, name) is value:
                        self._read(function, "cell", name)
            return self._known(value), value
        if name not in scope:
            return None, state.frame.f_builtins.get(name)
        library = _origin(scope.get("__name__")) != "user"
        if state.function and not library:
            return self._read(state.function, "global", name), scope[name]
        return self._read(self._root_for(scope, library), "variable", name), scope[name]

    def _follow(self, state: _Frame, chain: Chain, values: dict[str, Any]) -> None:
        fact, value = self._variable(state, chain, values)
        leaves = chain.leaves
        for step, key in chain.steps:
            key = values.get(key.name) if type(key) is Variable else key
            if type(key) is str and key in _OUTSIDE_METHODS and is_a(value, (os.PathLike, io.IOBase)):
                self._object("reads a file")
            if step == "add" and is_a(value, (list, set)):  # A log.
                return
            if (found := self._step(value, step, key)) is None:
                leaves = True
                break
            if step == "attribute":
                state.chained.add((id(value), found[1]))
            fact = self._read(fact, *found) if fact and not is_data(value) else None
            value = LOOKUPS[found[0]](value, found[1])
            fact = fact or self._known(value)
        self.made(value)
        if any(value is each for each in _OUTSIDE):
            self._object("reads the clock or a file")
        if fact and is_a(value, nn.Module) and any(each.name in ("isinstance", "type") for each in state.line.chains):
            self._read(fact, "type", None)
        elif fact and _is_query(value):
            for arguments in [(), ("cpu",)] if "autocast" in value.__name__ else [()]:
                self._read(fact, "answer", arguments)
        elif fact and leaves:
            state.leaving.append(fact)

    @staticmethod
    def _step(value: Any, step: str, key: Any) -> tuple[str, Any] | None:
        """The lookup that gives what a step does, if one does."""
        if is_a(value, _INERT) or not is_data(key):
            return None
        if step in ("item", "get"):
            method = attribute(value, "__getitem__" if step == "item" else "get")
            if type(method) is types.FunctionType:
                return None
            sequence = step == "item" and is_a(value, (list, tuple)) and type(key) is int
            return ("item", key) if sequence or is_a(value, dict) else None
        if type(key) is not str or key.startswith("__") or (is_a(value, nn.Module) and key in internals.BOOKKEEPING):
            return ("type", None) if key == "__class__" else None
        found = attribute(value, key)
        if found is Unset.UNSET and is_a(value, dict):  # Its entries may serve as attributes.
            return "item", key
        if is_a(value, (type, types.ModuleType)) and type(found) is not classmethod:
            return "attribute", key
        computed = hasattr(type(found), "__get__") and key not in getattr(value, "__dict__", ())
        return None if computed else ("attribute", key)


def _is_query(value: Any) -> bool:
    """Whether it is a function that tells one of PyTorch's settings, such as the default dtype."""
    if type(value) not in (types.FunctionType, types.BuiltinFunctionType):
        return False
    name = value.__name__
    return (value.__module__ or "").startswith("torch") and bool(_QUERY.match(name)) and not _NO_QUERY.match(name)
