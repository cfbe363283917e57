"""Letting a user's code change what its caller passed in, such as a cache, though it works on a copy elsewhere."""

import dataclasses
import operator
from typing import Any

import torch

from graphmod import internals
from graphmod.sharding.transfers import move
from graphmod.tables import children


def _contents(table: Any) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else children(table) or []


class Loan:
    """`copy` has the nesting of `original`, and may share parts with it. Make this before `copy` is used."""

    def __init__(self, original: Any, copy: Any) -> None:
        self._originals: dict[int, Any] = {}
        self._tables: list[tuple[Any, Any, list[Any]]] = []
        self._tensors: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        pending = [(original, copy)]
        while pending:
            theirs, ours = pending.pop()
            if theirs is ours:
                continue
            self._originals[id(ours)] = theirs
            if isinstance(theirs, torch.Tensor) and not theirs.requires_grad and not ours.is_inference():
                self._tensors.append((theirs, ours, internals.version(ours)))
            elif (items := children(theirs)) is not None:
                self._tables.append((theirs, ours, _contents(ours)))
                pending += zip(items, children(ours) or (), strict=True)

    def settle(self, *, tensors: bool) -> list[torch.Tensor]:
        """Give the original's tables the entries that the copy's now have, and its tensors what was written to theirs.

        Returns the tensors that changed.
        """
        for theirs, ours, before in self._tables:
            if len(now := _contents(ours)) == len(before) and all(map(operator.is_, now, before)):
                continue
            items = [self._originals.get(id(item), item) for item in children(ours) or ()]
            if isinstance(theirs, list):
                theirs[:] = items
            elif isinstance(theirs, dict):
                theirs.clear()
                theirs.update(zip(ours, items, strict=True))
            else:
                for field, item in zip(dataclasses.fields(theirs), items, strict=True):
                    object.__setattr__(theirs, field.name, item)
        changed = [pair for *pair, version in self._tensors if tensors and internals.version(pair[1]) != version]
        return [theirs.copy_(move(ours, theirs.device)) for theirs, ours in changed]
