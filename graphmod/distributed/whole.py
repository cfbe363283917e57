"""One rank's part in a whole region that has no proof. It runs on the user's own modules, and is always checked."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphmod import internals
from graphmod.calls.call import Call
from graphmod.calls.whole import Aid, Compiled, Turn
from graphmod.devices import CPU
from graphmod.distributed.borrowing import Redirect, own_numbers, standing_in
from graphmod.distributed.leaves import Leaves
from graphmod.distributed.register import Register
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of
from graphmod.errors import GraphError
from graphmod.ir.codegen import Trail
from graphmod.ir.steps import Lowered, Step
from graphmod.ir.structure import Ref
from graphmod.passes.context import Context
from graphmod.passes.layout import Unknown
from graphmod.passes.whole_stages import WholeStage, WholeStages
from graphmod.sharding.decision import held_tensors
from graphmod.sharding.holdings import Holding
from graphmod.sharding.shards import specs_of
from graphmod.tables import LITERALS, leaves
from graphmod.tracing.snapshot import Snapshot
from graphmod.tracing.specs import TensorSpec

_COMPARED = 1 << 16  # Elements, up to which every byte of a tensor is compared.


def _public_specs(value: Any) -> Any:
    """A packed sequence's tensors stay as they are in `specs_of`, like all that analysis cannot describe."""
    specs = specs_of(value)
    return specs if all(isinstance(leaf, (TensorSpec, *LITERALS)) for leaf in leaves(specs)) else Unknown()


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


def _tensors(step: Step, lowered: Lowered) -> list[torch.Tensor]:
    stored = [each.read() for each in lowered.stored if each.ref in step.operands]
    return held_tensors(step.modules) + leaves(stored, torch.Tensor)


def _suppliers(holding: Holding) -> tuple[int, ...]:
    return holding.ranks if holding.sliced else holding.ranks[:1]


def _share_ref(register: Register, tensor: torch.Tensor, rank: int) -> Ref:
    """The value that stands for one rank's share of a tensor."""
    number = register.number(tensor)
    assert number is not None
    return Ref(-2 - number * register.world.size - rank)


def lacking(register: Register, lowered: Lowered, step: Step, rank: int) -> list[tuple[Ref, str, int]]:
    """The shares of weights and buffers that a rank must be sent, to run a step whole."""
    found = []
    for tensor in _tensors(step, lowered):
        if (holding := register.find(tensor)) and not holding.is_whole_at(rank):
            others = [other for other in _suppliers(holding) if other != rank]
            found += [(_share_ref(register, tensor, other), holding.names[0], other) for other in others]
    return found


