"""Naming the node at which a backward pass failed, from what it left behind. Nothing is spent while nothing fails."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from graphmod import internals
from graphmod.devices import device_kinds
from graphmod.ir.codegen import Trail
from graphmod.tables import leaves

_OVERWRITTEN = "modified by an inplace operation"


def upstream(roots: Sequence[Any], seen: set[Any]) -> Iterator[Any]:
    pending = list(roots)
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [source for source, _ in node.next_functions]


def _saved(node: Any) -> list[torch.Tensor] | None:
    """The tensors that a node still holds, or None if one was overwritten. Autograd frees them once it has run."""
    try:
        return leaves([getattr(node, name) for name in internals.saved_tensor_names(node)], torch.Tensor)
    except RuntimeError as error:
        return None if _OVERWRITTEN in str(error) else []


def _culprit(error: Exception, roots: Sequence[Any], trail: Trail, freed: bool) -> str | None:
    reached = set(upstream([root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots], set()))
    seen: set[Any] = set()
    owned = [(step, [node for node in upstream(nodes, seen) if node in reached]) for step, nodes in trail]
    named = re.search(r"(?:GPU |\w:)(\d+)", str(error)) if isinstance(error, torch.OutOfMemoryError) else None
    missing = re.search(r"derivative for '?(?:aten::)?(\w+).* not implemented", str(error))
    waiting, unseen = None, dict[str, None]()  # A recomputed step shows nothing of how far backward has come.
    for step, nodes in reversed(owned):
        saved = [] if step.recompute else [_saved(node) for node in nodes]  # Looking would recompute it.
        if (None in saved and _OVERWRITTEN in str(error)) or (
            missing and any(node.name().lower().startswith(missing[1].replace("_", "") + "backward") for node in nodes)
        ):
            return step.title
        devices = [
            tensor.device for tensor in leaves(saved, torch.Tensor) if not named or tensor.device.index == int(named[1])
        ]
        if waiting is None and step.recompute and nodes:
            unseen[step.title] = None
        elif waiting is None and freed and devices:
            waiting = " or ".join([*unseen, step.title]) + (f" on {devices[0]}" if named else "")
    return waiting or " or ".join(unseen)


def without_autocast() -> contextlib.ExitStack:
    """Backward follows the dtypes that forward used."""
    stack = contextlib.ExitStack()
    for kind in device_kinds():
        if torch.is_autocast_enabled(kind):
            stack.enter_context(torch.autocast(kind, enabled=False))
    return stack


def backward(
    roots: Sequence[Any],
    grads: Sequence[Any],
    trail: Trail,
    *,
    retain_graph: bool = False,
    create_graph: bool = False,
    inputs: Sequence[torch.Tensor] | None = None,
) -> None:
    """`torch.autograd.backward`, with a note on any error."""
    try:
        with without_autocast() as stack:
            if create_graph:  # It warns of a cycle through `grad`, which the caller takes away.
                stack.enter_context(warnings.catch_warnings(action="ignore"))
            torch.autograd.backward(roots, grads, retain_graph, create_graph, inputs=inputs)
    except Exception as error:
        noted = any("in the backward pass" in note for note in getattr(error, "__notes__", ()))
        if not noted and (culprit := _culprit(error, roots, trail, not retain_graph)):
            error.add_note(f"in the backward pass of {culprit}")
        raise
