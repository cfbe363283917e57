"""`parallelize`: placing a graph's weights as a plan says, in one process or across ranks."""

import dataclasses
import itertools
import warnings
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.calls.owners import move_weights
from graphmod.calls.spread import make_plain, with_gradients
from graphmod.devices import find_devices
from graphmod.distributed import agreement
from graphmod.distributed.holders import holders_of
from graphmod.distributed.initial import materialise
from graphmod.distributed.placing import place_weights
from graphmod.distributed.register import Register
from graphmod.distributed.votes import all_gather_values, digest, together
from graphmod.distributed.world import World, current_world
from graphmod.errors import PlanError, count
from graphmod.importing.arguments import as_arguments, input_names
from graphmod.importing.imported import ImportedGraph
from graphmod.ir.labels import kind_of
from graphmod.ir.lowering import Openable
from graphmod.parallel import planning
from graphmod.parallel.examples import bind_example
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.opening import is_for_opened, opened
from graphmod.parallel.ranked import RankedModel
from graphmod.planner.plan import Plan
from graphmod.pretrained.stored import Locations, Stored
from graphmod.runtime.binding import Mode
from graphmod.runtime.executor import Executor
from graphmod.sharding.decision import Conditions
from graphmod.sharding.transfers import check_links

_EXAMPLE = {"example_kwargs", "example_target"}


def parallelize(
    graph: nn.Module,
    example: Any = None,
    *,
    plan: Plan | None = None,
    compile: bool | dict[str, Any] = False,
    replay: bool = False,
    weights: Locations | None = None,
    **plan_options: Any,
) -> ParallelModel:
    """Place a graph's own parameters, as `.to()` would, and return a model that runs it under a plan.

    Takes a ready `plan`, or the options of `graphmod.plan`. A ready plan can still be given its `loss`. Any module may
    stand for the graph, and its weights may be on the meta device. Make the optimizer afterwards. Under `launch` or
    `torchrun` every rank calls this, and gets its share of rank 0's weights, in tensors that keep their whole shapes.

    With `compile`, which is True or a dict of `torch.compile`'s options, each worker's share is compiled. With
    `replay`, steady steps are captured as CUDA graphs and replayed, and the plan's notes name what cannot be.

    `weights` is a safetensors file or a Hugging Face folder, of which each rank reads its share; or a list of a base's
    and a peft adapter's; or a dict of them by submodule. If they do not fit, a `GraphError` says how, with nothing
    changed.
    """
    if isinstance(graph, ParallelModel):
        graph = graph.module
    options, world = _compile_options(compile), current_world()
    _check_replay(replay, options)
    given = (example, plan_options.get("example_kwargs") or {}, plan_options.get("example_target"))
    if not isinstance(graph, Openable) and isinstance(graph, nn.Module) and (example is not None or given[1]):
        given = (*as_arguments(graph, *given[:2]), given[2])
    if (world or weights) and any(map(internals.is_lazy, graph.modules())):
        _initialise_lazy(graph, *given[:2])
    if plan is None:
        # One line that cannot be captured would keep all of a closed module from being replayed.
        in_parts = planning.plan_in_parts(graph, *given[:2], plan_options) if replay and not world else None
        plan = in_parts or planning.plan(graph, example, **plan_options)
    elif not isinstance(plan, Plan):
        raise PlanError(f"`plan` is what graphmod.plan returns, not {type(plan).__name__}.")
    elif extra := sorted(plan_options.keys() - {"loss", *_EXAMPLE}):
        raise PlanError(f"a ready plan cannot be combined with {', '.join(extra)}: give those to graphmod.plan.")
    elif "loss" in plan_options:
        plan = dataclasses.replace(plan, loss=plan_options["loss"])
    if (idle := planning.is_idle(plan)) and not (world and world.rank):
        warnings.warn(idle, stacklevel=2)
    inner, plan = _as_planned(graph, plan, *given[:2]), dataclasses.replace(plan, opened=None)
    if world:
        make_plain(with_gradients([*graph.parameters(), *graph.buffers()]))
        return _adopting(_across_ranks(graph, inner, plan, options, replay, given, weights, world), inner, *given[:2])
    if plan.ranks:
        raise PlanError(
            f"this plan is for {count(len(plan.devices), 'rank')}, and this is one process.\n"
            "  Call parallelize under launch or torchrun, or plan again."
        )
    planning.check_plan(plan, graph)
    model = _adopting(ParallelModel(graph, plan, options, replay), inner, *given[:2])
    executor = model._own_executor()
    program, values, bound = _lowered(executor, plan, *given)
    vars(model)["_foreseen"] = program.foreseen(values, Conditions()).code if bound else ""
    check_links(executor.devices)
    owners = [(graph.get_submodule(path), find_devices(device, "the plan")[0]) for path, device in plan.owners]
    make_plain(with_gradients([*graph.parameters(), *graph.buffers()]))
    with executor.spreading:
        materialise(graph, stored := Stored(graph, weights), owners)
        stored.finish()
        move_weights(owners)
    return model


def _as_planned(graph: nn.Module, plan: Plan, args: Any, keywords: dict[str, Any]) -> nn.Module | None:
    """What has the plan's nodes, if that can be had before a call."""
    if not is_for_opened(plan, graph):
        return graph
    if args is None or (
        plan.opened is not None and plan.opened._model is graph and _takes(plan.opened, args, keywords)
    ):
        return plan.opened
    return opened(graph, args, keywords)


