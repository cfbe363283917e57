"""Measured costs: the operators that the stand-ins met are run on the real device, on scratch tensors.

So none of the user's code runs on data, no weight is touched, and a model on the meta device can be measured too.
"""

import contextlib
import dataclasses
import functools
import statistics
import warnings
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from graphmod import internals
from graphmod.costs.links import Links, Probes
from graphmod.costs.meter import Operand, Operation
from graphmod.costs.optimizers import Appetite, make_optimizer
from graphmod.costs.prices import Estimates
from graphmod.costs.speeds import best_times, identity
from graphmod.costs.stopwatch import is_calm, time_once, time_work, typical
from graphmod.costs.store import Store, digest
from graphmod.devices import CPU
from graphmod.distributed.world import World
from graphmod.planner.hardware import Cluster
from graphmod.tables import map_type
from graphmod.tracing.autocast import casting

_MOST_BYTES = 256 << 20
_MOST_SECONDS = 0.5  # Of one operator, as estimated. A longer one keeps the device as busy as the probes do.
_BAR_DELAY = 0.5
# A shared machine's speed drifts from second to second, and a plan must not win because its operators were timed at a
# lucky moment. So all that take a while are timed in turn, several times over.
_ROUNDS, _A_WHILE = 3, 2e-4
_GLANCE = 1e-3  # Seconds of the work by which devices are compared.
_MOST_DRIFT = 0.25  # More than this is a disturbance that will pass.


