"""One node of a whole stage. It sees the whole batch, and runs on the user's own modules."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.calls.arguments import Loan
from graphmod.calls.call import Call, gather
from graphmod.calls.colocation import Colocation
from graphmod.calls.protection import Function, Protection
from graphmod.calls.recompute import recomputed
from graphmod.devices import CPU, accelerators
from graphmod.ir.codegen import Trail
from graphmod.ir.steps import Step
from graphmod.sharding.decision import pads_with_zeros
from graphmod.sharding.propagation import Batch
from graphmod.sharding.shards import Shards
from graphmod.sharding.transfers import move, on_device
from graphmod.tables import LITERALS, leaves
from graphmod.tracing.audit import audit
from graphmod.tracing.calls import shapes_key
from graphmod.tracing.entry_check import EntryCheck
from graphmod.tracing.specs import TensorSpec

Aid = Callable[[], contextlib.AbstractContextManager[Any]]
# For a step on a device, with its stored operands and whether function modes may be used: what it is to run within,
# also when it is recomputed, and what stands for those operands.
Surroundings = Callable[[Step, torch.device, list[Any], bool], tuple[Aid, list[Any]]]
_MOST_SHAPES = 4096


@dataclass(slots=True)
class Turn:
    """One run of a whole stage. If that is checkpointed, `replay` gathers how to repeat each step."""

    call: Call | None  # None when it runs again.
    trail: Trail | None = None
    surroundings: Surroundings | None = None
    replay: dict[Step, Function] | None = None


def send(turn: Turn, value: Any, device: torch.device) -> Any:
    """The whole value on `device`."""
    return gather(turn.call, value, device)


def leave_table(turn: Turn, value: Any, batch: Batch) -> Any:
    """Return to the input's device what ran whole. Shards go there only if and when they are gathered."""
    return value if leaves(value, Shards) else gather(turn.call, value, batch.home, keep_lengths=True)


class Compiled(nn.Module):
    """The base of a module that runs compiled code of graphmod's making."""


