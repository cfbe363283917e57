"""What a function's code refers to, and what it only writes."""

import dis
import functools
import types
from collections.abc import Iterator

from graphmod.tables import leaves

_ADDING = ("append", "add", "extend")
_CHANGING = (*_ADDING, "appendleft", "clear", "discard", "insert", "pop", "popleft", "remove", "setdefault", "update")
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR")


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def names_in(code: types.CodeType) -> list[str]:
    """Its globals and attributes."""
    return list(dict.fromkeys(name for each in _nested(code) for name in each.co_names))


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for each in _nested(code) for step in dis.get_instructions(each)]


def _loads(code: types.CodeType, methods: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """Each name that it loads, and whether that is the root of `log[key] = x` or of a call of one of `methods`."""
    steps = _instructions(code)
    loads = [step for step in steps if step.opname.startswith("LOAD_") and step.opname != "LOAD_CLOSURE"]
    writes = [step for step in steps if step.opname == "STORE_SUBSCR"]
    writes += [step for step in loads if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in methods]
    roots = {start for start in map(_start, writes) if None not in start}
    return ((name, _start(step) in roots) for step in loads for name in leaves(step.argval, str))


@functools.lru_cache(maxsize=4096)
def names_read(code: types.CodeType) -> frozenset[str]:
    """The variables and attributes that it loads, other than as the root of `log[key].append(x)` or `log[key] = x`."""
    return frozenset(name for name, root in _loads(code, _ADDING) if not root)


@functools.lru_cache(maxsize=4096)
def names_written(code: types.CodeType) -> frozenset[str]:
    """The attributes and outer variables that it assigns, and the containers that it changes."""
    assigned = {step.argval for step in _instructions(code) if step.opname in _STORES}
    return frozenset(assigned | {name for name, root in _loads(code, _CHANGING) if root})
