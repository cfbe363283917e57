"""Running one part in processes of its own, under a time limit, and collecting what it reports."""

import contextlib
import faulthandler
import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

GRACE = 3  # The most seconds that the watchdog's stack dumps add to a part's limit.


@dataclass(frozen=True)
class Part:
    """`function` is "module:name". It is imported in the part's processes, and called with a `Context`."""

    title: str
    function: str
    limit: float  # Seconds.
    ranks: int = 0  # With none, it is one process and has no process group.
    bind_device: bool = False  # Pass device_id to init_process_group, so that sends and receives share one stream.
    arguments: tuple[Any, ...] = ()
    needs: tuple[str, ...] = ()  # Importable packages, beside graphmod's own.


@dataclass(frozen=True)
class Context:
    """What a part's process knows. With no GPUs, it is a dry run."""

    gpus: int
    rank: int
    folder: Path  # Scratch space that all of the part's ranks share.

    @property
    def dry_run(self) -> bool:
        return self.gpus == 0

    @property
    def device(self) -> str:
        return "cpu" if self.dry_run else f"cuda:{self.rank % self.gpus}"

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(f"  {text}", flush=True)

    def report(self, *cells: str) -> None:
        """Add a row to the table of figures. It is written at once, so that it outlives a later hang."""
        self.say("; ".join(cells))
        if self.rank == 0:
            with (self.folder / "rows").open("a") as rows:
                print(json.dumps(cells), file=rows)


@dataclass(frozen=True)
class Outcome:
    passed: bool
    summary: str
    rows: list[list[str]] = field(default_factory=list)


class PartFailed(Exception):
    """A failure whose details the part has printed already. The message is its summary."""


def _join_ranks(part: Part, context: Context) -> None:
    if sys.platform == "linux":
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="=lo")
    if 0 < context.gpus < part.ranks:
        # NCCL refuses two ranks on one GPU of one host. Ranks that claim a host each are let through, over sockets.
        os.environ.update(NCCL_HOSTID=f"graphmod-rank-{context.rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    dist.init_process_group(
        "gloo" if context.dry_run else "cpu:gloo,cuda:nccl",
        store=dist.FileStore(str(context.folder / "store"), part.ranks),
        rank=context.rank,
        world_size=part.ranks,
        device_id=torch.device(context.device) if part.bind_device and not context.dry_run else None,
    )


def _process_main(part: Part, context: Context) -> None:
    os.setpgrp()  # So that whatever this process starts is stopped with it.
    faulthandler.register(signal.SIGUSR1)  # It dumps every thread's stack, even while one is stuck inside NCCL.
    if not context.dry_run:
        torch.cuda.set_device(context.device)
    if part.ranks:
        _join_ranks(part, context)
    module, _, name = part.function.partition(":")
    try:
        summary, status = getattr(importlib.import_module(module), name)(context, *part.arguments), 0
    except PartFailed as failure:
        summary, status = str(failure), 1
    if context.rank == 0:
        (context.folder / "summary").write_text(summary)
    if part.ranks:
        dist.all_reduce(torch.zeros(1))  # A barrier, since the first rank to exit with an error has the others killed.
        dist.destroy_process_group()
    sys.exit(status)


def _supervise(processes: list[Any], limit: float) -> str | None:
    """Wait for the processes, and say what went wrong if one fails or the time runs out."""
    deadline, running = time.monotonic() + limit, {process.sentinel: process for process in processes}
    while running:
        if not (ended := wait(running, max(0, deadline - time.monotonic()))):
            print(f"  Still running after {limit:.0f} s. Each process is here:", flush=True)
            for process in running.values():
                print(f"  {process.name}:", flush=True)
                os.kill(process.pid, signal.SIGUSR1)
                time.sleep(GRACE / max(len(running), 10))  # One at a time, or their lines would be mixed.
            return f"hung, or too slow: stopped after {limit:.0f} s"
        for sentinel in ended:
            (process := running.pop(sentinel)).join()
            if process.exitcode:
                return f"{process.name} ended with status {process.exitcode}"
    return None


def run(part: Part, gpus: int) -> Outcome:
    # CUDA does not survive a fork. Without it, forking saves each process the seconds that importing torch takes.
    starter = multiprocessing.get_context("spawn" if gpus else "fork")
    with tempfile.TemporaryDirectory(prefix="graphmod-gpu-") as name:
        folder, processes = Path(name), []
        try:
            for rank in range(part.ranks or 1):
                title = f"rank {rank}" if part.ranks else "the process"
                process = starter.Process(target=_process_main, name=title, args=(part, Context(gpus, rank, folder)))
                process.start()
                processes.append(process)
            problem = _supervise(processes, part.limit)
        finally:
            for process in processes:
                if process.is_alive():
                    with contextlib.suppress(ProcessLookupError):  # It may not have made its group yet.
                        os.killpg(process.pid, signal.SIGKILL)
                    process.kill()
                process.join()
        summary, rows = (path.read_text() if path.exists() else "" for path in (folder / "summary", folder / "rows"))
    words = "; ".join(filter(None, [summary, problem]))
    return Outcome(problem is None, words, [json.loads(line) for line in rows.splitlines()])
