"""Tensors that a `forward` gets from deep inside a sub-module, as Hugging Face's hooks collect a router's logits."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from graphmod import internals
from graphmod.importing.expressions import Inner, picks_of
from graphmod.tables import children


class Capture(NamedTuple):
    tensor: torch.Tensor
    version: int
    place: Inner


def _tensors(value: Any, picks: tuple[Any, ...] = ()) -> Iterator[tuple[torch.Tensor, tuple[Any, ...]]]:
    if isinstance(value, torch.Tensor):
        yield value, picks
    elif not isinstance(value, slice) and (items := children(value)) is not None:
        for item, pick in zip(items, picks_of(value), strict=True):
            yield from _tensors(item, (*picks, pick))


class Captures:
    """Notes what goes into and out of the modules with hooks, within the calls that one `forward` makes."""

    def __init__(self, known: Container[int]) -> None:
        self.found: dict[int, Capture] = {}  # By the tensor's id.
        self._known = known  # The ids of the model's modules.
        self._index = 0
        self._route: list[tuple[nn.Module, int]] = []
        self._counts: list[Counter[nn.Module]] = []

    def begin(self, index: int) -> None:
        self._index, self._route, self._counts = index, [], [Counter()]

    def call(self, module: nn.Module, plain: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if id(module) not in self._known or (self._route and self._route[-1][0] is module):
            return plain(module, *args, **kwargs)
        self._route.append((module, self._counts[-1][module]))
        self._counts[-1][module] += 1
        self._counts.append(Counter())
        try:
            result = plain(module, *args, **kwargs)
            for tensor, picks in _tensors((args, kwargs, result)) if any(internals.hooks_of(module)) else ():
                place = Inner(self._index, tuple(self._route[1:]), picks)
                if id(tensor) not in self.found or len(place.route) < len(self.found[id(tensor)].place.route):
                    self.found[id(tensor)] = Capture(tensor, internals.version(tensor), place)
            return result
        finally:
            self._route.pop()
            self._counts.pop()