class _Strays:
    """Finds out for which calls a node keeps to one device by itself, and so needs no `Colocation`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._check: EntryCheck | None = None
        self._watched = False
        self._safe: set[Hashable] = set()

    def key(self, device: torch.device, operands: Sequence[Any]) -> Hashable | None:
        if self._watched or not all(isinstance(leaf, (torch.Tensor, *LITERALS)) for leaf in leaves(operands)):
            return None
        if self._check is None or not self._check.holds():
            self._safe.clear()
            self._check = EntryCheck()
            self._watched = audit(self._step, self._check) is not None
            self._check.seal()
        places = [(tensor.device, tensor.dtype) for tensor in leaves(operands, torch.Tensor)]
        return None if self._watched else (device, torch.is_grad_enabled(), shapes_key(operands), *places)

    def is_safe(self, key: Hashable | None) -> bool:
        return key in self._safe

    def note(self, key: Hashable | None, needed: bool) -> None:
        if key is None:
            return
        assert self._check
        if needed or not self._check.holds():
            self._watched = True
        elif len(self._safe) < _MOST_SHAPES:
            self._safe.add(key)


class WholeCall:
    """It runs on `pin`, else where its weights are, else where its operands are, if that is among `devices`.

    A weight that lives elsewhere is copied, if it is `borrowed`. Otherwise operations go to their weights.
    """

    def __init__(
        self,
        step: Step,
        function: Function,
        protection: Protection,
        pin: torch.device | None,
        devices: tuple[torch.device, ...],
        borrowed: bool,
    ) -> None:
        self._step, self._function, self.pin, self.devices, self._borrowed = step, function, pin, devices, borrowed
        self._stored = [place for place, ref in enumerate(step.operands) if ref in protection.stored]
        self._lent = [place for place, ref in enumerate(step.operands) if ref in protection.lent]
        inner = list(dict.fromkeys(each for module in step.modules for each in module.modules()))
        self._tables = [table for each in inner for table in internals.tensor_tables(each) if table]
        packs = step.target is nn.utils.rnn.pack_padded_sequence
        self.keeps_lengths = packs or any(isinstance(module, nn.RNNBase) for module in inner)
        self._compiled = isinstance(step.target, Compiled) or any(
            internals.is_compiled(module) or internals.has_compiled_call(module) for module in inner
        )
        self._encodes = any(isinstance(module, nn.TransformerEncoder) for module in inner)
        self._one_device = not accelerators()
        self._only_calls = self._one_device and not step.recompute
        self._strays = _Strays(step) if packs or not step.is_standard() else None

    def weights(self) -> list[torch.Tensor]:
        return [tensor for table in self._tables for tensor in table.values() if tensor is not None]

    def __call__(self, turn: Turn, *operands: Any) -> Any:
        if (call := turn.call) is None:
            assert turn.replay is not None
            return turn.replay[self._step](*operands)
        if self._only_calls and turn.surroundings is turn.replay is None and set(map(type, operands)) <= {torch.Tensor}:
            return self._function(*operands)
        device, given = self._device(operands), list(operands)
        run: Function = functools.partial(self._run, device)
        if turn.surroundings:
            stored = [operands[place] for place in self._stored]
            aid, stored = turn.surroundings(self._step, device, stored, not self._shuns_modes())
            run = functools.partial(_within, aid, run)
            for place, value in zip(self._stored, stored, strict=True):
                given[place] = value
        if turn.replay is not None:
            stand_ins = {place: given[place] for place in self._stored}
            turn.replay[self._step] = functools.partial(self._again, run, device, stand_ins)
        elif self._step.recompute:
            run = recomputed([self._step], run, [device])
        sent = list(given)
        for place, value in enumerate(given):
            if place not in self._lent:
                sent[place] = gather(call, value, device, self.keeps_lengths)
        return self._lending(call, device, run, sent) if self._lent else run(*sent)

    def _again(self, run: Function, device: torch.device, stand_ins: dict[int, Any], *operands: Any) -> Any:
        given = [stand_ins.get(place, value) for place, value in enumerate(operands)]
        return run(*[gather(None, value, device, self.keeps_lengths) for value in given])

    def _lending(self, call: Call, device: torch.device, run: Function, operands: list[Any]) -> Any:
        """Run code that may change the caller's arguments, which have yet to be fetched."""
        grad, sent = torch.is_grad_enabled(), list(operands)
        with torch.inference_mode(False), torch.set_grad_enabled(grad):  # Inference tensors count no writes.
            for place in self._lent:
                sent[place] = gather(call, operands[place], device, self.keeps_lengths)
        loan = Loan(operands, sent)
        result = run(*sent)
        for tensor in loan.settle(tensors=True):
            call.sent.pop(tensor, None)
        return result

    def _device(self, operands: Sequence[Any]) -> torch.device:
        if self.pin:
            return self.pin
        if not self._borrowed:
            for table in self._tables:
                for tensor in table.values():
                    if tensor is not None:
                        return tensor.device
            if self._stored:
                return operands[self._stored[0]].device
        held = [leaf.spec if isinstance(leaf, Shards) else leaf for leaf in leaves(operands, (torch.Tensor, Shards))]
        near = [leaf.device for leaf in held if isinstance(leaf, torch.Tensor | TensorSpec)]
        if self.devices:
            return next((device for device in near if device in self.devices), self.devices[0])
        return next((device for device in near if device != CPU), CPU)

    def _shuns_modes(self) -> bool:
        """A function mode would switch off compiled code, or an encoder's fast path and the zeros that it gives."""
        return self._compiled or (self._encodes and pads_with_zeros(self._step.modules, torch.is_grad_enabled()))

    def _run(self, device: torch.device, *operands: Any) -> Any:
        if self._one_device:
            return self._function(*operands)
        weights = self.weights()
        apart = bool({weight.device for weight in weights} - {device})
        with on_device(device):
            if self._shuns_modes():
                with self._weights_lent(device) if apart else contextlib.nullcontext():
                    return self._function(*operands)
            strays = None if apart else self._strays
            key = strays.key(device, operands) if strays else None
            if not apart and (strays is None or strays.is_safe(key)):
                return self._function(*operands)
            with Colocation(device, () if self._borrowed else set(map(id, weights))) as colocation:
                result = self._function(*operands)
            if strays:
                strays.note(key, colocation.needed)
            return result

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


def _within(aid: Aid, function: Function, *operands: Any) -> Any:
    with aid():
        return function(*operands)
