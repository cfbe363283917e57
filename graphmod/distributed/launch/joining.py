"""Running as one of the ranks that `torchrun`, or a scheduler that sets the same variables, has started."""

import gc
import os
import secrets
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from graphmod.devices import CPU
from graphmod.distributed.launch import parcels
from graphmod.distributed.launch.backends import choose_backend, enter_group
from graphmod.distributed.launch.failures import rank_title
from graphmod.distributed.launch.settings import RandomState
from graphmod.distributed.launch.watch import Watch
from graphmod.distributed.world import current_world
from graphmod.errors import PlanError, count

_PATIENCE = dist.default_pg_timeout.total_seconds()


def was_started_as_a_rank() -> bool:
    return all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _share(result: Any, rank: int, broadcast: Callable[[Any], Any]) -> Any:
    """Rank 0's value, on every rank. All of them ran the same script, so they know its definitions by name."""
    known = sorted(vars(sys.modules["__main__"]).items())
    named = {name: each for name, each in known if callable(each) and getattr(each, "__qualname__", None) == name}
    if rank == 0:
        broadcast((list(named), parcels.pack_reply(result, list(named.values()))))
        return result
    names, data = broadcast(None)
    return parcels.unpack_reply(data, [named.get(name) for name in names])


def run_in_group(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Where the process group is somebody else's, so is the watch over it."""
    world, result = current_world(), function(*args)
    assert world
    return result if world.size == 1 else _share(result, world.rank, world.broadcast_object)


def _leave() -> None:
    """Close this rank's connections, so that a rank which still waits on one gets an error."""
    if dist.is_initialized():
        dist.destroy_process_group()
    current_world()  # It forgets the groups.
    gc.collect()


def _local_devices(devices: tuple[torch.device, ...]) -> tuple[torch.device, ...]:
    """One for each rank of this machine."""
    here = max(int(os.environ.get("LOCAL_WORLD_SIZE", 0)), int(os.environ.get("LOCAL_RANK", 0)) + 1)
    if set(devices) == {CPU}:
        return (CPU,) * here
    if len(devices) < here:
        raise PlanError(
            f"{count(here, 'rank')} were started on this machine, but launch has {count(len(devices), 'device')} for "
            f"them: {', '.join(map(str, devices))}.\n  Start torchrun with --nproc-per-node={len(devices)}."
        )
    return devices[:here]


def _fresh(store: dist.Store, rank: int, size: int) -> dist.Store:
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
    prefix, waiting, end = f"graphmod/{name}", list(range(1, size)), time.monotonic() + _PATIENCE
    while waiting := [other for other in waiting if not store.check([f"{prefix}/heard/{other}"])]:
        if time.monotonic() > end:
            raise dist.DistStoreError(f"rank {waiting[0]} of {size} never called launch.")
        for asker in store.multi_get([f"graphmod/asking/{other}" for other in waiting]):
            store.set(f"graphmod/answer/{asker.decode()}", prefix)
        time.sleep(0.01)
    return dist.PrefixStore(prefix, store)


def run(function: Callable[..., Any], args: tuple[Any, ...], devices: tuple[torch.device, ...]) -> Any:
    devices = _local_devices(devices)
    backend, device = choose_backend(devices), devices[int(os.environ.get("LOCAL_RANK", 0))]
    shared, rank, size = next(dist.rendezvous("env://"))
    store = _fresh(shared, rank, size)
    enter_group(backend, store, rank, size, device)
    watch = Watch(store, rank, size, rank_title(rank, size, device))
    try:
        watch.broadcast(RandomState.capture()).begin()
        result = function(*args)
        watch.await_the_others(_leave)
        return result if size == 1 else _share(result, rank, watch.broadcast)
    except BaseException as error:
        watch.report(error)
        raise
    finally:
        watch.close()
        if device == CPU:  # After a failure, NCCL would wait for collectives that can no longer finish.
            _leave()
