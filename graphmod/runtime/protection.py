"""Keeping a node that works in place from changing a value that something else reads.

A node is a value, as in nngraph. That leaves no hidden order between branches, so every plan gives one result.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.ir import standard
from graphmod.ir.steps import Invocation, Step
from graphmod.ir.structure import Ref
from graphmod.tables import leaves, map_type

Function = Callable[..., Any]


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


def _versions(operands: Sequence[Any], places: Collection[int]) -> list[int]:
    tensors = [tensor for place in places for tensor in leaves(operands[place], torch.Tensor)]
    return [internals.version(tensor) for tensor in tensors if not tensor.is_inference()]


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

    def __init__(self, step: Step, exposed: list[int], shared: bool) -> None:
        self._step, self._call, self._exposed, self._shared = step, Invocation(step), exposed, shared
        self._modules = step.modules
        self._writes: dict[tuple[bool, ...], bool] = {}
        self._plain_backward: set[tuple[bool, ...]] = set()

    def __call__(self, *operands: Any) -> Any:
        mode = tuple([module.training for module in self._modules])
        writes, given = self._writes.get(mode), operands
        if writes is not False:
            grad = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(grad):  # Inference tensors count no writes.
                given = tuple(copy_operands(operands, self._exposed))
        before = _versions(given, self._exposed)
        result = self._call(*given)
        self._writes[mode] = wrote = bool(writes) or _versions(given, self._exposed) != before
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


def protected(step: Step, safe: Collection[Ref], shared: bool) -> Function:
    """A step's call as a function of its operands, of which it may overwrite only the `safe` ones."""
    exposed = [place for place, ref in enumerate(step.operands) if ref not in safe]
    if not step.is_standard():
        return Opaque(step, exposed, shared)
    writes = standard.writes_first_operand(step.target, step.args, step.kwargs)
    return on_copies(Invocation(step), [0] if writes and 0 in exposed else [])
