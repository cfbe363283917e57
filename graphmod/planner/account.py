"""Writing down a simulated candidate: its nodes, forecasts, timeline and transfers, and why the others lost."""

from collections.abc import Iterator, Mapping, Sequence

from graphmod.errors import count
from graphmod.planner.axes import in_words
from graphmod.planner.choosing import GAIN
from graphmod.planner.experts import expert_shards
from graphmod.planner.gathering import peers
from graphmod.planner.job import Candidate, Job
from graphmod.planner.plan import Activity, Alternative, Forecast, NodePlan, Transfer
from graphmod.planner.program import SimulatedProgram, exchanged_bytes
from graphmod.planner.report import format_seconds
from graphmod.planner.schedule import even_sizes
from graphmod.planner.shares import busy_parts
from graphmod.planner.simulator import Outcome
from graphmod.planner.unequal import shared_rows
from graphmod.text import format_bytes

_MOST_ACTIVITIES = 20_000
_MOST_NAMES = 8

IDLE = "The batch cannot be split for"


def node_plans(program: SimulatedProgram) -> tuple[NodePlan, ...]:
    job, candidate = program.job, program.candidate
    names = {mesh: tuple(program.cluster.devices[worker] for worker in mesh) for mesh in set(program.meshes)}
    shares: dict[tuple[int, int], tuple[int, ...]] = {}
    nodes = []
    for index in job.nodes:
        task, mesh, offered = job.tasks[index], program.meshes[index], program.offered[index]
        placement, rows, reason = "whole", tuple[int, ...](), None
        could_split = len(candidate.meshes[index]) > 1 or candidate.microbatches > 1 or len(task.mesh or ()) > 1
        if task.pinned:
            reason = f"is pinned, and {task.reason}" if task.reason and candidate.microbatches > 1 else "is pinned"
        elif not task.known and not task.reason and could_split:
            placement, reason, mesh = "undecided", "takes an input whose shape only a call will show", ()
        elif len(mesh) > 1:
            placement = "copied" if task.copied else "split"
        elif task.reason and could_split:
            reason = task.reason
        elif task.entangled:
            reason = "shares state with another node"
        elif len(offered) > 1:
            reason = "has one row to share out"
        if task.meets and candidate.microbatches > 1 and program.homes[index].microbatches == 1:
            reason = reason or "needs all rows at once, and so has no micro-batches"
        if placement == "split":
            if (key := (task.rows, len(mesh))) not in shares:
                lanes = _lanes(job, index)
                shares[key] = tuple(n for n in even_sizes(task.rows // lanes, len(mesh) // lanes) for _ in range(lanes))
            rows = shared_rows(task, program.cluster, mesh, program.homes[index].microbatches) or shares[key]
        reads = tuple(dict.fromkeys(job.tasks[source].name for source in task.reads))
        sharding = candidate.shardings.get(index)
        shards = len(peers(job, index, mesh, candidate.spread)) if sharding and candidate.spread else None
        if sharding == "experts":
            shards = expert_shards(task, len(offered))
        how = (offered, candidate.spans.get(index), sharding, shards, task.layout if len(mesh) > 1 else None)
        nodes.append(NodePlan(task.name, task.layer, placement, names.get(mesh, ()), rows, reason, reads, *how))
    return tuple(nodes)


def forecasts(outcome: Outcome) -> tuple[Forecast, ...]:
    cluster = outcome.program.cluster
    busy = [seconds * part for seconds, part in zip(outcome.timing.busy, busy_parts(outcome), strict=True)]
    return tuple(
        Forecast(worker, device, busy[worker], round(outcome.usage[worker].peak), cluster.capacities[worker])
        for worker, device in enumerate(cluster.devices)
    )


def timeline(outcome: Outcome) -> tuple[Activity, ...]:
    """A long one shows only the first of the workers that do the same, and then only as many workers as it can."""
    program, spells = outcome.program, outcome.timing.spells
    shown = set(range(len(program.role)))
    if sum(len(spell.workers) for spell in spells) > _MOST_ACTIVITIES:
        firsts = sorted({role: worker for worker, role in reversed(list(enumerate(program.role)))}.values())
        shown = set(firsts[: max(1, len(firsts) * _MOST_ACTIVITIES // len(spells))])
    visible = {mesh: sorted(shown.intersection(mesh)) for mesh in {spell.workers for spell in spells}}
    activities = []
    for spell in spells:
        tasks = spell.tasks if len(spell.tasks) <= _MOST_NAMES else [spell.tasks[0], spell.tasks[-1]]
        names = tuple(program.job.tasks[index].name for index in tasks)
        rest = (spell.kind, spell.microbatch, max(0.0, spell.start), spell.stop, names, spell.chunk)
        activities += [Activity(worker, *rest) for worker in visible[spell.workers]]
    return tuple(sorted(activities, key=lambda each: (each.worker, each.start)))


def _moves(program: SimulatedProgram) -> Iterator[Transfer]:
    """Values that change workers, even where those share a device."""
    job, sent = program.job, set()
    for index in job.nodes:
        targets = program.meshes[index]
        for value in job.tasks[index].reads:
            task, sources = job.tasks[value], program.meshes[value]
            stays = task.given and not program.is_copied(value, program.homes[index])
            stays = stays and (program.cluster.ranks or len(targets) == 1)
            if not stays and sources != targets and task.whole.output and (value, targets) not in sent:
                sent.add((value, targets))
                spread = len(targets) > max(1, len(sources))
                kind = "scatter" if spread else "gather" if len(sources) > len(targets) else "send"
                size = task.whole.output * (len(targets) if task.copied else 1)
                size /= _copies_counted(job, value) if kind == "gather" and _lanes(job, index) == 1 else 1
                yield Transfer(kind, task.name, job.tasks[index].name, sources, targets, round(size))
    callers = tuple(range(len(program.role))) if program.cluster.ranks else (0,)
    for index in job.outputs:
        task, mesh = job.tasks[index], program.meshes[index]
        if mesh and (len(mesh) > 1 or mesh != callers) and task.whole.output and not task.is_loss and not task.copied:
            size = task.whole.output / _copies_counted(job, index)
            yield Transfer("gather" if len(mesh) > 1 else "send", task.name, "", mesh, callers, round(size))


def _copies_counted(job: Job, index: int) -> int:
    """A task's bytes count a replicated value once for each lane, but only the first lane's is gathered."""
    return 1 if "Shard" in (job.tasks[index].layout or "") else _lanes(job, index)


def _lanes(job: Job, index: int) -> int:
    return job.degree if job.tasks[index].rows == job.rows else 1


def transfers(program: SimulatedProgram) -> Iterator[Transfer]:
    job = program.job
    yield from _moves(program)
    for index in job.nodes:
        task, mesh = job.tasks[index], program.meshes[index]
        for kind, forward, backward in _within(program, index):
            yield Transfer(kind, task.name, task.name, mesh, mesh, round(forward) + round(backward), round(backward))
        if own := [weight for weight in task.weights if job.users[weight][0] == index]:
            yield from _copies(program, task.name, own)


def _within(program: SimulatedProgram, index: int) -> Iterator[tuple[str, float, float]]:
    """The collectives that a node's workers make, with the bytes that they all send in forward and in backward."""
    job, mesh, stage = program.job, program.meshes[index], program.homes[index]
    if len(mesh) > 1:
        yield from job.tasks[index].collectives
    if (sharding := program.candidate.shardings.get(index)) == "gathered":
        sent = stage.microbatches * len(mesh) * (1 - 1 / len(peers(job, index, mesh, program.candidate.spread)))
        size = sent * sum(job.weights[each].size for each in job.tasks[index].weights)
        yield "unshard", size, size if job.training and job.tasks[index].needs_grad else 0
        if job.gradient_bytes[index]:
            yield "reduce-shard", 0, sent * job.gradient_bytes[index]
    elif sharding:
        sizes = exchanged_bytes(job, index, len(mesh), sharding, stage.microbatches)
        copies = len(mesh) // expert_shards(job.tasks[index], len(mesh)) if sharding == "experts" else 1
        yield "exchange", sum(sizes) * stage.microbatches * (len(mesh) - copies), 0


def _copies(program: SimulatedProgram, name: str, own: list[int]) -> Iterator[Transfer]:
    """What keeps the copies of a node's weights equal."""
    weights, holders = program.job.weights, program.holders[own[0]]
    trained = [each for each in own if weights[each].trained]
    if program.cluster.ranks:
        if size := sum(weights[at].size / program.slices(at) * (len(holders) - program.parts(at)) for at in trained):
            yield Transfer("reduce", name, name, holders, holders, round(2 * size), round(2 * size))
        return
    owner = program.owners[weights[own[0]].parcel]
    if others := sum(each != owner for each in holders):
        yield Transfer("broadcast", name, name, (owner,), holders, sum(weights[at].size for at in own) * others)
        if summed := sum(weights[at].size for at in trained) * others:
            yield Transfer("reduce", name, name, holders, (owner,), summed, summed)


def notes(program: SimulatedProgram) -> Iterator[str]:
    job = program.job
    if unknown := [task.name for task in job.tasks if not task.known]:
        yield f"Time and memory are a guess for {count(len(unknown), 'node')} from {unknown[0]!r} on: shapes need data."
    if program.candidate.schedule != "1f1b" and not any(stage.streamed for stage in program.stages):
        yield (
            f'The schedule "{program.candidate.schedule}" is not followed here. It takes step(), micro-batches, a loss'
            " that is a sum or mean over rows, and no node that needs the whole batch after one that is trained."
        )
    repeated = [task for task in job.tasks if task.layout == "Replicate" and not task.collectives]
    if (share := sum(task.time for task in repeated) / (sum(task.time for task in job.tasks) or 1)) > 0.5:
        heaviest = max(repeated, key=lambda task: task.time)
        yield (
            f"Groups cannot divide {share:.0%} of each worker's work, most of all in node {heaviest.name!r}"
            f" ({heaviest.layer}), which all their workers repeat."
        )
    spread = any(stage.shards > 1 or stage.workers != (0,) for stage in program.stages)
    if job.training and spread and any(task.is_loss for task in job.tasks):
        yield "Memory is for step(). A plain call gathers the output and keeps every micro-batch, which takes more."


def idle_note(job: Job) -> str | None:
    """Where much of the work needs the whole batch."""
    whole = [task for task in job.tasks if task.reason and not task.pinned and not task.given]
    share = sum(task.time for task in whole) / (sum(task.time for task in job.tasks) or 1)
    if share < 0.3 or not any(task.weights for task in whole):
        return None
    heaviest = max(whole, key=lambda task: task.time)
    return (
        f"{IDLE} {share:.0%} of the work, most of all in node {heaviest.name!r} ({heaviest.layer}), which"
        f" {heaviest.reason}. Move what needs the whole batch into a small module of its own, or if each row is"
        " treated alone after all, mark the module with gm.rowwise."
    )


def describe(candidate: Candidate) -> str:
    parts = [candidate.description]
    parts += [f"{candidate.microbatches} micro-batches"] * (candidate.microbatches > 1)
    parts += ["rows by memory"] * bool(candidate.shares)
    parts += [candidate.schedule] * (candidate.schedule != "1f1b")
    parts += [f"{count(len(candidate.shardings), 'node')} sharded"] * bool(candidate.shardings)
    parts += [f"{count(len(candidate.spans), 'node')} recomputed"] * bool(candidate.spans)
    return ", ".join(parts)


def _standing(outcome: Outcome) -> tuple[bool, float]:
    return not outcome.fits, outcome.time if outcome.fits else outcome.load


def _rivals(chosen: Outcome, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The best of each kind of placement, and the fastest of all if that did not fit."""

    def kind(outcome: Outcome) -> tuple[str, str]:
        return outcome.candidate.strategy, outcome.candidate.description

    kinds: dict[tuple[str, str], Outcome] = {}
    for outcome in sorted(outcomes, key=_standing):
        if outcome is not chosen and not (outcome.candidate.spans and kind(outcome) == kind(chosen)):
            kinds.setdefault(kind(outcome), outcome)
    fastest = min(outcomes, key=lambda each: each.time)
    firsts = {each.candidate.strategy: each for each in reversed(kinds.values())}
    rivals = [*firsts.values(), *[fastest] * (not fastest.fits), *kinds.values()]
    return sorted(list(dict.fromkeys(rivals))[:8], key=_standing)


def alternatives(chosen: Outcome, outcomes: Sequence[Outcome]) -> Iterator[Alternative]:
    for rival in _rivals(chosen, outcomes):
        if not rival.fits:
            capacity = rival.program.cluster.capacities[rival.fullest] or 0
            reason = f"needs {format_bytes(rival.needed)} of {format_bytes(capacity)}"
            if rival.time * GAIN > chosen.time and rival.candidate.strategy != "single":
                reason += f", and takes {rival.time / chosen.time:.2f} times as long"
        elif rival.time * GAIN > chosen.time:
            reason = f"takes {rival.time / chosen.time:.2f} times as long"
        elif rival.program.job.degree > 1 and rival.needed > 1.01 * chosen.needed and not chosen.candidate.spans:
            reason = "takes about as long, and more memory"
        elif rival.time > chosen.time and chosen.candidate.strategy != "single":
            reason = "takes a little longer"
        else:
            reason = (
                "gains too little over a simpler plan" if rival.time * 1.1 > chosen.time else "may not suit the batch"
            )
        peak = round(max(usage.peak for usage in rival.usage))
        yield Alternative(rival.candidate.strategy, describe(rival.candidate), rival.time, peak, reason)


def why(chosen: Outcome, outcomes: Sequence[Outcome], mesh: Mapping[str, int]) -> str:
    """The end of the sentence "Chosen because". `mesh` is the user's."""
    job, cluster = chosen.program.job, chosen.program.cluster
    if mesh:
        return f"it is the fastest that fits on the mesh that was asked for, {in_words(mesh)}"
    if len(cluster.devices) == 1 and len(outcomes) == 1:
        return "there is one device"
    if any(not each.fits and each.time < chosen.time * GAIN for each in outcomes):
        return "it is the fastest that fits in memory"
    others = [each for each in outcomes if each.fits and each.candidate.strategy != "single"]
    if chosen.candidate.strategy != "single":
        return f"it is the fastest, {outcomes[0].time / chosen.time:.1f} times as fast as one device"
    if all(job.tasks[index].reason for index in job.nodes):
        return "no node can be split, and moving values between devices would gain nothing"
    best = f": the best plan on several takes {format_seconds(min(e.time for e in others))}" if others else ""
    return f"the work is too small to pay for transfers between devices{best}"
