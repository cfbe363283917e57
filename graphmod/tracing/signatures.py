"""A user's line of dimension labels, such as `... k+, weight: n k+ -> ... n`."""

import functools
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from graphmod.errors import GraphError
from graphmod.tables import Leaf

_LABEL = re.compile(r"([^\W\d]\w*)([+^]?)")
_ANY = "..."
Term = tuple[str, ...]


@dataclass(frozen=True)
class Signature(Leaf):
    """The labels of a call's tensors. One that is not `whole` may be split, and one that is `summed` then adds up."""

    operands: tuple[Term, ...]
    weights: tuple[tuple[str, Term], ...]
    results: tuple[Term, ...]
    summed: frozenset[str]
    whole: frozenset[str]

    def spell(self, terms: Sequence[Term], shapes: Sequence[Sequence[int]]) -> list[list[Hashable]]:
        """For each dimension of each tensor its label, or None if it stays whole. `...` counts from its end.

        Raises `ValueError` if the terms do not fit the shapes.
        """
        if len(terms) != len(shapes):
            raise ValueError(f"they are for {len(terms)} tensors where there are {len(shapes)}")
        spelled = []
        for term, shape in zip(terms, shapes, strict=True):
            more = len(shape) - len(term) + (_ANY in term)
            if more < 0 or (more and _ANY not in term):
                raise ValueError(f"{' '.join(term)!r} stands for a tensor of shape {list(shape)}")
            labels: list[Hashable] = []
            for label in term:
                labels += range(-more, 0) if label == _ANY else [None if label in self.whole else label]
            spelled.append(labels)
        return spelled


def _term(text: str, line: str, marks: dict[str, set[str]]) -> Term:
    labels = []
    for word in text.split():
        if word == _ANY:
            labels.append(word)
        elif found := _LABEL.fullmatch(word):
            labels.append(found[1])
            marks[found[2]].add(found[1])
        else:
            raise GraphError(f"{word!r} in {line!r} is no label. Write a name, with + or ^ after it if need be, or ...")
    if len(set(labels)) < len(labels):
        raise GraphError(f"{text.strip()!r} in {line!r} has a label twice.")
    return tuple(labels)


@functools.cache
def parse(line: str) -> Signature:
    if line.count("->") != 1:
        raise GraphError(f"dimension labels have one '->', as in 'm k+, n k+ -> m n', and {line!r} has not.")
    (left, right), marks = line.split("->"), {mark: set[str]() for mark in ("", "+", "^")}
    named = [(name.strip(), _term(rest, line, marks)) for name, _, rest in (x.rpartition(":") for x in left.split(","))]
    results = tuple(_term(text, line, marks) for text in right.split(","))
    given, made = {label for _, term in named for label in term}, {label for term in results for label in term}
    if kept := sorted(marks["+"] & (made | marks["^"])):
        raise GraphError(f"{kept[0]!r} in {line!r} is summed, so it can neither be in a result nor have a ^.")
    everywhere = {label for label in given if all(label in term for term in results)}
    return Signature(
        tuple(term for name, term in named if not name),
        tuple((name, term) for name, term in named if name),
        results,
        frozenset(marks["+"]),
        frozenset((given | made) - everywhere - marks["+"] | marks["^"]),
    )
