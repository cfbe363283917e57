"""`parallelize`: placing a graph's weights as a plan says, in one process or across ranks."""

import dataclasses
from typing import Any

from torch import nn

from graphmod.analysis.verdict import Conditions
from graphmod.devices import find_devices
from graphmod.errors import PlanError, count
from graphmod.ir.steps import Kind
from graphmod.parallel import planning
from graphmod.parallel.examples import bind_example
from graphmod.parallel.model import ParallelModel
from graphmod.parallel.ranked import RankedModel
from graphmod.planner.plan import Plan
from graphmod.ranks import agreement
from graphmod.ranks.initial import materialise
from graphmod.ranks.placing import place_weights
from graphmod.ranks.wishes import wanted_places
from graphmod.ranks.world import World, current_world
from graphmod.runtime.binding import Mode
from graphmod.runtime.executor import Executor
from graphmod.runtime.flows.executor import FlowExecutor
from graphmod.runtime.owners import move_weights
from graphmod.runtime.transfers import check_links

_EXAMPLE = {"example_kwargs", "example_target"}


def parallelize(
    graph: nn.Module, example: Any = None, *, plan: Plan | None = None, **plan_options: Any
) -> ParallelModel:
    """Place a graph's own parameters, as `.to()` would, and return a model that runs it under a plan.

    Takes a ready `plan`, or the options of `graphmod.plan`. A ready plan can still be given its `loss`. Any module may
    stand for the graph, and its weights may be on the meta device. Make the optimizer afterwards. Under `launch` or
    `torchrun` every rank calls this, and gets its share of rank 0's weights.
    """
    if isinstance(graph, ParallelModel):
        graph = graph.module
    if plan is None:
        plan = planning.plan(graph, example, **plan_options)
    elif not isinstance(plan, Plan):
        raise PlanError(f"`plan` is what graphmod.plan returns, not {type(plan).__name__}.")
    elif extra := sorted(plan_options.keys() - {"loss", *_EXAMPLE}):
        raise PlanError(f"a ready plan cannot be combined with {', '.join(extra)}: give those to graphmod.plan.")
    elif "loss" in plan_options:
        plan = dataclasses.replace(plan, loss=plan_options["loss"])
    given = (example, plan_options.get("example_kwargs") or {}, plan_options.get("example_target"))
    if world := current_world():
        return _across_ranks(graph, plan, given, world)
    if plan.ranks:
        raise PlanError(
            f"this plan is for {count(len(plan.devices), 'rank')}, and this is one process.\n"
            "  Call parallelize under launch or torchrun, or plan again."
        )
    planning.check_plan(plan, graph)
    model = ParallelModel(graph, plan)
    executor = model._own_executor()
    program, values, bound = _lowered(executor, plan, *given)
    vars(model)["_foreseen"] = program.foreseen(values, Conditions()) if bound else ""
    check_links(executor.devices)
    materialise(graph)
    move_weights((graph.get_submodule(path), find_devices(device, "the plan")[0]) for path, device in plan.owners)
    return model


def _lowered(executor: Executor, plan: Plan, example: Any, keywords: dict[str, Any], target: Any) -> Any:
    """The program for the example, the values for it, and whether those mean anything."""
    bound = bind_example(executor, example, keywords, len(executor.devices))
    args, kwargs = bound or ((None,) * len(executor.declared or [None]), {})
    return *executor.program(args, kwargs, Mode(loss=None if target is None else plan.loss), target), bool(bound)


def _across_ranks(graph: nn.Module, plan: Plan, given: tuple[Any, Any, Any], world: World) -> RankedModel:
    """Whatever is wrong on one rank is raised on all, before any weight is touched."""
    failure, wanted, first = None, {}, world.ranks
    try:
        if len(plan.devices) != world.size:
            raise PlanError(
                f"this plan has {count(len(plan.devices), 'worker')}, and the job has {count(world.size, 'rank')}."
            )
        planning.check_plan(plan, graph)
        program, *_ = _lowered(FlowExecutor(graph, (world.device,) * world.size, plan), plan, *given)
        lowered, seats = program.lowered, program.seating.seats
        wanted = wanted_places(graph, lowered, program.seating)
        readers = (
            step for step in lowered.steps if step.kind is Kind.CALL and set(lowered.inputs[:1]) & {*step.operands}
        )
        first = next((seats[step.ref].workers for step in readers), first)
    except Exception as error:
        failure = error
    seating = [plan.microbatches, [(node.name, node.workers, node.span, node.sharding) for node in plan.nodes]]
    accounts = world.all_gather_object((failure and str(failure), agreement.digest(seating)))
    if failure:
        raise failure
    for rank, (problem, digest) in enumerate(accounts):
        if problem:
            raise PlanError(f"on rank {rank}, {problem}")
        if digest != accounts[0][1]:
            raise PlanError(f"rank {rank} has another plan than rank 0.\n  Give every rank the same plan, or none.")
    wanted, first = world.broadcast_object((wanted, first))
    plan = dataclasses.replace(plan, ranks=True)
    model = RankedModel(graph, plan, world, place_weights(graph, wanted, world), first)
    model._own_executor()  # It makes process groups, which all ranks must do together.
    return model
