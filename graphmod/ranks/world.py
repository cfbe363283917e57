"""The processes of one job, and the groups through which they talk."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from graphmod.devices import CPU


class World:
    """Every rank makes one at the same time, once the default process group exists.

    Under PyTorch's fake process group it is a `rehearsal`: nothing is sent, and only shapes mean anything.
    """

    def __init__(self) -> None:
        self.default: Any = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        backend = str(dist.get_backend())
        self.rehearsal = "fake" in backend
        kind = torch.accelerator.current_accelerator(check_available=True)
        on_host = backend == "gloo" or self.rehearsal or kind is None
        self.device = CPU if on_host or not kind else torch.device(kind.type, torch.accelerator.current_device_index())
        self.ranks = tuple(range(self.size))
        self._groups: dict[tuple[tuple[int, ...], str], Any] = {}
        self.devices: tuple[str, ...] = tuple(self.all_gather_object(str(self.device)))

    def group(self, ranks: Sequence[int], purpose: str) -> Any:
        """The group of these ranks for one purpose. The first call must be made by all ranks, in the same order.

        Traffic whose order may differ between ranks needs purposes of its own. One for `"control"` is on the host.
        """
        key = (tuple(sorted(ranks)), purpose)
        if key not in self._groups:
            on_host = purpose.startswith("control") and not self.rehearsal
            self._groups[key] = dist.new_group(list(key[0]), backend="gloo" if on_host else None)
        return self._groups[key]

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if not self.rehearsal:
            dist.all_gather_object(values, value, self.group(self.ranks, "control"))
        return values

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        box = [value]
        if not self.rehearsal:
            dist.broadcast_object_list(box, source, self.group(self.ranks, "control"))
        return box[0]


_current: list[World] = []


def current_world() -> World | None:
    """The job that this process is a rank of, if any. The first call in a job must be made by all ranks."""
    if not dist.is_available() or not dist.is_initialized():
        _current.clear()  # Its groups close their sockets only once they are dropped.
        return None
    if not _current or _current[0].default is not dist.group.WORLD:
        _current[:] = [World()]
    return _current[0]
