"""The processes of one job, and the process groups through which they talk."""

import contextlib
import datetime
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

from graphmod.devices import CPU, Devices, find_devices
from graphmod.errors import PlanError

Purpose = Literal["data", "control"]
FEW = 16  # Up to this many ranks, gloo's all-to-all costs the host half of what its all-gather does.


class World:
    """Every rank makes one at the same time, once the default process group exists."""

    def __init__(self, timeout: datetime.timedelta | None = None) -> None:
        self.timeout = timeout  # Of the groups that are made here. None is PyTorch's default.
        self.default: Any = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        kind = torch.accelerator.current_accelerator(check_available=True)
        self.device = CPU
        if kind and f"{kind.type}:" in (backends := dist.get_backend_config()) and f"{kind.type}:gloo" not in backends:
            self.device = torch.device(kind.type, torch.accelerator.current_device_index())
        # The kind of accelerator that the default group leaves unused, until the user asks for the CPU.
        self.unused = None
        if kind and self.device == CPU and dist.Backend.default_device_backend_map.get(kind.type) != "gloo":
            self.unused = kind.type if "gloo" in dist.get_backend_config() else None
        self.ranks = tuple(range(self.size))
        self._groups: dict[tuple[tuple[int, ...], Purpose], Any] = {}
        # Where an error has left a steady step: a mark that is equal on ranks which left it at the same point, and why.
        self.interrupted: tuple[int, str] | None = None
        self.writes = 0  # To sharded tensors since the last vote, which all ranks must make alike.
        self.factors = 0.0  # The sum of the numbers that those were given, such as learning rates.
        self.apart = False  # In a step, where each rank runs code of its own, and so none can gather a tensor.
        self.control = self.group(self.ranks, "control")
        self.devices: tuple[str, ...] = tuple(self.all_gather_object(str(self.device)))
        self.group(self.ranks, "data")

    def group(self, ranks: Sequence[int], purpose: Purpose) -> Any:
        """The group of these ranks, in rising order. The first call must be made by all ranks, in the same order.

        `"data"` is on the device, and `"control"` on the host. NCCL takes time and memory to open a communicator, and
        waits for all its ranks. So that is done here, and the data of all ranks goes through the default group.
        """
        key = (tuple(ranks), purpose)
        if key not in self._groups:
            if purpose == "control":
                group = dist.new_group(
                    list(ranks), self.timeout, None if "cpu:" in dist.get_backend_config() else "gloo"
                )
            else:
                group = self.default if len(ranks) == self.size else dist.new_group(list(ranks), self.timeout)
                if self.rank in ranks and self.device != CPU:
                    dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            self._groups[key] = group
        return self._groups[key]

    def make_groups(self, ranks: tuple[int, ...], degree: int) -> None:
        """For the collectives inside a stage: among its ranks, and along both axes of its mesh."""
        groups = [ranks[first : first + degree] for first in range(0, len(ranks), degree) if degree > 1]
        for each in [ranks, *groups]:
            self.group(each, "data")
            self.group(each, "control")
        for lane in range(degree if len(groups) > 1 else 0):
            self.group(ranks[lane::degree], "data")

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        if timeout != self.timeout:
            self.timeout = timeout
            for (ranks, _), group in self._groups.items():
                if self.rank in ranks and group is not self.default:
                    group.set_timeout(timeout)

    def check_devices(self, wanted: Devices) -> None:
        """Refuse to leave accelerators idle only because the user's process group cannot reach them."""
        if not self.unused:
            return
        if set(find_devices(wanted, "`devices`")) != {CPU}:
            backend = dist.Backend.default_device_backend_map.get(self.unused, "BACKEND")
            raise PlanError(
                f"this machine has {self.unused} devices, but the process group is gloo's, on which graphmod uses only "
                "the CPU.\n  Let launch make the group, or call torch.accelerator.set_device_index(local_rank) and "
                f"init_process_group('cpu:gloo,{self.unused}:{backend}'). To train on the CPU, pass devices='cpu'."
            )
        self.unused = None

    def note_writes(self, count: int, arguments: Sequence[Any]) -> None:
        self.writes += count
        for each in arguments:
            if type(each) is float:
                self.factors += abs(each)
            elif type(each) is list and each and type(each[0]) is float:
                self.factors += sum(map(abs, each))

    @contextlib.contextmanager
    def working_apart(self) -> Iterator[None]:
        before, self.apart = self.apart, True
        try:
            yield
        finally:
            self.apart = before

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [value] * self.size
        dist.all_gather_object(values, value, self.control)
        return values

    def broadcast_object(self, value: Any, source: int = 0) -> Any:
        box = [value]
        dist.broadcast_object_list(box, source, self.control)
        return box[0]


def start_all_gather(tensor: torch.Tensor, group: Any, size: int) -> tuple[torch.Tensor, Any]:
    """Every rank's tensor, stacked, which is there once the work that comes with it has been waited for."""
    result = tensor.new_empty((size, *tensor.shape))
    if tensor.is_cpu and size <= FEW and tensor.numel() <= 1 << 14:
        return result, dist.all_to_all_single(result, tensor.expand_as(result).contiguous(), group=group, async_op=True)
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # Its name before torch 2.13.
    return result, gather(result.view(-1), tensor.reshape(-1), group=group, async_op=True)


_current: list[World] = []


def current_world(timeout: datetime.timedelta | None = None) -> World | None:
    """The job that this process is a rank of, if any. The first call in a job must be made by all ranks."""
    if not dist.is_available() or not dist.is_initialized():
        _current.clear()  # Its groups close their sockets only once they are dropped.
        return None
    if not _current or _current[0].default is not dist.group.WORLD:
        _current[:] = [World(timeout)]
    elif timeout:
        _current[0].set_timeout(timeout)
    return _current[0]
