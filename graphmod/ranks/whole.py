"""One rank's part in a flow of whole steps."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from graphmod import internals
from graphmod.analysis.forms import Form
from graphmod.analysis.snapshot import Snapshot
from graphmod.analysis.verdict import foresee, held_tensors
from graphmod.devices import CPU
from graphmod.errors import GraphError
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.ranks.borrowing import Redirect, own_numbers, standing_in
from graphmod.ranks.ledger import Ledger
from graphmod.ranks.register import Register
from graphmod.ranks.spread import Gathering, made_up
from graphmod.runtime.flows.layout import Unknown
from graphmod.runtime.flows.venue import Aid, Venue
from graphmod.runtime.flows.whole import WholeFlow
from graphmod.runtime.shards import forms_of
from graphmod.runtime.whole import Compiled
from graphmod.tables import LITERALS, leaves, map_type


def _public_forms(value: Any) -> Any:
    """A packed sequence's tensors stay as they are in `forms_of`, like all that analysis cannot describe."""
    forms = forms_of(value)
    return forms if all(isinstance(leaf, (Form, *LITERALS)) for leaf in leaves(forms)) else Unknown()


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype and torch.equal(one, other)


class WholeRun:
    def __init__(
        self, venue: Venue, register: Register, ledger: Ledger, flow: WholeFlow, values: dict[Ref, Any]
    ) -> None:
        self._venue, self._register, self._ledger, self._flow, self._values = venue, register, ledger, flow, values
        self._rank, self._device = register.world.rank, register.world.device
        self.held: dict[Ref, Any] = {}
        self.drew: list[bool] = []
        self._stand_ins: dict[int, torch.Tensor] = {}  # For tensors that are elsewhere, and for what steps put there.
        self._buffers: dict[int, torch.Tensor] = {}  # As they were, by number, if other ranks must hear of a change.
        self._needs = {
            (id(tensor), flow.makers[step.ref]): tensor
            for step in flow.steps
            for tensor in [*held_tensors(step.modules), *[values[ref] for ref in step.operands if ref in flow.stored]]
            if isinstance(tensor, torch.Tensor)
        }

    def prepare(self) -> None:
        venue, flow = self._venue, self._flow
        gatherings = {
            ref: Gathering((flow.layout.stop, ref), self._values[ref], venue.home(ref), readers, self._rank)
            for ref, readers in flow.readers.items()
        }
        for gathering in gatherings.values():
            gathering.send(venue.port)
        absent = [
            (tensor, rank) for (_, rank), tensor in self._needs.items() if not self._register.is_whole_at(tensor, rank)
        ]
        for tensor, rank in absent:
            if self._rank in self._suppliers(tensor) and rank != self._rank:
                venue.port.put(self._key(tensor), rank, self._ledger.lend([tensor])[0])
        self.held = {
            ref: each.receive(venue.port, self._device)
            for ref, each in gatherings.items()
            if self._rank in flow.readers[ref]
        }
        self._stand_ins = {id(tensor): self._fetch(tensor) for tensor, rank in absent if rank == self._rank}
        for (key, rank), tensor in self._needs.items():
            holding, number = self._register.find(tensor), self._register.number(tensor)
            shared = holding and holding.ranks != (rank,) and not isinstance(tensor, torch.nn.Parameter)
            if rank == self._rank and shared and number is not None:
                self._buffers[number] = self._stand_ins.get(key, tensor).clone()

    def work(self, rank: int | None) -> None:
        flow = self._flow
        for segment in flow.segments:
            if segment.worker == self._rank:
                lent = {ref: self.held[ref] for ref in segment.operands if ref in flow.lent}
                with self._unchanged(lent, segment.steps):
                    flow.advance(self._venue, segment, self.held, self._like)

    def report(self) -> dict[Any, Any]:
        """The forms of this rank's results, and the buffers that it has changed."""
        flow, register = self._flow, self._register
        report: dict[Any, Any] = {
            ref: _public_forms(self.held[ref]) for ref in flow.outputs if flow.makers[ref] == self._rank
        }
        for number, before in self._buffers.items():
            now = self._stand_ins.get(id(register.holdings[number].seen), register.slots[number].get())
            if now is not None and not _same(before, now):
                report[number] = now.detach().to(CPU)
        return report

    def conclude(self, reports: dict[Any, Any]) -> dict[Ref, Any]:
        """Returns the forms of all results."""
        register = self._register
        for number, value in reports.items():
            if isinstance(number, int) and self._rank in register.holdings[number].ranks:
                buffer = register.slots[number].get()
                if buffer.shape != value.shape or buffer.dtype != value.dtype:
                    buffer.data = value.to(buffer.device)
                elif not _same(buffer.detach().to(CPU), value):
                    buffer.data.copy_(value)
        register.refresh()
        return {ref: reports[ref] if ref in reports else self._foreseen[ref] for ref in self._flow.outputs}

    def surroundings(self, step: Step, stored: list[torch.Tensor], modes: bool) -> tuple[Aid, list[Any]]:
        ledger, elsewhere = self._ledger, self._stand_ins
        tensors = [*held_tensors(step.modules), *leaves(stored, torch.Tensor)]
        shared = [each for each in tensors if id(each) not in elsewhere and ledger.is_shared(each)]
        own = dict(zip(map(id, shared), ledger.lend(shared), strict=True))
        own |= {id(each): elsewhere[id(each)] for each in tensors if id(each) in elsewhere}
        redirects = not step.is_standard() and (modes or (isinstance(step.target, Compiled) and ledger.shares_any()))
        aid = functools.partial(_within, step, own, self._venue.seed, self._device, redirects, [self])
        return aid, [own.get(id(each), each) for each in stored]

    def stand_in(self, step: Step, weight: torch.Tensor) -> torch.Tensor:
        holding = self._register.find(weight)
        if holding and not self._register.is_whole_at(weight, self._rank):
            raise GraphError(
                f"{step.title} reaches {holding.names[0]!r} from outside the graph, and rank {self._rank} does not hold"
                " it.\n  Make it an argument of the node, or a weight of its module."
            )
        return self._ledger.lend([weight])[0] if self._ledger.is_shared(weight) else weight

    def note(self, stand_ins: dict[int, torch.Tensor]) -> None:
        self._stand_ins.update({key: each for key, each in stand_ins.items() if key in self._stand_ins})

    @contextlib.contextmanager
    def _unchanged(self, lent: dict[Ref, Any], steps: list[Step]) -> Iterator[None]:
        tensors = [each for each in leaves(lent, torch.Tensor) if not each.is_inference()]
        versions = list(map(internals.version, tensors))
        others = [value for value in lent.values() if not isinstance(value, (torch.Tensor, *LITERALS))]
        snapshot = Snapshot(others) if others else None
        yield
        if self._register.world.size > 1 and (
            versions != list(map(internals.version, tensors)) or (snapshot and snapshot.restore())
        ):
            titles = " or ".join(step.title for step in steps if not lent.keys().isdisjoint(step.operands))
            raise GraphError(
                f"{titles} changes an input of the call, which the other ranks would not see.\n"
                "  Have it work on a copy, and return that."
            )

    def _key(self, tensor: torch.Tensor) -> Any:
        return self._flow.layout.stop, "weight", self._register.number(tensor)

    def _suppliers(self, tensor: torch.Tensor) -> tuple[int, ...]:
        holding = self._register.find(tensor)
        assert holding
        return holding.ranks if self._register.is_sliced(holding) else holding.ranks[:1]

    def _fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        holding, parts = self._register.find(tensor), []
        assert holding
        sliced = self._register.is_sliced(holding)
        shapes = tensor.split(holding.sizes, holding.dim) if sliced else [tensor]
        for rank, shape in zip(self._suppliers(tensor), shapes, strict=True):
            like = functools.partial(torch.zeros_like, shape, device=self._device, requires_grad=tensor.requires_grad)
            parts.append(
                self._ledger.lend([tensor])[0]
                if rank == self._rank
                else self._venue.port.take(self._key(tensor), rank, like)
            )
        return torch.cat(parts, holding.dim or 0) if sliced else parts[0]

    @functools.cached_property
    def _foreseen(self) -> dict[Ref, Any]:
        """For a rehearsal."""
        forms = {ref: self._venue.forms(ref, self._values[ref]) for ref in self._flow.inputs}
        if not foresee(self._flow.steps, forms, self._venue.call.conditions):
            raise GraphError("a rehearsal needs the shapes of all values, and one of these depends on the data.")
        return map_type(Form, lambda form: dataclasses.replace(form, cut=None, axis=None), forms)

    def _like(self, key: Any) -> Any:
        return made_up(self._foreseen[key], self._device) if isinstance(key, Ref) else None


@contextlib.contextmanager
def _within(
    step: Step, own: dict[int, torch.Tensor], seed: Any, device: torch.device, redirects: bool, first: list[WholeRun]
) -> Iterator[None]:
    """The first run empties `first`: what backward holds, to run the step again, must not lead back to the call."""
    run = first.pop() if first else None
    stand_ins = dict(own)
    redirect = Redirect(own, functools.partial(run.stand_in, step) if run else None)
    mode = redirect if redirects else contextlib.nullcontext()
    with own_numbers(seed, device, step, run.drew if run else []), standing_in(step, stand_ins), mode:
        yield
    if run:
        run.note(stand_ins)
