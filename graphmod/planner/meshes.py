"""Searching meshes of several axes. Each kind of group has a job of its own, whose tasks cost what one lane does."""

import dataclasses
from collections.abc import Callable, Mapping

from graphmod.errors import PlanError, count
from graphmod.planner import experts, regions
from graphmod.planner.axes import PARALLELISMS, Axes, all_axes, fixed_axes, in_words
from graphmod.planner.choosing import GAIN, WORK, Search, simplest_fastest
from graphmod.planner.hardware import Cluster
from graphmod.planner.job import Candidate, Job
from graphmod.planner.prospects import Prospects
from graphmod.planner.search.budget import Budget
from graphmod.planner.simulator import Outcome
from graphmod.planner.stages import Stages, cut_stages

Divide = Callable[[str, int], Job | str]
"""The job for a parallelism and a degree, or why there is none."""

_CLOSE = 1.05  # Of groups that differ only in their parallelism and by less than this in time, the leanest is taken.
_LARGE = 1 << 15  # Nodes times workers, from which placements that are no mesh are only a last resort.
_MOST_MESHES, _MOST_DIVISIONS = 16, 4  # Unless none of them fits.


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
            large = self.cluster.ranks and len(self.job.nodes) * len(self.workers) >= _LARGE
            if large and self._lasting_load(alone) > 1:
                self._try(self._everywhere("data", self.workers))
                self._try_meshes(replicated=True)
                return self.best or super().run()
            super().run()
        self._try_meshes(replicated=bool(self.fixed))
        return self.best

    def _try_meshes(self, *, replicated: bool) -> None:
        """Without `replicated`, only those with groups or shards."""
        hardware, prospects = self.cluster.hardware, Prospects(self.job, self.cluster)
        every = all_axes(self.fixed, len(self.workers), hardware.devices // hardware.machines, ranks=self.cluster.ranks)
        meshes = {axes: self._objection(axes) for axes in every if replicated or axes.sharded or axes.degree > 1}
        guesses = {axes: prospects.seconds(axes) for axes, objection in meshes.items() if not objection}
        roomy = [axes for axes in guesses if prospects.lasting_load(axes) < 1]
        tried, first, self._budget = 0, len(self.outcomes), Budget(2 * WORK)
        for axes in sorted(roomy, key=guesses.__getitem__) or sorted(guesses, key=prospects.lasting_load)[:3]:
            best, stop = self.best, _MOST_MESHES if self.best else 2 * _MOST_MESHES
            slack = _CLOSE if best in self._on_meshes and axes.degree > 1 else GAIN
            if tried >= stop or (best and (self._budget.spent or guesses[axes] > best.time * _CLOSE)):
                break
            if not best or guesses[axes] < best.time * slack:
                meshes[axes] = self._try_mesh(axes)
                tried += not meshes[axes]
                self._on_meshes.update(self.outcomes[first:])
        self.job = self.undivided
        self._share_by_room(self.outcomes[first:])
        self._on_meshes.update(self.outcomes[first:])
        if not self.outcomes:
            subject = f"strategy={self.asked!r}" if self.asked != "auto" else f"the mesh {in_words(self.fixed)}"
            objection = next(filter(None, [*map(meshes.get, guesses), *meshes.values()]), None)
            whole = f"its axes do not make up {count(len(self.workers), 'device')}.\n  Leave one out to have it chosen"
            raise PlanError(f"{subject} cannot be planned, because {objection or whole}.")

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
            if refusals or len(self._jobs) > _MOST_DIVISIONS * (1 if self.best else len(PARALLELISMS)):
                return refusals[0] if refusals else "other groups were more promising"
            self._jobs[key] = self.divide(axes.parallelism, axes.degree)
        return self._jobs[key]

    def _cut(self, most: int) -> Stages | None:
        """All jobs have the same nodes, and their times in much the same proportions."""
        if most not in self._cuts:
            self._cuts[most] = cut_stages(self.undivided, self.cluster, most)
        return self._cuts[most]

    def _try_mesh(self, axes: Axes) -> str | None:
        """Returns why it could not be tried."""
        if isinstance(job := self._divided(axes), str):
            return job
        stages = self._cut(axes.pipeline) if axes.pipeline > 1 else dict.fromkeys(job.nodes, 0)
        if not stages or axes.pipeline - 1 not in stages.values():
            return f"the model cannot be cut into {axes.pipeline} stages"
        self.job, width, first = job, axes.data * axes.degree, len(self.outcomes)
        seats = [self.workers[start : start + width] for start in range(0, len(self.workers), width)]
        meshes = tuple(seats[stages[index]] if index in stages else () for index in range(len(job.tasks)))
        shardings = regions.gathered_everywhere(job, meshes, axes.spread) if axes.sharded else {}
        if axes.sharded and not shardings:
            return f"no weight can be cut into {axes.shard} shards"
        spread = axes.spread if axes.sharded and axes.replicate > 1 else None
        plain = Candidate(axes.strategy, in_words(axes.sizes), meshes, shardings=shardings, spread=spread)
        if axes.degree > 1 and not self.cluster.ranks:
            self._try(plain)
            return None
        placed = experts.placeable(job, meshes) if self.cluster.ranks and self.asked == "auto" else {}
        spreading = dataclasses.replace(plain, strategy="mixed", shardings=shardings | placed)
        for each in [plain, spreading] if placed else [plain]:
            if axes.pipeline > 1:
                self._try_schedules(each.in_microbatches(self._microbatches(axes.strategy, axes.pipeline, width)))
            else:
                self._try(each.in_microbatches(self.microbatches or 1))
        for outcome in sorted(self.outcomes[first:], key=lambda each: each.time)[:2]:
            self._on_meshes.update(self.outcomes[first:])
            if not outcome.fits and self._could_win(outcome):
                self._slim(outcome)
        return None
