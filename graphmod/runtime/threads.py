"""The threads that drive workers, and what they must inherit from the caller."""

import contextlib
import contextvars
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

import torch

from graphmod import internals
from graphmod.analysis.forms import Cut
from graphmod.devices import CPU
from graphmod.runtime.transfers import broadcast


class Abandoned(BaseException):
    """Another worker has failed. Its error is the one to report."""


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the current one, for code that names no index."""
    return contextlib.nullcontext() if device.index is None else torch.accelerator.device_index(device.index)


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


class Waiting(Protocol):
    """Whatever workers wait in, which must learn when one of them has ended."""

    def leave(self, worker: int, *, failed: bool) -> None: ...


class Meeting:
    """Where the workers of one region swap values, in rounds."""

    def __init__(self, workers: int) -> None:
        self.failed = False
        self._posts: list[list[Any]] = [[] for _ in range(workers)]
        self._gone: set[int] = set()
        self._changed = threading.Condition()

    def exchange(self, worker: int, value: Any) -> list[Any] | None:
        """Every worker's value of this round, or None if one of them has finished without giving one."""
        with self._changed:
            self._posts[worker].append(value)
            turn = len(self._posts[worker]) - 1
            self._changed.notify_all()
            while missing := {other for other, posts in enumerate(self._posts) if len(posts) <= turn}:
                if self.failed:
                    raise Abandoned
                if missing & self._gone:
                    return None
                self._changed.wait()
            return [posts[turn] for posts in self._posts]

    def share(self, worker: int, tensor: torch.Tensor, number: int, cut: Cut) -> list[tuple[torch.Tensor, int]] | None:
        posts = self.exchange(worker, (broadcast(tensor, cut.devices), number))
        return [(copies[worker], count) for copies, count in posts] if posts and all(posts) else None

    def leave(self, worker: int, *, failed: bool) -> None:
        with self._changed:
            self._gone.add(worker)
            self.failed |= failed
            self._changed.notify_all()


class Crew:
    """A lasting thread for each worker but the first, which the caller drives. They end when this is collected."""

    def __init__(self) -> None:
        self._threads: list[ThreadPoolExecutor] = []
        self._process = os.getpid()

    def run(self, task: Callable[[int], Any], devices: Sequence[torch.device], meeting: Waiting) -> list[Any]:
        """Run `task(worker)` for all workers at once. Returns or raises only when every one has stopped."""
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._threads, self._process = [], os.getpid()
        while len(self._threads) < len(devices) - 1:
            self._threads.append(ThreadPoolExecutor(1, f"graphmod-worker-{len(self._threads) + 1}"))
        state = CallerState(devices)
        results: list[Any] = [None] * len(devices)
        errors: list[BaseException] = []

        def work(worker: int) -> None:
            try:
                with state.adopted() if worker else contextlib.nullcontext(), on_device(devices[worker]):
                    results[worker] = task(worker)
            except BaseException as error:
                errors.append(error)
            meeting.leave(worker, failed=bool(errors))

        pending: list[Future[None]] = []
        try:
            for worker in range(1, len(devices)):
                pending.append(self._threads[worker - 1].submit(contextvars.copy_context().run, work, worker))
            work(0)
            wait(pending)
        except BaseException:  # Ctrl-C.
            meeting.leave(0, failed=True)
            wait(pending)
            raise
        try:
            if errors:
                raise min(
                    errors, key=lambda error: (not isinstance(error, KeyboardInterrupt), isinstance(error, Abandoned))
                )
            return list(results)
        finally:  # An error's traceback holds this frame, and must not keep the devices' memory in a cycle.
            errors.clear()
            results.clear()
