"""Replicas: a lasting mirror of each module for each worker, given fresh copies of the weights at every call."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.analysis.forms import Cut
from graphmod.analysis.mirror import Attributes, Mirrors, attributes_of, mirror, put_back
from graphmod.analysis.verdict import Verdict, holder, tensor_places
from graphmod.runtime.transfers import broadcast, move


class Replicas:
    """One worker's mirrors."""

    def __init__(self) -> None:
        self.mirrors: Mirrors = {}
        self._settings: dict[int, list[Any]] = {}  # The fingerprint under which each was last brought up to date.

    def sync(self, verdict: Verdict, modules: Sequence[nn.Module]) -> None:
        """`modules` are all those inside the verdict's step, and the verdict holds."""
        if any(self._settings.get(id(module)) is not verdict.settings for module in modules):
            for module in verdict.step.modules:
                mirror(module, self.mirrors)
            self._settings.update(dict.fromkeys(map(id, modules), verdict.settings))

    def attributes(self, modules: Sequence[nn.Module]) -> Attributes:
        """How the replicas of these modules are now."""
        return attributes_of(map(self.of, modules))

    @contextlib.contextmanager
    def rewound(self, modules: Sequence[nn.Module], earlier: Attributes) -> Iterator[None]:
        """Put replicas back as they were for a while, whatever calls have come since."""
        present = self.attributes(modules)
        try:
            put_back(earlier)
            yield
        finally:
            put_back(present)

    def of(self, module: nn.Module) -> nn.Module:
        return self.mirrors[id(module)][1]


class State:
    """The tensors that one step's modules hold."""

    def __init__(self, verdict: Verdict) -> None:
        self.step = verdict.step
        self.modules = list(dict.fromkeys(inner for module in verdict.step.modules for inner in module.modules()))
        self._places = tensor_places(verdict.step.modules)
        self._rnns = [module for module in self.modules if isinstance(module, nn.RNNBase)]
        self._updated = verdict.buffers

    def tensors(self) -> list[torch.Tensor]:
        return [holder(module, table)[name] for module, table, name in self._places]

    def updated(self) -> list[torch.Tensor]:
        """The buffers that the step writes."""
        return [held[name] for held, name in self._updated]

    @contextlib.contextmanager
    def bound(
        self, replicas: Replicas, originals: list[torch.Tensor], copies: dict[int, torch.Tensor]
    ) -> Iterator[None]:
        """Lend the replicas their copies. Afterwards only autograd holds those, so backward frees them."""
        try:
            self._bind(replicas, [copies[id(tensor)] for tensor in originals])
            for rnn in self._rnns:
                weights = list(internals.parameters_of(rnn).values())
                if weights and weights[0].device != copies[id(weights[0])].device:
                    self._flatten(replicas.of(rnn))
            yield
        finally:
            self._bind(replicas, originals)

    def _bind(self, replicas: Replicas, tensors: list[torch.Tensor]) -> None:
        for (module, table, name), tensor in zip(self._places, tensors, strict=True):
            holder(replicas.of(module), table)[name] = tensor
        for rnn in self._rnns:
            internals.forget_rnn_weights(replicas.of(rnn))

    @staticmethod
    def _flatten(rnn: Any) -> None:
        """cuDNN wants one block. This moves the copies in place, so it must not happen again once one is in use."""
        weights = [weight for weight in internals.parameters_of(rnn).values() if weight is not None]
        if len(set(map(internals.storage_id, weights))) > 1:
            nn.RNNBase.flatten_parameters(rnn)


def broadcast_and_reduce(states: Sequence[State], cut: Cut) -> list[dict[int, torch.Tensor]]:
    """Each worker's copies of the weights and buffers, by the id of the original.

    In backward, each weight's gradients are summed at its owner. Copying at every call is what makes a replica never
    stale: no version counter sees an edit through `.data` or by a fused optimizer.
    """
    updated = {id(tensor) for state in states for tensor in state.updated()}
    copies: list[dict[int, torch.Tensor]] = [{} for _ in cut.devices]
    for state in states:
        try:
            for tensor in state.tensors():
                if id(tensor) not in copies[0]:
                    for own, copy in zip(copies, broadcast(tensor, cut.devices), strict=True):
                        own[id(tensor)] = copy.clone() if id(tensor) in updated else copy
        except torch.OutOfMemoryError as error:
            error.add_note(f"in copying the weights of {state.step.title} to {', '.join(map(str, cut.devices))}")
            raise
    return copies


def commit_buffers(states: Sequence[State], copies: dict[int, torch.Tensor]) -> None:
    """Every shard made the same updates, so the first one's are the whole batch's."""
    for tensor in {id(tensor): tensor for state in states for tensor in state.updated()}.values():
        tensor.data.copy_(move(copies[id(tensor)].detach(), tensor.device))
