"""Running as one of the ranks that `torchrun` or `srun` has started."""

import datetime
import functools
import gc
import os
import secrets
import socket
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed.launch import parcels, seats
from graphmod.distributed.launch.backends import choose_backend, enter_group
from graphmod.distributed.launch.failures import rank_title
from graphmod.distributed.launch.seats import Seat
from graphmod.distributed.launch.settings import RandomState
from graphmod.distributed.launch.watch import StoreBoard, Watch
from graphmod.distributed.world import current_world
from graphmod.errors import count

_START = datetime.timedelta(
    seconds=60
)  # However short the timeout, ranks may take this much longer than others to start.


def share_value(result: Any, rank: int, broadcast: Callable[[Any], Any]) -> Any:
    """Rank 0's value, on every rank. All of them ran the same script, so they know its definitions by name."""
    known = sorted(vars(sys.modules["__main__"]).items())
    named = {name: each for name, each in known if callable(each) and getattr(each, "__qualname__", None) == name}
    if rank == 0:
        broadcast((list(named), parcels.pack_reply(result, list(named.values()))))
        return result
    names, data = broadcast(None)
    return parcels.unpack_reply(data, [named.get(name) for name in names])


def run_in_group(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    devices: tuple[torch.device, ...],
    timeout: datetime.timedelta | None,
) -> Any:
    """Where the process group is somebody else's, so is the watch over it."""
    world = current_world(timeout)
    assert world
    world.check_devices(devices)
    result = function(*args)
    return result if world.size == 1 else share_value(result, world.rank, world.broadcast_object)


def _leave() -> None:
    """Close this rank's connections, so that a rank which still waits on one gets an error."""
    if dist.is_initialized():
        dist.destroy_process_group()
    current_world()  # It forgets the groups.
    gc.collect()


@functools.cache  # A rank that is early for the next launch must not find a server that is about to close.
def _connect(seat: Seat, patience: datetime.timedelta) -> dist.Store:
    serves = seat.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        return dist.TCPStore(
            seat.address, seat.port, is_master=serves, timeout=patience, wait_for_workers=False, multi_tenant=True
        )
    except dist.DistError as error:
        error.add_note(
            f"The ranks meet at {seat.address}:{seat.port}, once rank 0 has called launch. "
            "MASTER_ADDR and MASTER_PORT choose another place."
        )
        raise


def _fresh(store: dist.Store, rank: int, size: int, patience: datetime.timedelta) -> dist.Store:
    """A part of the store that no earlier attempt has used.

    `torchrun` keeps its store over restarts, with the addresses of dead ranks in it, and its agents count restarts
    differently. So each rank asks rank 0 for a new prefix, under a name that only the living rank knows.
    """
    name = secrets.token_hex(8)
    if rank:
        store.set(f"graphmod/asking/{rank}", name)
        prefix = store.get(f"graphmod/answer/{name}").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return dist.PrefixStore(prefix, store)
    prefix, waiting, end = f"graphmod/{name}", list(range(1, size)), time.monotonic() + patience.total_seconds()
    while waiting := [other for other in waiting if not store.check([f"{prefix}/heard/{other}"])]:
        if time.monotonic() > end:
            raise dist.DistStoreError(
                f"rank {waiting[0]} of {size} did not call launch within {patience.total_seconds():g} s of rank 0."
            )
        asking = [key for other in waiting if store.check([key := f"graphmod/asking/{other}"])]
        for asker in map(store.get, asking):
            store.set(f"graphmod/answer/{asker.decode()}", prefix)
        time.sleep(0.01)
    return dist.PrefixStore(prefix, store)


def _introduce(board: StoreBoard, seat: Seat, device: torch.device, visible: int) -> list[str]:
    """Every rank's title, once it is known that no two have the same accelerator."""
    host = socket.gethostname()
    board.write(f"seat-{seat.rank}", (rank_title(seat.rank, seat.size, device), host, seats.identity(device)))
    titles, hosts, identities = zip(*board.read_all([f"seat-{rank}" for rank in range(seat.size)]), strict=True)
    seats.check_distinct(identities, titles)
    if seat.step:
        here = hosts.count(host)
        numbers = {"RANK": seat.rank, "WORLD_SIZE": seat.size, "LOCAL_RANK": seat.local_rank, "LOCAL_WORLD_SIZE": here}
        os.environ.update({name: str(number) for name, number in numbers.items()})
        if device != CPU and here < visible and seat.local_rank == 0:
            warnings.warn(
                f"srun started {count(here, 'task')} on {host}, and each uses one of its {visible} accelerators. "
                f"To use all, pass --ntasks-per-node={visible}.",
                stacklevel=4,
            )
    return list(titles)


def run(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    devices: tuple[torch.device, ...],
    timeout: datetime.timedelta,
    seat: Seat,
) -> Any:
    rank, size, patience = seat.rank, seat.size, max(timeout, _START)
    # A rank may see all the devices of its machine, or only its own.
    backend, device = choose_backend(devices), devices[seat.local_rank % len(devices)]
    # Two of SLURM's jobs that have come upon the same port must not join each other.
    store = _fresh(dist.PrefixStore(seat.step, _connect(seat, patience)), rank, size, patience)
    watch = Watch(store, rank, _introduce(StoreBoard(store), seat, device, len(devices)), timeout)
    try:
        enter_group(backend, store, rank, size, device, timeout)
        watch.broadcast(RandomState.capture()).begin()
        result = function(*args)
        watch.await_the_others(_leave)
        return result if size == 1 else share_value(result, rank, watch.broadcast)
    except BaseException as error:
        if stall := watch.report(error):
            raise stall from error
        raise
    finally:
        watch.close()
        if device == CPU:  # After a failure, NCCL would wait for collectives that can no longer finish.
            _leave()
