"""Sizes and dtypes that are taken from a node while declaring. They remember where they came from, to follow edits."""

import operator
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from graphmod.graph.sites import is_called_by_torch, serials, user_frames
from graphmod.graph.usage import code_of
from graphmod.ir import formulas
from graphmod.ir.structure import Formula, Site
from graphmod.tables import Leaf

# For each place in a function where a dtype is used, the node that it was last taken from.
_dtypes: weakref.WeakKeyDictionary[CodeType, weakref.WeakValueDictionary[int, Any]] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Reading:
    """One number that the user's code was given. It has escaped if that code has uses for it which were not seen."""

    formula: Formula
    site: Site | None
    code: CodeType | None = None
    place: int = 0
    uses: list[int] = field(default_factory=list)
    seen: int = 0
    lost: bool = False  # It is known to have escaped.
    holder: Any = None  # The module or function that it has escaped into, if that is known.
    outdated: str = ""  # What an edit has made of it.
    order: int = field(default_factory=serials.__next__)

    def register(self) -> "Reading":
        next(term for term in formulas.terms(self.formula) if isinstance(term, Leaf))._readings.append(self)  # type: ignore[attr-defined]
        return self

    def has_escaped(self) -> bool:
        if self.lost or self.code is None:
            return self.lost
        running = [code_of(self.code).place(frame) for frame in user_frames() if frame.f_code is self.code]
        return self.seen < sum(not running or use <= running[0] for use in self.uses)


def _read(formula: Formula, entry: int = 0) -> Reading:
    if (frame := next(user_frames(), None)) is None:
        return Reading(formula, None)
    code = code_of(frame.f_code)
    place = code.place(frame)
    return Reading(
        formula, Site(frame.f_code.co_filename, frame.f_lineno), frame.f_code, place, code.uses(place, entry)
    )


def assume(formula: Formula, holder: Any = None) -> None:
    """The running line depends on this value in a way that no edit can follow."""
    reading = _read(formula)
    if holder is not None or (reading.code and not code_of(reading.code).is_asserted(reading.place)):
        reading.register().lost, reading.holder = True, holder


class Taken:
    """A number with its formula. Arithmetic gives another, and copies and pickles are plain."""

    reading: Reading

    def use(self) -> Formula:
        """Count one use as seen."""
        reading, frame = self.reading, next(user_frames(), None)
        if frame and frame.f_code is reading.code:
            place = (code := code_of(frame.f_code)).place(frame)
            if place == reading.place:  # It never reached the variable that this instruction assigns.
                reading.uses = []
            elif code.is_asserted(place):
                return reading.formula
        reading.seen += 1
        return reading.formula

    @property
    def plain(self) -> Any:
        return self.reading.formula.value

    def __reduce__(self) -> Any:
        return type(self.plain), (self.plain,)

    def __hash__(self) -> int:
        return hash(self.plain)

    def __repr__(self) -> str:
        return repr(self.use().value)

    def __format__(self, spec: str) -> str:
        return format(self.use().value, spec)

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        return int(self._lose())

    def __float__(self) -> float:
        return float(self._lose())

    def _lose(self) -> Any:
        if not is_called_by_torch(3):
            assume(self.use())
        return self.plain


class TakenInt(Taken, int):
    """What `node.shape[1]` is."""


class TakenFloat(Taken, float):
    """What `node.shape[1] ** 0.5` is."""


def take(formula: Formula, entry: int = 0, *, read: bool = True) -> Any:
    """The formula's value as a `Taken`. Unless it is `read`, the user's code has yet to ask for it."""
    number = (TakenInt if type(formula.value) is int else TakenFloat)(formula.value)
    number.reading = _read(formula, entry).register() if read else Reading(formula, None)
    return number


def _operation(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(number: Taken, *others: Any) -> Any:
        given = (*others, number) if reflected else (number, *others)
        plain = [each.plain if isinstance(each, Taken) else each for each in given]
        if len(given) > 2 or not all(type(each) in (int, float, bool) for each in plain):
            return getattr(type(number.plain), f"__{'r' if reflected else ''}{name}__")(number.plain, *others)
        value = getattr(operator, name)(*plain)
        if is_called_by_torch(2) or isinstance(value, complex):
            return value
        formula = Formula(name, tuple(each.use() if isinstance(each, Taken) else each for each in given), value)
        if not isinstance(value, bool):
            return take(formula)
        assume(formula)
        return value

    return method


for _name in formulas.BINARY + formulas.UNARY + formulas.COMPARISONS:
    setattr(Taken, f"__{_name}__", _operation(_name))
for _name in formulas.BINARY:
    setattr(Taken, f"__r{_name}__", _operation(_name, reflected=True))


def note_dtype(node: Any) -> None:
    """The running line takes this node's dtype."""
    for frame in user_frames():
        code, sources = code_of(frame.f_code), _dtypes.setdefault(frame.f_code, weakref.WeakValueDictionary())
        sources.update(dict.fromkeys(code.mentions(place := code.place(frame)), node))
        if code.instructions[place + 1].kind != "RETURN_VALUE":
            break


def traced_dtype(dtype: torch.dtype) -> Any:
    """A formula for an argument of the running call, if it was taken from a node. The last mention decides."""
    for frame in user_frames() if _dtypes else ():
        sources = _dtypes.get(frame.f_code, weakref.WeakValueDictionary())
        code = code_of(frame.f_code)
        for place in reversed(code.call(code.place(frame))[1]):
            if (node := sources.get(place)) is not None and node._known.dtype is dtype:
                return Formula("dtype", (node,), dtype)
            if (each := code.instructions[place]).kind == "LOAD_ATTR" and vars(torch).get(each.value) is dtype:
                return dtype
    return dtype
