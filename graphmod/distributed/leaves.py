"""The leaves that stand for a rank's weights in its steps, so that gradients are summed before anyone sees them."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from graphmod.calls.replicas import Weights
from graphmod.distributed.sharded_tensor import piece_of
from graphmod.passes.stages import SplitStages
from graphmod.runtime.weights import tensors_of
from graphmod.sharding.transfers import move
from graphmod.tracing.specs import is_dense


class Arrivals:
    """Tells a listener, if there is one, whenever backward has finished a leaf's gradient."""

    def __init__(self) -> None:
        self.listener: Callable[[torch.Tensor], None] | None = None

    def __call__(self, leaf: torch.Tensor, *_: Any) -> None:
        if self.listener:
            self.listener(leaf)


class Leaves:
    """Each shares its weight's memory, and lasts from call to call for as long as they all do."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._by_key: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # The original keeps its id from being reused.
        self._leaves: list[torch.Tensor] = []
        self._owns: list[torch.Tensor] = []
        self._lasting = True
        self._lent: set[int] = set()
        self._hooked: dict[int, Any] = {}  # A leaf's node, and so its hook, lasts only while something holds it.
        self._weights: weakref.WeakKeyDictionary[SplitStages, tuple[int, Weights]] = weakref.WeakKeyDictionary()
        self.arrivals = Arrivals()

    def hold(self) -> bool:
        return self._lasting and all(map(torch.Tensor.is_set_to, self._leaves, self._owns))

    def lend(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's share of a tensor, as steps are to see it."""
        own = piece_of(tensor)
        if not tensor.requires_grad or not tensor.is_leaf:
            self._lasting &= own.device == self._device
            return move(own, self._device)
        if id(tensor) not in self._by_key:
            with torch.inference_mode(False):
                data = move(own.detach(), self._device)
                leaf = nn.Parameter(data) if isinstance(tensor, nn.Parameter) else data.requires_grad_()
            self._by_key[id(tensor)] = tensor, leaf
            self._lasting &= is_dense(own) and own.device == self._device
            self._leaves.append(leaf)
            self._lent.add(id(leaf))
            self._owns.append(own)
        return self._by_key[id(tensor)][1]

    def has_lent(self, leaf: torch.Tensor) -> bool:
        return id(leaf) in self._lent

    def of(self, body: SplitStages) -> Weights:
        """For the stages of this rank."""
        serial, weights = self._weights.get(body, (0, {}))
        if serial != body.serial:
            tensors = [tensor for stage in body.stages if stage.is_here for tensor in tensors_of(stage, body)]
            weights = {id(tensor): self.lend(tensor) for tensor in tensors}
            self._weights[body] = body.serial, weights
        return weights

    def listen_to(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._hooked:
                with torch.inference_mode(False):
                    node = self._hooked[id(leaf)] = get_gradient_edge(leaf).node
                # Unlike a hook on the leaf, it is also called if the gradient is left to a reduce-scatter.
                node.register_hook(functools.partial(self.arrivals, leaf))
