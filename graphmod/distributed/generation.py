"""Running a model's own loop over a cache, such as `generate`, on every rank, with each layer where its weights are.

A module whose weights one rank holds runs there, and its result is broadcast. What it adds to a cache stays there too:
the other ranks get tensors on the meta device, so that they know the lengths. Where stacked experts are spread,
each rank computes its own, and the results are summed.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from graphmod import internals
from graphmod.calls.experts import call_with_piece
from graphmod.calls.losses import wide
from graphmod.distributed import packing, votes
from graphmod.distributed.channel import Channel
from graphmod.distributed.outputs import broadcast_value
from graphmod.distributed.sharded_tensor import ShardedTensor, piece_of
from graphmod.distributed.slots import Slots, find_slots, replaced
from graphmod.distributed.world import World
from graphmod.passes.layout import Unknown
from graphmod.tables import LITERALS
from graphmod.tracing.declarations import is_known_experts
from graphmod.tracing.experts import operands_of, stacked_weights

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


def _own_experts(layer: nn.Module, rank: int) -> range | None:
    """Those that a rank is to compute, if the layer's weights are divided by expert."""
    stacked = stacked_weights(layer) if is_known_experts(layer) else []
    shardings = {each.sharding if isinstance(each, ShardedTensor) else None for each in stacked}
    others = [each for each in layer.parameters() if isinstance(each, ShardedTensor) and each.sharding.sliced]
    sharding = shardings.pop() if len(shardings) == 1 and len(others) == len(stacked) else None
    if sharding is None or sharding.dim != 0 or sharding.degree > 1:
        return None
    share = sharding.share(stacked[0].shape, rank) if rank in sharding.suppliers else None
    return next(iter(share.ranges(0, len(stacked[0])) if share else ()), range(0))


def _call_experts(layer: nn.Module, slots: list[Slots], own: range, world: World, /, *args: Any, **kwargs: Any) -> Any:
    tokens, indices, weights = operands_of(layer, args, kwargs)
    total = torch.zeros_like(tokens, dtype=wide(tokens.dtype), memory_format=torch.contiguous_format)
    with votes.together(world), replaced((each, each.dressed(piece_of(each.tensor))) for each in slots):
        rows, places = ((indices >= own.start) & (indices < own.stop)).nonzero(as_tuple=True)
        if len(rows):
            chosen = indices[rows, places, None] - own.start, weights[rows, places, None]
            total.index_add_(0, rows, call_with_piece(layer, len(own), tokens[rows], *chosen).to(total.dtype))
    votes.barrier(world, "generating")
    dist.all_reduce(total, group=Channel(world).data_group(world.ranks))
    return total.to(tokens.dtype)


def is_cache(value: Any) -> bool:
    """Whether it is one of Hugging Face's key-value caches."""
    return hasattr(type(value), "get_seq_length")


@contextlib.contextmanager
def running_in_place(root: nn.Module, world: World) -> Iterator[None]:
    """Within the block, all ranks are to make the same calls of `root`, with no gradients."""
    calls: dict[nn.Module, Callable[..., Any]] = {}
    for module, home in _units(root, set()):
        hooks = [table for inner in module.modules() if inner is not module for table in internals.hooks_of(inner)]
        calls[module] = functools.partial(_call, module.forward, _sharded_slots(module), hooks, home, world)
    for module in root.modules():
        if (own := _own_experts(module, world.rank)) is not None:
            calls[module] = functools.partial(_call_experts, module, _sharded_slots(module), own, world)
    with contextlib.ExitStack() as stack:
        for module, call in calls.items():
            if "forward" in (state := vars(module)):
                stack.callback(state.update, forward=state["forward"])
            else:
                stack.callback(state.pop, "forward")
            state["forward"] = functools.update_wrapper(call, module.forward)  # Libraries read its signature.
        yield


def _sharded_slots(module: nn.Module) -> list[Slots]:
    return [each for each in find_slots(module) if isinstance(each.tensor, ShardedTensor)]
