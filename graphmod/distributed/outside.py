"""The gradients that enter and leave a call other than through its inputs and results.

A tensor that a node closes over is one more input, and one that a node or a hook keeps is one more result.
"""

import functools
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from graphmod import internals
from graphmod.distributed.effects import Effects
from graphmod.distributed.sharded_tensor import ShardedTensor
from graphmod.errors import GraphError, describe
from graphmod.ir.steps import Step
from graphmod.runtime.blame import upstream
from graphmod.runtime.tape import GradientBox, collecting
from graphmod.sharding.decision import held_tensors
from graphmod.tables import leaves


def _add_gradient(reference: weakref.ref[torch.Tensor], grad: torch.Tensor | None) -> None:
    if (tensor := reference()) is not None and grad is not None:
        with warnings.catch_warnings(action="ignore"):  # That it is no leaf.
            tensor.grad = grad.detach().clone() if tensor.grad is None else tensor.grad + grad.detach()


class Outside:
    """Of one call, which began at the `clock` of autograd."""

    def __init__(self, clock: int, rank: int) -> None:
        self.clock, self._rank = clock, rank
        self.inputs: dict[int, tuple[torch.Tensor, GradientBox]] = {}  # In the same order on every rank.
        self.kept: list[torch.Tensor] = []
        self._boxes: dict[int, GradientBox] = {}
        self._homes: dict[int, int] = {}
        self._effects: list[Effects] = []

    def stand_in(self, step: Step, tensor: torch.Tensor, *, found: bool) -> torch.Tensor:
        """For a tensor that needs a gradient. If it was `found` in the step's state, all ranks know which it is."""
        if self._homes.get(id(tensor), self._rank) != self._rank:
            raise GraphError(
                f"{step.title} reads {describe(tensor)}, which a node on rank {self._homes[id(tensor)]} has kept.\n"
                "  Pass it along an edge, or put both into one module."
            )
        older = tensor.grad_fn is not None and internals.is_older(tensor.grad_fn, self.clock)
        if found and (older or tensor.is_leaf) and not isinstance(tensor, ShardedTensor):
            return collecting(tensor, self._boxes.setdefault(id(tensor), GradientBox()))
        if older or (
            isinstance(tensor, nn.Parameter) and not any(tensor is each for each in held_tensors(step.modules))
        ):
            raise self._unreachable([step], tensor)
        return tensor

    def has_kept(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._homes

    def check_reach(self, steps: Sequence[Step], made: Any, tensors: Iterable[torch.Tensor]) -> None:
        """No stand-in can be slipped to an `autograd.Function`, or to compiled code."""
        wanted = [each for each in tensors if each.requires_grad and id(each) not in self._homes]
        if not wanted or not torch.is_grad_enabled():
            return
        nodes = {get_gradient_edge(each).node: each for each in wanted}
        for node in upstream([each.grad_fn for each in leaves(made, torch.Tensor)], set()):
            if node in nodes:
                raise self._unreachable([step for step in steps if not step.is_standard()], nodes[node])

    def box(self, tensor: torch.Tensor) -> GradientBox:
        """All ranks call this for a tensor that some rank uses a stand-in for."""
        return self.inputs.setdefault(id(tensor), (tensor, self._boxes.setdefault(id(tensor), GradientBox())))[1]

    def keep(self, effects: Effects, tensors: Mapping[int, list[torch.Tensor]]) -> None:
        """Note what each rank has kept in a region."""
        self._effects.append(effects)
        for rank, kept in tensors.items():
            for tensor in kept:
                if tensor.requires_grad and id(tensor) not in self._homes:
                    self._homes[id(tensor)] = rank
                    self.kept.append(tensor)

    def relink(self, linked: Mapping[int, torch.Tensor]) -> None:
        for effects in reversed(self._effects) if self.kept else ():
            effects.relink(linked)
        for tensor in self.kept:
            if tensor.retains_grad and linked[id(tensor)].requires_grad:
                tensor.register_hook(functools.partial(_add_gradient, weakref.ref(linked[id(tensor)])))

    def release(self) -> None:
        self.kept, self._effects = [], []

    @staticmethod
    def _unreachable(steps: Sequence[Step], tensor: torch.Tensor) -> GraphError:
        titles = " or ".join(step.title for step in steps)
        return GraphError(
            f"{titles} reads {describe(tensor)}, which needs a gradient, in a way that other ranks cannot follow.\n"
            "  Make it an argument of the node, or a weight of a module in the graph or of the loss module."
        )
