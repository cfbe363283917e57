"""The life of one rank of a job on one machine."""

import contextlib
import faulthandler
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from graphmod.distributed.launch import parcels, stalls
from graphmod.distributed.launch.backends import enter_group
from graphmod.distributed.launch.failures import LINGER, Failure
from graphmod.distributed.launch.job import Job
from graphmod.distributed.launch.settings import RandomState


def abandon(job: Job) -> None:
    """End this process, and all others of the job, when nobody is left to do it."""
    shutil.rmtree(job.folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # The agent leads a process group of the job's own.


def _attend(job: Job, rank: int, thread: int) -> None:
    """Answer the agent's roll call, and do not outlive it."""
    agent = multiprocessing.parent_process()
    assert agent
    while agent.is_alive():
        with contextlib.suppress(Exception):
            stalls.answer(job, rank, thread)
        agent.join(stalls.POLL)
    abandon(job)


def _meet(job: Job, mark: str, own: int, seconds: float) -> None:
    job.write(f"{mark}-{own}", None)
    end = time.monotonic() + seconds
    while time.monotonic() < end and not all(job.has(f"{mark}-{rank}") for rank in range(len(job.devices))):
        time.sleep(0.005)


def _call(function: Any, args: tuple[Any, ...]) -> Any:
    try:
        return function(*args)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise RuntimeError(f"the function called sys.exit({exit.code!r}).") from exit
        return None


def live(rank: int, job: Job) -> None:
    size = len(job.devices)
    definitions: list[Any] = []
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        faulthandler.enable()
        threading.Thread(target=_attend, args=(job, rank, threading.get_ident()), daemon=True).start()
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        sys.argv[:] = job.argv
        if sys.platform == "linux":  # A loader's worker that was spawned could not find the script's classes.
            multiprocessing.set_start_method("fork", force=True)
        torch.set_num_threads(job.threads)
        _meet(job, "ready", rank, dist.default_pg_timeout.total_seconds())  # A slow start is no stall.
        store = dist.FileStore(str(job.folder / "store"), -1)
        enter_group(job.backend, store, rank, size, job.devices[rank], job.timeout)
        (function, args, settings), definitions = parcels.unpack(job.read("call"), job.devices[rank])
        settings.apply()
        result = _call(function, args)
        if rank == 0:
            try:
                job.write("result", parcels.pack_reply((result, RandomState.capture()), definitions))
            except Exception as error:
                error.add_note("while sending back the function's result, which must be something that pickles")
                raise
        stalls.excuse(job, rank)
        _meet(job, "returned", rank, LINGER)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException as error:
        try:
            stalls.excuse(job, rank, error)
            job.write(f"failure-{rank}", Failure.of(error, job.title(rank), definitions))
        finally:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            os._exit(1)  # An orderly exit would wait for threads that wait for other ranks.
