"""Steps that see the whole batch. They run one after another, on the user's own modules."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.analysis.forms import Form
from graphmod.analysis.verdict import pads_with_zeros
from graphmod.devices import CPU, accelerators
from graphmod.ir.steps import Step
from graphmod.runtime.arguments import Loan
from graphmod.runtime.call import Call, gather, mark_trail
from graphmod.runtime.colocation import Colocation
from graphmod.runtime.protection import Function
from graphmod.runtime.recompute import recomputed
from graphmod.runtime.shards import Shards
from graphmod.runtime.threads import on_device
from graphmod.runtime.transfers import move
from graphmod.tables import leaves, map_leaves


def tap(value: Any) -> Any:
    """The same value as another tensor, so that its gradient is that of this node alone."""

    def alias(leaf: Any) -> Any:
        if isinstance(leaf, Shards):
            return Shards([alias(piece) for piece in leaf.pieces], leaf.form)
        if not isinstance(leaf, torch.Tensor) or not leaf.requires_grad:
            return leaf
        return leaf.view_as(leaf) if leaf.layout is torch.strided and not leaf.is_nested else leaf.clone()

    return map_leaves(alias, value)


def lending(call: Call, fetch: Function, places: list[int], function: Function, operands: Sequence[Any]) -> Any:
    """Call a function that may change the caller's arguments, which are at `places` and have yet to be fetched."""
    grad, sent = torch.is_grad_enabled(), list(operands)
    with torch.inference_mode(False), torch.set_grad_enabled(grad):  # Inference tensors count no writes.
        for place in places:
            sent[place] = fetch(operands[place])
    loan = Loan(list(operands), sent)
    result = function(*sent)
    for tensor in loan.settle(tensors=True):
        call.sent.pop(tensor, None)
    return result


def on_loan(step: "WholeCall", call: Call, device: torch.device, places: list[int], *operands: Any) -> Any:
    """How generated code spells `lending`."""
    fetch = functools.partial(gather, call, device=device, keep_lengths=step.keeps_lengths)
    return lending(call, fetch, places, functools.partial(step, call, device), operands)


def leave_table(call: Call, value: Any, batch: Any) -> Any:
    """Return to the input's device what ran whole. Shards go there only if and when they are gathered."""
    return value if leaves(value, Shards) else gather(call, value, batch.home, keep_lengths=True)


class Compiled(nn.Module):
    """The base of a module that runs compiled code of graphmod's making."""


class WholeCall:
    """`devices` are those of the plan or table, if there is one, and `stored` the places of a graph's own tensors."""

    def __init__(
        self,
        step: Step,
        function: Function,
        pin: torch.device | None,
        devices: tuple[torch.device, ...],
        stored: list[int],
        borrowed: bool,
    ) -> None:
        self._step, self._function, self._pin, self._devices, self._stored = step, function, pin, devices, stored
        self._borrowed = borrowed  # Its weights are the loss's, which are never moved and do not say where it runs.
        inner = list(dict.fromkeys(each for module in step.modules for each in module.modules()))
        self._tables = [table for each in inner for table in internals.tensor_tables(each) if table]
        packs = step.target is nn.utils.rnn.pack_padded_sequence
        self.keeps_lengths = packs or any(isinstance(module, nn.RNNBase) for module in inner)
        self._compiled = isinstance(step.target, Compiled) or any(
            internals.is_compiled(module) or internals.has_compiled_call(module) for module in inner
        )
        self._encodes = any(isinstance(module, nn.TransformerEncoder) for module in inner)
        self._may_stray = (packs or not step.is_standard()) and bool(accelerators())

    def device(self, *operands: Any) -> torch.device:
        """Where it is pinned, else where its weights are, else where its operands are."""
        if self._pin:
            return self._pin
        if not self._borrowed and (weights := self._weights() + [operands[place] for place in self._stored]):
            return weights[0].device
        held = [leaf.form if isinstance(leaf, Shards) else leaf for leaf in leaves(operands, (torch.Tensor, Shards))]
        near = [leaf.device for leaf in held if isinstance(leaf, torch.Tensor | Form)]
        if self._devices:
            return next((device for device in near if device in self._devices), self._devices[0])
        return next((device for device in near if device != CPU), CPU)

    def __call__(self, call: Call, device: torch.device, *operands: Any) -> Any:
        run = functools.partial(self.run, device)
        result = (recomputed([self._step], run, [device]) if self._step.recompute else run)(*operands)
        mark_trail(call.trail, self._step, result)
        return result

    def _weights(self) -> list[torch.Tensor]:
        return [tensor for table in self._tables for tensor in table.values() if tensor is not None]

    def shuns_modes(self) -> bool:
        """A function mode would switch off compiled code, or an encoder's fast path and the zeros that it gives."""
        return self._compiled or (self._encodes and pads_with_zeros(self._step.modules, torch.is_grad_enabled()))

    def run(self, device: torch.device, *operands: Any) -> Any:
        weights = self._weights()
        apart = any(weight.device != device for weight in weights)
        aid: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self.shuns_modes():
            if apart:
                aid = self._weights_lent(device)
        elif apart or self._may_stray:
            aid = Colocation(device, () if self._borrowed else set(map(id, weights)))
        with on_device(device), aid:
            return self._function(*operands)

    @contextlib.contextmanager
    def _weights_lent(self, device: torch.device) -> Iterator[None]:
        """Give the modules copies of their weights on `device` for a while, and keep what they do to their buffers."""
        lent = [(table, name, own) for table in self._tables for name, own in table.items() if own is not None]
        try:
            for table, name, own in lent:
                table[name] = move(own, device)
            yield
        finally:
            for table, name, own in lent:
                if not isinstance(own, nn.Parameter) and table[name] is not own:
                    own.data = move(table[name].detach(), own.device)
                table[name] = own
