"""From a job to its `Plan`."""

import dataclasses
from collections.abc import Mapping, Sequence

from graphmod.planner import account, shares
from graphmod.planner.borders import at_borders
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Job
from graphmod.planner.meshes import Divide, MeshSearch
from graphmod.planner.plan import Plan
from graphmod.planner.shortage import no_room


def _is_blind(job: Job, batch_known: bool) -> bool:
    """Whether too little is known to tell what would be fastest."""
    unknown = [task for task in job.tasks if not task.known]
    return not batch_known or 2 * sum(task.time for task in unknown) > sum(task.time for task in job.tasks)


def decide(
    job: Job,
    divide: Divide | None,
    cluster: Cluster,
    strategy: str,
    microbatches: int | None,
    schedule: str | None,
    mesh: Mapping[str, int] | None,
    holders: Sequence[tuple[str, int]],
    costs: str | None,
    *,
    batch_known: bool,
) -> Plan:
    """`holders` are the paths of modules with tensors, and their parcels. With no `costs`, no shape is known."""
    search, chosen, reason = MeshSearch(job, cluster, strategy, microbatches, schedule, mesh, divide), None, None
    splits = any(not task.reason and not task.pinned for task in job.tasks if not task.given)
    if strategy == "auto" and not mesh and len(cluster.devices) > 1 and splits and _is_blind(job, batch_known):
        unknown = "the size of the batch" if not batch_known else "most shapes"
        plain = MeshSearch(job, cluster, "data", microbatches)
        if chosen := plain.run():
            search, reason = plain, f"no example shows {unknown}, and splitting it suits the larger ones"
    if not (chosen := chosen or search.run()):
        raise no_room(search)
    if strategy == "auto":
        reason = reason or account.why(chosen, search.outcomes, search.fixed)
    others = [each for each in search.outcomes if each is not chosen]
    chosen = at_borders(chosen)
    program, owned = chosen.program, dict[str, int]()
    for device, usage in zip(cluster.devices, chosen.usage, strict=True):
        owned[device] = max(owned.get(device, 0), round(usage.owned))
    plan = Plan(
        chosen.candidate.strategy,
        cluster.devices,
        account.node_plans(program),
        tuple((path, cluster.devices[program.owners[parcel]]) for path, parcel in holders),
        tuple(owned.items()),
        reason,
        microbatches=chosen.candidate.microbatches,
        schedule=chosen.candidate.schedule,
        ranks=cluster.ranks,
        shares=program.cluster.shares,
        values=tuple((task.name, task.specs, task.needs_grad) for task in job.tasks),
        outputs=tuple(job.tasks[index].name for index in job.outputs),
        degree=program.job.degree,
        parallelism=program.job.parallelism,
        slices=program.job.slices,
    )
    if costs is None:
        return plan
    idle = len(cluster.devices) > 1 and strategy not in ("single", "model") and account.idle_note(job)
    return dataclasses.replace(
        plan,
        step_time=chosen.time,
        costs=costs,
        notes=(*shares.notes(chosen), *account.notes(program), *([idle] if idle else [])),
        forecasts=account.forecasts(chosen),
        timeline=account.timeline(chosen),
        transfers=tuple(account.transfers(program)),
        alternatives=tuple(account.alternatives(chosen, [chosen, *others])),
    )
