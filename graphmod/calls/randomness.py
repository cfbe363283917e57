"""Random numbers that differ between shards, and repeat for one seed and plan.

`torch.manual_seed` gives every GPU the same seed, and workers on one device would race for its generator. So each
shard has a stream of its own, which it puts into the generators while it draws.
"""

import contextlib
import copy
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator

import torch

from graphmod import internals
from graphmod.devices import CPU

_shared_lock, _rewound = threading.RLock(), threading.RLock()
# For code that was declared row-wise, where no trace says which calls draw.
MAY_DRAW = re.compile(
    r"dropout|^rand|bernoulli|normal$|uniform|multinomial|exponential|poisson$|cauchy|geometric|gumbel|rrelu|gamma$"
    r"|dirichlet|binomial|attention|^lstm$|^gru$|^rnn_(tanh|relu)$"
)


def draw(generator: torch.Generator | None = None) -> int:
    with internals.no_function_modes():
        return int(torch.randint(1 << 62, (), device=CPU, generator=generator))


def next_draw() -> int:
    """What `draw` would give."""
    return draw(torch.default_generator.clone_state())


class _Generator:
    """The default generator of one device. Whoever changes its state holds its `lock`."""

    def __init__(self, device: torch.device) -> None:
        self.lock = _shared_lock
        self.get_state: Callable[[], torch.Tensor]
        self.set_state: Callable[[torch.Tensor], object]  # It also makes cuDNN's RNNs draw a new state of their own.
        self.manual_seed: Callable[[int], object]
        backend = torch.get_device_module(device)
        if device == CPU or hasattr(backend, "default_generators"):
            if device != CPU:
                backend.init()
                self.lock = threading.RLock()
            own = torch.default_generator if device == CPU else backend.default_generators[device.index]
            self.get_state, self.set_state, self.manual_seed = own.get_state, own.set_state, own.manual_seed
        else:
            self.get_state = functools.partial(backend.get_rng_state, device)
            self.set_state = lambda state: backend.set_rng_state(state, device)
            self.manual_seed = getattr(backend, "manual_seed", torch.default_generator.manual_seed)


_generator = functools.cache(_Generator)


def rewinder(devices: Iterable[torch.device]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Within what it returns, generators are as they are now. Backward's threads may share one, so they take turns."""
    generators = [_generator(device) for device in [CPU, *sorted(set(devices) - {CPU}, key=str)]]

    def put(states: list[torch.Tensor]) -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    @contextlib.contextmanager
    def rewound() -> Iterator[None]:
        with _rewound:
            present = [generator.get_state() for generator in generators]
            try:
                put(earlier)
                yield
            finally:
                put(present)

    earlier = []
    for generator in generators:
        with generator.lock:
            earlier.append(generator.get_state())
            generator.set_state(earlier[-1])
    return rewound


class Seed:
    """One number for one call, which `source` gives only if some stream needs it."""

    def __init__(self, source: Callable[[], int] = draw) -> None:
        self._source = source
        self._value: int | None = None
        self.used = False

    def value(self) -> int:
        if self._value is None:
            with _shared_lock:
                if self._value is None:
                    self._value = self._source()
        self.used = True
        return self._value


class _Stream:
    """Within `with stream:`, the generator of a device gives this stream's next numbers. Blocks may nest."""

    def __init__(self, seed: Seed, device: torch.device, place: tuple[int, ...]) -> None:
        self._seed, self._device, self._place = seed, device, place
        self._state: torch.Tensor | None = None
        self._outer: torch.Tensor
        self.depth = 0

    def __enter__(self) -> None:
        if not self.depth:
            generator, seed = _generator(self._device), self._seed.value()
            generator.lock.acquire()
            self._outer = generator.get_state()
            if self._state is None:
                generator.manual_seed(hash((seed, self._device == CPU, *self._place)) % (1 << 62))
            else:
                generator.set_state(self._state)
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1
        if not self.depth:
            generator = _generator(self._device)
            try:
                self._state = generator.get_state()
                generator.set_state(self._outer)
            finally:
                generator.lock.release()

    def fork(self) -> "_Stream":
        other = _Stream(self._seed, self._device, self._place)
        other._state = self._state
        if self.depth:
            generator = _generator(self._device)
            other._state = generator.get_state()
            generator.set_state(other._state)
        return other


class RandomStream:
    """Within `with stream:`, the generators of the CPU and of `device` give its next numbers.

    The numbers follow from the seed and `place`, and not from how the draws are divided into blocks. A block of
    `stream.on_device` leaves the CPU's generator to others.
    """

    def __init__(self, seed: Seed, device: torch.device, *place: int) -> None:
        self._on_host = _Stream(seed, CPU, place)
        self.on_device = self._on_host if device == CPU else _Stream(seed, device, place)
        self._apart: RandomStream | None = None

    @staticmethod
    def in_group(seed: Seed, device: torch.device, lane: int, *place: int) -> "RandomStream":
        """The workers of a group draw the same numbers for what is replicated, and others `apart` for their pieces."""
        stream = RandomStream(seed, device, *place)
        stream._apart = RandomStream(seed, device, *place, lane)
        return stream

    @property
    def apart(self) -> "RandomStream":
        return self._apart or self

    @property
    def is_active(self) -> bool:
        return self._on_host.depth > 0

    def __enter__(self) -> None:
        self._on_host.__enter__()
        self.on_device.__enter__()

    def __exit__(self, *error: object) -> None:
        self.on_device.__exit__()
        self._on_host.__exit__()

    def fork(self) -> "RandomStream":
        """A stream that will repeat this one's next numbers."""
        other = copy.copy(self)
        other._on_host = other.on_device = self._on_host.fork()
        if self.on_device is not self._on_host:
            other.on_device = self.on_device.fork()
        other._apart = self._apart and self._apart.fork()
        return other
