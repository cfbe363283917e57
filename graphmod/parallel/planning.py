"""`plan`: from a module and an example to a `Plan`. It changes no weight, buffer or random state."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from graphmod.costs import clusters
from graphmod.costs.measuring import Measurements
from graphmod.costs.prices import Estimates
from graphmod.devices import Devices, find_devices
from graphmod.distributed.votes import all_gather_values, together
from graphmod.distributed.world import World, current_world
from graphmod.errors import PlanError, dtype_name
from graphmod.importing.arguments import as_arguments
from graphmod.ir.lowering import Openable
from graphmod.parallel.costing import Costing
from graphmod.parallel.fingerprints import check_plan, fingerprint
from graphmod.parallel.opening import can_open, opened
from graphmod.parallel.options import Options
from graphmod.planner.account import IDLE
from graphmod.planner.decision import decide
from graphmod.planner.hardware import Cluster, Hardware
from graphmod.planner.plan import Plan

__all__ = ["check_plan", "plan"]


def plan(
    graph: nn.Module,
    example: Any = None,
    *,
    devices: Devices = "auto",
    strategy: str = "auto",
    schedule: str | None = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = torch.optim.Adam,
    memory: int | None = None,
    microbatches: int | None = None,
    hardware: Hardware | None = None,
    costs: str | None = None,
    example_kwargs: dict[str, Any] | None = None,
    example_target: Any = None,
    autocast: torch.dtype | None = None,
    mesh: Mapping[str, int] | None = None,
) -> Plan:
    """Decide where a graph's weights live and its nodes run: in the fastest way that fits in memory.

    Under `launch` or `torchrun` every rank must call this. Rank 0 plans for the devices of the ranks.

    Args:
        graph: A `Graph`, or any other module, which is opened where that helps. Its weights may be on the meta device.
        example: A tuple of arguments or a dict of keywords, of the size to train with. Without it, declared shapes
            serve.
        devices: `"auto"` for every accelerator, or a list.
        strategy: `"single"`, `"data"`, `"model"`, `"pipeline"`, `"sharded"`, `"tensor"`, `"sequence"`,
            `"tensor+sequence"`, `"expert"`, or `"auto"` for the best mix of them.
        schedule: The order of a pipeline's passes in `step`: `"1f1b"`, `"interleaved"` or `"zero-bubble"`. By default
            the planner chooses.
        loss: What `step` calls as `loss(output, target)`.
        optimizer: The class whose state and time to budget for. None plans for inference.
        memory: Bytes for each device. By default, what it reports.
        microbatches: How many parts to cut a batch into. By default the planner chooses.
        hardware: Devices to plan for that need not be here; or with `devices`, the speeds of those.
        costs: `"estimate"` from shapes, or `"measure"` on the devices, which is the default across ranks.
        example_kwargs: The example's keyword arguments.
        example_target: The example's target. By default its shape is guessed from the output's.
        autocast: The dtype of the `torch.autocast` that steps will run under, or `torch.float32` for none. By default,
            that of the one which is active now. It only informs the plan, and switches nothing on.
        mesh: The sizes of some of the axes `"pipeline"`, `"replicate"` and `"shard"`, and of one of `"tensor"`,
            `"sequence"` and `"tensor+sequence"`. The planner gives the devices that are left over to the others.

    Raises:
        PlanError: An option is not valid, a pin or a table names another device, or nothing fits.
    """
    chosen = (
        *(devices, strategy, schedule, loss, optimizer, memory, microbatches),
        *(hardware, costs, example_kwargs, example_target, autocast, mesh),
    )
    world = current_world()
    options = _checked(graph, chosen, world)
    if example is None and not example_kwargs:
        return _plan(graph, example, options, world)
    if not isinstance(graph, Openable):
        example, keywords = as_arguments(graph, example, example_kwargs)
        options = dataclasses.replace(options, example_kwargs=keywords)
    workers = world.size if world else hardware.devices if hardware else len(find_devices(devices, "the plan"))
    if strategy == "single" or workers == 1 or not can_open(graph):
        return _plan(graph, example, options, world)
    return _plan_opened(graph, example, options, world)


def plan_in_parts(module: nn.Module, args: Any, keywords: dict[str, Any], options: dict[str, Any]) -> Plan | None:
    """A plan for one process in which the module is opened, also on one device. None if it cannot be."""
    if args is None or not can_open(module) or (graph := opened(module, args, keywords)) is None:
        return None
    options = options | {"example_kwargs": keywords}
    made = plan(graph, args, **options)
    return dataclasses.replace(made, fingerprint=fingerprint(module), opened=graph)


def is_idle(plan: Plan) -> str | None:
    return next((note for note in plan.notes if note.startswith(IDLE)), None)


def _plan_opened(module: nn.Module, args: tuple[Any, ...], options: Options, world: World | None) -> Plan:
    """Opening takes seconds, so it is left out if one node can do all that was asked."""
    closed = None
    if options.strategy == "data":
        with contextlib.suppress(PlanError):
            if not is_idle(closed := _plan(module, args, options, world)):
                return closed
    with together(world) if world else contextlib.nullcontext():
        graph = opened(module, args, options.example_kwargs or {})
    if not all(all_gather_values(world, "in plan", graph is not None) if world else [graph is not None]):
        return closed or _plan(module, args, options, world)
    assert graph is not None
    made = _plan(graph, args, options, world)
    if made.strategy == "single" and not any(node.span is not None for node in made.nodes):
        alone = dataclasses.replace(options, strategy="single", schedule=None, memory=None, mesh=None)
        closed = _plan(module, args, alone, world)
        return dataclasses.replace(closed, reason=made.reason, alternatives=made.alternatives, notes=made.notes)
    return dataclasses.replace(made, fingerprint=fingerprint(module), opened=graph)


def _plan(graph: nn.Module, example: Any, options: Options, world: World | None) -> Plan:
    devices, hardware, memory, loss = options.devices, options.hardware, options.memory, options.loss
    if world:
        return dataclasses.replace(_plan_for_ranks(graph, example, options, world), loss=loss)
    if hardware and devices == "auto":
        cluster = clusters.described_cluster(hardware, memory)
    else:
        cluster = clusters.local_cluster(devices, hardware, memory)
    prices = _prices(cluster, options, None, measured=options.costs == "measure")
    made = _decide(graph, Costing(graph, example, options, cluster, prices), options, cluster, prices)
    return dataclasses.replace(made, loss=loss)


def _prices(cluster: Cluster, options: Options, world: World | None, *, measured: bool) -> Estimates:
    if not measured:
        return Estimates(cluster)
    return Measurements(cluster, world, options.optimizer, options.cast_to(cluster.hardware.kind))


def _checked(graph: Any, chosen: tuple[Any, ...], world: World | None) -> Options:
    """A mistake on one rank is raised on all."""
    problem = None
    try:
        options = Options(*chosen)
        if not isinstance(graph, nn.Module):
            raise PlanError(f"a plan is for a Graph or another nn.Module, not {type(graph).__name__}.")
        if world and options.hardware and options.hardware.devices != world.size:
            raise PlanError(f"`hardware` describes {options.hardware.devices} devices, and the job has {world.size}.")
        if world:
            world.check_devices(options.devices)
    except PlanError as error:
        problem = str(error)
    for rank, each in enumerate(world.all_gather_object(problem) if world else [problem]):
        if each:
            raise PlanError(problem or f"on rank {rank}, {each}")
    return options


def _decide(graph: nn.Module, costing: Costing, options: Options, cluster: Cluster, prices: Estimates) -> Plan:
    holders = [(path, costing.parcels.of[module]) for module, path in costing.parcels.paths.items()]
    cluster = dataclasses.replace(cluster, hardware=prices.hardware, drift=prices.drift, slowness=prices.slowness)
    microbatches = options.microbatches and int(options.microbatches)
    costs = prices.name if costing.bound else None
    wishes = (options.strategy, microbatches, options.schedule, options.mesh)
    made = decide(
        costing.job, costing.divider(cluster), cluster, *wishes, holders, costs, batch_known=not costing.made_up
    )
    if costs and (dtype := options.cast_to(torch.device(cluster.devices[0]).type)):
        made = dataclasses.replace(
            made, notes=(f"Time and memory are for autocast to {dtype_name(dtype)}.", *made.notes)
        )
    return dataclasses.replace(made, fingerprint=fingerprint(graph))


def _plan_for_ranks(graph: nn.Module, example: Any, options: Options, world: World) -> Plan:
    """The ranks talk only before and after looking at the graph, so an error there leaves none of them waiting."""
    cluster = clusters.ranked_cluster(world, options.hardware, options.memory)
    wanted = options.costs == "measure" or (options.costs is None and not options.hardware and world.size > 1)
    measures = world.broadcast_object(wanted)
    prices = _prices(cluster, options, world, measured=measures)
    if world.rank:
        if measures:  # Rank 0 is to be measured beside busy neighbours. It alone reports errors.
            with contextlib.suppress(Exception):
                Costing(graph, example, options, cluster, prices)
        result = world.broadcast_object(None)
        if isinstance(result, str):
            raise PlanError(result)
        return result
    try:
        made = _decide(graph, Costing(graph, example, options, cluster, prices), options, cluster, prices)
    except Exception as error:
        known = isinstance(error, PlanError)
        world.broadcast_object(str(error) if known else f"rank 0 could not plan: {type(error).__name__}: {error}")
        raise
    return world.broadcast_object(made)
