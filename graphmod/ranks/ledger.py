"""Lending a rank's weights to its steps, so that their gradients are summed across ranks before anyone sees them."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from graphmod.errors import GraphError
from graphmod.ranks.register import Register
from graphmod.ranks.session import Session
from graphmod.ranks.sums import Sums, Trained
from graphmod.ranks.wire import wire_of
from graphmod.ranks.world import World
from graphmod.runtime.flows import gates
from graphmod.runtime.transfers import move


class _Loan(torch.autograd.Function):
    """Made just before a step, so that autograd comes to it just after that step's backward."""

    @staticmethod
    def forward(ctx: Any, token: torch.Tensor, sums: Sums, weights: list[Trained], device: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.sums, ctx.weights = sums, weights
        return tuple(move(weight.own.detach(), device) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        for weight, grad in zip(ctx.weights, grads, strict=True):
            ctx.sums.returned(weight.number, None if grad is None else move(grad, weight.own.device))
        return None, None, None, None


class Settlement:
    """The start and the end of one call's backward, in which all ranks take part."""

    def __init__(
        self, world: World, session: Session, ledger: "Ledger", inputs: Sequence[torch.Tensor], spare: Any
    ) -> None:
        self._world, self._wire, self._session, self._sums = world, wire_of(world), session, ledger.sums
        self._inputs = [(each.shape, each.dtype, each.device) for each in inputs]
        self._scaled, self._spare = ledger.scaled, spare

    def start(self) -> None:
        if torch.is_grad_enabled():
            raise GraphError(
                "across ranks, backward cannot itself be differentiated. Use one process for create_graph."
            )
        self._wire.unfinished, self._sums.sealed = self._session, True

    def __call__(self, grads: gates.Grads) -> gates.Grads:
        if self._sums.accounts and not grads:  # The flow's own roll call has said it all.
            answers: list[Any] = [(account, []) for account in self._sums.accounts]
        else:
            own = (self._sums.flush(), [grad is not None for grad in grads])
            answers = self._session.roll_call("ending backward", own)
        self._wire.unfinished = None
        self._wire.settle()
        scale, summed = self._sums.scale, list[torch.Tensor | None]()
        for place, (grad, form) in enumerate(zip(grads, self._inputs, strict=True)):
            summed.append(self._sum(grad, *form) * scale if any(used[place] for _, used in answers) else None)
        weights = self._sums.results([account for account, _ in answers])
        weights += [] if self._spare is None else [torch.zeros_like(self._spare)]
        if self._scaled:
            self._share_overflow(weights)
        return [*summed, *weights]

    def _sum(self, grad: torch.Tensor | None, shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        total = torch.zeros(shape, dtype=dtype, device=self._world.device)
        if grad is not None:
            total += move(grad, total.device)
        if self._world.size > 1:
            dist.all_reduce(total, group=self._world.group(self._world.ranks, "sums"))
        return move(total, device)

    def _share_overflow(self, grads: list[torch.Tensor | None]) -> None:
        """A scaler skips the step and lowers its scale if it sees an infinity, which all ranks must do together."""
        values = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads if grad is not None]
        finite = all(torch.stack([each.isfinite().all() for each in values]).tolist()) if values else True
        if not all(self._session.roll_call("looking for overflow", finite)) and finite:
            place = next(
                (at for at, grad in enumerate(grads) if grad is not None and grad.numel() and not grad.is_sparse), None
            )
            if place is not None:
                grads[place] = torch.full_like(grads[place], math.inf)  # type: ignore[arg-type]


class Ledger:
    """One call's stand-ins for weights. `used` are the tensors that its steps hold, in program order.

    If the call is `scaled`, a `GradScaler` may be looking for infinities.
    """

    def __init__(self, register: Register, used: Sequence[torch.Tensor], *, scaled: bool) -> None:
        self._register, self.scaled, world = register, scaled, register.world
        self._device, self._trained, self._lent = world.device, dict[int, Trained](), dict[int, torch.Tensor]()
        every = {id(each): each for each in [*used, *[holding.seen for holding in register.holdings]]}
        extra = len(register.holdings)
        for key, tensor in every.items():
            holding, number = register.find(tensor), register.number(tensor)
            if not (tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled()):
                continue
            if holding is None or number is None:
                self._trained[key], extra = Trained(extra, tensor, world.ranks), extra + 1
            elif world.rank in holding.ranks:
                ranks = (world.rank,) if register.is_sliced(holding) else holding.ranks
                self._trained[key] = Trained(number, holding.own, ranks)
        self.sums = Sums(world, list(self._trained.values())[::-1])
        self.root: Any = None  # The call's first token.
        self.streamed = False

    def account(self) -> dict[tuple[int, ...], list[int]]:
        """The weights whose gradients each group of ranks is to sum."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for weight in self.sums.weights:
            groups.setdefault(weight.ranks, []).append(weight.number)
        return groups

    def is_shared(self, tensor: torch.Tensor) -> bool:
        """Whether other ranks have a say in its gradient, so that even a whole step must borrow it."""
        weight = self._trained.get(id(tensor))
        return weight is not None and (len(weight.ranks) > 1 or self.scaled)

    def shares_any(self) -> bool:
        return any(len(weight.ranks) > 1 for weight in self.sums.weights)

    def stream(self, streamed: bool) -> None:
        """In a streamed flow each micro-batch has a backward of its own, and adds to a leaf."""
        if streamed or self.streamed:
            self._lent.clear()
            self.sums.lent.clear()
        self.streamed = streamed

    def lend(self, originals: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What this rank holds of each tensor."""
        wanted = {id(each): self._trained[id(each)] for each in originals if id(each) in self._trained}
        new = {key: weight for key, weight in wanted.items() if key not in self._lent}
        if self.streamed:
            self._lent.update({key: self._leaf(weight) for key, weight in new.items()})
            self.sums.lent.update(weight.number for weight in wanted.values())
        elif new:
            with torch.enable_grad():  # It is kept for the whole call, and a step may have switched gradients off.
                loans = _Loan.apply(self.root, self.sums, list(new.values()), self._device)
            self._lent.update(zip(new, loans, strict=True))
            self.sums.lent.update(weight.number for weight in new.values())
        return [self._lent[id(each)] if id(each) in wanted else self._untrained(each) for each in originals]

    def _untrained(self, tensor: torch.Tensor) -> torch.Tensor:
        holding = self._register.find(tensor)
        return move(tensor if holding is None else holding.own, self._device)

    def _leaf(self, weight: Trained) -> torch.Tensor:
        leaf = self.sums.leaves[weight.number] = move(weight.own.detach(), self._device).requires_grad_()
        leaf.register_post_accumulate_grad_hook(functools.partial(_returned, self.sums, weight.number))
        return leaf


def _returned(sums: Sums, number: int, _: torch.Tensor) -> None:
    sums.returned(number)
