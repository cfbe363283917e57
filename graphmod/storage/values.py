"""Arguments and attributes as JSON.

None, booleans, integers, finite floats, strings and lists are themselves. Anything else is an object with one key,
which says what it is. A dict is one of those too, so nothing that a user writes can be taken for a tag.
"""

import dataclasses
import enum
import functools
import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from graphmod.graph.taken import Taken
from graphmod.storage import catalogue, limits, rules
from graphmod.storage.limits import Refusal, expect
from graphmod.storage.names import Finder, Namer
from graphmod.tracing.declarations import call_labelled, dimensions, rowwise

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "size": torch.Size, "set": set, "frozenset": frozenset}
_PARTS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "slice": (slice, ("start", "stop", "step")),
    "range": (range, ("start", "stop", "step")),
    "complex": (complex, ("real", "imag")),
}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | catalogue.MAPPINGS).items()}
_TAGS |= {kind: tag for tag, (kind, _) in _PARTS.items()}
_NUMPY_NAMES = {kind: name for name, kind in catalogue.NUMPY_SCALARS.items()}

# What only some places may hold: tensors, modules, a module's class, or references within a graph.
Writers = Mapping[type, Callable[[Any], Any]]
Readers = Mapping[str, Callable[[Any], Any]]


def _fields(kind: Any) -> list[str] | None:
    """The fields of a named tuple or of a plain dataclass."""
    if not isinstance(kind, type) or issubclass(kind, nn.Module | dict | list | torch.Tensor):
        return None
    if issubclass(kind, tuple):
        return list(kind._fields) if hasattr(kind, "_fields") else None
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None


def _checked_integer(value: int) -> int:
    if abs(value) > limits.MAX_INTEGER:
        raise Refusal("an integer is past the limit of 64 bits.")
    return value


class Shared:
    """As a key of `Writers`, it says that a table which occurs twice is to be one again when it is loaded."""


class Encoder:
    """`repeated` collects the ids of such tables. Those that are known to be `shared` get a number."""

    def __init__(self, namer: Namer, shared: Collection[int] = ()) -> None:
        self.namer, self.shared = namer, {key: number for number, key in enumerate(shared)}
        self.repeated: dict[int, None] = {}
        self._tables: dict[int, Any] = {}
        self._count = 0

    def encode(self, value: Any, special: Writers, depth: int = 0) -> Any:
        data = self._encode(value, special, depth)
        mutable = isinstance(value, list | dict | set) or (_fields(type(value)) and not isinstance(value, tuple))
        if not mutable or Shared not in special:
            return data
        if id(value) in self._tables:
            self.repeated[id(value)] = None
        self._tables[id(value)] = value
        return {"shared": [self.shared[id(value)], data]} if id(value) in self.shared else data

    def _encode(self, value: Any, special: Writers, depth: int) -> Any:
        self._count += 1
        limits.check_values(self._count)
        limits.check_value_depth(depth)
        value = value.plain if isinstance(value, Taken) else value
        kind = type(value)
        if value is None or kind is bool or kind is str:
            return value
        if kind is int:
            return _checked_integer(value)
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        for wanted, write in special.items():
            if isinstance(value, wanted) and (wanted is not type or rules.is_module_class(value)):
                return write(value)
        inner = functools.partial(self.encode, special=special, depth=depth + 1)
        if kind is list:
            return list(map(inner, value))
        if (tag := _TAGS.get(kind)) is None:
            return self._other(value, inner)
        if tag in _PARTS:
            return {tag: [inner(getattr(value, part)) for part in _PARTS[tag][1]]}
        if tag in catalogue.MAPPINGS:
            return {tag: [[inner(key), inner(item)] for key, item in value.items()]}
        if isinstance(value, set | frozenset):  # Their order varies between processes.
            return {tag: sorted([self.encode(item, {}, depth + 1) for item in value], key=json.dumps)}
        return {tag: list(map(inner, value))}

    def _other(self, value: Any, inner: Callable[[Any], Any]) -> Any:
        kind = type(value)
        if value is ...:
            return {"ellipsis": None}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind is torch.device:
            return {"device": str(value)}
        if kind in _NUMPY_NAMES:
            return {"numpy": [_NUMPY_NAMES[kind], inner(value.item())]}
        if name := catalogue.constants().name_of(value):
            return {"constant": name}
        if isinstance(value, torch.Tensor | nn.Module) or rules.is_module_class(value):
            raise Refusal(f"a file cannot hold a tensor, a module or a module's class there ({kind.__name__}).")
        if (function := rules.rowwise_function(value)) is not None:
            return {"rowwise": {"object": self.namer.name(value)} if self.namer.was_given(value) else inner(function)}
        if not self.namer.was_given(value):
            if kind is functools.partial and value.func is call_labelled:
                return {"dimensions": [value.args[0], inner(value.args[1])]}
            if kind is functools.partial:
                return {"partial": [inner(value.func), inner(list(value.args)), inner(value.keywords)]}
            if isinstance(value, enum.Enum) and value.name in kind.__members__:
                return {"enum": [self.namer.name(kind, catalogue.classes()), value.name]}
            if (fields := _fields(kind)) is not None and self._has_only(value, fields):
                items = {field: inner(getattr(value, field)) for field in fields}
                return {"record": [self.namer.name(kind, catalogue.classes()), items]}
            if not callable(value):
                raise Refusal(
                    f"a file cannot hold a value of type {kind.__qualname__}.\n  Make it plain data or a tensor, or"
                    " name the object, and pass the same to load: save(graph, path, custom={'name': value})."
                )
        return {"object": self.namer.name(value, catalogue.functions())}

    @staticmethod
    def _has_only(record: Any, fields: list[str]) -> bool:
        return set(getattr(record, "__dict__", ())) <= set(fields) and all(hasattr(record, each) for each in fields)


