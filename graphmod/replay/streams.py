"""Putting operators that do not depend on each other on different streams, as they are issued.

Dependencies are read off the storages that operators read and write. So it needs no graph of nodes, and serves
backward as it does forward. Autograd sees one stream.
"""

import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphmod import internals
from graphmod.replay.survey import written_by
from graphmod.tables import leaves

_STREAMS = 6  # Each has a workspace of cuBLAS's.
_MOST_HELD = 256 << 20


@functools.cache
def streams_of(device: torch.device) -> list[torch.Stream]:
    """The first is the one that is captured. At this priority none is also a copy stream, or one of NCCL's."""
    return [torch.Stream(device, priority=-1) for _ in range(_STREAMS)]


class _Launch(NamedTuple):
    stream: int
    time: int
    event: torch.Event
    clock: tuple[int, ...]  # For each stream, the time of its last launch that is sure to have ended before this.


@dataclass
class _Uses:
    """Of one storage. Its `home` is the stream on which it was allocated, unless it was there before."""

    home: int | None
    writer: _Launch | None = None
    readers: dict[int, _Launch] = field(default_factory=dict)  # Each stream's last, since the write.


class Branching(internals.TorchDispatchMode):
    """It is entered on the first of the device's streams, and leaves that one waiting for all the others."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._streams = device, streams_of(device)
        self._uses = weakref.WeakKeyDictionary[torch.UntypedStorage, _Uses]()
        # The allocator hands freed memory straight back to its home stream, though another may still be using it.
        self._held: dict[int, torch.UntypedStorage] = {}
        self._held_bytes = self._time = 0
        self._latest: list[_Launch | None] = [None] * _STREAMS
        self._start: torch.Event

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self) -> Any:
        self._start = self._streams[0].record_event()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._join()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if internals.returns_views(func):
            return func(*args, **kwargs)
        read, written = self._storages((args, kwargs)), self._storages(written_by(func, args, kwargs))
        uses = [self._uses.setdefault(storage, _Uses(None)) for storage in read]
        needs = [each.writer for each in uses if each.writer]
        needs += [reader for storage in written for reader in self._uses[storage].readers.values()]
        stream, clock = self._wait_for(needs)
        torch.accelerator.set_stream(self._streams[stream])
        try:
            result = func(*args, **kwargs)
        finally:
            torch.accelerator.set_stream(self._streams[0])
            self._time = clock[stream] = self._time + 1
            event = self._streams[stream].record_event()
            launch = self._latest[stream] = _Launch(stream, self._time, event, tuple(clock))
        for storage, each in zip(read, uses, strict=True):
            each.readers[stream] = launch
            if each.home not in (None, stream) and id(storage) not in self._held:
                self._held[id(storage)] = storage
                self._held_bytes += storage.nbytes()
        for storage in written:
            self._uses[storage] = _Uses(self._uses[storage].home, launch)
        for storage in self._storages(result):
            self._uses.setdefault(storage, _Uses(stream, launch))
        if self._held_bytes > _MOST_HELD:
            self._join()
        return result

    def _storages(self, value: Any) -> list[torch.UntypedStorage]:
        return [each.untyped_storage() for each in leaves(value, Tensor) if each.device == self._device]

    def _wait_for(self, needs: list[_Launch]) -> tuple[int, list[int]]:
        """Go on where the latest of them is the stream's last launch, or else on the stream that has rested longest."""
        needs = sorted(needs, key=lambda each: -each.time)
        times = [each.time if each else 0 for each in self._latest]
        ends = [each.stream for each in needs if each is self._latest[each.stream]]
        known = [max([each.clock[at] for each in needs], default=0) for at in range(_STREAMS)]
        ends += [at for at in range(_STREAMS) if 0 < times[at] <= known[at]]  # It would wait for those anyway.
        stream = ends[0] if ends else times.index(min(times))
        if (latest := self._latest[stream]) is None and stream:
            self._streams[stream].wait_event(self._start)
        clock = list(latest.clock) if latest else [0] * _STREAMS
        for need in needs:
            if clock[need.stream] < need.time:
                self._streams[stream].wait_event(need.event)
                clock = list(map(max, clock, need.clock))
        return stream, clock

    def _join(self) -> None:
        """Whatever comes next waits for all that has been issued."""
        for launch in filter(None, self._latest[1:]):
            self._streams[0].wait_event(launch.event)
        self._start, self._latest = self._streams[0].record_event(), [None] * _STREAMS
        for uses in self._uses.values():
            uses.writer, uses.readers = None, {}
        self._held, self._held_bytes = {}, 0
