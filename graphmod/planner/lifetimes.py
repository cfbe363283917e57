"""What one pass over one micro-batch does to a worker's memory, from following each value to its last use."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from graphmod.planner.program import SimulatedProgram, SimulatedStage
from graphmod.planner.unequal import shard_rows


class Change(NamedTuple):
    """In bytes, from the start of the pass. `marks` has for each task the peak during its turn, and the level after."""

    net: float
    rise: float
    marks: tuple[tuple[int, float, float], ...] = ()


@dataclass
class Tally:
    held: float = 0.0
    rise: float = 0.0
    marks: list[tuple[int, float, float]] = field(default_factory=list)

    def touch(self, temporary: float) -> float:
        self.rise = max(self.rise, self.held + temporary)
        return self.held + temporary


def takes_turns(program: SimulatedProgram, weight: int) -> bool:
    """Whether each copy of a weight is freed as its gradient is made, so that the two count as one."""
    stages = [program.homes[index] for index in program.job.users[weight]]
    once = all(each.microbatches == 1 for each in stages) and len({each.workers for each in stages}) == len(stages)
    return once and not program.cluster.ranks and len(program.holders[weight]) > 1


class Lifetimes:
    """`handed` are the bytes that stay after forward only until a later stage has read them, by that stage."""

    def __init__(self, program: SimulatedProgram, stage: SimulatedStage, turns: set[int]) -> None:
        self._route, self._job, self._stage, self._turns = program, program.job, stage, turns
        self._sizes = {each.value: self._size(each.value) for each in stage.arrivals}
        self._arrived = dict(self._sizes)
        self._roots: dict[int, int] = {}
        self._first_saver: dict[int, int] = {}
        self._last_reader: dict[int, int] = {}
        for index, cost in zip(stage.tasks, stage.costs, strict=True):
            task = program.job.tasks[index]
            copies = self._works_on_copy(index)
            self._sizes[index] = cost.output if copies else cost.fresh
            if task.alias is not None and not copies:
                self._roots[index] = self._root(task.alias)
            for value in self._saved_by(index):
                self._first_saver.setdefault(self._root(value), index)
            self._last_reader.update(dict.fromkeys(map(self._root, (*task.reads, index)), index))
        self._leaving = [index for index in stage.tasks if self._readers(index) or index in program.job.outputs]
        self._lent: set[int] = set()  # Others keep these for backward, and are done with them before this stage is.
        self._returned: set[int] = set()  # These last as long as the step.
        self._waiting: dict[int, SimulatedStage] = {}
        for index in self._leaving:
            self._follow(index)
        if stage.shards == 1 and program.last:  # A call keeps the whole values that it has moved, for other readers.
            self._waiting |= dict.fromkeys(self._arrived, program.last)
        self.handed = [
            (reader, self._sizes.get(root, 0)) for root, reader in self._waiting.items() if self._passes(root)
        ]

    def _root(self, value: int) -> int:
        return self._roots.get(value, value)

    def _works_on_copy(self, index: int) -> bool:
        """A node may overwrite only what was made beside it."""
        task, home = self._job.tasks[index], self._route.homes[index]
        apart = task.overwrites and task.alias is not None and self._route.homes.get(task.alias) is not home
        return apart and (home.recomputed or home.shards > 1)

    def _saved_by(self, index: int) -> frozenset[int]:
        task = self._job.tasks[index]
        return task.saves - {task.alias} if self._works_on_copy(index) else task.saves

    def _size(self, value: int) -> float:
        task = self._job.tasks[value]
        return task.curve.at(
            shard_rows(task, self._route.cluster, self._stage.workers, self._stage.microbatches)
        ).output

    def _readers(self, value: int) -> list[int]:
        return [reader for reader in self._job.readers[value] if self._route.homes[reader] is not self._stage]

    def _follow(self, value: int) -> None:
        """Find out what becomes of a value that later stages read."""
        program, root = self._route, self._root(value)
        if (
            value in self._job.outputs
            and self._stage.shards == 1
            and (self._stage.workers == (0,) or self._job.tasks[value].is_loss)
        ):
            self._returned.add(root)
        for reader in self._readers(value):
            task, home = self._job.tasks[reader], program.homes[reader]
            holds = value in self._saved_by(reader) or (task.alias == value and not self._works_on_copy(reader))
            if not program.is_copied(value, home) and (holds or home.recomputed):
                self._lent.add(root)
            elif home.region != self._stage.region or not program.is_copied(value, home):
                self._waiting[root] = max(home, self._waiting.get(root, home), key=lambda each: each.tasks[0])

    def _passes(self, root: int) -> bool:
        return not (root in self._lent or root in self._returned or self._is_saved(root, saving=self._saves))

    @property
    def _saves(self) -> bool:
        return self._job.training and not self._stage.recomputed

    def _is_saved(self, root: int, *, saving: bool) -> bool:
        return (saving and root in self._first_saver) or (self._stage.recomputed and root in self._arrived)

    def _joined(self) -> float:
        """The pieces of a value that comes from more shards, until they have been put together."""
        shards, homes = self._stage.shards, self._route.homes
        far = [value for value in self._arrived if value in homes and homes[value].workers != self._stage.workers]
        if shards > 1 and not self._route.scheduled:  # Between two regions a value is made whole.
            return max((2 * self._job.tasks[value].whole.output for value in far if homes[value].shards > 1), default=0)
        finer = [value for value in far if homes[value].shards > shards]
        return max((self._arrived[value] for value in finer), default=0)

    def _forward(self, *, saving: bool, staying: set[int]) -> Change:
        tally, leaving = Tally(sum(self._arrived.values())), set(map(self._root, self._leaving))
        leaving |= self._arrived.keys()  # Operands are held to the end of the pass.
        tally.touch(self._joined())
        for index, cost in zip(self._stage.tasks, self._stage.costs, strict=True):
            tally.touch(cost.forward_peak + self._sizes[index] - cost.fresh)
            tally.held += self._sizes[index] + cost.saved * saving
            for root in set(map(self._root, (*self._job.tasks[index].reads, index))) - leaving:
                if self._last_reader[root] == index and not self._is_saved(root, saving=saving):
                    tally.held -= self._sizes.get(root, 0)
        gone = [root for root in leaving - staying if not self._is_saved(root, saving=saving)]
        return Change(tally.held - sum(self._sizes.get(root, 0) for root in gone), tally.rise)

    @cached_property
    def forward(self) -> Change:
        if not self._job.training:
            change = self._forward(saving=False, staying={*self._waiting})
            pieces = sum(self._size(at) for at in self._leaving if at in self._job.outputs and self._stage.shards > 1)
            return Change(pieces + sum(size for _, size in self.handed), change.rise + self._unfetched)
        change = self._forward(saving=self._saves, staying={*self._lent, *self._returned, *self._waiting})
        return change._replace(rise=change.rise + self._unfetched)

    @property
    def _alternates(self) -> bool:
        """Whether it gets past filling the pipeline, during which the next stage is idle and takes values at once."""
        return self._stage.streamed and self._stage.microbatches > self._stage.depth + 1

    @cached_property
    def _unfetched(self) -> float:
        """A value or a gradient waits with its sender, who may be a micro-batch ahead for each stage in between."""
        stage, tasks, homes = self._stage, self._job.tasks, self._route.homes
        if stage.microbatches == 1:
            return 0

        def lead(others: list[int]) -> int:
            if not self._job.training:  # It waits for its readers.
                return min(stage.microbatches - 1, stage.depth)
            if not stage.streamed:  # Nothing holds the sender back.
                return stage.microbatches - 1
            stages = max(1, *[abs(homes[each].depth - stage.depth) for each in others])
            return min(stage.microbatches, stages) - (stages == 1 and not self._alternates)

        staying = {*self._lent, *self._returned, *self._waiting}
        values = sum(
            self._sizes.get(root, 0) * lead(self._readers(at))
            for at in self._leaving
            if (root := self._root(at)) not in staying
            and self._readers(at)
            and not self._is_saved(root, saving=self._saves)
        )
        received = [size * lead([at]) for at, size in self._arrived.items() if at in homes and tasks[at].needs_grad]
        return max(values, sum(received) * stage.streamed)

    @cached_property
    def _senders(self) -> dict[int, list[SimulatedStage]]:
        """For each value that leaves, the stages that send a gradient back."""
        homes, tasks = self._route.homes, self._job.tasks
        readers = {at: [each for each in self._readers(at) if tasks[each].needs_grad] for at in self._leaving}
        return {
            at: list(dict.fromkeys(homes[each] for each in some))
            for at, some in readers.items()
            if tasks[at].needs_grad
        }

    @cached_property
    def awaited(self) -> list[tuple[SimulatedStage, float]]:
        """Gradients that come as soon as a later stage has made them, and lie here until this one's backward."""
        pairs = () if self._stage.streamed else self._senders.items()
        return [(sender, self._size(at)) for at, senders in pairs for sender in senders]

    @cached_property
    def _converging(self) -> float:
        """Gradients from several stages are added up, and those of finer micro-batches are put together."""
        batches = self._stage.microbatches
        parts = {at: len(each) + any(one.microbatches > batches for one in each) for at, each in self._senders.items()}
        return max((self._size(at) * number for at, number in parts.items() if number > 1), default=0)

    @cached_property
    def _saving(self) -> Change:
        """What backward starts from, be it kept or recomputed."""
        return self._forward(saving=True, staying=set())

    @cached_property
    def _put_off(self) -> dict[int, float]:
        """The bytes that each task keeps for the weight half. Layers that read the same value keep it once."""
        kept, inputs = {}, set[int]()
        for index, cost in zip(reversed(self._stage.tasks), reversed(self._stage.costs), strict=True):
            if cost.deferred:
                own = set(self._job.tasks[index].reads) & self._saved_by(index)
                kept[index] = max(0.0, cost.waiting - sum(map(self._size, own & inputs)))
                inputs |= own
        return kept

    @cached_property
    def _weight_halves(self) -> list[Change]:
        changes = []
        for first in (False, True):
            tally = Tally()
            for index, size in self._put_off.items():
                tally.held += sum(self._gradients(index)[:2]) * first
                tally.touch(0)
                tally.held -= size
            changes.append(Change(tally.held, tally.rise))
        return changes

    def weight_half(self, *, first: bool) -> Change:
        """Later ones add to the gradients in place."""
        return self._weight_halves[first]

    def backward(self, *, first: bool, halved: bool = False) -> Change:
        """The `first` one leaves gradients of weights, which later ones add to. If `halved`, it is the input half."""
        tasks, stage = self._job.tasks, self._stage
        kept = self.forward.net - sum(size for _, size in self.handed)
        grads = {index: self._size(index) for index in self._leaving if tasks[index].needs_grad}
        saved, left = self._saving, sum(self._sizes.get(at, 0) for at in self._returned)
        tally = Tally(sum(grads.values()) - kept + left + self._unfetched * self._alternates)
        doubled = 0.0  # A span holds its copies of weights to its end, beside their gradients.
        tally.touch(saved.rise * stage.recomputed)
        tally.held += saved.net
        tally.touch(self._converging)
        for index, cost in zip(reversed(stage.tasks), reversed(stage.costs), strict=True):
            task = tasks[index]
            lasting, replacing, repeated = self._gradients(index)
            rise = cost.lean_peak if replacing and not (lasting or stage.recomputed) else cost.backward_peak
            waiting = self._put_off.get(index) if halved else None
            if waiting is not None:
                rise, lasting, replacing, repeated = max(0.0, rise - lasting - replacing - repeated), waiting, 0, 0
            # A gradient that meets an earlier one is added into a third tensor.
            repeated += (lasting + replacing) * (not first and not stage.streamed)
            repeated += max((grads[value] for value in task.reads if value in grads), default=0)
            peak = tally.touch(rise + repeated + doubled) - doubled
            tally.held -= grads.pop(index, 0) + cost.saved
            for root in set(map(self._root, self._saved_by(index))):
                if self._first_saver[root] == index and not self._is_saved(root, saving=False):
                    tally.held -= self._sizes.get(root, 0)
            for value in task.reads:
                if task.needs_grad and tasks[value].needs_grad and value not in grads:
                    grads[value] = self._size(value)
                    tally.held += grads[value]
            lasting, replacing = lasting * (first or waiting is not None), replacing * first
            tally.held, left, doubled = tally.held + lasting, left + lasting, doubled + replacing * stage.recomputed
            tally.marks.append((index, peak, tally.held))
        return Change(left - kept, tally.rise, tuple(tally.marks))

    def _gradients(self, index: int) -> list[float]:
        """Of a task's weights: those that add to memory, replace a copy, or were begun by a later task of its mesh."""
        program, totals = self._route, [0.0, 0.0, 0.0]
        for each in self._job.tasks[index].weights:
            weight, mesh = self._job.weights[each], program.meshes[index]
            if weight.trained:
                last = next(user for user in reversed(self._job.users[each]) if program.meshes[user] == mesh)
                if index != last and weight.cast:  # The gradient that a cast leaves is added to in place.
                    continue
                totals[each in self._turns if index == last else 2] += weight.size / program.slices(each)
        return totals
