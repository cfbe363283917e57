"""What a function's code refers to, and what it only writes."""

import dis
import functools
import types
from collections.abc import Iterator

from graphmod.tables import leaves

_ADDING = ("append", "add", "extend")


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


@functools.lru_cache(maxsize=4096)
def names_read(code: types.CodeType) -> frozenset[str]:
    """The variables and attributes that it loads, other than as the root of `log[key].append(x)` or `log[key] = x`."""
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    loads = [step for step in steps if step.opname.startswith("LOAD_") and step.opname != "LOAD_CLOSURE"]
    writes = [step for step in steps if step.opname == "STORE_SUBSCR"]
    writes += [step for step in loads if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _ADDING]
    roots = {start for start in map(_start, writes) if None not in start}
    return frozenset(name for step in loads if _start(step) not in roots for name in leaves(step.argval, str))
