"""Searching meshes of several axes. Each kind of group has a job of its own, whose tasks cost what one lane does."""

import dataclasses
from collections.abc import Callable, Mapping

from graphmod.errors import PlanError, count
from graphmod.planner import experts, regions
from graphmod.planner.axes import Axes, all_axes, fixed_axes, in_words
from graphmod.planner.choosing import GAIN, WORK, Search, simplest_fastest
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Candidate, Job
from graphmod.planner.prospects import Prospects
from graphmod.planner.search.budget import Budget
from graphmod.planner.simulator import Outcome

Divide = Callable[[str, int], Job | str]
"""The job for a parallelism and a degree, or why there is none."""

_CLOSE = 1.05  # Of groups that differ only in their parallelism and by less than this in time, the leanest is taken.
_LARGE = 1 << 15  # Nodes times workers, from which placements that are no mesh are only a last resort.
_ACROSS = 1.25  # A group that leaves its machine competes with the weights for the network, which no guess counts.
_LUCK = 0.85
_PATIENCE = 5  # Meshes in a row that gain nothing.
# Kinds of group to trace, and their degrees times the nodes, in all. While nothing fits, three times as many.
_MOST_DIVISIONS, _MOST_LANES = 4, 20_000


def _grouping(outcome: Outcome) -> tuple[object, ...]:
    candidate = outcome.candidate
    return outcome.program.job.degree, candidate.meshes, candidate.microbatches, candidate.spans


