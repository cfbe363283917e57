"""The process that starts a job's ranks, watches them, and stops them.

It is a fresh interpreter, so the caller's script is never run again. It has no threads, so it can import PyTorch once
and fork the ranks. Those on accelerators are spawned: an import may have woken a driver, which no fork survives.
"""

import gc
import os
import pickle
import signal
import sys
import time
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch.multiprocessing

from graphmod.devices import CPU
from graphmod.distributed.launch import rank, stalls
from graphmod.distributed.launch.failures import Failure, death
from graphmod.distributed.launch.job import GRACE, Job
from graphmod.distributed.launch.sentinel import Stopwatch

_POLL = 0.02
_ECHO_WAIT = 1.0  # How long an error that follows from another rank's waits for that one to show.


def _causes(job: Job, ranks: Sequence[BaseProcess]) -> list[Failure | str]:
    """All that has gone wrong, the likeliest first cause first: deaths, then errors by age, then their echoes."""
    deaths: list[Failure | str] = []
    failures: list[Failure] = []
    for index, process in enumerate(ranks):
        code = process.exitcode
        if code is None:
            continue
        if job.has(f"failure-{index}"):
            failures.append(job.read(f"failure-{index}"))
        elif code != 0 or not job.has(f"returned-{index}"):
            deaths.append(death(job.title(index), code))
    return deaths + sorted(failures, key=lambda failure: (failure.echo, failure.moment))


def _wait(job: Job, ranks: Sequence[BaseProcess], signals: list[int]) -> Failure | str | None:
    """Until all ranks have returned, one has failed or stalled, or the caller is interrupted or gone."""
    titles = [job.title(index) for index in range(len(ranks))]
    stopwatches = [Stopwatch(process.pid or 0) for process in ranks]
    while not signals and os.getppid() == job.caller:
        finished = all(process.exitcode is not None for process in ranks)
        if causes := _causes(job, ranks):
            first = causes[0]
            if finished or isinstance(first, str) or not first.echo or time.monotonic() > first.moment + _ECHO_WAIT:
                late = any(isinstance(cause, Failure) and cause.timed_out for cause in causes)
                if late and isinstance(first, Failure) and first.echo:
                    return stalls.roll_call(job, titles, job.timeout)
                return first
        elif finished:
            break
        for title, stopwatch in zip(titles, stopwatches, strict=True):
            if stopwatch.read() >= stalls.stop_limit(job.timeout):
                return stalls.stopped(title, job.timeout)
        time.sleep(_POLL)
    return None


def _stop(ranks: Sequence[BaseProcess], first_signal: int) -> None:
    for process in ranks:
        if process.pid and process.is_alive():
            os.kill(process.pid, first_signal)
            os.kill(process.pid, signal.SIGCONT)  # A stopped process acts on no other signal.
    end = time.monotonic() + GRACE
    while time.monotonic() < end and any(process.is_alive() for process in ranks):
        time.sleep(_POLL)
    for process in ranks:
        process.kill()
    while any(process.is_alive() for process in ranks):  # `join` would wait for what a rank has forked, too.
        time.sleep(_POLL)


def supervise(folder: str) -> None:
    job: Job = pickle.loads(Path(folder, "job").read_bytes())
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
    method = "fork" if sys.platform == "linux" and set(job.devices) == {CPU} else "spawn"
    if method == "fork" and len(job.devices) > 1:
        torch.optim.SGD([torch.empty(0)])  # The first optimizer imports the compiler, which each rank would repeat.
    gc.freeze()
    gc.unfreeze()  # What was imported now counts as old, and is seldom looked at.
    gc.enable()
    ranks = torch.multiprocessing.start_processes(
        rank.live, (job,), len(job.devices), join=False, start_method=method
    ).processes
    cause = _wait(job, ranks, signals)
    _stop(ranks, signals[0] if signals else signal.SIGTERM)
    if os.getppid() != job.caller:
        rank.abandon(job)
    job.write("cause", death("the job", -signals[0]) if signals else cause)
    os._exit(0)  # Nothing is left to clean up, and unloading PyTorch takes half a second.