class Decoder:
    def __init__(self, finder: Finder, device: Callable[[str], torch.device]) -> None:
        self.finder, self._device = finder, device

    def decode(self, data: Any, special: Readers, depth: int = 0) -> Any:
        limits.check_value_depth(depth)
        kind = type(data)
        if kind is not list and kind is not dict:
            return _checked_integer(data) if kind is int else data
        inner = functools.partial(self.decode, special=special, depth=depth + 1)
        if kind is list:
            return list(map(inner, data))
        if len(data) != 1:
            raise Refusal(f"it is damaged: a value has {len(data)} tags.")
        [(tag, content)] = data.items()
        if tag in special:
            return special[tag](content)
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](list(map(inner, expect(content, list, tag))))
        if tag in _PARTS:
            return _PARTS[tag][0](*map(inner, expect(content, list, tag)))
        if tag in catalogue.MAPPINGS:
            return catalogue.MAPPINGS[tag]((inner(key), inner(item)) for key, item in expect(content, list, tag))
        return self._other(tag, content, inner)

    def _other(self, tag: str, content: Any, inner: Callable[[Any], Any]) -> Any:
        match tag, content:
            case "float", "nan" | "inf" | "-inf":
                return float(content)
            case "ellipsis", None:
                return ...
            case "bytes", str():
                return bytes.fromhex(content)
            case "device", str():
                return self._device(content)
            case "numpy", [str(name), number] if type(number := inner(number)) in (bool, int, float):
                return catalogue.NUMPY_SCALARS[name](number)
            case "constant", str():
                return self.finder.find(content, catalogue.constants())
            case "object", _ if not rules.is_module_class(found := self.finder.find(content, catalogue.functions())):
                return found
            case "rowwise", dict():
                function = inner(content)
                return function if rules.rowwise_function(function) is not None else rowwise(function)
            case "dimensions", [str(labels), dict(function)]:
                return rules.rowwise_function(dimensions(inner(function), labels))
            case "partial", [dict(function), list(args), {"dict": _} as keywords]:
                return functools.partial(inner(function), *inner(args), **inner(keywords))
            case "enum", [name, str(member)]:
                kind = self.finder.find(name, catalogue.classes())
                if isinstance(kind, enum.EnumMeta) and member in kind.__members__:
                    return kind[member]
                raise Refusal(f"it needs {name} to be an enum with a member {member!r}.")
            case "record", [name, dict(items)]:
                return self._record(name, {field: inner(item) for field, item in items.items()})
        raise Refusal(f"it is damaged: a value tagged {tag[:100]!r} is not valid there.")

    def _record(self, name: Any, items: dict[str, Any]) -> Any:
        """Made without its constructor, which has had its say before the value was saved."""
        kind = self.finder.find(name, catalogue.classes())
        if (fields := _fields(kind)) is None or set(fields) != set(items):
            raise Refusal(f"it needs {name} to be a named tuple or dataclass with the fields {list(items)}.")
        if issubclass(kind, tuple):
            return tuple.__new__(kind, [items[field] for field in fields])
        record = object.__new__(kind)
        for field, item in items.items():
            object.__setattr__(record, field, item)
        return record
