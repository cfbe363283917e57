"""Giving every rank the whole of a call's results.

Every rank then computes the same gradient for them, and each takes only that of the rows which it made. So nothing is
sent back, and nothing is counted twice.
"""

import functools
from typing import Any

import torch

from graphmod.analysis.forms import Count, Form
from graphmod.ir.structure import Ref
from graphmod.ranks.ledger import Settlement
from graphmod.ranks.spread import made_up
from graphmod.ranks.venue import RankVenue
from graphmod.runtime.binding import Execution
from graphmod.runtime.call import gather
from graphmod.runtime.flows import gates
from graphmod.runtime.flows.post import Likeness
from graphmod.runtime.flows.routes import ANYWHERE, zeros_of
from graphmod.runtime.shards import Shards
from graphmod.tables import LITERALS, leaves, map_type, refill


class _Delivery:
    """A tensor that came from elsewhere is a leaf if it needs a gradient, until `closing` links it to the chain."""

    def __init__(self, venue: RankVenue) -> None:
        self._venue, self._post, self._rank = venue, venue.post, venue.rank
        self._others = [rank for rank in range(len(venue.devices)) if rank != venue.rank]

    def send(self, ref: Ref, value: Any) -> None:
        if self._venue.home(ref) == self._rank:
            self._to_all(ref, value)
        for place, shards in enumerate(leaves(value, Shards)):
            for index in _sources(shards):
                if shards.pieces[index] is not None:
                    self._to_all((ref, place, index), shards.pieces[index])

    def receive(self, ref: Ref, value: Any) -> Any:
        venue, home = self._venue, self._venue.home(ref)
        if ref in venue.sums:
            return value if value.requires_grad or not venue.sums[ref] else value.detach().requires_grad_()
        if home == self._rank:
            return value
        if home != ANYWHERE:
            return self._take(ref, home, lambda: made_up(value.forms, venue.device))
        if self._rank:  # Every rank has an input, and the first takes its gradient.
            value = map_type(torch.Tensor, lambda each: each.detach().requires_grad_(each.requires_grad), value)
        return refill(value, [self._whole(ref, *pair) for pair in enumerate(leaves(value, Shards))], Shards)

    def _to_all(self, key: Any, value: Any) -> None:
        parcel = self._post.pack(value)
        for rank in self._others:
            self._post.put(("result", key), rank, parcel)

    def _take(self, key: Any, sender: int, like: Likeness) -> Any:
        parcel = self._post.take(("result", key), sender, lambda: self._post.pack(like()))
        pairs = zip(parcel.tensors, parcel.differentiable, strict=True)
        return self._post.unpack(parcel._replace(tensors=[each.detach().requires_grad_(flag) for each, flag in pairs]))

    def _whole(self, ref: Ref, place: int, shards: Shards) -> Any:
        form, device, pieces = shards.form, self._venue.device, []
        for index in _sources(shards):
            assert isinstance(form, Form) and form.cut
            own, like = shards.pieces[index], functools.partial(zeros_of, form, form.cut.sizes[index], device)
            pieces.append(self._take((ref, place, index), form.cut.workers[index], like) if own is None else own)
        return Shards(pieces, form).whole(device)


def _sources(shards: Shards) -> range:
    return range(0 if isinstance(shards.form, Count) else len(shards.pieces) if shards.form.axis else 1)


def deliver(venue: RankVenue, execution: Execution, settlement: Settlement, *, only_loss: bool) -> list[Any]:
    """The output and the loss. With `only_loss`, backward will not start from the output, and must not reach it."""
    lowered, delivery = execution.program.lowered, _Delivery(venue)
    values = {ref: execution.values[ref] for ref in leaves(lowered.outputs, Ref)}
    for stored in lowered.stored:
        if stored.ref in values:
            values[stored.ref] = venue.ledger.lend([values[stored.ref]])[0]
    for ref, value in values.items():
        delivery.send(ref, value)
    wholes = {ref: gather(None, delivery.receive(ref, value), venue.device, True) for ref, value in values.items()}
    results = map_type(Ref, wholes.__getitem__, lowered.outputs)
    if not torch.is_grad_enabled():
        return results
    if only_loss:
        return [results[0], _linked(venue, results[1], settlement)]
    return _linked(venue, results, settlement)


def _linked(venue: RankVenue, results: Any, settlement: Settlement) -> Any:
    assert venue.port.token is not None
    # Tensors inside an object that is no table are results too.
    parcel = venue.post.pack(results) if _has_objects(results) else None
    tensors = gates.differentiated(list(parcel.tensors) if parcel else results)
    linked = gates.closing(venue.port.token, tensors, settlement.start)
    if parcel:
        return venue.post.unpack(parcel._replace(tensors=gates.replaced(list(parcel.tensors), tensors, linked)))
    return gates.replaced(results, tensors, linked)


def _has_objects(value: Any) -> bool:
    return not all(isinstance(leaf, (torch.Tensor, *LITERALS)) for leaf in leaves(value))
