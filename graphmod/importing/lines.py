"""What each line of a function reads, going by its bytecode."""

import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_FILLERS = ("EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "NOT_TAKEN")
_TELLING = re.compile("print|warn(ing)?(_once)?|info|debug|_check.*|_assert|torch_compilable_check")
_ADDING = ("append", "appendleft", "add", "extend")


class Variable(NamedTuple):
    """A local variable, as the key in `table[key]`."""

    name: str


class Chain(NamedTuple):
    """A variable and what is taken from it at once, such as `self.config.sizes["low"]`."""

    name: str
    is_global: bool
    steps: tuple[tuple[str, Any], ...]  # "attribute" or "item", and the key.
    leaves: bool  # The value goes where no other chain will show what becomes of it.


@dataclass
class Line:
    chains: list[Chain] = field(default_factory=list)
    tests_identity: bool = False  # Other than with None.
    is_message: bool = False  # It is part of a call that prints, logs or checks.


class _Instruction(NamedTuple):
    kind: str
    value: Any
    place: Any


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """In terms that are the same in every release of Python."""
    for each in dis.get_instructions(code):
        name, value, place = each.opname, each.argval, each.positions
        if name in _FILLERS or place is None or place.lineno is None:
            continue
        if name.count("_FAST") == 2:
            yield _Instruction("local" if name.startswith("LOAD") else "store", value[0], place)
            yield _Instruction("store" if name.endswith("STORE_FAST") else "local", value[1], place)
        elif name.startswith("LOAD_FAST") or name == "LOAD_DEREF":
            yield _Instruction("local", value, place)
        elif name in ("STORE_FAST", "STORE_DEREF"):
            yield _Instruction("store", value, place)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            yield _Instruction("constant", value, place)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            yield _Instruction("attribute", value, place)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and each.argrepr == "[]"):
            yield _Instruction("item", None, place)
        else:
            yield _Instruction(name, value, place)


def _key(instruction: _Instruction) -> Any:
    return Variable(instruction.value) if instruction.kind == "local" else instruction.value


def _is_simple(instruction: _Instruction) -> bool:
    return instruction.kind in ("constant", "local")


def _ends_argument(instruction: _Instruction, following: _Instruction) -> bool:
    """Whether a call ends here, or after one more argument that is a plain default."""
    return instruction.kind == "CALL" or (_is_simple(instruction) and following.kind == "CALL")


def _chain(code: list[_Instruction], start: int, written: set[tuple[int, int]]) -> Chain:
    root, before, at = code[start], code[start - 1], start + 1
    steps: list[tuple[str, Any]] = []
    while True:
        first, second, third, fourth = code[at : at + 4]
        if first[:2] == ("attribute", "get") and _is_simple(second) and _ends_argument(third, fourth):
            return Chain(root.value, root.kind != "local", (*steps, ("get", _key(second))), True)
        if first.kind == "attribute":
            steps.append(("attribute", first.value))
            at += 1
        elif _is_simple(first) and second.kind == "item":
            steps.append(("item", _key(first)))
            at += 2
        else:
            break
    tested = first.kind.endswith("_NONE") or (first[:2] == ("constant", None) and second.kind == "IS_OP")
    assigned = first.kind == "STORE_ATTR" or (root.place.lineno, root.place.col_offset) in written
    leaves = True
    if before.value in ("getattr", "hasattr") and _is_simple(first) and _ends_argument(second, third):
        steps.append(("attribute", _key(first)))
    elif first.kind == "CONTAINS_OP" and _is_simple(before):
        steps.append(("get", _key(before)))
        leaves = False
    elif first.kind == "store":
        same_line = [each for each in code[at:] if each.place.lineno == first.place.lineno]
        leaves = ("local", first.value) in [each[:2] for each in same_line]
    elif tested or assigned:
        leaves = False
    elif steps and steps[-1] in [("attribute", name) for name in _ADDING]:
        steps[-1] = ("add", steps[-1][1])
    return Chain(root.value, root.kind != "local", tuple(steps), leaves)


@functools.lru_cache(maxsize=4096)
def lines_of(function: CodeType) -> dict[int, Line]:
    code = list(_instructions(function))
    code += [_Instruction("end", None, dis.Positions())] * 4
    written = {(each.place.lineno, each.place.col_offset) for each in code if each.kind == "STORE_SUBSCR"}
    written = {place for place in written if None not in place}
    calls = {(each.place.lineno, each.place.col_offset): each.place for each in code if each.kind.startswith("CALL")}
    lines: dict[int, Line] = {}
    for at, each in enumerate(code):
        if each.kind in ("local", "LOAD_GLOBAL"):
            lines.setdefault(each.place.lineno, Line()).chains.append(chain := _chain(code, at, written))
            call = calls.get((each.place.lineno, each.place.col_offset))
            if call and _TELLING.fullmatch(str(chain.steps[-1][1]) if chain.steps else chain.name):
                for number in range(call.lineno, call.end_lineno + 1):
                    lines.setdefault(number, Line()).is_message = True
        if (each.kind == "IS_OP" and code[at - 1][:2] != ("constant", None)) or each.value in ("is_", "is_not"):
            for number in range(each.place.lineno, (each.place.end_lineno or each.place.lineno) + 1):
                lines.setdefault(number, Line()).tests_identity = True
    return lines
