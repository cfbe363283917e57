"""Showing that a user's code is settled: what it does depends only on its inputs and on state that is watched.

The audit follows everything that the code can name, whether or not a call has gone that way. Each value must be on an
allow-list: a literal, a tensor, a container or plain object of such values, a PyTorch operator or layer, or more code
that passes. What it follows goes into an `EntryCheck`. Anything else, such as `os.environ`, a clock or a C extension,
leaves the node watched: it then runs under the guard at every call.
"""

import builtins
import collections
import dis
import enum
import functools
import itertools
import math
import operator
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod import internals
from graphmod.ir.standard import is_standard_function
from graphmod.ir.steps import Step
from graphmod.ir.structure import Composite, Method, Ref
from graphmod.tables import LITERALS, leaves
from graphmod.tracing.calls import words
from graphmod.tracing.declarations import is_known_experts, is_rowwise
from graphmod.tracing.entry_check import EntryCheck
from graphmod.tracing.mirror import settings_of
from graphmod.tracing.specs import is_dense

_MOST_VALUES = 100_000
_WIDEST = 256  # A longer container would make the entry check slow.
_CONSTANTS = (*LITERALS, Ref, range, enum.Enum, torch.memory_format, torch.layout, *internals.TYPE_INFO)
_CONTAINERS = (list, dict, set, collections.OrderedDict)
_BUILTINS = words("""
    abs all any bool complex dict divmod enumerate filter float frozenset getattr hasattr int isinstance issubclass iter
    len list map max min next pow range reversed round set slice sorted str sum super tuple type zip callable repr
""")
_PURE = {id(getattr(builtins, name)) for name in _BUILTINS} | {id(NotImplemented), id(object)}
_PURE |= {id(each) for each in (functools.reduce, functools.partial, collections.OrderedDict)}
_PURE |= {id(each) for each in (torch.Tensor, torch.Size, torch.device, torch.dtype, *internals.TYPE_INFO)}
# What these ask for or set is part of a program's key, or is put back.
_PURE |= {id(each) for each in (torch.no_grad, torch.enable_grad, torch.autocast, torch.is_grad_enabled)}
_PURE |= {id(each) for each in (torch.is_tensor, torch.is_floating_point, torch.is_complex, torch.get_default_dtype)}
_PURE_HOMES = {math.__name__, "itertools"}
_IMPURE_OPERATORS = ("_", "get_", "is_", "set_", "from", "seed", "manual_", "initial_", "clear_", "fork", "wait")
_FORBIDDEN_OPCODES = words("IMPORT_NAME STORE_GLOBAL DELETE_GLOBAL STORE_ATTR DELETE_ATTR LOAD_NAME LOAD_BUILD_CLASS")
_HARMLESS_DUNDERS = words("__class__ __name__ __init__ __call__ __len__ __getitem__")
# Attributes of a tensor that can change while its shape, dtype and device stay.
_FORBIDDEN_ATTRIBUTES = words("""
    _version grad grad_fn is_leaf is_meta data_ptr storage_offset untyped_storage is_pinned is_shared is_conj is_neg
    stride is_contiguous dim_order is_inference retains_grad
""")
_TEXT_MAKERS = ("str", "repr", "format", "format_map")
_OF_ENUMS = words("__objclass__ _sort_order_")
_MAKING = words("__init__ __new__ __post_init__")
_NEVER_CALLED = words("__getstate__ __setstate__ __reduce__ __reduce_ex__ __deepcopy__ __init_subclass__")


class _Watched(Exception):
    """Its message completes the sentence "The node is watched, because it ..."."""


