"""Naming the node at which a backward pass failed, from what it left behind. Nothing is spent while nothing fails."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graphmod import internals
from graphmod.runtime.call import Trail


def _upstream(roots: Sequence[Any], seen: set[Any]) -> Iterator[Any]:
    pending = list(roots)
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [source for source, _ in node.next_functions]


def _saved_state(node: Any) -> str | None:
    """Autograd frees a node's saved tensors once it has run."""
    state = None
    for name in internals.saved_tensor_names(node):
        try:
            if getattr(node, name) is not None:
                state = "waiting"
        except RuntimeError as error:
            return "overwritten" if "inplace operation" in str(error) else "done"
    return state


def _culprit(error: Exception, roots: Sequence[torch.Tensor], trail: Trail, freed: bool) -> str | None:
    reached = set(_upstream([root.grad_fn for root in roots], set()))
    seen: set[Any] = set()
    owned = [(step, device, list(_upstream(nodes, seen))) for step, device, nodes in trail]
    named = re.search(r"(?:GPU |\w:)(\d+)", str(error)) if isinstance(error, torch.OutOfMemoryError) else None
    waiting = None
    for step, device, nodes in reversed(owned):
        # Looking at a recomputed step's tensors would run it again.
        states = {_saved_state(node) for node in nodes if node in reached and not step.recompute}
        missing = any(node.name().lower().rstrip("0123456789") == "notimplemented" for node in nodes if node in reached)
        if ("overwritten" in states and "inplace operation" in str(error)) or (
            missing and "not implemented" in str(error)
        ):
            return f"{step.title} on {device}"
        if waiting is None and freed and "waiting" in states and (not named or device.index == int(named[1])):
            waiting = f"{step.title} on {device}"
    return waiting


def backward(roots: Sequence[torch.Tensor], grads: Sequence[Any], trail: Trail, *, retain_graph: bool = False) -> None:
    """`torch.autograd.backward`, with a note on any error."""
    try:
        torch.autograd.backward(roots, grads, retain_graph=retain_graph)
    except Exception as error:
        noted = any("in the backward pass" in note for note in getattr(error, "__notes__", ()))
        if not noted and (culprit := _culprit(error, roots, trail, not retain_graph)):
            error.add_note(f"in the backward pass of {culprit}")
        raise
