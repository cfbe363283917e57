"""Random numbers that differ between shards, and repeat for one seed and plan.

`torch.manual_seed` gives every GPU the same seed, and workers on one device would race for its generator. So each
random operation borrows the generator, seeded from its place in the program, and gives it back unchanged.
"""

import contextlib
import re
import threading
from collections.abc import Callable, Iterable, Iterator

import torch

from graphmod import internals
from graphmod.devices import CPU

_borrowed, _rewound = threading.RLock(), threading.RLock()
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


def rewinder(devices: Iterable[torch.device]) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Within what it returns, generators are as they are now. Backward's threads may share one, so they take turns."""
    others = sorted(set(devices) - {CPU}, key=str)

    def states() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *[torch.get_device_module(each).get_rng_state(each) for each in others]]

    def put(saved: list[torch.Tensor]) -> None:
        torch.set_rng_state(saved[0])
        for device, state in zip(others, saved[1:], strict=True):
            torch.get_device_module(device).set_rng_state(state, device)

    @contextlib.contextmanager
    def rewound() -> Iterator[None]:
        with _rewound:
            present = states()
            try:
                put(earlier)
                yield
            finally:
                put(present)

    earlier = states()
    return rewound


class Seed:
    """One number from the CPU's generator, for one run of a region. It is drawn only if some shard needs it."""

    def __init__(self, value: int | None = None) -> None:
        self._value, self.uses = value, 0

    @contextlib.contextmanager
    def at(self, device: torch.device, *place: int) -> Iterator[None]:
        with _borrowed, contextlib.ExitStack() as stack:
            if self._value is None:
                self._value = draw()
            self.uses += 1
            seed = hash((self._value, *place)) % (1 << 62)
            generators = [torch.default_generator]
            if device != CPU:
                backend = torch.get_device_module(device)
                if hasattr(backend, "default_generators"):
                    generators.append(backend.default_generators[device.index])
                elif hasattr(backend, "manual_seed"):
                    stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
                    backend.manual_seed(seed)
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            yield
