"""The limits of the file format, and the error for what breaks one of its rules. Saving and loading share both."""

import itertools
import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

MAX_HEADER_BYTES = 64 * 2**20
MAX_VALUES = 5_000_000  # In the JSON.
MAX_VALUE_DEPTH = 32
MAX_JSON_DEPTH = 3 * MAX_VALUE_DEPTH + 16  # A dict takes three levels, and the records around a value a few more.
MAX_MODULE_DEPTH = 50
MAX_EXPANDED = 2_000_000
MAX_INTEGER = 2**64

Kind = TypeVar("Kind")


class Refusal(Exception):
    """Why something cannot be in a file. Whoever catches it knows where that was, and raises a `GraphError`."""


def expect(value: Any, kind: type[Kind], what: str) -> Kind:
    """A value from a file, if it has exactly the type that belongs there."""
    if type(value) is not kind:
        raise Refusal(f"it is damaged: {what} should be of type {kind.__name__}, and is {reprlib.repr(value)}.")
    return value


def expect_index(value: Any, length: int, what: str) -> int:
    if not 0 <= expect(value, int, what) < length:
        raise Refusal(f"it is damaged: {what} is number {value}, and only {length} come before it.")
    return value


def check_values(number: int) -> None:
    if number > MAX_VALUES:
        raise Refusal(f"its structure is past the limit of {MAX_VALUES:,} values.")


def check_value_depth(depth: int) -> None:
    if depth > MAX_VALUE_DEPTH:
        raise Refusal(f"a value contains itself, or is nested past the limit of {MAX_VALUE_DEPTH} levels.")


def check_module_depth(depth: int) -> None:
    if depth > MAX_MODULE_DEPTH:
        raise Refusal(f"modules are nested past the limit of {MAX_MODULE_DEPTH} levels.")


def check_json(text: str) -> None:
    """Measure JSON without parsing it, since the parser recurses, and takes 30 times the text's size in memory."""
    plain = text.replace("\\\\", "").replace('\\"', "")
    check_values(plain.count('"') // 4)
    syntax = "".join(plain.split('"')[::2])
    check_values(sum(map(syntax.count, ",[{")))
    steps = (1 if bracket in "[{" else -1 for bracket in re.sub(r"[^][{}]+", "", syntax))
    if max(itertools.accumulate(steps), default=0) > MAX_JSON_DEPTH:
        raise Refusal(f"its structure is nested past the limit of {MAX_JSON_DEPTH} levels.")


class Extents:
    """How deep and how large each module is once what it shares is written out, as a call or `state_dict` does.

    Thirty graphs that each call the one before twice fit in a few kilobytes, and have a billion nodes.
    """

    def __init__(self) -> None:
        self._depths: list[int] = []
        self._sizes: list[int] = []
        self._loose: set[int] = set()  # Modules that nothing holds yet. They count too, as they may never be held.
        self._total = 0

    def add(self, own: int, held: Iterable[int], called: Iterable[int]) -> None:
        """Take the next module, which has `own` nodes and tensors, and holds and calls the modules of those numbers."""
        uses = Counter(held) | Counter(called)
        self._depths.append(1 + max((self._depths[index] for index in uses), default=0))
        self._sizes.append(1 + own + sum(self._sizes[index] * times for index, times in uses.items()))
        check_module_depth(self._depths[-1])
        self._total += self._sizes[-1] - sum(self._sizes[index] for index in uses if index in self._loose)
        self._loose.difference_update(uses)
        self._loose.add(len(self._sizes) - 1)
        if self._total > MAX_EXPANDED:
            raise Refusal(
                f"it is past the limit of {MAX_EXPANDED:,} nodes, modules and tensors, counting each as often as it"
                " is used."
            )