class MeshSearch(Search):
    """Meshes are tried in the order of their prospects, after the placements that `Search` knows."""

    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        strategy: str,
        microbatches: int | None,
        schedule: str | None = None,
        mesh: Mapping[str, int] | None = None,
        divide: Divide | None = None,
    ) -> None:
        self.fixed = fixed_axes(strategy, mesh, len(cluster.devices), ranks=cluster.ranks)
        super().__init__(job, cluster, "auto" if self.fixed else strategy, microbatches, schedule)
        self.undivided, self.divide, self.asked = job, divide, strategy
        self._jobs: dict[tuple[str | None, int], Job | str] = {(None, 1): job}
        self._on_meshes: set[Outcome] = set()

    @property
    def best(self) -> Outcome | None:
        plain = simplest_fastest(each for each in self.outcomes if each not in self._on_meshes)
        fitting = [each for each in self.outcomes if each in self._on_meshes and each.fits]
        if not fitting:
            return plain
        best = min(fitting, key=lambda each: each.time)
        if plain and best.time >= plain.time * GAIN:
            return plain
        if best.program.job.degree > 1 and not best.candidate.spans:
            close = [each for each in fitting if each.time < best.time * _CLOSE and _grouping(each) == _grouping(best)]
            return min(close, key=lambda each: each.needed)
        return best

    def run(self) -> Outcome | None:
        if self.strategy != "auto" or len(self.workers) == 1 or not self.job.nodes:
            return super().run()
        if not self.fixed:
            alone = self._try(self._everywhere("single", self.workers[:1]))
            if self._is_large and self._lasting_load(alone) > 1:
                self._try(self._everywhere("data", self.workers))
                self._try_meshes(replicated=True)
                return self.best or super().run()
            super().run()
        self._try_meshes(replicated=bool(self.fixed))
        return self.best

    @property
    def _is_large(self) -> bool:
        return self.cluster.ranks and len(self.job.nodes) * len(self.workers) >= _LARGE

    def _try_meshes(self, *, replicated: bool) -> None:
        """Without `replicated`, only those with groups or shards."""
        prospects, machine = Prospects(self.job, self.cluster), len(self.workers) // self.cluster.hardware.machines
        # A large job takes seconds to divide, and "tensor+sequence" does all that "tensor" does.
        fixed = {"tensor": 1} | self.fixed if self._is_large and "tensor+sequence" not in self.fixed else self.fixed
        every = all_axes(fixed, len(self.workers), machine, ranks=self.cluster.ranks)
        meshes = {axes: self._objection(axes) for axes in every if replicated or axes.sharded or axes.degree > 1}
        guesses = {axes: prospects.seconds(axes) for axes, objection in meshes.items() if not objection}
        roomy = [axes for axes in guesses if prospects.lasting_load(axes) < 1]
        guesses = {axes: guess * (_ACROSS if axes.degree > machine else 1) for axes, guess in guesses.items()}
        order = sorted(roomy, key=lambda axes: (axes.degree > machine, guesses[axes]))
        order, first = order or sorted(guesses, key=prospects.lasting_load)[:3], len(self.outcomes)
        for flat in (True, False):
            meshes |= self._try_in_turn({axes: guesses[axes] for axes in order if (axes.pipeline == 1) == flat})
        self.job = self.undivided
        self._share_by_room(self.outcomes[first:])
        self._on_meshes.update(self.outcomes[first:])
        if not self.outcomes:
            subject = f"strategy={self.asked!r}" if self.asked != "auto" else f"the mesh {in_words(self.fixed)}"
            objection = next(filter(None, [*map(meshes.get, guesses), *meshes.values()]), None)
            whole = f"its axes do not make up {count(len(self.workers), 'device')}.\n  Leave one out to have it chosen"
            raise PlanError(f"{subject} cannot be planned, because {objection or whole}.")

    def _try_in_turn(self, guesses: dict[Axes, float]) -> dict[Axes, str | None]:
        """Later guesses are taken to be nearly as far off as the best so far. Returns why some could not be tried."""
        objections, errors, patience, self._budget = {}, list[float](), 2 * _PATIENCE, Budget(WORK / 2)
        for axes, guess in guesses.items():
            best, first = self.best, len(self.outcomes)
            if patience <= 0 or (best and self._budget.spent):
                break
            hope = guess * max(1, _LUCK * min(errors, default=1))
            if not best or hope < best.time * (_CLOSE if best in self._on_meshes else GAIN):
                objections[axes] = self._try_mesh(axes)
                self._on_meshes.update(self.outcomes[first:])
                errors += [each.time / guess for each in self.outcomes[first:] if each.fits]
                patience = _PATIENCE if self.best is not best else patience - (not objections[axes])
        return objections

    def _objection(self, axes: Axes) -> str | None:
        """What rules a mesh out, as far as that can be told without dividing the job."""
        job, free = self.undivided, {"shard", "replicate"}.isdisjoint(self.fixed)
        if axes.data > job.rows and (axes.sharded or axes.degree > 1 or (free and axes.pipeline > 1)):
            return (
                f"it shares the batch out {axes.data} ways, and the example has {count(job.rows, 'row')}.\n"
                "  Give it a larger batch, or have 'tensor' or 'sequence' divide the rows that there are"
            )
        if axes.pipeline > len(job.nodes):
            return f"the model has only {count(len(job.nodes), 'node')} for {axes.pipeline} stages"
        if axes.degree > 1 and not self.cluster.ranks:
            if (self.microbatches or 1) > 1:
                return "groups in one process take no micro-batches.\n  Leave `microbatches` out, or run on ranks"
            if axes.pipeline != self.fixed.get("pipeline", 1):
                return "groups in one process take no micro-batches, which a pipeline needs"
        return None

    def _divided(self, axes: Axes) -> Job | str:
        key = (axes.parallelism, axes.degree)
        if key not in self._jobs:
            if self.divide is None or axes.parallelism is None:
                return "no example shows the shapes that are to be divided.\n  Give it one"
            refusals = [each for (name, _), each in self._jobs.items() if name == key[0] and isinstance(each, str)]
            degrees = [degree for _, degree in self._jobs if degree > 1]
            effort = max(len(degrees) / _MOST_DIVISIONS, len(self.job.nodes) * (sum(degrees) + key[1]) / _MOST_LANES)
            if refusals or (degrees and effort >= (1 if self.best else 3)):
                return refusals[0] if refusals else "other groups were more promising"
            self._jobs[key] = self.divide(axes.parallelism, axes.degree)
        return self._jobs[key]

    def _try_mesh(self, axes: Axes) -> str | None:
        """Returns why it could not be tried."""
        if isinstance(job := self._divided(axes), str):
            return job
        self.job, width = job, axes.data * axes.degree
        stages = self._cut(axes.pipeline) if axes.pipeline > 1 else dict.fromkeys(job.nodes, 0)
        if not stages or axes.pipeline - 1 not in stages.values():
            return f"the model cannot be cut into {axes.pipeline} stages"
        seats = [self.workers[start : start + width] for start in range(0, len(self.workers), width)]
        meshes = tuple(seats[stages[index]] if index in stages else () for index in range(len(job.tasks)))
        shardings = regions.gathered_everywhere(job, meshes, axes.spread) if axes.sharded else {}
        if axes.sharded and not shardings:
            return f"no weight can be cut into {axes.shard} shards"
        spread = axes.spread if axes.sharded and axes.replicate > 1 else None
        plain = Candidate(axes.strategy, in_words(axes.sizes), meshes, shardings=shardings, spread=spread)
        free = self.cluster.ranks and self.asked == "auto" and self.fixed.get("shard") != 1
        if free and (placed := experts.placeable(job, meshes)):
            self._try_on(axes, dataclasses.replace(plain, strategy="mixed", shardings=shardings | placed))
        self._try_on(axes, plain)
        return None

    def _try_on(self, axes: Axes, candidate: Candidate) -> None:
        """In micro-batches under each schedule, and then with less memory."""
        first, rows = len(self.outcomes), -(-self.undivided.rows // axes.data)
        if axes.degree > 1 and not self.cluster.ranks:
            self._try(candidate)
            return
        if axes.pipeline > 1 and rows > 1:
            number = self._microbatches(axes.strategy, axes.pipeline, axes.data * axes.degree)
            self._try_schedules(dataclasses.replace(candidate, microbatches=number))
        else:
            self._try(dataclasses.replace(candidate, microbatches=self.microbatches or 1))
        for outcome in sorted(self.outcomes[first:], key=lambda each: each.time)[:2]:
            self._on_meshes.update(self.outcomes[first:])
            if not outcome.fits and self._could_win(outcome):
                self._slim(outcome)

    def _may_halve(self, outcome: Outcome) -> bool:
        return outcome.fits or not self._is_large

    def _could_win(self, outcome: Outcome) -> bool:
        """No mesh is simpler than another, so among them any gain counts."""
        best = self.best
        return not best or outcome.time < best.time * (1 if best in self._on_meshes else GAIN)
