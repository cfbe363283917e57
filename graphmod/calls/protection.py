"""Keeping a node that works in place from changing a value that something else reads.

A node is a value, as in nngraph. That leaves no hidden order between branches, so every plan gives one result.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from graphmod import internals
from graphmod.calls.arguments import Loan
from graphmod.errors import GraphError
from graphmod.ir import standard
from graphmod.ir.steps import Invocation, Lowered, Step, count_readers, private_values
from graphmod.ir.structure import Ref
from graphmod.tables import leaves, map_type

Function = Callable[..., Any]
_TRAINING = operator.attrgetter("training")


def copy_operands(operands: Sequence[Any], places: Collection[int]) -> list[Any]:
    """Copy the tensors of some operands. A tensor that occurs twice stays one tensor."""
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.clone()
        return copies[id(tensor)]

    return [map_type(torch.Tensor, copy, value) if place in places else value for place, value in enumerate(operands)]


def on_copies(function: Function, places: Collection[int]) -> Function:
    return (lambda *operands: function(*copy_operands(operands, places))) if places else function


def _noting_errors(title: str, node: weakref.ref[Any], *grads: Any) -> Any:
    try:
        context: Any = node()
        return type(context).apply(context, *grads)
    except Exception as error:
        error.add_note(f"in the backward pass of {title}")
        raise


def _label_custom_backwards(title: str, result: Any, operands: Sequence[Any]) -> bool:
    """Make errors in the backward of a user's `autograd.Function` name the node. Returns whether there is any."""
    seen = {tensor.grad_fn for tensor in leaves(operands, torch.Tensor)} | {None}
    pending, found = [tensor.grad_fn for tensor in leaves(result, torch.Tensor)], False
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            if internals.is_custom_backward(node):
                found = True
                vars(node).setdefault("apply", functools.partial(_noting_errors, title, weakref.ref(node)))
    return found


class Opaque:
    """A call of the user's own code. Its first call, made on copies, shows whether it writes its operands."""

    def __init__(self, step: Step, exposed: list[int], lent: list[int], shared: bool) -> None:
        self._step, self._call, self._exposed, self._lent, self._shared = step, Invocation(step), exposed, lent, shared
        self._modules = step.modules
        self._writes: dict[tuple[bool, ...], bool] = {}
        self._plain_backward: set[tuple[bool, ...]] = set()

    def __call__(self, *operands: Any) -> Any:
        # What the caller lends may be written, unless it needs a gradient: then autograd might refuse.
        exposed = self._exposed
        if self._lent:
            exposed = exposed + [place for place in self._lent if getattr(operands[place], "requires_grad", False)]
        mode = (len(exposed) > len(self._exposed), *map(_TRAINING, self._modules))
        writes, given, loan = self._writes.get(mode), operands, None
        if not exposed and mode in self._plain_backward:
            return self._call(*operands)
        if writes is not False and exposed:
            grad = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(grad):  # Inference tensors count no writes.
                given = tuple(copy_operands(operands, exposed))
            loan = Loan(operands, given)
        tensors = [each for place in exposed for each in leaves(given[place], torch.Tensor) if not each.is_inference()]
        before = list(map(internals.version, tensors))
        result = self._call(*given)
        if loan:
            loan.settle(tensors=False)
        self._writes[mode] = wrote = bool(writes) or list(map(internals.version, tensors)) != before
        if wrote and writes is False and self._shared:
            raise GraphError(
                f"{self._step.title} changed its input in place, as it had not before, and other nodes read that value."
                " Repeat the call: from now on it gets a copy."
            )
        if (
            mode not in self._plain_backward
            and any(tensor.requires_grad for tensor in leaves(result, torch.Tensor))
            and not _label_custom_backwards(self._step.title, result, operands)
        ):
            self._plain_backward.add(mode)
        return result


class Protection:
    """Knows which values of a lowered graph may be overwritten."""

    def __init__(self, lowered: Lowered) -> None:
        self._readers = count_readers(lowered.steps, leaves([lowered.outputs, lowered.taps], Ref))
        self.private = private_values(lowered.steps, self._readers)
        self.stored = {stored.ref for stored in lowered.stored}
        self.lent = lowered.lent_inputs()

    def needs_copy(self, step: Step, kept: Collection[Ref] = ()) -> bool:
        """Whether a standard step would overwrite a value that it must not."""
        safe = not step.recompute and all(ref in self.private and ref not in kept for ref in step.operands[:1])
        return not safe and standard.writes_first_operand(step.target, step.args, step.kwargs)

    def endangered(self, step: Step) -> list[Ref]:
        """The operands that a step may overwrite and must not, where no trial can show that it does."""
        if step.is_standard():
            return list(step.operands[:1]) if self.needs_copy(step, step.operands) else []
        return [ref for ref in step.operands if ref not in self.stored and ref not in self.lent]

    def function(self, step: Step, kept: Collection[Ref] = ()) -> Function:
        """A step's call, as a function of its operands. Those that are `kept` will be needed again."""
        if step.is_standard():
            return on_copies(Invocation(step), [0] if self.needs_copy(step, kept) else [])
        private = set() if step.recompute else self.private.intersection(step.operands).difference(kept)
        safe = self.stored | self.lent | private
        places = list(enumerate(step.operands))
        return Opaque(
            step,
            [place for place, ref in places if ref not in safe],
            [place for place, ref in places if ref in self.lent],
            any(self._readers[ref] > 1 for ref in step.operands),
        )
