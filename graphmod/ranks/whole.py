"""One rank's part in a flow of whole steps."""

import contextlib
import dataclasses
import functools
import warnings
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

_COMPARED = 1 << 16  # Elements, up to which every byte of a tensor is compared.


def _public_forms(value: Any) -> Any:
    """A packed sequence's tensors stay as they are in `forms_of`, like all that analysis cannot describe."""
    forms = forms_of(value)
    return forms if all(isinstance(leaf, (Form, *LITERALS)) for leaf in leaves(forms)) else Unknown()


def _state(tensor: torch.Tensor) -> Any:
    """Differs once the tensor is changed. A weight may be too large to copy, and no version counts `.data` writes."""
    tensor = tensor.detach()
    if tensor.layout is not torch.strided:
        return None
    if tensor.numel() <= _COMPARED:
        return (
            tensor.shape,
            tensor.dtype,
            tensor.to(CPU).resolve_conj().flatten().contiguous().view(torch.uint8).numpy().tobytes(),
        )
    return (
        tensor.shape,
        tensor.dtype,
        tensor.data_ptr(),
        repr([tensor.sum().item(), tensor.count_nonzero().item(), tensor.flatten()[1::2].sum().item()]),
    )


class WholeRun:
    def __init__(
        self, venue: Venue, register: Register, ledger: Ledger, flow: WholeFlow, values: dict[Ref, Any]
    ) -> None:
        self._venue, self._register, self._ledger, self._flow, self._values = venue, register, ledger, flow, values
        self._rank, self._device = register.world.rank, register.world.device
        self.held: dict[Ref, Any] = {}
        self.drew: list[bool] = []
        self._latest: dict[int, torch.Tensor] = {}  # The stand-in for a tensor, or what a step has put in its place.
        self._watched: dict[int, Any] = {}  # By number, the state of each tensor whose change others must hear of.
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
        self._latest = {id(tensor): self._fetch(tensor) for tensor, rank in absent if rank == self._rank}
        for tensor in [each for step in flow.steps if flow.makers[step.ref] == self._rank for each in step.writable()]:
            holding, number = self._register.find(tensor), self._register.number(tensor)
            if holding and number is not None and holding.ranks != (self._rank,):
                self._watched[number] = _state(self._latest.get(id(tensor), tensor))

    def work(self, rank: int | None) -> None:
        flow = self._flow
        for segment in flow.segments:
            if segment.worker == self._rank:
                lent = {ref: self.held[ref] for ref in segment.operands if ref in flow.lent}
                with self._unchanged(lent, segment.steps):
                    flow.advance(self._venue, segment, self.held, self._like)

    def report(self) -> dict[Any, Any]:
        """The forms of this rank's results, and the buffers and weights that it has changed."""
        flow, register = self._flow, self._register
        report: dict[Any, Any] = {
            ref: _public_forms(self.held[ref]) for ref in flow.outputs if flow.makers[ref] == self._rank
        }
        for number, before in self._watched.items():
            now = self._latest.get(id(register.holdings[number].seen), register.slots[number].get())
            if now is not None and _state(now) != before:
                report[number] = now.detach().to(CPU, copy=True)
        return report

    def conclude(self, reports: dict[Any, Any]) -> dict[Ref, Any]:
        """Returns the forms of all results."""
        self._register.refresh()
        for number, value in reports.items():
            if isinstance(number, int):
                self._register.write(self._register.holdings[number], value)
        return {ref: reports[ref] if ref in reports else self._foreseen[ref] for ref in self._flow.outputs}

    def surroundings(self, step: Step, stored: list[torch.Tensor], modes: bool) -> tuple[Aid, list[Any]]:
        ledger, elsewhere = self._ledger, self._latest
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
        if self._ledger.is_shared(weight):
            return self._ledger.lend([weight])[0]
        if not holding and weight.requires_grad and torch.is_grad_enabled() and self._register.world.size > 1:
            warnings.warn(
                f"{step.title} reads a parameter from outside the model, which gets its gradient on rank {self._rank}"
                " alone. To train and save it, make it a weight of a module in the graph, or of the loss module."
                " Otherwise set its requires_grad to False.",
                stacklevel=1,
            )
        return weight

    def note(self, stand_ins: dict[int, torch.Tensor]) -> None:
        self._latest.update(stand_ins)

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