def _takes(graph: ImportedGraph, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    assert graph._model is not None
    return {each.name for each in graph._inputs()} == set(input_names(graph._model, args, keywords))


def _adopting(model: ParallelModel, inner: nn.Module | None, args: Any, keywords: dict[str, Any]) -> ParallelModel:
    """The first call need not open the module again."""
    if isinstance(inner, ImportedGraph) and inner is not model.module and args is not None:
        model._own_executor()
        vars(model)["_openings"].add(inner, args, keywords)
    return model


def _lowered(executor: Executor, plan: Plan, example: Any, keywords: dict[str, Any], target: Any) -> Any:
    """The program for the example, the values for it, and whether those mean anything."""
    bound = bind_example(executor, example, keywords, len(executor.devices))
    args, kwargs = bound or ((None,) * len(executor.declared or [None]), {})
    return *executor.program(args, kwargs, Mode(loss=None if target is None else plan.loss), target), bool(bound)


def _across_ranks(
    graph: nn.Module,
    inner: nn.Module | None,
    plan: Plan,
    compile: Any,
    replay: bool,
    given: tuple[Any, Any, Any],
    weights: Locations | None,
    world: World,
) -> RankedModel:
    """Whatever is wrong on one rank is raised on all, before any weight is touched."""
    with together(world):
        if len(plan.devices) != world.size:
            raise PlanError(
                f"this plan has {count(len(plan.devices), 'worker')}, and the job has {count(world.size, 'rank')}."
            )
        world.check_devices("cpu" if set(plan.devices) == {"cpu"} else "auto")
        planning.check_plan(plan, graph)
        plan = dataclasses.replace(plan, ranks=True)
        if inner is None:
            raise PlanError(
                f"this plan is for the layers inside {kind_of(graph)}, which only a call shows.\n"
                "  Pass the example too: parallelize(model, example, plan=plan)."
            )
        program, *_ = _lowered(Executor(inner, (world.device,) * world.size, plan), plan, *given)
        holders = holders_of(inner, program.lowered, plan, world.ranks)
        steps = agreement.describe_steps(program.lowered.steps)
        stored = Stored(graph, weights)
    nodes = [(node.name, node.workers, node.span, node.sharding, node.shards) for node in plan.nodes]
    placed = [plan.microbatches, plan.schedule, plan.degree, plan.parallelism, plan.slices, plan.shares, nodes]
    digests = all_gather_values(
        world, "in parallelize", [digest(each) for each in (placed, [text for _, text in steps], stored.summary)]
    )
    for rank, (plan_digest, graph_digest, weights_digest) in enumerate(digests):
        if plan_digest != digests[0][0]:
            raise PlanError(f"rank {rank} has another plan than rank 0.\n  Give every rank the same plan, or none.")
        if graph_digest != digests[0][1]:
            pairs = itertools.zip_longest(*world.all_gather_object(steps)[: rank + 1 : rank], fillvalue=("", "nothing"))
            (title, first), (_, other) = next(pair for pair in pairs if pair[0][1] != pair[1][1])
            raise PlanError(
                f"the ranks have different graphs, at {title}.\n  rank 0: {first[:300]}\n  rank {rank}: {other[:300]}"
            )
        if weights_digest != digests[0][2]:
            raise PlanError(f"rank {rank} has other `weights` than rank 0.\n  Give every rank the same files.")
    holders = world.broadcast_object(holders)
    for ranks in holders.exchanges:
        world.group(ranks, "data")
    register = Register(graph, place_weights(graph, holders.shardings, world, stored), world)
    stored.finish()
    return RankedModel(graph, plan, compile, register, holders, replay)


def _initialise_lazy(graph: nn.Module, example: Any, keywords: dict[str, Any]) -> None:
    """Ranks can share out a weight only once it has a shape, which takes a call."""
    if example is None and not keywords:
        return
    modes = {module: module.training for module in graph.modules()}
    args, kwargs = bind_example(Executor(graph), example, keywords, 1) or ((), {})
    try:
        with torch.no_grad():
            graph.eval()(*args, **kwargs)
    finally:
        for module, training in modes.items():
            module.training = training


def _check_replay(replay: Any, compile: dict[str, Any] | None) -> None:
    if not isinstance(replay, bool):
        raise PlanError(f"`replay` is True or False, not {replay!r}.")
    options = compile or {}
    captures = options.get("mode") in ("reduce-overhead", "max-autotune") or options.get("backend") == "cudagraphs"
    if replay and (captures or (options.get("options") or {}).get("triton.cudagraphs")):
        raise PlanError(
            "`replay` and these options of `compile` would both capture CUDA graphs.\n"
            '  Use compile=True, or the mode "max-autotune-no-cudagraphs".'
        )


def _compile_options(compile: Any) -> dict[str, Any] | None:
    if not isinstance(compile, bool | dict):
        raise PlanError(f"`compile` is True, False or a dict of torch.compile's options, not {compile!r}.")
    if compile is False:
        return None
    options = {} if compile is True else dict(compile)
    torch.compile(lambda: None, **options)  # It refuses a wrong option now, and not in the first call.
    return options
