"""Noticing that a process is stopped, which it cannot do itself.

A pulse from one of its threads would not do: that also ceases in a long call that holds the interpreter's lock. Where
ranks have no agent of graphmod's, each runs this file as a program, so it imports only the standard library.
"""

import contextlib
import os
import select
import signal
import sys
import time

_POLL = 0.25
_GRACE = 10.0  # The seconds that a woken rank has to tell the others, and end.


class Stopwatch:
    """How long a process has been stopped by a signal. A debugger's stop is another state, and does not count."""

    def __init__(self, pid: int) -> None:
        self._pid, self._seconds, self._last = pid, 0.0, time.monotonic()

    def read(self) -> float:
        now, stopped = time.monotonic(), False
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/stat", "rb") as file:
            stopped = file.read().rpartition(b") ")[2].startswith(b"T")
        # A long gap means that the reader was suspended too, with the whole job.
        self._seconds = self._seconds + min(now - self._last, 2 * _POLL) if stopped else 0.0
        self._last = now
        return self._seconds


def _guard(rank: int, limit: float) -> None:
    """Once the parent has been stopped for `limit` seconds, tell it so and wake it. If it then stays, kill it."""

    def is_dismissed(seconds: float) -> bool:
        return bool(select.select([sys.stdin], [], [], seconds)[0]) or os.getppid() != rank

    stopwatch = Stopwatch(rank)
    while stopwatch.read() < limit:
        if is_dismissed(_POLL):
            return
    os.write(1, b"stopped")
    os.kill(rank, signal.SIGCONT)
    if not is_dismissed(_GRACE):
        os.kill(rank, signal.SIGKILL)


if __name__ == "__main__":
    _guard(int(sys.argv[1]), float(sys.argv[2]))
