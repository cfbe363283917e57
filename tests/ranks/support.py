"""Lasting pools of gloo ranks, so that a test pays milliseconds to run a function on several processes.

    def sums(offset):
        total = torch.tensor(dist.get_rank() + offset)
        dist.all_reduce(total)
        return int(total)

    assert on_ranks(2, sums, 10) == [21, 21]

Each call starts from the caller's random state and default dtype. An error on any rank is raised in the test, and
costs the next call a new pool, with all that its ranks had imported. So catch an expected one inside the function, or
use `gm.launch`. A hang fails with each rank's stack.
"""

import atexit
import contextlib
import faulthandler
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import graphmod as gm
from graphmod.distributed.launch import parcels
from graphmod.distributed.launch.settings import Settings

_pools = {}


def _serve(folder):
    torch.set_num_threads(1)
    with (
        open(f"{folder}/printed-{dist.get_rank()}", "a", buffering=1) as printed,
        Listener(f"{folder}/socket-{dist.get_rank()}") as listener,
        listener.accept() as line,
    ):
        sys.stdout = sys.stderr = printed
        faulthandler.register(signal.SIGUSR1, printed)
        line.send(os.getpid())
        while True:
            (function, args, kwargs, settings), definitions = parcels.unpack(line.recv_bytes(), "cpu")
            settings.apply()
            line.send_bytes(parcels.pack_reply(function(*args, **kwargs), definitions))


class _Pool:
    def __init__(self, size):
        self.folder, self.size, self.error = tempfile.TemporaryDirectory(), size, None
        self.lines, self.pids = [], []
        self.thread = threading.Thread(target=self._launch, daemon=True)
        self.thread.start()
        while len(self.lines) < size:
            if self.error:
                raise self.error
            try:
                self.lines.append(Client(f"{self.folder.name}/socket-{len(self.lines)}"))
            except (FileNotFoundError, ConnectionRefusedError):
                time.sleep(0.02)
        self.pids = [line.recv() for line in self.lines]

    def _launch(self):
        try:
            gm.launch(_serve, self.folder.name, devices=["cpu"] * self.size)
        except BaseException as error:
            self.error = error

    def call(self, function, args, kwargs, timeout):
        data, definitions = parcels.pack((function, args, kwargs, Settings.capture()))
        end, results = time.monotonic() + timeout, []
        try:
            for line in self.lines:
                line.send_bytes(data)
            for line in self.lines:
                if not line.poll(max(0, end - time.monotonic())):
                    self._signal(signal.SIGUSR1)
                    time.sleep(0.5)
                    raise AssertionError(f"the ranks were still running after {timeout} s; their stacks are printed")
                results.append(parcels.unpack_reply(line.recv_bytes(), definitions))
        except (EOFError, ConnectionError):
            self.thread.join()
        else:
            return results
        finally:
            self._show()
        raise self.error

    def _show(self):
        for rank in range(self.size):
            with open(f"{self.folder.name}/printed-{rank}", "r+") as printed:
                if text := printed.read():
                    print(f"--- rank {rank}\n{text}")
                    printed.truncate(0)

    def _signal(self, number):
        for pid in self.pids if self.thread.is_alive() else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self):
        self._signal(signal.SIGKILL)
        self.thread.join()
        self.folder.cleanup()


def on_ranks(size, function, /, *args, timeout=60, **kwargs):
    """`function(*args, **kwargs)` on each of `size` ranks, and the list of their results."""
    if size not in _pools:
        _pools[size] = _Pool(size)
    try:
        return _pools[size].call(function, args, kwargs, timeout)
    except BaseException:
        _pools.pop(size).close()
        raise


@contextlib.contextmanager
def fake_ranks(size, device="cpu"):
    """This process as rank 0 of PyTorch's fake process group, which sends nothing: only shapes mean anything."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def all_to_all(result, given, *args, real=dist.all_to_all_single, **kwargs):
        """In torch 2.11 the fake one writes no result."""
        if result.shape == given.shape:
            result.copy_(given)
        else:
            result.zero_()
        return real(result, given, *args, **kwargs)

    backends = ",".join(f"{kind}:fake" for kind in dict.fromkeys(["cpu", device]))
    dist.init_process_group(backends, store=FakeStore(), rank=0, world_size=size)
    try:
        with mock.patch.object(dist, "all_to_all_single", all_to_all):
            yield
    finally:
        dist.destroy_process_group()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)


def assert_gone(pids, seconds=30):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
        except OSError:
            return False

    assert pids
    wait_for(lambda: not any(map(alive, pids)), seconds)


@atexit.register
def _close_pools():
    while _pools:
        _pools.popitem()[1].close()