class WholeRun:
    def __init__(self, body: WholeStages, call: Call, context: Context, register: Register, leaves: Leaves) -> None:
        self._body, self._call, self._context, self._register, self._leaves = body, call, context, register, leaves
        self._rank = register.world.rank
        self._known = {id(each): each for step in body.steps for each in _tensors(step, context.lowered)}
        self.drew: list[bool] = []
        self._shares: dict[Any, Any] = {}  # What other ranks have sent of their weights.
        self._latest: dict[int, torch.Tensor] = {}  # The stand-in for a tensor, or what a step has put in its place.
        self._watched: dict[int, Any] = {}  # By number, the state of each tensor whose change others must hear of.
        self._borrowed: dict[int, tuple[Holding, torch.Tensor]] = {}  # Weights that this rank alone holds, with leaves.

    def supplies(self) -> dict[Ref, torch.Tensor]:
        """This rank's shares of the tensors that others may lack."""
        held = [(tensor, self._register.find(tensor)) for tensor in self._known.values()]
        return {
            _share_ref(self._register, tensor, self._rank): self._leaves.lend(tensor)
            for tensor, holding in held
            if holding and self._rank in _suppliers(holding)
        }

    def run(self, stage: WholeStage, operands: list[Any], others: dict[Any, Any], trail: Trail | None) -> Any:
        self._shares.update(others)
        pairs = zip(stage.operands, operands, strict=True)
        with self._unchanged({ref: value for ref, value in pairs if ref in self._context.protection.lent}, stage.steps):
            return stage.run(Turn(self._call, trail, self._surroundings), operands)

    def report(self, results: dict[tuple[Ref, int], Any]) -> dict[Any, Any]:
        """The specs of this rank's results, and by number, the shared buffers and weights that it has changed."""
        register = self._register
        report: dict[Any, Any] = {ref: _public_specs(value) for (ref, _), value in results.items()}
        for number, before in self._watched.items():
            now = self._latest.get(id(register.holdings[number].tensor), register.current(number))
            if now is not None and _state(now) != before:
                report[number] = now.detach().to(CPU, copy=True)
        for key, (holding, leaf) in self._borrowed.items():
            now, tensor = self._latest.get(key, leaf), holding.tensor
            if now is not None and not now.is_set_to(piece_of(tensor)):
                piece_of(tensor).data = now.detach()
            if now is not None and (now.shape, now.dtype) != (tensor.shape, tensor.dtype):
                report[register.number(tensor)] = torch.empty_like(now, device="meta", requires_grad=False)
        return report

    def conclude(self, reports: Sequence[dict[Any, Any]]) -> dict[Ref, Any]:
        """Returns the specs of all results."""
        merged = {key: value for report in reports for key, value in report.items()}
        self._register.refresh()
        for number, value in merged.items():
            if isinstance(number, int):
                self._register.write(self._register.holdings[number], value)
        return {ref: merged[ref] for ref in self._body.outputs}

    def _surroundings(self, step: Step, device: torch.device, stored: list[Any], modes: bool) -> tuple[Aid, list[Any]]:
        own = {}
        for tensor in [*held_tensors(step.modules), *leaves(stored, torch.Tensor)]:
            if id(tensor) in self._latest:
                own[id(tensor)] = self._latest[id(tensor)]
            elif not self._register.is_whole_at(tensor, self._rank):
                own[id(tensor)] = self._latest[id(tensor)] = self._put_together(tensor)
            elif isinstance(tensor, ShardedTensor) or (
                tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()
            ):
                own[id(tensor)] = self._leaves.lend(tensor)
        for tensor in step.writable():
            self._watch(tensor, own.get(id(tensor), tensor))
        redirects = not step.is_standard() and (modes or (isinstance(step.target, Compiled) and self._shares_any()))
        aid = functools.partial(_within, step, own, self._call.seed, device, redirects, [self])
        return aid, [own.get(id(each), each) for each in stored]

    def _watch(self, tensor: torch.Tensor, stand_in: torch.Tensor) -> None:
        holding, number = self._register.find(tensor), self._register.number(tensor)
        if holding is None or number is None or number in self._watched:
            return
        if holding.ranks != (self._rank,):
            self._watched[number] = _state(stand_in)
        elif stand_in is not tensor and tensor.layout is torch.strided:
            self._borrowed.setdefault(id(tensor), (holding, stand_in))

    def _shares_any(self) -> bool:
        return (
            any(holding.tensor.requires_grad for holding in self._register.holdings) and self._register.world.size > 1
        )

    def _put_together(self, tensor: torch.Tensor) -> torch.Tensor:
        holding = self._register.find(tensor)
        assert holding
        parts = [
            self._leaves.lend(tensor) if rank == self._rank else self._shares[_share_ref(self._register, tensor, rank)]
            for rank in _suppliers(holding)
        ]
        return torch.cat(parts, holding.dim or 0) if holding.sliced else parts[0]

    def stand_in(self, step: Step, weight: torch.Tensor) -> torch.Tensor:
        holding = self._register.find(weight)
        if holding and not self._register.is_whole_at(weight, self._rank):
            raise GraphError(
                f"{step.title} reaches {holding.names[0]!r} from outside the graph, and rank {self._rank} does not hold"
                " it.\n  Make it an argument of the node, or a weight of its module."
            )
        if holding or id(weight) in self._known:
            return self._leaves.lend(weight)
        if weight.requires_grad and torch.is_grad_enabled() and self._register.world.size > 1:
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
