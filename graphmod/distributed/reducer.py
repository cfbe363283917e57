"""Summing the gradients of weights that several ranks hold: an all-reduce for each bucket, while backward goes on.

A bucket's all-reduce comes right after the last pass that adds to it, if that pass has exactly the bucket's ranks. It
may then start during that pass. All others come at the end, so that no rank starts one whose peers still need its work.
A bucket of sliced weights has an all-reduce for each part, among the replicas of that part.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from graphmod import internals
from graphmod.calls import losses
from graphmod.devices import CPU
from graphmod.distributed.channel import Channel
from graphmod.distributed.leaves import Leaves
from graphmod.distributed.register import Register
from graphmod.distributed.sharded_tensor import ShardedTensor, wrap
from graphmod.ir.steps import Lowered
from graphmod.ir.structure import Ref
from graphmod.passes.region import Region
from graphmod.passes.stages import SplitStages
from graphmod.planner.buckets import SMALL, reduce_buckets
from graphmod.planner.schedule import Collective, Instruction, Pass
from graphmod.runtime.weights import tensors_of
from graphmod.sharding.buckets import Bucket
from graphmod.sharding.decision import held_tensors
from graphmod.sharding.holdings import Ranks, Sharding
from graphmod.sharding.transfers import move
from graphmod.tables import leaves as leaves_in
from graphmod.tracing.experts import expert_lists

Position = tuple[int, Pass]  # A backward pass of the region that starts at that step.


@dataclass(frozen=True, slots=True)
class Trained:
    """A weight that needs a gradient, by its `number` on all ranks."""

    number: int
    tensor: torch.Tensor


@dataclass(frozen=True, slots=True)
class Held(Trained):
    """One of which this rank has all or a slice."""

    leaf: torch.Tensor


@dataclass(eq=False)
class GradientBucket:
    collectives: list[Collective]
    ranks: Ranks  # Of the one in which this rank takes part.
    after: Position | None
    weights: list[Held]  # Empty on a rank that takes no part.
    layout: Bucket


def _last_uses(
    regions: Sequence[Region], streamed: bool, lowered: Lowered, register: Register
) -> list[tuple[torch.Tensor, Position | None, tuple[int, ...]]]:
    """Every tensor in the order in which its gradient will likely be complete, with that pass and its ranks."""
    uses: dict[int, tuple[torch.Tensor, Position | None, tuple[int, ...]]] = {}

    def note(tensors: Iterable[Any], position: Position | None = None, ranks: tuple[int, ...] = ()) -> None:
        for tensor in reversed(leaves_in(list(tensors), torch.Tensor)):
            uses.pop(id(tensor), None)
            uses[id(tensor)] = tensor, position, ranks

    passed_on = set(leaves_in([lowered.outputs, [step.args for step in lowered.steps if lowered.taps]], Ref))
    for region in reversed(regions):
        body, program = region.body, region.wiring.program(streamed)
        if not isinstance(body, SplitStages):
            if any(stage.is_opaque for stage in body.stages):  # Its code may reach any weight.
                note(holding.tensor for holding in register.holdings)
            note(each.read() for each in lowered.stored if each.ref in body.inputs)
            note(held_tensors([module for step in body.steps for module in step.modules]))
            continue
        passes = [each for each in [*program.forward, *program.backward] if isinstance(each, Pass) and each.backward]
        lasts: dict[int, Pass] = {}
        for each in passes:
            lasts.pop(each.stage, None)
            lasts[each.stage] = each
        for index, last in lasts.items():
            stage = body.stages[index]
            note(tensors_of(stage, body), (region.layout.start, last), stage.outline.mesh.workers)
    note(each.read() for each in lowered.stored if each.ref in passed_on)
    # An expert may be chosen on some ranks only, and those must not start its all-reduce amid a pass's collectives.
    note(held_tensors(expert_lists([module for step in lowered.steps for module in step.modules])))
    return list(uses.values())


class Reducer:
    """The buckets for the backward of some regions."""

    def __init__(
        self, regions: Sequence[Region], streamed: bool, lowered: Lowered, register: Register, leaves: Leaves
    ) -> None:
        world = register.world
        self.trained: list[Trained] = []
        self.weights: list[Held] = []
        shared: list[tuple[Held | None, Sharding, Position | None]] = []
        kinds, sizes = [], []
        for number, (tensor, position, workers) in enumerate(_last_uses(regions, streamed, lowered, register)):
            sharding = register.sharding(tensor)
            if not tensor.requires_grad or not tensor.is_leaf:
                continue
            self.trained.append(Trained(number, tensor))
            trained = Held(number, tensor, leaves.lend(tensor)) if world.rank in sharding.ranks else None
            if trained:
                self.weights.append(trained)
            if len(sharding.copies) > 1:
                shared.append((trained, sharding, position if workers == sharding.ranks else None))
                kinds.append((sharding.replica_sets, tensor.dtype, shared[-1][2] is None))
                sizes.append(tensor.numel() * tensor.element_size() // sharding.parts)
        self.buckets: list[GradientBucket] = []
        self.after: dict[Position | None, list[GradientBucket]] = {}
        for places in reduce_buckets(kinds, sizes):
            _, sharding, position = shared[places[-1]]
            own = [trained for place in places if (trained := shared[place][0])]
            name = f"all_reduce gradient bucket {len(self.buckets)}"
            collectives = [Collective(name, ranks) for ranks in sharding.replica_sets]
            ranks = sharding.replicas(world.rank) if own else ()
            bucket = GradientBucket(collectives, ranks, position, own, Bucket([each.leaf for each in own]))
            self.buckets.append(bucket)
            self.after.setdefault(position, []).append(bucket)
        self.bucket_of = {each: bucket for bucket in self.buckets for each in bucket.collectives}
        self.carrier = self._find_carrier(world.ranks) if streamed else None
        summed = {each.number for bucket in self.buckets for each in bucket.weights}
        self.elsewhere = [each for each in self.weights if each.tensor.device != world.device]
        self.sharded = [each for each in self.trained if isinstance(each.tensor, ShardedTensor)]
        self.unshared = [each for each in self.weights if each.number not in summed]
        for position, buckets in self.after.items():
            if position and not position[1].half:  # Its weights get their gradients in either half.
                leaves.listen_to(each.leaf for bucket in buckets[:-1] for each in bucket.weights)

    def _find_carrier(self, ranks: tuple[int, ...]) -> GradientBucket | None:
        """The bucket that also takes the loss, which saves a collective. It must start after the last forward pass."""
        everyones = [bucket for bucket in self.buckets if bucket.ranks == ranks]
        for bucket in reversed(everyones):
            leaves = [each.leaf for each in bucket.weights]
            packed = len(leaves) > 1 or leaves[0].nbytes < SMALL
            ends_a_pass = bucket.after is None or bucket is self.after[bucket.after][-1]
            if packed and ends_a_pass and leaves[0].dtype in (torch.float32, torch.float64):
                bucket.layout = Bucket([*leaves, leaves[0].new_empty(losses.LONGEST_TERM)])
                return bucket
        return None

    def insert(self, region: Region, instructions: Iterable[Instruction]) -> list[Instruction]:
        """The instructions of a region, with the all-reduces that follow its passes."""
        found: list[Instruction] = []
        for each in instructions:
            found.append(each)
            if isinstance(each, Pass) and each.backward:
                found += self._following((region.layout.start, each))
        return found

    def last(self) -> list[Collective]:
        return self._following(None)

    def _following(self, position: Position | None) -> list[Collective]:
        return [each for bucket in self.after.get(position, ()) for each in bucket.collectives]


class Reduction:
    """The gradients of one backward on this rank. In a streamed run, forward passes add to the `terms` of the loss."""

    def __init__(self, reducer: Reducer, channel: Channel, terms: dict[int, torch.Tensor]) -> None:
        self.reducer, self._channel, self._terms = reducer, channel, terms
        self._started: dict[GradientBucket, tuple[torch.Tensor, Any]] = {}
        self._missing: set[int] = set()
        self.sparse: dict[int, torch.Tensor] = {}
        self._waiting: list[GradientBucket] = []
        self._awaited: dict[int, GradientBucket] = {}
        self._counts: dict[GradientBucket, int] = {}

    def listen(self, position: Position) -> bool:
        """Get ready for a pass. Returns whether any bucket can start before its end."""
        self._waiting = self.reducer.after.get(position, [])[:-1]
        self._counts = {bucket: len(bucket.weights) for bucket in self._waiting}
        self._awaited = {id(each.leaf): bucket for bucket in self._waiting for each in bucket.weights}
        return bool(self._waiting)

    def arrived(self, leaf: torch.Tensor) -> None:
        if bucket := self._awaited.pop(id(leaf), None):
            self._counts[bucket] -= 1
            while self._waiting and not self._counts[self._waiting[0]]:
                self.start(self._waiting.pop(0).collectives[0])

    def start(self, collective: Collective) -> None:
        bucket = self.reducer.bucket_of[collective]
        if bucket in self._started or not bucket.weights:
            return
        group, grads = self._channel.data_group(bucket.ranks), []
        for weight in bucket.weights:
            grad, weight.leaf.grad = weight.leaf.grad, None
            if grad is None or grad.layout is not torch.strided:
                self._note_odd(weight, grad)
                grad = torch.zeros_like(weight.leaf, layout=torch.strided)
            grads.append(grad)
        if bucket is self.reducer.carrier:
            grads.append(self._padded_term(grads[0]))
        if len(grads) == 1 and grads[0].is_contiguous() and bucket.weights[0].leaf.is_contiguous():
            flat = grads[0].resolve_conj().view(-1)  # Nothing else has a leaf's gradient.
        else:
            flat = bucket.layout.pack(grads)
        self._started[bucket] = flat, dist.all_reduce(flat, group=group, async_op=True)

    def loss(self, dtype: torch.dtype) -> torch.Tensor | None:
        """The sum of all ranks' terms, if a bucket has carried them in at least this precision."""
        if self.reducer.carrier is None:
            return None
        flat, work = self._started[self.reducer.carrier]
        if torch.promote_types(dtype, flat.dtype) != flat.dtype:
            return None
        work.wait()
        return flat[-losses.LONGEST_TERM :]

    def missing(self) -> list[int]:
        """The weights that have no dense gradient on this rank, of those that concern other ranks."""
        for weight in self.reducer.unshared:
            grad = weight.leaf.grad
            if isinstance(weight.tensor, ShardedTensor) and (grad is None or grad.layout is not torch.strided):
                self._note_odd(weight, grad)
        for bucket in self.reducer.buckets:
            for weight in () if bucket in self._started else bucket.weights:
                if (grad := weight.leaf.grad) is None or grad.layout is not torch.strided:
                    self._note_odd(weight, grad)
        return sorted(self._missing)

    def results(
        self, missing: Sequence[Collection[int]], sparse: Sequence[dict[int, torch.Tensor]], scale: torch.Tensor | None
    ) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each weight with its gradient, given what is `missing` and what is `sparse` on each rank."""
        found: dict[int, torch.Tensor | None] = {}
        for weight in self.reducer.unshared:
            found[weight.number], weight.leaf.grad = weight.leaf.grad, None
        scaled = [grad for grad in found.values() if grad is not None]
        for bucket, (flat, work) in self._started.items():
            work.wait()
            scaled.append(flat)
            numbers, ranks = [each.number for each in bucket.weights], bucket.ranks
            found.update(zip(numbers, bucket.layout.views(flat), strict=False))
            for number in self._missing.intersection(numbers):
                if all(number in missing[rank] for rank in ranks):
                    found[number] = None
            for rank in ranks if sparse else ():
                for number in sparse[rank].keys() & numbers:
                    part, total = sparse[rank][number].to(flat.device), found[number]
                    if total is None:
                        scaled.append(total := part.clone())
                        found[number] = total
                    else:
                        total.add_(part)
        self._started.clear()
        if scale is not None:
            internals.scale_tensors([grad for grad in scaled if grad.layout is torch.strided], scale)
            for grad in scaled:
                if grad.layout is not torch.strided:
                    grad.mul_(scale)
        for weight in self.reducer.elsewhere:
            if (total := found[weight.number]) is not None:
                found[weight.number] = move(total, weight.tensor.device)
        for each in self.reducer.sharded:
            found[each.number] = _sharded_gradient(each, found.get(each.number), missing, sparse, scale)
        return [(each.tensor, found[each.number]) for each in self.reducer.trained]

    def discard(self, *, wait: bool) -> None:
        for _, work in self._started.values() if wait else ():
            work.wait()
        self._started.clear()
        for weight in self.reducer.weights:
            weight.leaf.grad = None

    def _padded_term(self, like: torch.Tensor) -> torch.Tensor:
        if not self._terms:
            return like.new_zeros(losses.LONGEST_TERM)
        term = losses.add([self._terms[shard] for shard in sorted(self._terms)]).to(like.dtype)
        return term if len(term) == losses.LONGEST_TERM else term.expand(losses.LONGEST_TERM)

    def _note_odd(self, weight: Held, grad: torch.Tensor | None) -> None:
        self._missing.add(weight.number)
        if grad is not None:
            self.sparse[weight.number] = grad.to(CPU)


def _sharded_gradient(
    weight: Trained,
    own: torch.Tensor | None,
    missing: Sequence[Collection[int]],
    sparse: Sequence[dict[int, torch.Tensor]],
    scale: torch.Tensor | None,
) -> torch.Tensor | None:
    """Every rank has one if any has. A sparse one of an unsliced weight is a plain tensor, whole on every rank."""
    tensor, number = weight.tensor, weight.number
    assert isinstance(tensor, ShardedTensor)
    if all(number in missing[rank] for rank in tensor.sharding.ranks):
        parts = [each[number].to(tensor.device) for each in sparse if number in each]
        if not parts:
            return None
        if not tensor.sharding.sliced:
            total = sum(parts[1:], parts[0])
            return total if scale is None else total * scale
    return wrap(
        torch.zeros_like(tensor.piece) if own is None else own.to_dense(), tensor, tensor.sharding, tensor.world
    )
