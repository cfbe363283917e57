"""A call's program as text, for `model.code`: each stage's function, and then the instructions in their one order."""

from collections.abc import Iterable, Iterator, Sequence

from graphmod.errors import count
from graphmod.ir.codegen import identifier
from graphmod.passes.groups import Groups
from graphmod.passes.region import Region
from graphmod.passes.split_stage import SplitStage
from graphmod.passes.stages import SplitStages
from graphmod.passes.whole_stages import WholeStage
from graphmod.passes.wiring import Ports
from graphmod.planner.schedule import Collective, Instruction, Message, Pass, Stage
from graphmod.text import printable

_MOST_NAMED = 8


def _workers(workers: Iterable[int]) -> str:
    """As Python."""
    listed = sorted(set(workers))
    if len(listed) > _MOST_NAMED and listed[-1] - listed[0] == len(listed) - 1:
        return f"range({listed[0]}, {listed[-1] + 1})"
    return str(listed)


def _heading(stage: SplitStage | WholeStage, port: Ports) -> Iterator[str]:
    if isinstance(stage, WholeStage):
        yield f"# Whole, on {stage.device} (worker {stage.worker})" if stage.device else "# Whole"
    elif (partition := port.partition) and len(partition.sizes) == 1:
        yield f"# Whole, on {partition.devices[0]} (worker {partition.workers[0]})"
    elif partition:
        shards = zip(partition.devices[: partition.width], partition.workers, partition.sizes, strict=False)
        named = [f"{device} (worker {worker}, {count(rows, 'row')})" for device, worker, rows in shards]
        if len(named) > _MOST_NAMED:
            named[_MOST_NAMED:] = [f"and {len(named) - _MOST_NAMED} more"]
        if partition.degree > 1:
            named.append(f"in groups of {partition.degree}")
        yield f"# On {', '.join(named)}" + (
            f", for each of {partition.microbatches} micro-batches" if partition.microbatches > 1 else ""
        )
    if stage.outline.mesh.span is not None:
        yield "# Runs again in backward"
    for step, reason in stage.watched.items():
        yield printable(f"# {step.title} is watched, because it {reason}")
    for step, reason in stage.parts.refused.items():
        yield printable(f"# {step.title} is not replayed, because it {reason}")


def _local_steps(stage: SplitStage, groups: Groups) -> Iterator[str]:
    """As the first worker of a group runs them."""
    for step in stage.grouped:
        rows, local = next(iter(groups.steps[step.ref].items()))
        source = groups.find(step.ref, rows, 0)[1].source.replace(
            "def forward", f"def {identifier(step.origin.name)}", 1
        )
        yield f"# Gives {local.layout or 'no tensor'}\n{source}"


def _sends(messages: Sequence[Message], *, gradients: bool) -> Iterator[str]:
    ends: dict[str, tuple[list[int], list[int]]] = {}
    for message in messages:
        senders, receivers = ends.setdefault(message.name, ([], []))
        senders.append(message.receiver if gradients else message.sender)
        receivers.append(message.sender if gradients else message.receiver)
    for name, (senders, receivers) in ends.items():
        value = f"{identifier(name)}.grad" if gradients else identifier(name)
        yield f"send({value}, source={_workers(senders)}, target={_workers(receivers)})"


def _lines(stages: Sequence[Stage], instructions: Iterable[Instruction], first: int) -> Iterator[str]:
    for each in instructions:
        if isinstance(each, Pass):
            workers = _workers(stages[each.stage].mesh.workers)
            way = f"backward_{each.half}" if each.half else "backward" if each.backward else "forward"
            yield f"{way}(stage_{first + each.stage}, microbatch={each.microbatch}, workers={workers})"
        elif isinstance(each, Collective):
            kind, _, subject = each.name.partition(" ")
            yield f"{identifier(kind)}({subject!r}, workers={_workers(each.workers)})"
        else:
            sends = [*_sends(each.values, gradients=False), *_sends(each.gradients, gradients=True)]
            yield f"batch({', '.join(sends)})"


def listing(regions: Sequence[Region], parts: Sequence[tuple[Region | None, Sequence[Instruction]]]) -> str:
    """`parts` are the instructions of the call, each list with the region whose stages it names."""
    blocks, firsts, number = [], {}, 0
    for region in regions:
        firsts[region] = number
        if refused := region.layout.refused:
            blocks.append(
                printable(f"# {refused.decision.step.title} runs whole, because it {refused.decision.reason}")
            )
        stages: Sequence[SplitStage | WholeStage] = region.body.stages
        for stage, port in zip(stages, region.wiring.ports, strict=True):
            source = stage.latest().source.replace("def forward", f"def stage_{number}", 1)
            blocks.append("\n".join([*_heading(stage, port), source]))
            for each in stage.gatherings.values() if isinstance(stage, SplitStage) else ():
                blocks.append(each.code.source.replace("def forward", f"def {identifier(each.name)}", 1))
            blocks += _local_steps(stage, region.groups) if isinstance(stage, SplitStage) and region.groups else []
            number += 1
    lines: list[str] = []
    entered: set[Region] = set()
    for owner, instructions in parts:
        if owner and owner not in entered:
            entered.add(owner)
            lines += _entry_lines(owner)
        lines += _lines(owner.wiring.outlines if owner else (), instructions, firsts[owner] if owner else 0)
    return "\n\n".join([*blocks, "\n    ".join(["def program():", *lines])]) if lines else ""


def _entry_lines(region: Region) -> Iterator[str]:
    """Each shard's rows of a value that every worker can read."""
    if isinstance(region.body, SplitStages):
        for _, route in region.wiring.entries:
            if route.messages and all(each.sender == each.receiver for each in route.messages):
                workers = _workers(region.wiring.outlines[route.messages[0].target.stage].mesh.workers)
                yield f"scatter({identifier(route.messages[0].name)}, workers={workers})"