def _scratch(operand: Operand, device: torch.device) -> torch.Tensor:
    """Zeros are valid as any index, and numbers between 0 and 1 for nearly any function."""
    flat = torch.zeros(operand.extent, dtype=operand.dtype, device=device)
    if operand.dtype.is_floating_point and operand.extent:
        block = flat[:4099].uniform_(0.05, 0.95)
        flat[: len(flat) // len(block) * len(block)].view(-1, len(block))[1:] = block
    return flat.as_strided(operand.shape, operand.strides)


def _replay(operation: Operation, device: torch.device, room: int) -> float:
    """In a step results pile up, so on the CPU each gets fresh pages. As far as there is `room`, they do here too."""
    args, kwargs = map_type(Operand, lambda operand: _scratch(operand, device), operation.arguments)
    kwargs = kwargs | {"device": device} if internals.takes_device(operation.function) else kwargs
    results: deque[Any] = deque(maxlen=max(0, int(room / (1 + operation.footprint)) - 2) * (device == CPU))
    seconds = time_work(lambda: results.append(operation.function(*args, **kwargs)), device)
    piled = len(results) if len(results) != results.maxlen else 0  # A full queue has been freeing them all along.
    return seconds + (time_once(results.clear) / piled if piled else 0)


def _product(side: int, dtype: torch.dtype, device: torch.device, *, best: bool = False) -> float:
    matrix = torch.ones(side, side, dtype=dtype, device=device)
    return time_work(lambda: matrix @ matrix, device, best=best)


def _addition(size: int, device: torch.device, *, best: bool = False) -> float:
    first, second = torch.ones(2, size // 4, dtype=torch.float32, device=device)
    return time_work(lambda: first.add_(second), device, best=best)


def _update(optimizer: Any, size: int, device: torch.device) -> float:
    weight = nn.Parameter(torch.ones(size // 64, 16, dtype=torch.float32, device=device))
    weight.grad = torch.ones_like(weight)
    return time_work(make_optimizer(optimizer, [weight]).step, device)


def _deviation(times: list[float]) -> float:
    return statistics.stdev(times) if len(times) > 1 else 0


def _spread_key(key: str) -> str:
    return f"spread of {key}"


class Measurements(Estimates):
    """All ranks of a `world` measure at once, as they will train. What is too large to try is estimated."""

    name = "measured"

    def __init__(self, cluster: Cluster, world: World | None, optimizer: Any, autocast: torch.dtype | None) -> None:
        super().__init__(cluster)
        self._world, self._optimizer, self._dtype = world, optimizer, autocast or torch.float32
        devices = [torch.device(name) for name in cluster.devices]
        self._device = world.device if world else next((each for each in devices if each != CPU), CPU)
        self._room = min([_MOST_BYTES, *[each // 4 for each in cluster.capacities if each]])
        self._leads = not world or world.rank == 0
        company = f"{cluster.hardware.devices // cluster.hardware.machines} ranks" if world else "one process"
        self._store = Store(self._device, company)
        self._seconds = self._store.read() if self._leads else {}
        if world:
            self._seconds, self._room = world.broadcast_object((self._seconds, self._room))
        self._measure_hardware(Links(cluster, world, self._room))
        self._measure_slowness(devices)

    @staticmethod
    def sizes(rows: int) -> list[int]:
        halves = [-(-rows >> shift) for shift in range(1, rows.bit_length() + 1)]
        return [1, *halves[:3], *halves[3::2]]

    def _probe_sizes(self) -> tuple[int, int]:
        """The side of a product, and the bytes of an addition."""
        side = min(512 if self._device.type == "cpu" else 2048, max(8, int((self._room / 8) ** 0.5)))
        return side, max(64, min(32 << 20, self._room // 2))

    def _measure_hardware(self, links: Links) -> None:
        side, size = self._probe_sizes()
        product, addition = f"product of side {side} in {self._dtype}", f"addition of {size} B"
        self._run(links.probes(), "links", together=True)
        own = {product: functools.partial(_product, side, self._dtype), addition: functools.partial(_addition, size)}
        self._run({key: functools.partial(probe, self._device) for key, probe in own.items()}, "devices")
        figures: dict[str, Any] = links.figures(self._seconds)
        if product in self._seconds and addition in self._seconds:
            figures |= {
                "flops": 2 * side**3 / self._seconds[product],
                "memory_bandwidth": 3 * size / self._seconds[addition],
            }
        self._use(dataclasses.replace(self.hardware, **figures))

    def _measure_slowness(self, devices: list[torch.device]) -> None:
        """A device may be slow only for today, so this is not kept for later runs."""
        world, (side, size) = self._world, self._probe_sizes()
        side = min(side, 8 * max(1, int((self.flops * _GLANCE / 2) ** (1 / 3) / 8)))
        size = min(size, 64 * max(1, int(self.bandwidth * _GLANCE / 3 / 64)))
        dtype, identities = self._dtype, list(map(identity, devices))
        if world:
            reports = world.all_gather_object((identity(self._device), (side, size, dtype)))
            identities, (side, size, dtype) = [each for each, _ in reports], reports[0][1]
        if len(set(identities)) == 1:
            return
        probes = {
            f"{dtype} product": functools.partial(_product, side, dtype),
            "addition": functools.partial(_addition, size),
        }
        first, columns = 0 if world else devices.index(self._device), []
        for name, probe in probes.items():
            keys = [f"{name} on worker {at} of {digest(repr(identities))}" for at in range(len(identities))]
            if not all(key in self._seconds for key in keys):
                times = best_times(identities, functools.partial(self._time_all, probe, devices))
                self._seconds |= (found := dict(zip(keys, times, strict=True)))
                if self._leads:
                    self._store.write(found, lasting=False)
            columns.append([self._seconds[key] / self._seconds[keys[first]] for key in keys])
        slowness = tuple(zip(*columns, strict=True))
        self.slowness = slowness if len(set(slowness)) > 1 else ()

    def _time_all(self, probe: Callable[..., float], devices: list[torch.device]) -> list[float]:
        """If one fails, all count as equal."""
        times: dict[torch.device, float] = {}
        for device in [self._device] if self._world else dict.fromkeys(devices):
            with contextlib.suppress(RuntimeError), casting(device.type, None):
                times[device] = probe(device, best=True)
        found = self._world.all_gather_object(times.get(self._device)) if self._world else list(map(times.get, devices))
        return list(filter(None, found)) if all(found) else [1e-9] * len(found)

    def prepare(self, operations: Collection[Operation], weights: Collection[torch.Tensor]) -> None:
        probes: Probes = {
            digest(each.key): functools.partial(_replay, each, self._device, self._room)
            for each in operations
            if each.footprint <= self._room and super(Measurements, self).seconds(each) <= _MOST_SECONDS
            if internals.operator_namespace(each.function) == "aten"  # Others may do anything with scratch tensors.
        }
        for size in sorted(set(map(self._trial_size, weights))):
            probes[self._update_key(size)] = functools.partial(_update, self._optimizer, size, self._device)
        self._run(probes, "nodes")
        if total := sum(self._seconds.get(key, 0) for key in probes):
            self.drift = min(_MOST_DRIFT, sum(self._seconds.get(_spread_key(key), 0) for key in probes) / total)

    def _trial_size(self, weight: torch.Tensor) -> int:
        """A power of two near the weight's bytes."""
        return 1 << (max(64, min(weight.nbytes, self._room // 4)).bit_length() - 1)

    def _update_key(self, size: int) -> str:
        maker = getattr(self._optimizer, "func", self._optimizer)
        name = f"{getattr(maker, '__module__', '')}.{getattr(maker, '__qualname__', type(maker).__name__)}"
        return f"{name}{getattr(self._optimizer, 'keywords', '')} on {size} B"

    def seconds(self, operation: Operation) -> float:
        return self._seconds.get(digest(operation.key)) or super().seconds(operation)

    def update(self, weight: torch.Tensor, appetite: Appetite) -> float:
        size = self._trial_size(weight)
        if (seconds := self._seconds.get(self._update_key(size))) is None:
            return super().update(weight, appetite)
        return seconds * max(1, weight.nbytes / size) if size >= 1 << 16 else seconds / 4  # Then mostly the step's own.

    def _run(self, probes: Probes, subject: str, *, together: bool = False) -> None:
        """Those that have no result yet. One that fails is left to the estimate, unless ranks run it `together`."""
        missing = {key: probe for key, probe in probes.items() if key not in self._seconds}
        if not missing:
            return
        others = [] if self._device == CPU else [self._device]
        turns, times = list(missing) * (1 if together else _ROUNDS), dict[str, list[float]]()
        bar = tqdm(turns, f"graphmod: measuring {subject}", leave=False, delay=_BAR_DELAY, disable=not self._leads)
        with (
            bar,
            torch.random.fork_rng(others, device_type=self._device.type if others else "cuda"),
            torch.inference_mode(False),
            torch.no_grad(),
            casting(self._device.type, None),  # The operators have their casts already.
            warnings.catch_warnings(action="ignore"),
        ):
            for key in bar:
                if key not in times or min(times[key], default=0) >= _A_WHILE:
                    with contextlib.nullcontext() if together else contextlib.suppress(Exception):
                        times.setdefault(key, []).append(missing[key]())
        found = {key: typical(each) for key, each in times.items() if each}
        found |= {_spread_key(key): 1e-9 + _deviation(times[key]) for key in found if not together}
        self._seconds |= found
        if self._leads:
            # Waiting is part of a link's time, so what a busy machine has shown of one is not kept for later runs.
            self._store.write(found, lasting=not together or self._device != CPU or is_calm())
