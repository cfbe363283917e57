"""`Hardware`: devices and links as numbers, so that one can plan for machines that are not at hand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from graphmod.errors import PlanError, count

_SPEEDS = ("flops", "memory_bandwidth", "link_bandwidth", "network_bandwidth")
_PER_DEVICE = ("memory", "flops", "memory_bandwidth")
_DELAYS = ("link_latency", "network_latency")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Devices on one machine or several. Speeds are what is reached in practice, not the data sheet's.

    Where devices differ, `memory`, `flops` and `memory_bandwidth` may each be a sequence with a number for each.

    Args:
        devices: How many there are in all.
        memory: Bytes on each. None for no limit.
        flops: Floating-point operations a second, in large matrix products of the precision that is planned for.
        memory_bandwidth: Bytes a second, within a device.
        link_bandwidth: Bytes a second, between two devices of one machine.
        link_latency: Seconds for the smallest message between them.
        machines: The devices are divided evenly over this many, in order.
        network_bandwidth: Bytes a second, from a device to one in another machine.
        network_latency: Seconds for the smallest message between them.
        network_adapters: How many a machine has, each of that bandwidth. Its devices share them.
        kind: PyTorch's name for the devices' type.
        ranks: Whether each device has a process, as under `launch`. That is always so with several machines.
    """

    devices: int
    memory: float | Sequence[float] | None = None
    flops: float | Sequence[float] = 2e13
    memory_bandwidth: float | Sequence[float] = 6e11
    link_bandwidth: float = 1.2e10
    link_latency: float = 1e-5
    machines: int = 1
    network_bandwidth: float = 3e9
    network_latency: float = 3e-5
    network_adapters: int = 1
    kind: str = "cuda"
    ranks: bool = False

    def __post_init__(self) -> None:
        for name in ("devices", "machines", "network_adapters"):
            self._require(name, Integral, 1, "a whole number of at least 1")
        for name in (*_SPEEDS, *["memory"] * (self.memory is not None)):
            self._require(name, Real, 1, "a finite number of at least 1")
        for name in _DELAYS:
            self._require(name, Real, 0, "a finite number of seconds, 0 or more")
        if self.devices % self.machines:
            raise PlanError(f"Hardware cannot divide {self.devices} devices evenly over {self.machines} machines.")
        if not isinstance(self.kind, str) or not self.kind.isidentifier():
            raise PlanError(f"Hardware's `kind` is a type of device, such as 'cuda' or 'cpu', not {self.kind!r}.")

    def _require(self, name: str, kind: type, least: int, wanted: str) -> None:
        given = getattr(self, name)
        values: dict[str, Any] = {name: given}
        if name in _PER_DEVICE and isinstance(given, Sequence) and not isinstance(given, str | bytes):
            if len(given) != self.devices:
                raise PlanError(
                    f"Hardware's `{name}` has {count(len(given), 'number')} for {count(self.devices, 'device')}."
                    " Give one for each, or a single number for all."
                )
            object.__setattr__(self, name, tuple(given))
            values = {f"{name}[{place}]": each for place, each in enumerate(given)}
        for title, value in values.items():
            if isinstance(value, bool) or not (isinstance(value, kind) and least <= values[title] < math.inf):
                raise PlanError(f"Hardware's `{title}` must be {wanted}, but is {value!r}.")


def per_device(figure: float | Sequence[float], devices: int) -> tuple[float, ...]:
    return tuple(figure) if isinstance(figure, Sequence) else (figure,) * devices


def fastest(speed: float | Sequence[float]) -> float:
    return max(per_device(speed, 1))


@dataclass(frozen=True)
class Cluster:
    """The workers that a plan is made for. Those of one process that have the same device share its memory."""

    hardware: Hardware
    devices: tuple[str, ...]
    capacities: tuple[int | None, ...]
    ranks: bool
    lanes: int = 1  # How many workers can compute on the same device at once.
    overlap: float = 1.0  # The share of a sum of gradients that can go on behind backward.
    drift: float = 0.0  # The standard deviation of a worker's time for the same work, as a share of it.
    # Where devices differ: how many times as long as the job's costs say each takes for arithmetic, and for bytes.
    slowness: tuple[tuple[float, float], ...] = ()
    shares: tuple[float, ...] = ()  # Of the rows, in the candidate that is being simulated.
    degree: int = 1  # So many neighbouring workers then have the same rows.
    level: float = math.inf  # Sizes are worked out for the workers with at most this share.

    @property
    def bandwidth(self) -> float:
        """Bytes a second within a device."""
        return fastest(self.hardware.memory_bandwidth)

    def pace(self, worker: int, arithmetic: float) -> float:
        """How many times as long a worker takes for work of which this share is arithmetic."""
        computing, moving = self.slowness[worker] if self.slowness else (1.0, 1.0)
        return moving + (computing - moving) * arithmetic

    def rooms_differ(self) -> bool:
        """By more than the free memory of equal devices does."""
        sizes = [capacity or math.inf for capacity in self.capacities]
        return max(sizes) > 1.05 * min(sizes)

    def pool(self, worker: int) -> int | str:
        """Equal for workers that share their memory."""
        return worker if self.ranks else self.devices[worker]

    def machine(self, worker: int) -> int:
        return worker * self.hardware.machines // self.hardware.devices

    def link(self, workers: Sequence[int]) -> tuple[float, float]:
        """The latency and the seconds a byte of the slowest link among some workers."""
        hardware = self.hardware
        if self.machine(min(workers)) != self.machine(max(workers)):
            return hardware.network_latency, 1 / hardware.network_bandwidth
        if not self.ranks and len({self.devices[worker] for worker in workers}) == 1:
            return 0.0, 0.0
        return hardware.link_latency, 1 / hardware.link_bandwidth

    def straggling(self, workers: float) -> float:
        """How many times the mean the slowest of so many workers takes. This fits the maximum of normal variables."""
        return 1 + self.drift * max(0, math.sqrt(2 * math.log(max(1, workers))) - 0.6)

    def bucketing(self, size: float) -> float:
        """Seconds to put gradients into a bucket. A CPU's buckets are fresh pages, which take longer than the copy."""
        return (12 if self.hardware.kind == "cpu" else 2) * size / self.bandwidth

    def collective(self, workers: Sequence[int], size: float, beside: int = 1) -> float:
        """Seconds to gather, or to sum and scatter, a tensor of `size` bytes in all. An all-reduce takes two.

        Its workers are `beside` apart, and those in between make the same collective at the same time. Its rings
        leave a machine through as many adapters as it has devices there, and go on over the links inside.
        """
        hardware, (latency, pace) = self.hardware, self.link((workers[0], workers[-1]))
        if self.machine(workers[0]) != self.machine(workers[-1]):
            machine = hardware.devices // hardware.machines
            members = max(1, min(len(workers) // 2, machine // beside))
            pace /= min(members, hardware.network_adapters / min(beside, machine))
            pace = max(pace, (members > 1) / hardware.link_bandwidth)
        return latency * math.log2(len(workers)) + size * pace * (1 - 1 / len(workers))
