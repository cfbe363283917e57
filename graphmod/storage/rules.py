"""What keeps a file from reaching code through standard parts, when it loads or when its graph is called.

A node's target is fixed in the file, so the danger is in values. These rules see to it that
- a standard call never gets a module, whose methods and attributes would be open to it;
- no attribute is read, and no method called, by a name that is computed, private or known to lead to code;
- no standard function calls a value that a run has computed;
- no stored attribute stands in for a method.
`save` applies them too, so that it writes no file which `load` would refuse.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from graphmod import internals
from graphmod.ir.structure import Entry, Held, Method, Ref
from graphmod.storage import catalogue
from graphmod.storage.limits import Refusal
from graphmod.tables import leaves
from graphmod.tracing.declarations import call_declared

_ADVICE = "\n  Do that inside a function of your own, and pass the function to load."
_MISSING = object()


def class_of(module: nn.Module) -> Any:
    """A module's class, which for a parametrized one is that which it had before."""
    return parametrize.type_before_parametrizations(module)


def is_standard_class(kind: type) -> bool:
    return catalogue.classes().name_of(kind) is not None


def is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def rowwise_function(value: Any) -> Any:
    """The function inside what `rowwise` has returned, or None."""
    wraps = type(value) is functools.partial and value.func is call_declared
    return value.args[0] if wraps and len(value.args) == 2 and value.args[1] is False and not value.keywords else None


def is_open_method(kind: type, name: str) -> bool:
    """Whether a node may call this method of a module without the user passing it in."""
    return name == "forward" or (kind is nn.AdaptiveLogSoftmaxWithLoss and name in ("log_prob", "predict"))


def method_owner(entry: Entry, modules: Mapping[str, Any]) -> nn.Module | None:
    """The module whose method a node calls, if it calls a module's."""
    first = entry.args[0] if isinstance(entry.target, Method) and entry.args else None
    return modules.get(first.key) if isinstance(first, Held) else None


def _is_standard(target: Any) -> bool:
    if isinstance(target, nn.Module):
        return is_standard_class(class_of(target))
    while type(target) is functools.partial:
        target = rowwise_function(target) or target.func
    return target is getattr or isinstance(target, Method) or catalogue.functions().name_of(target) is not None


def _is_open_attribute(name: Any) -> bool:
    public = type(name) is str and name.isidentifier() and not name.startswith("_")
    return public and name not in catalogue.barred_attributes()


def check_call(entry: Entry, modules: Mapping[str, Any]) -> None:
    """`modules` are the children of the node's graph."""
    target: Any = entry.target
    args = entry.args
    if isinstance(target, Held) and (target := modules.get(target.key)) is None:
        raise Refusal("what it calls is not a module of its graph.")
    if (owner := method_owner(entry, modules)) is not None:
        target, args = owner, args[1:]
    elif isinstance(target, Method):
        if not args or not (target.name in catalogue.methods() or _is_open_attribute(target.name)):
            raise Refusal(f"a file may not call the method {target.name!r}.{_ADVICE}")
    elif target is getattr:
        if len(args) != 2 or entry.kwargs or not _is_open_attribute(args[1]):
            name = repr(args[1]) if len(args) == 2 and type(args[1]) is str else "that is not plainly named"
            raise Refusal(f"a file may not read an attribute {name}.{_ADVICE}")
        if isinstance(args[0], Held) and (owner := modules.get(args[0].key)) is not None:
            stored = internals.parameters_of(owner) | internals.buffers_of(owner)
            args = () if args[1] in stored else args
    if not _is_standard(target):
        return
    if any(held.key in modules for held in leaves((args, entry.kwargs), Held)):
        raise Refusal(f"a file may pass a module only to your own functions and classes.{_ADVICE}")
    if leaves(entry.kwargs.get("key" if target == Method("sort") else "distance_function"), Ref):
        raise Refusal(f"a file may not call a value that the graph computes.{_ADVICE}")


def check_attribute(kind: type, name: Any) -> None:
    """An attribute may override a plain default of its class, and nothing else."""
    if type(name) is not str or name in internals.BOOKKEEPING or (name.startswith("__") and name.endswith("__")):
        raise Refusal(f"an attribute may not be named {name!r}.")
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _MISSING)
    if isinstance(found, functools.cached_property) or (isinstance(found, type) and not is_standard_class(kind)):
        return
    if callable(found) or hasattr(type(found), "__get__"):
        raise Refusal(
            f"its attribute {name!r} hides {kind.__name__}.{name}.\n  Override that in a subclass, or delete it."
        )


def check_member(kind: type, name: Any, value: Any) -> None:
    """For the key of a child, parameter or buffer."""
    hidden = isinstance(value, torch.Tensor) and inspect.isroutine(getattr(kind, str(name), None))
    if type(name) is not str or not name or "." in name or hidden:
        raise Refusal(f"a child, parameter or buffer may not be named {name!r}.")
