"""What the user's code does with a value, read from its bytecode.

A dtype or a `True` cannot carry where it came from, and C code such as `range` takes an `int` without a sign.
"""

import bisect
import dis
import functools
import inspect
import itertools
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from graphmod.tables import leaves

_VARIABLES = ("FAST", "NAME", "GLOBAL", "DEREF", "CLOSURE")
_STORES = {"store": "load", "STORE_ATTR": "LOAD_ATTR"}
_GATHERING = ("BUILD_", "LOAD_CONST", "SWAP", "UNPACK_", "JUMP")


@dataclass(frozen=True)
class Instruction:
    """`kind` is "load" or "store" for a variable, and otherwise Python's name for the operation."""

    kind: str
    value: Any
    count: int
    offset: int
    start: tuple[int, int]  # Line and column.
    end: tuple[int, int]

    def covers(self, other: "Instruction") -> bool:
        return self.start <= other.start and other.end <= self.end


class Code:
    """A function's instructions, in a form that is the same for every release of Python."""

    def __init__(self, code: CodeType) -> None:
        self.instructions: list[Instruction] = []
        self._asserted: set[int] = set()
        for each in dis.get_instructions(code):
            at = each.positions or dis.Positions()
            start, end = (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)
            words = each.opname.split("_")
            if each.opname == "LOAD_ASSERTION_ERROR" or "AssertionError" in each.argrepr:
                self._asserted.update(range(start[0], end[0] + 1))
            if words[0] in ("LOAD", "STORE") and words[1] in _VARIABLES:  # One may stand for two.
                kinds = [word.lower() for word in words if word in ("LOAD", "STORE")]
                parts = list(zip(kinds, leaves(each.argval), strict=False))
            elif each.opname == "KW_NAMES":
                parts = [("LOAD_CONST", code.co_consts[each.arg or 0])]
            else:
                parts = [] if each.opname in ("EXTENDED_ARG", "PRECALL") else [(each.opname, each.argval)]
            self.instructions += [Instruction(*part, each.arg or 0, each.offset, start, end) for part in parts]
        self._offsets = [each.offset for each in self.instructions]
        self._precalls = {each.offset for each in dis.get_instructions(code) if each.opname == "PRECALL"}

    def place(self, frame: FrameType) -> int:
        """The index of the instruction that is running."""
        return bisect.bisect_right(self._offsets, frame.f_lasti) - (frame.f_lasti not in self._precalls)

    def is_asserted(self, place: int) -> bool:
        return self.instructions[place].start[0] in self._asserted

    def uses(self, place: int, entry: int = 0) -> list[int]:
        """Where the result of an instruction is used: there, or if it is assigned, wherever that variable is read.

        If the instruction unpacks, this is for that `entry`. Assertions do not count.
        """
        following = place + 1 + (entry if self.instructions[place].kind == "UNPACK_SEQUENCE" else 0)
        assigned = following < len(self.instructions) and self.instructions[following].kind == "store"
        return [each for each in (self._loads(following) if assigned else [place]) if not self.is_asserted(each)]

    def mentions(self, place: int) -> list[int]:
        """As `uses`, but also through an attribute, a table or another variable that the result is put in."""
        found, result = [place], self.instructions[place]
        for later, each in enumerate(self.instructions[place + 1 :], place + 1):
            if each.kind in _STORES:
                stores = itertools.takewhile(self._is_store, range(later, len(self.instructions)))
                return found + [use for store in stores for load in self._loads(store) for use in self.mentions(load)]
            consumed = each.covers(result) and not each.kind.startswith(_GATHERING)
            if consumed and [self.instructions[at].value for at in self.call(later)[0]][-1:] != ["dict"]:
                break
        return found

    def call(self, place: int) -> tuple[range, range]:
        """The instructions that make the function of the call at `place`, and those that make its arguments."""
        call, first = self.instructions[place], place
        while first and call.covers(self.instructions[first - 1]):
            first -= 1
        heads = [at for at in range(first, place) if self.instructions[at].start == call.start]
        heads = [at for at in heads if self.instructions[at].kind != "LOAD_CONST"]  # The keywords' names.
        middle = max((at + 1 for at in heads if self.instructions[at].end != call.end), default=first)
        return range(first, middle), range(middle, place)

    def values(self, frame: FrameType, places: range) -> list[Any]:
        """The constants, variables and attributes of variables that these instructions load."""
        variables, found = {**frame.f_globals, **frame.f_locals}, list[Any]()
        for each in map(self.instructions.__getitem__, places):
            if each.kind in ("load", "LOAD_CONST"):
                found.append(variables.get(each.value) if each.kind == "load" else each.value)
            elif each.kind in ("LOAD_ATTR", "LOAD_METHOD") and found:
                found[-1] = inspect.getattr_static(found[-1], each.value, None)
        return found

    def _is_store(self, place: int) -> bool:
        return self.instructions[place].kind in _STORES

    def _loads(self, place: int) -> list[int]:
        """Where what is stored at `place` is read, until it is stored again."""
        store, found = self.instructions[place], []
        for later, each in enumerate(self.instructions[place + 1 :], place + 1):
            if each.kind == store.kind and each.value == store.value:
                break
            if each.kind == _STORES[store.kind] and each.value == store.value:
                found.append(later)
        return found


code_of = functools.lru_cache(maxsize=256)(Code)


def was_passed(frame: FrameType, name: str, position: int) -> bool:
    """Whether the call that `frame` is making gives this flag, and does not leave it to its default."""
    code = code_of(frame.f_code)
    place = code.place(frame)
    call, last = code.instructions[place], code.instructions[place - 1]
    function, arguments = (code.values(frame, places) for places in code.call(place))
    if any(_names(each, name) for each in function):
        return True
    if call.kind == "CALL_FUNCTION_EX":
        return any(_names(each, name) or (type(each) in (list, tuple) and leaves(each, bool)) for each in arguments)
    keywords = last.value if last.kind == "LOAD_CONST" and type(last.value) is tuple else ()
    return name in keywords or call.count - len(keywords) > position


def _names(value: Any, name: str) -> bool:
    keys = value.keywords if isinstance(value, functools.partial) else value
    return name in leaves(list(keys) if isinstance(keys, dict) else keys, str)
