"""One rank's part in a whole region that has no proof. It runs on the user's own modules, and is always checked."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from graphmod import internals
from graphmod.calls.call import Call
from graphmod.calls.whole import Aid, Compiled, Turn
from graphmod.devices import CPU
from graphmod.distributed.borrowing import Redirect, own_numbers, standing_in
from graphmod.distributed.channel import Channel
from graphmod.distributed.effects import Address, EffectReport, Effects, state_of
from graphmod.distributed.leaves import Leaves
from graphmod.distributed.outputs import broadcast_value
from graphmod.distributed.outside import Outside
from graphmod.distributed.reach import Reached
from graphmod.distributed.register import Register
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of, whole_of
from graphmod.distributed.state import RankState
from graphmod.errors import GraphError
from graphmod.ir.codegen import Trail
from graphmod.ir.steps import Lowered, Step
from graphmod.ir.structure import Ref
from graphmod.passes.layout import Unknown
from graphmod.passes.whole_stages import WholeStage, WholeStages
from graphmod.runtime.tape import collecting
from graphmod.sharding.decision import held_tensors
from graphmod.sharding.shards import specs_of
from graphmod.tables import LITERALS, leaves
from graphmod.tracing.snapshot import Snapshot
from graphmod.tracing.specs import TensorSpec


def _public_specs(value: Any) -> Any:
    """A packed sequence's tensors stay as they are in `specs_of`, like all that analysis cannot describe."""
    specs = specs_of(value)
    return specs if all(isinstance(leaf, (TensorSpec, *LITERALS)) for leaf in leaves(specs)) else Unknown()


def _tensors(step: Step, lowered: Lowered, reached: Reached) -> list[torch.Tensor]:
    stored = [each.read() for each in lowered.stored if each.ref in step.operands]
    return held_tensors(step.modules) + leaves(stored, torch.Tensor) + reached.of(step)


def _share_ref(register: Register, tensor: torch.Tensor, rank: int) -> Ref:
    """The value that stands for one rank's share of a tensor."""
    number = register.number(tensor)
    assert number is not None
    return Ref(-2 - number * register.world.size - rank)


def lacking(
    register: Register, lowered: Lowered, reached: Reached, step: Step, rank: int
) -> list[tuple[Ref, str, int]]:
    """The shares of weights and buffers that a rank must be sent, to run a step whole."""
    found = []
    for tensor in _tensors(step, lowered, reached):
        if (holding := register.find(tensor)) and not holding.sharding.is_whole_at(rank):
            others = [other for other in holding.sharding.suppliers if other != rank]
            found += [(_share_ref(register, tensor, other), holding.names[0], other) for other in others]
    return found


class WholeReport(NamedTuple):
    """One rank's account of a run."""

    specs: dict[Ref, Any]  # Of its results.
    written: dict[int, torch.Tensor]  # By number, the shared buffers and weights that it has changed.
    effects: EffectReport | None
    strays: list[Address]  # The tensors from outside the model that it has used, and that need a gradient.


