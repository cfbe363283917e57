"""Ending a job that spans machines, where no one process can stop all ranks.

Each rank listens to the one before it on a connection that carries only a farewell, so that a death is noticed at once
and a busy rank is never taken for dead. The first cause goes into the job's store, where all ranks look for it.
"""

import contextlib
import datetime
import math
import os
import pickle
import select
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed.launch import sentinel, stalls
from graphmod.distributed.launch.failures import LINGER, is_echo, is_lost_peer, returned_early

_POLL = 0.5
_GRACE = 2.0  # The seconds that a rank has to fail by itself, with a traceback, once another has.
_FOREVER = datetime.timedelta(days=3650)


def _record(error: BaseException) -> None:
    """For the summary that torchrun prints, which takes the earliest error for the cause."""
    from torch.distributed.elastic.multiprocessing.errors import get_error_handler

    get_error_handler().record_exception(error)


class StoreBoard:
    def __init__(self, store: dist.Store) -> None:
        self._store = store

    def write(self, name: str, value: Any) -> None:
        self._store.set(name, pickle.dumps(value))  # type: ignore[arg-type]

    def has(self, name: str) -> bool:
        return self._store.check([name])

    def read(self, name: str) -> Any:
        return self.read_all([name])[0]

    def read_all(self, names: list[str]) -> list[Any]:
        """It waits for them."""
        return [pickle.loads(each) for each in self._store.multi_get(names)]


def _start_sentinel(timeout: datetime.timedelta) -> subprocess.Popen[bytes] | None:
    if sys.platform != "linux":
        return None
    command = [sys.executable, "-I", "-S", sentinel.__file__, str(os.getpid()), str(stalls.stop_limit(timeout))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


class Watch:
    """All ranks make one at the same time."""

    def __init__(self, store: dist.Store, rank: int, titles: Sequence[str], timeout: datetime.timedelta) -> None:
        size = len(titles)
        self._store, self._board, self._rank, self._size = store, StoreBoard(store), rank, size
        self._titles, self._title, self._previous = titles, titles[rank], titles[rank - 1]
        self._timeout, self._thread = timeout, threading.get_ident()
        self._cause: str | None = None
        self._closed, self._failed = threading.Event(), threading.Event()
        self._sentinel = _start_sentinel(timeout) if size > 1 else None
        self._ring: Any = dist.ProcessGroupGloo(dist.PrefixStore("ring", store), rank, size, _FOREVER)
        self._threads = [threading.Thread(target=task, daemon=True) for task in (self._listen, self._look) if size > 1]
        for thread in self._threads:
            thread.start()

    def _first(self, cause: str) -> str:
        """The job's first cause, which is this one unless another came before."""
        if self._cause is None:
            with contextlib.suppress(RuntimeError):  # The machine that keeps the store may have gone, too.
                cause = self._store.compare_set("cause", "", cause).decode()
            self._cause = cause
            # At once, since torchrun may stop this process before it has printed a traceback.
            print(f"graphmod: {self._title} stops. The first cause: {cause}", file=sys.stderr, flush=True)
        self._failed.set()
        return self._cause

    def _listen(self) -> None:
        try:
            self._ring.recv([torch.zeros(1, dtype=torch.uint8, device=CPU)], (self._rank - 1) % self._size, 0).wait()
        except RuntimeError:
            if not self._closed.is_set():
                self._first(f"{self._previous} was killed, or its machine was lost.")

    def _notice_a_stop(self) -> None:
        """The sentinel says so before it wakes this rank."""
        pipe = self._sentinel and self._sentinel.stdout
        if pipe and select.select([pipe], [], [], 0)[0] and os.read(pipe.fileno(), 16):
            self._first(stalls.stopped(self._title, self._timeout))

    def _look(self) -> None:
        while not self._failed.is_set():
            if self._closed.wait(_POLL):
                return
            self._notice_a_stop()
            with contextlib.suppress(RuntimeError):
                if not self._failed.is_set():
                    stalls.answer(self._board, self._rank, self._thread)
                if self._store.check(["cause"]):
                    self._first(self._store.get("cause").decode())
        if not self._closed.wait(_GRACE):
            try:
                raise RuntimeError(f"{self._title} stops. The first cause: {self._cause}")
            except RuntimeError as error:
                _record(error)
                sys.stdout.flush()
            finally:
                os._exit(1)

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value. This needs none of the job's other connections."""
        content = bytearray(b"" if self._rank else pickle.dumps(value))
        self._ring.broadcast(length := torch.tensor([len(content)], device=CPU), 0).wait()
        content = content or bytearray(int(length))
        self._ring.broadcast(torch.frombuffer(content, dtype=torch.uint8), 0).wait()
        return pickle.loads(content)

    def await_the_others(self, leave: Callable[[], None]) -> None:
        """Call `leave` once they have read what this rank sent, and wait on: rank 0 may have much to do by itself."""
        stalls.excuse(self._board, self._rank)
        self._store.add("returned", 1)
        self._await(LINGER)
        leave()
        self._await(math.inf)
        self._ring.barrier().wait()  # The rank that serves the store must not end while others still ask it.

    def _await(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self._store.add("returned", 0) < self._size and time.monotonic() < end:
            if self._failed.wait(0.05):
                raise RuntimeError("another rank has failed.")

    def report(self, error: BaseException) -> BaseException | None:
        """Tell the others of this rank's error, or add to it what they have told. A timeout gets a better one."""
        self._notice_a_stop()
        late = stalls.is_timeout(error)
        with contextlib.suppress(RuntimeError):
            stalls.excuse(self._board, self._rank, error)
            if late:
                self._board.write("roll-call", None)
            if is_echo(error) and not self._failed.wait(2 * _POLL):
                if late := self._board.has("roll-call"):  # A rank that times out cuts those who wait for it.
                    self._first(stalls.roll_call(self._board, self._titles, self._timeout))
                elif is_lost_peer(error) and self._store.add("returned", 0):
                    error.add_note(returned_early("another rank"))
        own = f"{self._title} raised {''.join(traceback.format_exception_only(error)).rstrip()}"
        first = self._first(own)
        if late and first != own:
            stall = RuntimeError(first)
            stall.add_note(f"on {self._title}")
            _record(stall)
            return stall
        error.add_note(f"on {self._title}" + (f". The first cause: {first}" if first != own else ""))
        _record(error)
        return None

    def close(self) -> None:
        self._closed.set()
        if self._threads:
            end = time.monotonic() + _GRACE + 4 * _POLL
            with contextlib.suppress(RuntimeError):
                farewell = torch.zeros(1, dtype=torch.uint8, device=CPU)
                self._ring.send([farewell], (self._rank + 1) % self._size, 0).wait(datetime.timedelta(seconds=_GRACE))
            for thread in self._threads:
                thread.join(max(0.0, end - time.monotonic()) if self._failed.is_set() else None)
            if self._failed.is_set() and self._rank == 0:  # It may serve the store, where the others read the cause.
                time.sleep(2 * _POLL)
        if self._sentinel:
            self._sentinel.kill()
            self._sentinel.communicate()
