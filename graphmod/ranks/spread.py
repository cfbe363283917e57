"""Bringing a value that other ranks hold, whole or in shards, to a rank that needs all of it."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphmod.analysis.forms import Count, Form
from graphmod.runtime.flows.post import Port
from graphmod.runtime.flows.routes import ANYWHERE, zeros_of
from graphmod.runtime.shards import Shards
from graphmod.tables import Leaf, leaves, map_type, refill


@dataclass
class Remote(Leaf):
    """A whole value that another rank has made."""

    forms: Any


def made_up(forms: Any, device: torch.device) -> Any:
    return map_type(Form, lambda form: zeros_of(form, 0, device), forms)


class Gathering:
    """All ranks call `send`, and then the `readers` call `receive`."""

    def __init__(self, key: Hashable, value: Any, home: int, readers: Sequence[int], rank: int) -> None:
        self._key, self._value, self._home, self._readers, self._rank = key, value, home, readers, rank

    def send(self, port: Port) -> None:
        others = [reader for reader in self._readers if reader != self._rank]
        for reader in others if self._home == self._rank else ():
            port.put(self._key, reader, self._value)
        for place, shards in enumerate(leaves(self._value, Shards)):
            for reader in others:
                for index in self._sources(shards, reader):
                    if shards.pieces[index] is not None:
                        port.put((self._key, place, index), reader, shards.pieces[index])

    def receive(self, port: Port, device: torch.device) -> Any:
        if self._home not in (ANYWHERE, self._rank):
            return port.take(self._key, self._home, lambda: made_up(self._value.forms, device))
        found = [self._whole(port, *pair, device) for pair in enumerate(leaves(self._value, Shards))]
        return refill(self._value, found, Shards)

    def _sources(self, shards: Shards, reader: int) -> Sequence[int]:
        """Of copies, the reader's own will do."""
        form = shards.form
        if isinstance(form, Count):
            return ()
        assert form.cut
        if form.axis:
            return range(len(shards.pieces))
        return [form.cut.workers.index(reader) if reader in form.cut.workers else 0]

    def _whole(self, port: Port, place: int, shards: Shards, device: torch.device) -> Any:
        form, pieces = shards.form, []
        assert form.cut
        for index in self._sources(shards, self._rank):
            assert isinstance(form, Form)
            like = functools.partial(zeros_of, form, form.cut.sizes[index], device)
            own = shards.pieces[index]
            pieces.append(port.take((self._key, place, index), form.cut.workers[index], like) if own is None else own)
        return Shards(pieces, form).whole(device)