class WholeRun:
    def __init__(self, body: WholeStages, call: Call, share: RankState, leaves: Leaves, outside: Outside) -> None:
        self._body, self._call, self._leaves, self._outside = body, call, leaves, outside
        self._context, self._register, self._rank = share.context, share.register, share.world.rank
        lowered, opaque = self._context.lowered, [step for step in body.steps if not step.is_standard()]
        self._known = {id(each): each for step in body.steps for each in _tensors(step, lowered, share.reached)}
        self._effects = None
        if opaque and share.world.size > 1:
            self._effects = Effects(opaque, lambda each: share.register.find(each) is not None, outside.clock)
        self._leads = bool(opaque) and body.makers[opaque[0].ref] == self._rank
        self._strays: dict[int, torch.Tensor] = {}
        self.drew: list[bool] = []
        self._shares: dict[Any, Any] = {}  # What other ranks have sent of their weights.
        self._latest: dict[int, torch.Tensor] = {}  # The stand-in for a tensor, or what a step has put in its place.
        self._watched: dict[int, Any] = {}  # By number, the state of each tensor whose change others must hear of.
        self._borrowed: dict[int, tuple[int, torch.Tensor]] = {}  # What this rank alone holds: its number and leaf.
        self._stand_in_for_computed()

    def _stand_in_for_computed(self) -> None:
        """A weight that was computed before the call, as by a hypernetwork, is one more input of it."""
        for step in self._body.steps:
            own = [each for module in step.modules for each in (*module.parameters(), *module.buffers())]
            for tensor in held_tensors(step.modules) if step.is_standard() else own:
                if not tensor.is_leaf and id(tensor) not in self._latest and not self._outside.has_kept(tensor):
                    whole = whole_of(tensor)
                    self._latest[id(tensor)] = whole.detach()
                    if self._call.conditions.grad:
                        self._latest[id(tensor)] = collecting(whole, self._outside.box(whole))

    def supplies(self) -> dict[Ref, torch.Tensor]:
        """This rank's shares of the tensors that others may lack."""
        held = [(tensor, self._register.find(tensor)) for tensor in self._known.values()]
        return {
            _share_ref(self._register, tensor, self._rank): self._leaves.lend(tensor)
            for tensor, holding in held
            if holding and self._rank in holding.sharding.suppliers
        }

    def run(self, stage: WholeStage, operands: list[Any], others: dict[Any, Any], trail: Trail | None) -> Any:
        self._shares.update(others)
        effects, pairs = self._effects if stage.is_opaque else None, zip(stage.operands, operands, strict=True)
        if effects:
            effects.begin_stage()
        with self._unchanged({ref: value for ref, value in pairs if ref in self._context.protection.lent}, stage.steps):
            results = stage.run(Turn(self._call, trail, self._surroundings), operands)
        if effects:
            effects.end_stage(stage.steps[0].ref.index)
            self._outside.check_reach(stage.steps, [results, effects.kept()], effects.tensors.values())
        return results

    def report(self, results: dict[tuple[Ref, int], Any]) -> WholeReport:
        register, written = self._register, {}
        for number, before in self._watched.items():
            now = self._latest.get(id(register.holdings[number].tensor), register.current(number))
            if now is not None and state_of(now) != before:
                written[number] = now.detach().to(CPU, copy=True)
        for key, (number, leaf) in self._borrowed.items():
            now, tensor = self._latest.get(key, leaf), register.holdings[number].tensor
            if now is not None and not now.is_set_to(piece_of(tensor)):
                piece_of(tensor).data = now.detach()
            if now is not None and (now.shape, now.dtype) != (tensor.shape, tensor.dtype):
                written[number] = torch.empty_like(now, device="meta", requires_grad=False)
        specs, effects = {ref: _public_specs(value) for (ref, _), value in results.items()}, self._effects
        if effects is None:
            return WholeReport(specs, written, None, [])
        return WholeReport(specs, written, effects.report(), list(map(effects.address, self._strays.values())))

    def conclude(self, reports: Sequence[WholeReport], channel: Channel) -> dict[Ref, Any]:
        """Take over what the other ranks have changed. Returns the specs of all results."""
        if effects := self._effects:
            accounts, kept = [report.effects for report in reports if report.effects], {}
            for address in [address for report in reports for address in report.strays]:
                self._outside.box(effects.find(address, accounts))
            for rank, account in enumerate(accounts):
                if account.tensors:
                    kept[rank] = broadcast_value(effects.outgoing, Unknown(), rank, channel)
            effects.apply(accounts, kept, self._rank)
            self._outside.keep(effects, kept)
        self._register.refresh()
        for number, value in [pair for report in reports for pair in report.written.items()]:
            self._register.write(self._register.holdings[number], value)
        specs = {ref: value for report in reports for ref, value in report.specs.items()}
        return {ref: specs[ref] for ref in self._body.outputs}

    def _surroundings(self, step: Step, device: torch.device, stored: list[Any], modes: bool) -> tuple[Aid, list[Any]]:
        own = {}
        for tensor in [*held_tensors(step.modules), *leaves(stored, torch.Tensor)]:
            if id(tensor) in self._latest:
                own[id(tensor)] = self._latest[id(tensor)]
            elif not self._register.sharding(tensor).is_whole_at(self._rank):
                own[id(tensor)] = self._latest[id(tensor)] = self._put_together(tensor)
            elif isinstance(tensor, ShardedTensor) or (
                tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()
            ):
                own[id(tensor)] = self._leaves.lend(tensor)
        for tensor in step.writable():
            self._watch(tensor, own.get(id(tensor), tensor))
        redirects = not step.is_standard() and (modes or (isinstance(step.target, Compiled) and self._shares_any()))
        aid = functools.partial(_within, step, own, self._call.seed, device, redirects, self._leads, [self])
        return aid, [own.get(id(each), each) for each in stored]

    def _watch(self, tensor: torch.Tensor, stand_in: torch.Tensor) -> None:
        holding, number = self._register.find(tensor), self._register.number(tensor)
        if holding is None or number is None or number in self._watched:
            return
        if holding.sharding.ranks != (self._rank,):
            self._watched[number] = state_of(stand_in)
        elif stand_in is not tensor and tensor.layout is torch.strided:
            self._borrowed.setdefault(id(tensor), (number, stand_in))

    def _shares_any(self) -> bool:
        return (
            any(holding.tensor.requires_grad for holding in self._register.holdings) and self._register.world.size > 1
        )

    def _put_together(self, tensor: torch.Tensor) -> torch.Tensor:
        holding = self._register.find(tensor)
        assert holding
        parts = [
            self._leaves.lend(tensor) if rank == self._rank else self._shares[_share_ref(self._register, tensor, rank)]
            for rank in holding.sharding.suppliers
        ]
        return holding.sharding.join(parts)

    def stand_in(self, step: Step, tensor: torch.Tensor) -> torch.Tensor:
        """For a tensor that a step meets, and that its modules do not hold."""
        register = self._register
        if holding := register.find(tensor):
            if id(tensor) not in self._latest and not holding.sharding.is_whole_at(self._rank):
                others = [
                    _share_ref(register, tensor, rank) for rank in holding.sharding.suppliers if rank != self._rank
                ]
                if not all(ref in self._shares for ref in others):
                    raise GraphError(
                        f"{step.title} reaches {holding.names[0]!r} by a way that cannot be followed, and rank"
                        f" {self._rank} does not hold it.\n"
                        "  Make it an argument of the node, or a weight of its module."
                    )
                self._latest[id(tensor)] = self._put_together(tensor)
            stand_in = self._latest[id(tensor)] if id(tensor) in self._latest else self._leaves.lend(tensor)
            if isinstance(tensor, ShardedTensor):
                self._latest[id(tensor)] = stand_in
            self._watch(tensor, stand_in)
            return stand_in
        if self._effects:
            self._effects.touch(tensor)
        if self._effects is None or not tensor.requires_grad or self._leaves.has_lent(tensor):
            return tensor
        if id(tensor) in self._known and tensor.is_leaf:
            return self._leaves.lend(tensor)
        if not torch.is_grad_enabled():
            return tensor
        stand_in = self._outside.stand_in(step, tensor, found=id(tensor) in self._effects.tensors)
        if stand_in is not tensor:
            self._strays[id(tensor)] = tensor
        return stand_in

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
                "  Have it work on a copy, and return that. A Hugging Face model takes its cache under torch.no_grad()."
            )


@contextlib.contextmanager
def _within(
    step: Step,
    own: dict[int, torch.Tensor],
    seed: Any,
    device: torch.device,
    redirects: bool,
    leads: bool,
    first: list[WholeRun],
) -> Iterator[None]:
    """The first run empties `first`: what backward holds, to run the step again, must not lead back to the call."""
    run = first.pop() if first else None
    stand_ins = dict(own)
    redirect = Redirect(own, functools.partial(run.stand_in, step) if run else None)
    mode = redirect if redirects else contextlib.nullcontext()
    with own_numbers(seed, device, step, run.drew if run else [], leads), standing_in(step, stand_ins), mode:
        yield
    if run:
        run.note(stand_ins)