class _Reading(NamedTuple):
    """What a code object names. A chain is a global or closure variable, and the attributes taken from it at once."""

    chains: frozenset[tuple[bool, tuple[str, ...]]]  # With whether the variable is a global.
    attributes: frozenset[str]
    takes_class: bool
    makes_text: bool  # Other than for an error's message.
    tests_identity: bool  # Of what may be a number.
    objection: str | None


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _makes_text(code: types.CodeType) -> bool:
    formatting = False
    for each in dis.get_instructions(code):
        if each.opname == "RAISE_VARARGS":
            formatting = False
        elif formatting and each.opname.startswith(("STORE_", "POP_", "RETURN_", "JUMP_", "YIELD_")):
            return True
        formatting |= each.opname.startswith(("FORMAT_", "MATCH_CLASS")) or each.argval in _TEXT_MAKERS
        formatting |= isinstance(each.argval, str) and each.opname == "LOAD_CONST" and "%" in each.argval
    return False


def _tests_identity(code: types.CodeType) -> bool:
    for operand, each in itertools.pairwise(dis.get_instructions(code)):
        if each.opname == "IS_OP":
            constant = operand.opname == "LOAD_CONST" and type(operand.argval) is not int
            dtype = operand.opname == "LOAD_ATTR" and isinstance(vars(torch).get(operand.argval), torch.dtype)
            if not constant and not dtype:
                return True
    return False


@functools.lru_cache(maxsize=4096)
def _read(code: types.CodeType) -> _Reading:
    chains: list[tuple[bool, list[str]]] = []
    attributes, takes_class, objection = set(), False, None
    for inner in _codes(code):
        chain = None
        for each, following in itertools.pairwise(dis.get_instructions(inner)):
            outer = each.opname.endswith("_DEREF") and each.argval in code.co_freevars
            if each.opname in _FORBIDDEN_OPCODES or (outer and each.opname != "LOAD_DEREF"):
                objection = f"imports or assigns in {inner.co_name}"
            if each.opname == "LOAD_GLOBAL" or outer:
                chains.append((not outer, chain := [each.argval]))
            elif each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                attributes.add(each.argval)
                takes_class |= each.argval == "__class__" and following.argval != "__name__"
                if chain is not None:
                    chain.append(each.argval)
            elif each.opname != "EXTENDED_ARG":
                chain = None
        attributes.update(name for name in leaves(inner.co_consts, str) if name.isidentifier())
    for name in attributes:
        if name in _FORBIDDEN_ATTRIBUTES or (name.startswith("__") and name not in _HARMLESS_DUNDERS):
            objection = f"reads {name}"
    found = frozenset((is_global, tuple(chain)) for is_global, chain in chains)
    makes_text, tests_identity = any(map(_makes_text, _codes(code))), any(map(_tests_identity, _codes(code)))
    return _Reading(found, frozenset(attributes), takes_class, makes_text, tests_identity, objection)


def _is_pytorchs_layer(kind: type) -> bool:
    home = kind.__module__
    return home.startswith(("torch.nn.modules.", "torch.nn.utils.parametriz", "graphmod.layers."))


def _is_pure(value: Any) -> bool:
    if id(value) in _PURE or isinstance(value, Method):
        return True
    if isinstance(value, types.MethodDescriptorType):
        return value.__name__ not in _FORBIDDEN_ATTRIBUTES and getattr(torch.Tensor, value.__name__, None) is value
    if isinstance(value, type):
        return value.__module__ in _PURE_HOMES or (value.__module__ == "builtins" and issubclass(value, BaseException))
    if not isinstance(value, types.FunctionType | types.BuiltinFunctionType):
        return False
    if value.__module__ in _PURE_HOMES:
        return True
    if value.__module__ == "torch" and isinstance(value, types.FunctionType):  # Its settings, and not its operators.
        return False
    return is_standard_function(value) and not value.__name__.startswith(_IMPURE_OPERATORS)


def _is_library(module_name: str | None) -> bool:
    return (module_name or "builtins").partition(".")[0] in ("torch", "graphmod", "numpy", *sys.stdlib_module_names)


