"""Running a model's own loop over a cache, such as `generate`, on every rank, with each layer where its weights are.

A module whose weights one rank holds runs there, and its result is broadcast. What it adds to a cache stays there too:
the other ranks get tensors on the meta device, so that they know the lengths.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.distributed import packing, votes
from graphmod.distributed.channel import Channel
from graphmod.distributed.outputs import broadcast_value
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of
from graphmod.distributed.slots import Slots, find_slots, replaced
from graphmod.distributed.world import World
from graphmod.passes.layout import Unknown
from graphmod.tables import LITERALS

_ATOMS = (*LITERALS, torch.Tensor, nn.Module, type)


def _units(module: nn.Module, seen: set[nn.Module]) -> Iterator[tuple[nn.Module, int]]:
    """The modules whose weights are whole on some rank and not on all, each with that rank."""
    if module in seen:
        return
    seen.add(module)
    sharded = [each.sharding for each in module.parameters() if isinstance(each, ShardedTensor)]
    holders = [set() if each.sliced else set(each.ranks) for each in sharded]
    holders += [set(each.sharding.ranks) for each in module.buffers() if isinstance(each, ShardedTensor)]
    common = set.intersection(*holders) if sharded else set()
    if common and type(module).forward is not nn.Module.forward:
        yield module, min(common)
    for child in module.children() if sharded else ():
        yield from _units(child, seen)


def _tables(value: Any, found: dict[int, Any]) -> dict[int, Any]:
    """The lists, dicts and objects' attributes in a value, in an order that is the same on every rank."""
    table = value if isinstance(value, list | dict | tuple) else getattr(value, "__dict__", None)
    if table is None or isinstance(value, _ATOMS) or callable(value) or id(table) in found:
        return found
    if not isinstance(table, tuple):
        found[id(table)] = table
    for item in list(table.values()) if isinstance(table, dict) else table:
        _tables(item, found)
    return found


def _entries(table: Any) -> dict[Any, Any]:
    return dict(table) if isinstance(table, dict) else dict(enumerate(table))


def _is_count(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not item.is_floating_point() and not item.is_meta


def _hollow(item: Any) -> Any:
    """Counts and lengths keep their values."""
    if isinstance(item, torch.Tensor):
        return item.shape, item.dtype, item.tolist() if _is_count(item) else None
    return None


def _refilled(described: Any, device: torch.device) -> torch.Tensor:
    shape, dtype, values = described
    if values is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return torch.tensor(values, dtype=dtype, device=device).view(shape)


def _run_here(forward: Callable[..., Any], slots: list[Slots], world: World, args: Any, kwargs: Any) -> Any:
    """The result, and how each table in the arguments has changed."""
    tables = list(_tables((args, tuple(kwargs.values())), {}).values())
    before = list(map(_entries, tables))
    counts = {id(item): item.clone() for old in before for item in old.values() if _is_count(item)}
    devices = [] if world.device.type == "cpu" else [world.device]
    with (
        world.working_apart(),
        replaced((each, each.dressed(piece_of(each.tensor))) for each in slots),
        torch.random.fork_rng(devices, device_type=world.device.type),  # All ranks must sample the same tokens.
    ):
        result = forward(*args, **kwargs)

    def stays(old: Any, new: Any) -> bool:
        return old is new and (id(old) not in counts or torch.equal(counts[id(old)], new))

    changes = []
    for place, (table, old) in enumerate(zip(tables, before, strict=True)):
        new = {key: item for key, item in _entries(table).items() if key not in old or not stays(old[key], item)}
        changes += [(place, new)] if new else []
    return result, changes


def _repeat(changes: list[tuple[int, dict[Any, Any]]], args: Any, kwargs: Any) -> None:
    tables = list(_tables((args, tuple(kwargs.values())), {}).values())
    for place, new in changes:
        for key, item in new.items():
            if isinstance(tables[place], list) and key == len(tables[place]):
                tables[place].append(item)
            else:
                tables[place][key] = item


def _call(
    forward: Callable[..., Any],
    slots: list[Slots],
    hooks: list[Any],
    home: int,
    world: World,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if world.apart or any(hooks):  # All ranks must see what a hook inside is given. Its parts then run in place.
        return forward(*args, **kwargs)
    given = [each for each in itertools.chain(args, kwargs.values()) if not isinstance(each, (*_ATOMS, tuple))]
    payload = None
    with votes.together(world):
        if world.rank == home:
            result, changes = _run_here(forward, slots, world, args, kwargs)
            tensors: dict[int, torch.Tensor] = {}

            def reference(item: Any) -> Any:
                """A cache that is handed back stays each rank's own."""
                if isinstance(item, torch.Tensor):
                    tensors.setdefault(id(item), item)
                    return False, list(tensors).index(id(item))
                return next(((True, place) for place, each in enumerate(given) if each is item), None)

            payload = packing.dumps_with(result, reference), packing.dumps_with(changes, _hollow), [*tensors.values()]
    votes.barrier(world, "generating")
    outline, changed, received = broadcast_value(payload, Unknown(), home, Channel(world))
    if world.rank == home:
        return result
    _repeat(packing.loads_with(changed, functools.partial(_refilled, device=world.device)), args, kwargs)
    return packing.loads_with(outline, lambda reference: (given if reference[0] else received)[reference[1]])


def is_cache(value: Any) -> bool:
    """Whether it is one of Hugging Face's key-value caches."""
    return hasattr(type(value), "get_seq_length")


@contextlib.contextmanager
def running_in_place(root: nn.Module, world: World) -> Iterator[None]:
    """Within the block, all ranks are to make the same calls of `root`, with no gradients."""
    with contextlib.ExitStack() as stack:
        for module, home in _units(root, set()):
            state, slots = vars(module), [each for each in find_slots(module) if isinstance(each.tensor, ShardedTensor)]
            if "forward" in state:
                stack.callback(state.update, forward=state["forward"])
            else:
                stack.callback(state.pop, "forward")
            hooks = [table for inner in module.modules() if inner is not module for table in internals.hooks_of(inner)]
            call = functools.partial(_call, module.forward, slots, hooks, home, world)
            state["forward"] = functools.update_wrapper(call, module.forward)  # Libraries read its signature.
        yield
