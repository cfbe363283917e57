"""Plans as versioned JSON. The dataclasses' annotations are the schema, and nothing in a file is ever executed."""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from graphmod.errors import PlanError

FORMAT, VERSION = "graphmod plan", 2
# What version 2 has added, with the values that mean what version 1 meant.
_NEW_IN_PLAN = {"schedule": "1f1b", "degree": 1, "parallelism": None, "slices": [], "shares": []}
_NEW_IN_NODE = {"shards": None, "layout": None}
Record = TypeVar("Record")
Reader = Callable[[Any], Any]
_NOUNS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "a record",
}


class _Damage(Exception):
    """Its path grows on the way out, so that reading a sound file builds none."""

    def __init__(self, problem: str) -> None:
        self.problem, self.path = problem, ""


def _stored_fields(kind: Any) -> list[str]:
    return [each.name for each in dataclasses.fields(kind) if each.compare]


def write(plan: Any) -> str:
    """With one record on each line, so that a plan can be read, compared and edited."""

    def text(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=vars)

    def entry(name: str, value: Any) -> str:
        if isinstance(value, tuple) and value and not isinstance(value[0], str):
            return f" {text(name)}: [\n" + ",\n".join(f"  {text(item)}" for item in value) + "\n ]"
        return f" {text(name)}: {text(value)}"

    fields = {"format": FORMAT, "version": VERSION} | {name: getattr(plan, name) for name in _stored_fields(plan)}
    return "{\n" + ",\n".join(entry(*pair) for pair in fields.items()) + "\n}"


def read(text: str | bytes, kind: type[Record]) -> Record:
    if not isinstance(text, str | bytes | bytearray):
        raise PlanError(f"from_json takes a plan's text, not {type(text).__name__}. Read the file first.")
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
    except (ValueError, RecursionError) as error:
        raise PlanError(f"this plan is not valid JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise PlanError("this is not a graphmod plan.")
    if data.get("version") == 1:
        data = _from_version_1(data)
    elif data.get("version") != VERSION:
        raise PlanError(
            f"this plan has format version {data.get('version')!r}, and this graphmod reads up to {VERSION}."
        )
    try:
        return _reader(kind)(data)  # type: ignore[arg-type]
    except _Damage as damage:
        raise PlanError(f"this plan is damaged: {damage.path.lstrip('.') or 'it'} {damage.problem}.") from None


def _from_version_1(data: dict[str, Any]) -> dict[str, Any]:
    for name, new in (("nodes", _NEW_IN_NODE), ("timeline", {"chunk": 0})):
        if isinstance(records := data.get(name), list):
            data = data | {name: [new | each if isinstance(each, dict) else each for each in records]}
    if isinstance(records := data.get("transfers"), list):
        for each in (each for each in records if isinstance(each, dict)):
            each.setdefault("backward", each.get("bytes") if each.get("kind") == "reduce" else 0)
    return _NEW_IN_PLAN | data


def _expect(kind: type, value: Any) -> Any:
    if kind is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise _Damage(f"is {repr(value)[:60]}, and should be {_NOUNS[kind]}")
    return value


def _within(place: str | int, reader: Reader, value: Any) -> Any:
    try:
        return reader(value)
    except _Damage as damage:
        damage.path = (f".{place}" if isinstance(place, str) else f"[{place}]") + damage.path
        raise


def _read_record(kind: Any, readers: dict[str, Reader], value: Any) -> Any:
    if missing := [name for name in readers if name not in _expect(dict, value)]:
        raise _Damage(f"lacks {missing[0]!r}")
    return kind(**{name: _within(name, reader, value[name]) for name, reader in readers.items()})


def _read_tuple(kinds: tuple[Any, ...], value: Any) -> tuple[Any, ...]:
    items = _expect(list, value)
    readers = [_reader(kinds[0])] * len(items) if kinds[-1] is ... else list(map(_reader, kinds))
    if len(items) != len(readers):
        raise _Damage(f"has {len(items)} entries, and should have {len(readers)}")
    return tuple(map(_within, range(len(items)), readers, items))


@functools.cache
def _reader(kind: Any) -> Reader:
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return functools.partial(_read_record, kind, {name: _reader(hints[name]) for name in _stored_fields(kind)})
    if isinstance(kind, types.UnionType):
        present = _reader(typing.get_args(kind)[0])
        return lambda value: None if value is None else present(value)
    if typing.get_origin(kind) is tuple:
        return functools.partial(_read_tuple, typing.get_args(kind))
    return functools.partial(_expect, kind)