def _is_librarys(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and _is_library(function.__globals__.get("__name__"))


def _is_plain_class(kind: type) -> bool:
    return kind in (object, type, tuple, types.SimpleNamespace) or kind.__module__ in ("abc", "typing", "enum")


class _Audit:
    def __init__(self, check: EntryCheck, forbidden: Collection[str] = ()) -> None:
        self._check, self._forbidden = check, forbidden
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = []
        self._names = {"forward", "extra_repr", internals.MODULE_CALL}  # Of all attributes that any of the code names.
        self._makes_any = False  # Some code gets hold of an object's class.
        self._makes_text = False
        self._tests_identity = False
        self._reflects = False  # Some code computes the name of an attribute.
        self._classes: dict[type, bool] = {}  # With whether the code may make an instance.
        self._followed: set[tuple[type, str]] = set()

    def run(self, roots: list[Any]) -> None:
        self._pending = roots
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            self._follow_class_attributes()

    def tells_symbols_from_numbers(self) -> bool:
        tests = self._makes_any or id(isinstance) in self._seen
        tests_type = tests and not self._seen.keys().isdisjoint(map(id, (int, float, bool)))
        return self._makes_text or self._tests_identity or tests_type

    def _visit(self, value: Any) -> None:
        if type(value) in LITERALS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > _MOST_VALUES:
            raise _Watched("refers to too much to watch")
        self._reflects |= value is getattr or value is hasattr or value is operator.attrgetter
        self._makes_any |= value is type
        if isinstance(value, enum.Enum):
            self._pending.append(value.value)
            self._instance(value, skipped=_OF_ENUMS)
        elif isinstance(value, _CONSTANTS) or _is_pure(value):
            return
        elif isinstance(value, Composite):
            if not value.standard:
                raise _Watched("is imported code that may call anything")
        elif isinstance(value, torch.Tensor):
            if not is_dense(value):
                raise _Watched(f"refers to a {type(value).__name__} that is not dense")
            self._check.tensor(value)
            self._instance(value)
        elif isinstance(value, nn.Module):
            self._module(value)
        elif type(value) in _CONTAINERS or isinstance(value, tuple | frozenset):
            self._container(value)
        elif isinstance(value, slice):
            self._pending += [value.start, value.stop, value.step]
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords, vars(value)]
        elif isinstance(value, staticmethod | classmethod):
            self._pending.append(value.__func__)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, type):
            self._class(value, made=True)
        elif hasattr(value, "__dict__") and not isinstance(value, types.ModuleType):
            self._instance(value)
        elif isinstance(value, types.BuiltinFunctionType):
            raise _Watched(f"refers to {value.__name__}")
        else:
            raise _Watched(f"refers to a {type(value).__name__}")

    def _instance(self, value: Any, skipped: Collection[str] = ()) -> None:
        if not isinstance(value, torch.Tensor):
            self._class(type(value), made=False)
        if hasattr(value, "__dict__"):
            self._check.instance(value)
            self._pending += [item for name, item in vars(value).items() if name not in skipped]

    def _container(self, value: Any) -> None:
        if type(value) in _CONTAINERS:
            if len(value) > _WIDEST:
                raise _Watched(f"refers to a {type(value).__name__} of {len(value)} entries")
            self._check.contents(value)
        elif type(value) not in (tuple, frozenset):
            self._instance(value)
        self._pending += [*value, *value.values()] if isinstance(value, dict) else value

    def _module(self, module: nn.Module) -> None:
        if is_rowwise(module):
            raise _Watched("is declared row-wise")
        if internals.has_compiled_call(module):
            raise _Watched("is compiled")
        self._check.module(module)
        if is_known_experts(module):
            return
        self._class(type(module), made=False)
        self._pending += [*settings_of(module).values(), *internals.children_of(module).values()]
        self._pending += [hook for hooks in internals.hooks_of(module) for hook in hooks.values()]

    def _class(self, kind: type, *, made: bool) -> None:
        if not _is_plain_class(type(kind)):
            raise _Watched(f"refers to a class that {type(kind).__qualname__} has made")
        for base in kind.__mro__:
            if _is_plain_class(base) or (base in (int, str) and issubclass(kind, enum.Enum)):
                continue
            if _is_library(base.__module__) and not _is_pytorchs_layer(base):
                raise _Watched(f"refers to {base.__module__}.{base.__qualname__}")
            self._check.members(base)
            self._classes[base] = made or self._classes.get(base, False)

    def _follow_class_attributes(self) -> None:
        """Those that the code names, and those that Python looks up by itself."""
        found = True
        while found:
            found = False
            for kind, made in self._classes.items():
                for name, value in vars(kind).items():
                    if (kind, name) not in self._followed and self._may_use(name, value, made or self._makes_any):
                        self._followed.add((kind, name))
                        self._member(kind, value)
                        found = True

    def _may_use(self, name: str, value: Any, made: bool) -> bool:
        if name in _MAKING:
            return made
        if name == "__repr__":  # One that a library has written, as for a dataclass, shows only the attributes.
            return self._makes_text and not _is_librarys(value)
        if name.startswith("__"):
            return name not in _NEVER_CALLED and (callable(value) or isinstance(value, property))
        return name in self._names or (self._reflects and name != "_abc_impl")

    def _member(self, kind: type, value: Any) -> None:
        """PyTorch's own methods are taken as they are, but they may call others that the user has overridden."""
        function = getattr(value, "fget", None) or getattr(value, "__func__", value)
        if not _is_pytorchs_layer(kind) or not _is_librarys(function):
            self._pending.append(value)
        elif kind is not nn.Module:
            self._names |= _read(function.__code__).attributes

    def _function(self, function: types.FunctionType) -> None:
        if _is_librarys(function):
            raise _Watched(f"calls {function.__module__}.{function.__qualname__}")
        reading = _read(function.__code__)
        if reading.objection:
            raise _Watched(reading.objection)
        if names := reading.attributes.intersection(self._forbidden):
            raise _Watched(f"reads {min(names)}")
        self._names |= reading.attributes
        self._makes_any |= reading.takes_class
        self._makes_text |= reading.makes_text and function.__name__ not in ("extra_repr", "__repr__")
        self._tests_identity |= reading.tests_identity
        self._check.function(function)
        self._pending += [function.__defaults__, function.__kwdefaults__, *vars(function).values()]
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if "__class__" in cells:  # For `super()`.
            self._class(cells.pop("__class__").cell_contents, made=False)
        for is_global, (name, *attributes) in reading.chains:
            if is_global:
                self._check.name(function.__globals__, name)
                value = function.__globals__.get(name, getattr(builtins, name, None))
            elif name in cells:
                value = cells[name].cell_contents
                self._check.cell(cells[name])
            else:
                continue
            self._chain(value, attributes)

    def _chain(self, value: Any, attributes: list[str]) -> None:
        """Of a Python module, only the attributes that are named count."""
        for name in attributes:
            if not isinstance(value, types.ModuleType):
                break
            if name not in vars(value):
                raise _Watched(f"reads {value.__name__}.{name}")
            self._check.name(vars(value), name)
            value = vars(value)[name]
        self._pending.append(value)


def _roots(step: Step) -> list[Any]:
    hooks = [hook for table in internals.GLOBAL_HOOKS for hook in table.values()]
    return [*leaves((step.target, step.args, step.kwargs)), *hooks]


def audit(step: Step, check: EntryCheck, forbidden: Collection[str] = ()) -> str | None:
    """Why a step's code must be watched. If there is no reason, `check` now covers all that it depends on.

    `forbidden` are further attributes that it must not name.
    """
    check.contents(vars(nn.functional))
    check.members(torch.Tensor)
    try:
        _Audit(check, forbidden).run(_roots(step))
    except _Watched as reason:
        return str(reason)
    except ValueError:
        return "refers to a variable that has no value yet"
    return None


def tells_symbols_from_numbers(step: Step) -> bool:
    """Whether settled code may go another way when its sizes are symbols, and leave no condition that shows it."""
    run = _Audit(EntryCheck())
    run.run(_roots(step))
    return run.tells_symbols_from_numbers()
