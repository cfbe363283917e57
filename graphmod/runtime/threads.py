"""The threads that drive workers, and what they must inherit from the caller."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from graphmod import internals
from graphmod.devices import CPU
from graphmod.sharding.collectives import Abandoned
from graphmod.sharding.transfers import on_device


class CallerState:
    """PyTorch keeps these for each thread, and a new thread starts with none of them."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._grad, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        kinds = {"cpu"} | {device.type for device in devices}
        self._autocast = {kind: torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
        self._cache = torch.is_autocast_cache_enabled()
        self._modes = internals.function_modes()
        self._streams = [torch.accelerator.current_stream(device) for device in set(devices) - {CPU}]

    @contextlib.contextmanager
    def adopted(self) -> Iterator[None]:
        """On the caller's streams, a worker's kernels are ordered after the scatter and before the gather."""
        for stream in self._streams:
            torch.accelerator.set_stream(stream)
        with contextlib.ExitStack() as stack:
            if self._inference:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for kind, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self._cache))
            stack.enter_context(internals.using_function_modes(self._modes))
            yield


class Crew:
    """A lasting thread for each worker but the first, which the caller drives. They end when this is collected."""

    def __init__(self) -> None:
        self._threads: list[ThreadPoolExecutor] = []
        self._process = os.getpid()

    def run(self, task: Callable[[int], None], devices: Sequence[torch.device], fail: Callable[[], None]) -> None:
        """Run `task(worker)` for all workers at once. Returns or raises only when every one has stopped.

        `fail` tells the workers that wait for each other that one of them has failed.
        """
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._threads, self._process = [], os.getpid()
        while len(self._threads) < len(devices) - 1:
            self._threads.append(ThreadPoolExecutor(1, f"graphmod-worker-{len(self._threads) + 1}"))
        state = CallerState(devices)
        errors: list[BaseException] = []

        def work(worker: int) -> None:
            try:
                with state.adopted() if worker else contextlib.nullcontext(), on_device(devices[worker]):
                    task(worker)
            except BaseException as error:
                errors.append(error)
                fail()

        pending: list[Future[None]] = []
        try:
            for worker in range(1, len(devices)):
                pending.append(self._threads[worker - 1].submit(contextvars.copy_context().run, work, worker))
            work(0)
            wait(pending)
        except BaseException:  # Ctrl-C.
            fail()
            wait(pending)
            raise
        try:
            if errors:
                raise min(
                    errors, key=lambda error: (not isinstance(error, KeyboardInterrupt), isinstance(error, Abandoned))
                )
        finally:  # An error's traceback holds this frame, and must not keep the devices' memory in a cycle.
            errors.clear()
