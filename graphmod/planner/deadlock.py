"""Checking that workers cannot wait for each other for ever, under the strictest reading of NCCL.

- A send waits until its receive has been posted, and messages between two workers pair up in order, with no tags.
- All of a worker's communication shares one stream, so an operation starts only once the one before it has ended.
- The host may block on the device at any point, so it cannot be counted on to post anything ahead.

The sends and receives of one batch go on together. Every pass of a stage with several workers counts as a collective.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from graphmod.errors import PlanError
from graphmod.planner.schedule import Collective, Instruction, Pass, Stage, Transfer, by_worker


class PointToPoint(NamedTuple):
    """One end of a message. Both ends must have the same `content`."""

    sender: int
    receiver: int
    content: Hashable


Operation = Collective | tuple[PointToPoint, ...]  # The latter is one batch.


def operations(parts: Iterable[tuple[Sequence[Stage], Sequence[Instruction]]]) -> dict[int, list[Operation]]:
    """What each worker communicates, in order, in running some lists of instructions one after another."""
    found: defaultdict[int, list[Operation]] = defaultdict(list)
    for number, (stages, instructions) in enumerate(parts):
        for worker, own in by_worker(stages, instructions).items():
            for each in own:
                if isinstance(each, Transfer):
                    values = [PointToPoint(m.sender, m.receiver, (m.name, m.target)) for m in each.values]
                    gradients = [PointToPoint(m.receiver, m.sender, (m.name, m.source)) for m in each.gradients]
                    found[worker].append((*values, *gradients))
                elif not isinstance(each, Pass):
                    found[worker].append(each)
                elif len(workers := stages[each.stage].mesh.workers) > 1:
                    found[worker].append(Collective(f"{each} of part {number}", workers))
    return found


class _Run:
    """Lets each worker get as far as it can."""

    def __init__(self, workers: Mapping[int, Sequence[Operation]]) -> None:
        self.remaining = {worker: deque(own) for worker, own in workers.items()}
        self._open = dict.fromkeys(workers, 0)  # The unfinished parts of each worker's current operation.
        self._posted: defaultdict[tuple[int, int, bool], deque[PointToPoint]] = defaultdict(deque)
        self._arrived: defaultdict[tuple[int, ...], list[Collective]] = defaultdict(list)
        self._ready = [worker for worker, own in workers.items() if own]
        while self._ready:
            self._start(self._ready.pop())

    def _start(self, worker: int) -> None:
        operation = self.remaining[worker][0]
        if isinstance(operation, Collective):
            self._open[worker] = 1
            self._join(operation)
        else:
            self._open[worker] = len(operation)
            for end in operation:
                self._post(end, sending=end.sender == worker)

    def _join(self, collective: Collective) -> None:
        arrived = self._arrived[collective.workers]
        if arrived and arrived[0].name != collective.name:
            raise PlanError(f"this program would mix two collectives up: {arrived[0].name}, and {collective.name}.")
        arrived.append(collective)
        if len(arrived) == len(collective.workers):
            arrived.clear()
            for worker in collective.workers:
                self._finish_part(worker)

    def _post(self, end: PointToPoint, *, sending: bool) -> None:
        waiting = self._posted[end.sender, end.receiver, not sending]
        if not waiting:
            self._posted[end.sender, end.receiver, sending].append(end)
            return
        if (other := waiting.popleft()) != end:
            raise PlanError(
                f"this program would mix two messages from worker {end.sender} to worker {end.receiver} up:"
                f" {other.content}, and {end.content}."
            )
        self._finish_part(end.sender)
        self._finish_part(end.receiver)

    def _finish_part(self, worker: int) -> None:
        self._open[worker] -= 1
        if not self._open[worker]:
            self.remaining[worker].popleft()
            if self.remaining[worker]:
                self._ready.append(worker)


def _describe(operation: Operation) -> str:
    if isinstance(operation, Collective):
        return f"in {operation.name}"
    return "for " + ", ".join(f"{end.content} from {end.sender} to {end.receiver}" for end in operation[:3])


def check(workers: Mapping[int, Sequence[Operation]]) -> None:
    """Raise `PlanError` unless every worker gets through all its operations, and each meets the one meant for it."""
    stuck = [(worker, left[0]) for worker, left in sorted(_Run(workers).remaining.items()) if left]
    if stuck:
        lines = [f"  worker {worker} waits {_describe(operation)}" for worker, operation in stuck[:4]]
        raise PlanError("\n".join(["this program would deadlock:", *lines]))
