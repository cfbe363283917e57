"""The names of code in a file: a string for what is standard, and `{"custom": name}` for what the user passes in."""

import reprlib
import types
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from graphmod.errors import GraphError
from graphmod.storage.catalogue import Index
from graphmod.storage.limits import Refusal, expect

Custom = Iterable[Any] | Mapping[str, Any]


def _identity(value: Any) -> Hashable:
    """A bound method is a new object each time that it is looked up."""
    bound = isinstance(value, types.MethodType) or _is_apply(value)
    return (id(value.__self__), value.__name__) if bound else id(value)


def _is_apply(value: Any) -> bool:
    owner = value.__self__ if isinstance(value, types.MethodType | types.BuiltinMethodType) else None
    return isinstance(owner, type) and issubclass(owner, torch.autograd.Function) and value.__name__ == "apply"


def own_name(value: Any) -> str | None:
    """`Block` or `Block.encode`. The Python module is left out, so that code can move."""
    if _is_apply(value):
        return f"{own_name(value.__self__)}.apply"
    if isinstance(value, types.MethodType) and not isinstance(value.__self__, type):
        return None
    if isinstance(value, types.BuiltinFunctionType):  # An extension's qualified names depend on how it was built.
        return value.__name__
    name = getattr(value, "__qualname__", None) if callable(value) else None
    name = name.rpartition("<locals>.")[2] if isinstance(name, str) else None
    return name if name and "<lambda>" not in name else None


def _given(custom: Custom) -> dict[str, Any]:
    if isinstance(custom, str | nn.Module) or not isinstance(custom, Iterable):
        raise GraphError(f"custom is a list of classes and functions, or a dict of them by name, not {custom!r}.")
    pairs = list(custom.items()) if isinstance(custom, Mapping) else [(own_name(each), each) for each in custom]
    given: dict[str, Any] = {}
    for name, value in pairs:
        if isinstance(value, nn.Module):
            raise GraphError(f"custom takes a module's class, not the module: pass {type(value).__name__}.")
        if not isinstance(name, str):
            raise GraphError(f"{reprlib.repr(value)} in custom has no name. Give it one: custom={{'name': ...}}.")
        if _identity(given.setdefault(name, value)) != _identity(value):
            raise GraphError(f"two entries of custom are named {name!r}. Pass a dict with a name for each.")
    for name, value in list(given.items()):
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):
            given.setdefault(f"{name}.apply", value.apply)
    return given


class Namer:
    """Names code while saving. `used` is what `load` will have to be given."""

    def __init__(self, custom: Custom) -> None:
        self._objects = _given(custom)
        self._names = {_identity(value): name for name, value in self._objects.items()}
        self.used: set[str] = set()

    def was_given(self, value: Any) -> bool:
        return _identity(value) in self._names

    def name(self, value: Any, standard: Index | None = None) -> Any:
        if standard and (known := standard.name_of(value)):
            return known
        if (name := self._names.get(_identity(value))) is None:
            if (name := own_name(value)) is None:
                raise Refusal(
                    f"{reprlib.repr(value)} has no name to be stored under.\n"
                    "  Give it one, and pass the same to load: save(graph, path, custom={'name': function})."
                )
            if _identity(self._objects.setdefault(name, value)) != _identity(value):
                raise Refusal(
                    f"two different classes or functions are named {name!r}.\n"
                    "  Name each, and pass the same to load: save(graph, path, custom={'one': ..., 'other': ...})."
                )
        self.used.add(name)
        return {"custom": name}


class Finder:
    """Finds code while loading."""

    def __init__(self, custom: Custom) -> None:
        self._objects = _given(custom)
        self._methods = {getattr(each, "__name__", None) for each in self._objects.values() if callable(each)}

    def require(self, names: Iterable[Any]) -> None:
        if missing := [name for name in names if expect(name, str, "a custom name") not in self._objects]:
            shown = [name[:100] for name in missing[:20]]
            plain = all(part.isidentifier() for name in shown for part in name.split("."))
            example = f"[{', '.join(shown)}]" if plain else "{" + ", ".join(f"{name!r}: ..." for name in shown) + "}"
            raise Refusal(
                f"it needs {', '.join(map(repr, shown))}{' and more' * (len(missing) > 20)}, and load imports nothing."
                f"\n  Pass in your own classes and functions: load(path, custom={example}), or a dict of them by name."
            )

    def require_method(self, name: str) -> None:
        """For a method of a value whose class only a run will show."""
        if name not in self._methods:
            raise Refusal(
                f"it calls a method {name!r}, which tensors do not have.\n"
                f"  Allow it by passing it in: load(path, custom=[TheClass.{name}])."
            )

    def find(self, name: Any, standard: Index | None = None) -> Any:
        if type(name) is dict:
            self.require([name["custom"]])
            return self._objects[name["custom"]]
        if standard is None or expect(name, str, "a name") not in standard.objects:
            raise Refusal(
                f"it names {name[:100]!r}, which a file may not use or PyTorch {torch.__version__} does not have."
            )
        return standard.objects[name]
