"""The order in which a rank's passes use sharded weights, as data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from graphmod.distributed.register import Register
from graphmod.distributed.shard_buckets import ShardBucket
from graphmod.distributed.votes import digest
from graphmod.passes.split_stage import SplitStage
from graphmod.passes.stages import SplitStages
from graphmod.planner.buckets import gather_buckets
from graphmod.planner.schedule import Instruction, Pass


@dataclass(eq=False)
class GatherBucket:
    keys: list[int]
    layout: ShardBucket
    tag: int  # The same on all ranks of a stage.


class Use(NamedTuple):
    """Forward or backward of a stage's gathering, with the buckets that it reads."""

    number: int
    backward: bool
    buckets: tuple[GatherBucket, ...]


class Itinerary(NamedTuple):
    """The `uses` of each of a rank's passes, and the pass that `follows` it on exactly the same ranks, if one does.

    Only for such a pass can collectives be started early or ended late. Otherwise its ranks would not all agree.
    """

    uses: dict[Pass, list[Use]]
    follows: dict[Pass, Pass]


class Gathers:
    """For one region. `keys` are of the weights that any rank gathers in it."""

    def __init__(self, body: SplitStages, register: Register) -> None:
        self.serial, self._register, self._stages = body.serial, register, body.stages
        self.keys: set[int] = set()
        self.forward: list[dict[int, Use]] = [{} for _ in body.stages]  # By stage and number.
        self.backward: list[dict[int, Use]] = [{} for _ in body.stages]
        self._buckets: dict[tuple[int, ...], GatherBucket] = {}  # A tied weight may be kept from one use to the next.
        for index, stage in enumerate(body.stages):
            for number, weights in stage.gathered_weights().items():
                self.keys.update(id(tensor) for tensor, _ in weights)
                if stage.is_here:
                    buckets = self._form(weights)
                    self.forward[index][number] = Use(number, False, tuple(buckets))
                    self.backward[index][number] = Use(number, True, tuple(filter(buckets.get, buckets)))

    def itinerary(self, instructions: Sequence[Instruction]) -> Itinerary:
        """From the instructions of all ranks."""
        found, latest, ranks = Itinerary({}, {}), None, set[int]()
        for each in instructions:
            if not isinstance(each, Pass) or each.half == "weights":  # That half neither gathers nor sums.
                continue
            stage = self._stages[each.stage]
            if stage.is_here:
                found.uses[each] = self._uses(each, stage)
                if latest and ranks == set(stage.outline.mesh.workers):
                    found.follows[latest] = each
                latest, ranks = each, set(stage.outline.mesh.workers)
            elif not ranks.isdisjoint(stage.outline.mesh.workers):
                latest = None
        return found

    def _uses(self, during: Pass, stage: SplitStage) -> list[Use]:
        forward, backward = list(self.forward[during.stage].values()), list(self.backward[during.stage].values())
        if not during.backward:
            return forward
        return backward[::-1] if stage.outline.mesh.span is None else forward + backward[::-1]

    def _form(self, weights: Sequence[tuple[torch.Tensor, bool]]) -> dict[GatherBucket, bool]:
        """Each bucket, and whether backward reads it."""
        register, found = self._register, {}
        shardings = [register.sharding(tensor) for tensor, _ in weights]
        kinds = [
            (tensor.dtype, tensor.requires_grad, is_read, sharding.shards, sharding.degree)
            for (tensor, is_read), sharding in zip(weights, shardings, strict=True)
        ]
        sizes = [tensor.nbytes // each.parts for (tensor, _), each in zip(weights, shardings, strict=True)]
        for places in gather_buckets(kinds, sizes):
            tensors = [weights[place][0] for place in places]
            if (keys := tuple(map(id, tensors))) not in self._buckets:
                layout = ShardBucket([(register.sharding(each), each.shape) for each in tensors], register.world.rank)
                self._buckets[keys] = GatherBucket(list(keys), layout, digest(list(map(register.number, tensors))))
            found[self._buckets[keys]] = any(weights[place][1] for place in places)
        return found
