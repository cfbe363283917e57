"""Recording an initialiser that only fills rows with constants or noise, so that any slice can be made alone."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphmod import internals
from graphmod.devices import CPU
from graphmod.distributed.slots import Slots, replaced
from graphmod.sharding.holdings import Share
from graphmod.tables import leaves

_aten = torch.ops.aten
_FILLS = {_aten.uniform_.default, _aten.normal_.default, _aten.fill_.Scalar, _aten.zero_.default}
_VIEWS = {_aten.detach.default, _aten.alias.default, _aten.select.int, _aten.slice.Tensor}
_BLOCK = 1 << 18  # Elements that are drawn from one seed. The blocks are the same under every plan.


@dataclass(frozen=True)
class Fill:
    slots: Slots
    rows: range
    operator: Callable[..., Any]
    args: tuple[Any, ...]

    def apply(self, data: torch.Tensor, share: Share, seed: int) -> None:
        """Fill one rank's share."""
        shape, data = self.slots.tensor.shape[1:], torch.atleast_1d(data)
        held = share.ranges(0, row_count(self.slots.tensor))
        places = list(itertools.accumulate(map(len, held), initial=0))
        columns = Share(tuple(cut for cut in share.cuts if cut[0]))
        step = max(1, _BLOCK // max(1, math.prod(shape)))
        for start in self.rows[::step]:
            stop, block = min(start + step, self.rows.stop), None
            for run, place in zip(held, places, strict=False):
                first, last = max(start, run.start), min(stop, run.stop)
                if first >= last:
                    continue
                if block is None:
                    torch.default_generator.manual_seed(hash((seed, start)))
                    block = self.operator(torch.empty(stop - start, *shape, dtype=data.dtype, device=CPU), *self.args)
                data.narrow(0, place + first - run.start, last - first).copy_(
                    columns.of(block[first - start : last - start])
                )


def row_count(tensor: torch.Tensor) -> int:
    return len(tensor) if tensor.dim() else 1


class _Unrecordable(Exception):
    pass


class _Recorder(internals.TorchDispatchMode):
    """Its stand-ins are not on the meta device, where `nn.init` skips some work. Each has one element a row."""

    def __init__(self, tensors: Sequence[Slots]) -> None:
        super().__init__()
        self.fills: list[Fill] = []
        self.standins = [(slots, slots.dressed(self._standin(slots.tensor))) for slots in tensors]
        self._known = {internals.storage_id(standin): slots for slots, standin in self.standins}

    @staticmethod
    def _standin(tensor: torch.Tensor) -> torch.Tensor:
        strides = [int(dim == 0) for dim in range(tensor.dim())]
        return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=CPU)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator in _VIEWS:
            return operator(*args, **(kwargs or {}))
        if operator not in _FILLS or any(value is not None for value in (kwargs or {}).values()):
            raise _Unrecordable
        view = args[0]
        slots = self._known.get(internals.storage_id(view))
        if slots is None:
            raise _Unrecordable
        whole, start = slots.tensor, view.storage_offset()
        if view.dim() and view.shape[1:] == whole.shape[1:] and view.stride(0) == 1:
            rows = range(start, start + len(view))
        elif view.shape == whole.shape[1:] and not any(view.stride()):
            rows = range(start, start + 1)
        else:
            raise _Unrecordable
        self.fills.append(Fill(slots, rows, operator, tuple(args[1:])))
        return view


def record(initialiser: Callable[[], Any], tensors: Sequence[Slots]) -> list[Fill] | None:
    """What `initialiser` does to the tensors, which it leaves as they are. None if it does more than fill them."""
    recorder = _Recorder(tensors)
    with replaced(recorder.standins):
        storages = [internals.storage_id(standin) for _, standin in recorder.standins]
        try:
            with recorder:
                initialiser()
        except _Unrecordable:
            return None
        held = leaves([slots.get() for slots in tensors], torch.Tensor)
        return recorder.fills if storages == list(map(internals.storage_id, held)) else None
