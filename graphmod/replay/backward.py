"""A replayed call in autograd's graph."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.replay.capture import Capture, Grads
from graphmod.replay.comparison import first_difference
from graphmod.replay.graphs import aside
from graphmod.replay.state import Replays, reason_of
from graphmod.tables import leaves

_MOST_BACKWARDS = 4


@dataclass(eq=False)
class Loan:
    """A capture's memory, from a forward pass until its backward. `ordinary` gives an ordinary step's gradients."""

    capture: Capture
    replays: Replays
    title: str
    weights: list[Tensor]  # Those that backward reads in place.
    ordinary: Callable[[Grads], Grads] | None

    def __post_init__(self) -> None:
        self._number, self._versions = self.capture.replays, list(map(internals.version, self.weights))
        self.capture.lend(self)

    def check(self) -> None:
        if self.capture.replays != self._number:
            raise GraphError(
                f"backward has come to {self.title} a second time, and a later call has replayed them since.\n"
                "  Pass retain_graph=True to the first backward."
            )
        if list(map(internals.version, self.weights)) != self._versions:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation:"
                f" a weight of {self.title}."
            )

    def end(self) -> None:
        """Until the next replay, backward may still come again from other results."""
        if self.capture.borrower() is self:
            self.capture.borrower = lambda: None

    def gradients(self, grads: Grads) -> Grads:
        capture, present = self.capture, tuple(grad is not None for grad in grads)
        ordinary, self.ordinary = self.ordinary, None
        if backward := capture.backwards.get(present):
            return capture.gradients(grads) if self.replays.ended else backward.replay(grads)
        expected = (ordinary or capture.gradients)(grads)
        if present in capture.backwards or len(capture.backwards) == _MOST_BACKWARDS or self.replays.ended:
            return expected
        capture.backwards[present] = None
        try:
            backward = capture.capture_backward(grads)
        except Exception as error:
            self.replays.note(f"The backward pass of {self.title} is not replayed, because it {reason_of(error)}.")
            return expected
        if first_difference(expected, backward.replay(grads), capture.precisions) is None:
            capture.backwards[present] = backward
        else:
            self.replays.end(self.title, "a gradient")
        return expected


class _Through(torch.autograd.Function):
    """Stands for tensors that were computed in a capture's own autograd graph, from `inner` leaves.

    `outer` are the tensors that those leaves stand for.
    """

    @staticmethod
    def forward(ctx: Any, loan: Loan, values: list[Tensor], inner: list[Tensor], *outer: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*outer)
        ctx.loan, ctx.values, ctx.inner = loan, values, inner
        return tuple(each.detach().clone() for each in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        ctx.loan.check()
        return None, None, None, *_eagerly(ctx.loan, ctx.values, ctx.inner, ctx.saved_tensors, grads)


def _eagerly(loan: Loan, values: list[Tensor], inner: list[Tensor], outer: Sequence[Tensor], grads: Grads) -> Grads:
    """Backward within a capture's autograd graph. Under `create_graph`, its results can be differentiated in turn."""
    pairs = [
        (value, grad) for value, grad in zip(values, grads, strict=True) if grad is not None and value.requires_grad
    ]
    if not pairs:
        return [None] * len(inner)
    again = torch.is_grad_enabled()
    with aside(loan.capture.device):
        seeds = [grad.detach().clone().requires_grad_(again) for _, grad in pairs]
        roots = [value for value, _ in pairs]
        found = torch.autograd.grad(roots, inner, seeds, retain_graph=True, create_graph=again, allow_unused=True)
    if not again or not (present := leaves(found, Tensor)):
        return [None if each is None else each.clone() for each in found]
    linked = iter(_Through.apply(loan, present, [*inner, *seeds], *outer, *[grad for _, grad in pairs]))
    return [None if each is None else next(linked) for each in found]


class Replayed(torch.autograd.Function):
    """Gives a replay's results their history. `inputs` are the tensors that the capture's leaves stand for."""

    @staticmethod
    def forward(ctx: Any, loan: Loan, results: list[Tensor], *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.loan = loan
        constant = [not each.requires_grad for each in loan.capture.results]
        ctx.mark_non_differentiable(*itertools.compress(results, constant))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        loan: Loan = ctx.loan
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        loan.check()
        if torch.is_grad_enabled() or internals.in_transform() or internals.are_batched(grads):
            found = _eagerly(loan, loan.capture.results, loan.capture.leaves, ctx.saved_tensors, grads)
        else:
            found = loan.gradients(grads)
        if not internals.backward_keeps_graph():
            loan.end()
        return None, None, *found
