"""Starting a job on this machine, and waiting for its result."""

import codecs
import contextlib
import datetime
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import torch

from graphmod.distributed.launch import parcels
from graphmod.distributed.launch.backends import choose_backend
from graphmod.distributed.launch.failures import Failure, death, is_lost_peer, returned_early
from graphmod.distributed.launch.job import GRACE, Job
from graphmod.distributed.launch.settings import Settings
from graphmod.errors import PlanError

# Until the agent has handlers of its own, an interruption ends it without a traceback. Collecting garbage would
# take a fifth of the time of its imports.
_AGENT = (
    "import gc, signal, sys; gc.disable(); signal.signal(signal.SIGINT, signal.SIG_DFL); sys.path[:] = sys.argv[2:]; "
    "sys.stdout.reconfigure(line_buffering=True, write_through=False); "
    "__import__('graphmod.distributed.launch.agent').distributed.launch.agent.supervise(sys.argv[1])"
)


def _environment() -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")
    return {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": f"={loopback}"}


def _copy(pipe: io.BufferedReader, stream: TextIO) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with pipe:
        while data := pipe.read1():
            with contextlib.suppress(OSError, ValueError):  # The ranks would block if the pipe filled up.
                stream.write(decoder.decode(data))
                stream.flush()


@contextlib.contextmanager
def _agent(job: Job) -> Iterator[subprocess.Popen[bytes]]:
    """However the block is left, no process of the job remains."""
    # What ranks print goes where `print` goes, which in a notebook is not the process's own output.
    streams = (sys.stdout, sys.__stdout__), (sys.stderr, sys.__stderr__)
    stdout, stderr = (None if stream in (original, None) else subprocess.PIPE for stream, original in streams)
    for stream, _ in streams:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    command = [sys.executable, "-c", _AGENT, str(job.folder), *map(str, sys.path)]
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=_environment(), start_new_session=True
    )
    pipes = (process.stdout, sys.stdout), (process.stderr, sys.stderr)
    copiers = [threading.Thread(target=_copy, args=pair, daemon=True) for pair in pipes if pair[0]]
    try:
        for copier in copiers:
            copier.start()
        yield process
    finally:
        try:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE + 2)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # Whatever the ranks started themselves.
            process.wait()
            for copier in filter(threading.Thread.is_alive, copiers):
                copier.join(1)


def _error(job: Job, cause: Failure | str, definitions: list[Any]) -> BaseException:
    if isinstance(cause, str):
        return RuntimeError(cause)
    error = cause.error(definitions)
    returned = [rank for rank in range(len(job.devices)) if job.has(f"returned-{rank}")]
    if is_lost_peer(error) and returned:
        error.add_note(returned_early(f"rank {returned[0]}"))
    return error


def run(
    function: Callable[..., Any], args: tuple[Any, ...], devices: tuple[torch.device, ...], timeout: datetime.timedelta
) -> Any:
    if os.name != "posix":
        raise PlanError("launch starts processes on Linux and macOS. Here, start the same script with torchrun.")
    backend = choose_backend(devices)
    try:
        call, definitions = parcels.pack((function, args, Settings.capture()))
    except Exception as error:
        error.add_note(
            "launch sends each rank a copy of the function, its arguments and the globals that it uses. "
            "Make what cannot be pickled inside the function."
        )
        raise
    threads = max(1, torch.get_num_threads() // (1 if "OMP_NUM_THREADS" in os.environ else len(devices)))
    with tempfile.TemporaryDirectory(prefix="graphmod-", ignore_cleanup_errors=True) as folder:
        job = Job(Path(folder), devices, backend, timeout, threads, os.getpid(), tuple(sys.argv))
        job.write("job", job)
        job.write("call", call)
        del call
        with _agent(job) as process:
            code = process.wait()
        cause = job.read("cause") if job.has("cause") else death("the process that watches the ranks", code)
        if cause is not None:
            raise _error(job, cause, definitions)
        result, random = parcels.unpack_reply(job.read("result"), definitions)
    random.restore()  # As after any call: the next launch does not repeat this one's numbers.
    return result
