"""Trying candidates in the simulator: the fast ones first, and then leaner versions of those that do not fit."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from graphmod.errors import count
from graphmod.planner import experts, regions
from graphmod.planner.branches import busy_workers, seat_branches
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Candidate, Job, Workers
from graphmod.planner.search.budget import Budget
from graphmod.planner.shares import fast_workers, share_by_room
from graphmod.planner.simulator import Outcome, simulate
from graphmod.planner.spans import fewer_spans, span_choices
from graphmod.planner.stages import Stages, cut_stages, in_chunks, seat_stages

GAIN = 0.97
"""A candidate has to take less than this share of the time of a simpler one, as predictions are not exact."""
WORK = 120_000  # Nodes and passes to simulate in looking for speed, and as many again in looking for room.
_MOST_PASSES = 40_000
_MOST_STAGES = 64  # Unless a pipeline was asked for by name, or nothing else fits.
_PLENTY = 1 << 50  # The bytes of a device that has no limit.
_FREE_NODES = 400  # Up to here a placement that is not contiguous is the last resort.


def _doubling(first: int, last: int) -> list[int]:
    return [first << shift for shift in range(max(0, last // first).bit_length())]


def simplest_fastest(outcomes: Iterable[Outcome]) -> Outcome | None:
    """Of those that fit. They were tried from the simplest on."""
    best = None
    for outcome in outcomes:
        if outcome.fits and (best is None or outcome.time < best.time * GAIN):
            best = outcome
    return best


class Search:
    """`microbatches` and `schedule` are the user's choices, if there are any."""

    def __init__(
        self, job: Job, cluster: Cluster, strategy: str, microbatches: int | None, schedule: str | None = None
    ) -> None:
        self.schedule = schedule
        self.job, self.cluster, self.strategy, self.microbatches = job, cluster, strategy, microbatches
        self.workers: Workers = tuple(range(len(cluster.devices)))
        self.outcomes: list[Outcome] = []
        self._seen: dict[object, Outcome] = {}
        self._cuts: dict[tuple[Job, int], Stages | None] = {}
        self._budget = Budget(WORK)

    @property
    def best(self) -> Outcome | None:
        return simplest_fastest(self.outcomes)

    def run(self) -> Outcome | None:
        several = len(self.workers) > 1 and len(self.job.nodes) > 0
        if not several or self.strategy == "single":
            self._try(self._everywhere("single" if self.strategy == "auto" else self.strategy, self.workers[:1]))
        elif self.strategy == "data":
            self._try(self._everywhere("data", self.workers))
        elif self.strategy == "expert":
            plain = self._everywhere("expert", self.workers)
            self._try(dataclasses.replace(plain, shardings=experts.demanded(self.job, self.cluster, plain.meshes)))
        elif self.strategy == "auto":
            self._try_everything()
        else:
            self._try_stages(self.strategy, len(self.workers))
        self._budget = Budget(WORK)
        if several and self.strategy in ("auto", "model", "pipeline"):
            self._even_out_memory()
        for outcome in sorted(self.outcomes, key=lambda each: (max(1, self._lasting_load(each)), each.time)):
            if not outcome.fits and self._could_win(outcome) and (not self._budget.spent or self._is_leanest(outcome)):
                self._make_room(outcome)
        self._share_by_room(self.outcomes)
        return self.best

    def _share_by_room(self, outcomes: Sequence[Outcome]) -> None:
        """For the fastest and the leanest of those that split rows and do not fit."""
        if self.cluster.slowness or self.cluster.rooms_differ():
            tight = [each for each in outcomes if not each.fits and self._lasting_load(each) < 1]
            tight = [each for each in tight if max(map(len, each.program.meshes), default=0) > 1]
            fastest, leanest = sorted(tight, key=lambda each: each.time), sorted(tight, key=lambda each: each.load)
            for outcome in dict.fromkeys([*fastest[:3], *leanest[:2]]):
                if self._could_win(outcome):
                    job, self.job = self.job, outcome.program.job
                    share_by_room(outcome, self._try)
                    self.job = job

    def _try(self, candidate: Candidate) -> Outcome:
        extras = (self.job, candidate.shares, candidate.spread, *candidate.spans.items(), *candidate.shardings.items())
        key = (candidate.strategy, candidate.meshes, candidate.microbatches, candidate.schedule, extras)
        if key not in self._seen:
            self.outcomes.append(outcome := simulate(self.job, self.cluster, candidate))
            self._seen[key], program = outcome, outcome.program
            self._budget.spend(
                len(self.job.tasks) + 5 * len(program.stages) + len(program.passes) / 4 + len(self.workers)
            )
        return self._seen[key]

    def _everywhere(self, strategy: str, workers: Workers) -> Candidate:
        meshes = tuple(() if task.given else workers for task in self.job.tasks)
        description = f"the batch split over {len(workers)}" if len(workers) > 1 else "one device"
        return Candidate(strategy, description, meshes, self.microbatches or 1)

    def _try_everything(self) -> None:
        self._try(self._everywhere("single", self.workers[:1]))
        splits = any(not task.reason and not task.mesh for task in self.job.tasks if not task.given)
        if splits:
            self._try(self._everywhere("data", self.workers))
            self._try_regions(self.workers)
        for workers in fast_workers(self.job, self.cluster):
            if splits or len(workers) == 1:
                plain = self._everywhere("mixed", workers)
                fastest = (
                    f"the batch split over the {len(workers)} fastest" if len(workers) > 1 else "the fastest device"
                )
                self._try(dataclasses.replace(plain, description=fastest))
        self._try_stages("model", min(len(self.workers), _MOST_STAGES))
        self._try_stages("pipeline", min(len(self.workers), _MOST_STAGES))
        if not splits:
            return
        fewer = [size for size in _doubling(2, len(self.workers) - 1)[::-1] if size <= self.job.rows]
        machine = self.cluster.hardware.devices // self.cluster.hardware.machines
        for size in dict.fromkeys([*fewer[:2], *[machine] * (1 < machine < len(self.workers))]):
            if self._budget.left > WORK / 2:
                self._try_regions(self.workers[:size])
        for stages in [*_doubling(2, min(len(self.workers) - 1, _MOST_STAGES)), *[3] * (len(self.workers) % 3 == 0)]:
            if stages < len(self.workers) and not self._budget.spent and self._stages_could_pay():
                self._try_stages("mixed", stages)

    def _stages_could_pay(self) -> bool:
        """Not if the best so far is as fast as all workers computing all the time."""
        return not self.best or sum(task.time for task in self.job.tasks) / len(self.workers) < self.best.time * GAIN

    def _try_regions(self, workers: Workers) -> None:
        job, plain = self.job, self._everywhere("mixed", workers)
        meshes = [task.mesh or mesh for task, mesh in zip(job.tasks, plain.meshes, strict=True)]
        if len(workers) < len(self.workers):
            self._try(plain)
        fastest = regions.fastest_shardings(job, self.cluster, meshes)
        for shardings in [fastest, {}] if fastest else [fastest]:
            chosen = regions.seat_regions(job, self.cluster, workers, shardings)
            whole = sum(len(chosen[index]) == 1 for index in job.nodes)
            if whole < len(job.nodes) and (whole or shardings):
                description = plain.description + f", but for {count(whole, 'node')}" * bool(whole)
                kept = {index: way for index, way in shardings.items() if len(chosen[index]) > 1}
                self._try(dataclasses.replace(plain, description=description, meshes=chosen, shardings=kept))

    def _try_stages(self, strategy: str, most: int) -> None:
        if stages := self._cut(most):
            self._try_seated(strategy, stages)
        if strategy == "model":
            meshes = seat_branches(self.job, self.cluster)
            used = busy_workers(self.job, meshes)
            if used > 1 and (self.strategy == "auto" or not stages or used > max(stages.values())):
                self._try(Candidate("model", f"branches on {used}", meshes, self.microbatches or 1))

    def _cut(self, most: int) -> Stages | None:
        if (key := (self.job, most)) not in self._cuts:
            self._cuts[key] = cut_stages(self.job, self.cluster, most)
        return self._cuts[key]

    def _try_seated(self, strategy: str, stages: Stages, workers: Sequence[int] = ()) -> None:
        number = len(set(stages.values()))
        if number == 1 and self.strategy == "auto":
            return
        meshes = seat_stages(
            self.job,
            stages,
            workers or self.workers,
            replicate=strategy == "mixed",
            matched=bool(self.cluster.slowness),
        )
        widest = max(map(len, meshes))
        description = count(number, "stage") + f" of up to {widest} replicas" * (widest > 1)
        candidate = Candidate(strategy, description, meshes, self._microbatches(strategy, number, widest))
        if strategy == "model":
            self._tune(candidate)
        else:
            self._try_schedules(candidate)

    def _try_schedules(self, candidate: Candidate) -> None:
        """Other schedules are weighed where a pipeline without its idle time would be the best so far."""
        if self.schedule and self.schedule != "1f1b":
            outcomes = [self._tune(each) for each in in_chunks(self.job, candidate, self.schedule, self._cut_for)]
            if not any(each.fits for each in outcomes):
                self._tune(dataclasses.replace(candidate, schedule=self.schedule))
            return
        outcome = self._tune(candidate)
        if self.schedule or not any(stage.streamed for stage in outcome.program.stages):
            return
        rivals = itertools.chain(
            [dataclasses.replace(outcome.candidate, schedule="zero-bubble")],
            *[in_chunks(self.job, outcome.candidate, each, self._cut_for) for each in ("zero-bubble", "interleaved")],
        )
        while not self._budget.spent and (not self.best or max(outcome.timing.busy) < self.best.time * GAIN):
            if (rival := next(rivals, None)) is None:
                break
            self._tune(rival)

    def _cut_for(self, seats: Sequence[Workers]) -> Stages | None:
        if self.cluster.slowness:
            return cut_stages(self.job, self.cluster, len(seats), seats=seats)
        return self._cut(len(seats))

    def _microbatches(self, strategy: str, stages: int, replicas: int) -> int:
        """The number to try first."""
        if self.microbatches or strategy == "model":
            return self.microbatches or 1
        return max(2, min(stages, self.job.rows // replicas, _MOST_PASSES // (4 * stages)))

    def _tune(self, candidate: Candidate) -> Outcome:
        """Double the micro-batches while that gains time, or else halve them."""
        first = self._try(candidate)
        if self.microbatches or candidate.strategy == "model":
            return first
        least, most = 1 + (candidate.strategy == "pipeline"), self.job.rows // max(map(len, candidate.meshes))
        for factor in (2, 0.5) if self._may_halve(first) else (2,):
            best = first
            while least <= (number := int(best.candidate.microbatches * factor)) <= most and not self._budget.spent:
                if factor > 1 and self._is_too_long(best):
                    break
                outcome = self._try(dataclasses.replace(candidate, microbatches=number))
                if outcome.time > best.time * 0.99:
                    break
                best = outcome
            if best is not first:
                break
        return best

    def _may_halve(self, outcome: Outcome) -> bool:
        """Whether fewer micro-batches are worth a try."""
        return True

    @staticmethod
    def _is_too_long(outcome: Outcome) -> bool:
        """To simulate with twice the micro-batches."""
        return 2 * len(outcome.program.passes) > _MOST_PASSES

    def _even_out_memory(self) -> None:
        """Cut again with an eye on memory, where stages that were cut for time do not fit."""
        strategies = ("model", "pipeline") if self.strategy == "auto" else (self.strategy,)
        staged = [each for each in self.outcomes if each.candidate.strategy in strategies]
        if not any(not each.fits and self._could_win(each) for each in staged):
            return
        for stages, workers in self._lean_cuts():
            for strategy in strategies:
                self._try_seated(strategy, stages, workers)
            if self._budget.left < WORK / 2:
                break
        for outcome in [each for each in self.outcomes if each.candidate.strategy in ("data", "mixed")][:2]:
            if not outcome.fits and outcome.program.scheduled:
                meshes = regions.spread_whole_nodes(self.job, outcome.candidate.meshes, self.workers)
                self._try(dataclasses.replace(outcome.candidate, meshes=meshes))

    def _lean_cuts(self) -> Iterator[tuple[Stages, Workers]]:
        job, cluster, most = self.job, self.cluster, len(self.workers)
        taken = {worker for task in job.tasks if task.pinned and task.mesh for worker in task.mesh}
        free = tuple(worker for worker in self.workers if worker not in taken)
        sizes = [capacity or _PLENTY for capacity in cluster.capacities]
        tied = any(len(users) > 1 for users in job.users)
        cuts = [(self.workers, {"activations": 1.0, "by_memory": True}), (self.workers, {"activations": 1.0})]
        cuts += [(self.workers, {"activations": 0.25, "by_memory": True})]
        cuts += [(free, {"activations": 1.0, "by_memory": True})] * bool(taken and free)
        cuts += [(self.workers, {"activations": 1.0, "by_memory": True, "ties": True})] * tied
        for workers, options in cuts:
            seats = [(worker,) for worker in workers]
            if stages := cut_stages(job, cluster, len(workers), seats=seats, **options):  # type: ignore[arg-type]
                yield stages, workers
        if not self.best and len(job.nodes) <= _FREE_NODES and sum(job.lasting_bytes) < sum(sizes):
            weights_fit = any(self._lasting_load(each) < 1 for each in self.outcomes)
            if not weights_fit and (
                stages := cut_stages(job, cluster, most, activations=0.25, by_memory=True, contiguous=False, ties=tied)
            ):
                yield stages, self.workers

    def _could_win(self, outcome: Outcome) -> bool:
        return not (best := self.best) or outcome.time < best.time * GAIN

    def _is_leanest(self, outcome: Outcome) -> bool:
        return not self.best and outcome.load == min(each.load for each in self.outcomes)

    def _lasting_load(self, outcome: Outcome) -> float:
        pairs = zip(outcome.usage, self.cluster.capacities, strict=True)
        return max(usage.lasting * outcome.margin / capacity if capacity else 0 for usage, capacity in pairs)

    def _make_room(self, outcome: Outcome) -> None:
        if self.cluster.ranks and outcome.candidate.strategy in ("data", "expert", "mixed"):
            outcome = self._sharded(outcome)
        self._slim(outcome)

    def _slim(self, outcome: Outcome) -> None:
        """Use more micro-batches, or recompute, or both."""
        if outcome.fits or self._lasting_load(outcome) > 1:
            return
        leanest = outcome
        while not leanest.fits and not self.microbatches and self._may_divide(leanest):
            candidate = leanest.candidate
            finer = self._try(dataclasses.replace(candidate, microbatches=2 * candidate.microbatches))
            if not finer.fits and finer.load > 0.99 * leanest.load:
                break
            leanest = finer
        for start in dict.fromkeys([outcome, leanest]) if self.strategy == "auto" and self.job.training else ():
            if not start.fits and self._could_win(start):
                self._recompute(start)

    def _may_divide(self, outcome: Outcome) -> bool:
        candidate = outcome.candidate
        allowed = candidate.strategy == "pipeline" or (self.strategy == "auto" and candidate.strategy != "model")
        rows = self.job.rows // max(map(len, outcome.program.meshes))
        return allowed and candidate.microbatches < rows and not self._is_too_long(outcome)

    def _recompute(self, outcome: Outcome) -> None:
        """Find spans that fit, and then do without as many of them as memory allows."""

        def with_spans(spans: dict[int, int]) -> Outcome:
            return self._try(dataclasses.replace(outcome.candidate, spans=spans))

        roomy = next((each for each in map(with_spans, span_choices(outcome)) if each.fits), None)
        for spare in (0.0, 0.05, 0.2, 0.5) if roomy else ():
            assert roomy
            if with_spans(fewer_spans(outcome, roomy, spare)).fits:
                return

    def _sharded(self, outcome: Outcome) -> Outcome:
        tried, over = [outcome], self._lasting_load(outcome)
        for share, least in ((0.4, False), (0.8, False), (1, False), (1, True)):
            if (1 - share) * over > 1:
                continue
            more = regions.roomy_shardings(self.job, self.cluster, outcome.program.meshes, share, least=least)
            earlier = outcome.candidate.shardings
            shardings = more | earlier if self.strategy == "expert" else earlier | more
            tried.append(self._try(dataclasses.replace(outcome.candidate, shardings=shardings)))
            if tried[-1].fits or (self._budget.spent and self.best):
                break
        return min(tried, key=lambda each: each.load)
