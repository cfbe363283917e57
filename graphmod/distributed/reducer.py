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
from graphmod.distributed.accumulation import Skip, Sums
from graphmod.distributed.channel import Channel
from graphmod.distributed.leaves import Leaves
from graphmod.distributed.register import Register
from graphmod.distributed.sharded_tensor import ShardedTensor, wrap
from graphmod.distributed.unsharder import Unsharder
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
    sharding: Sharding


@dataclass(frozen=True, slots=True)
class Held(Trained):
    """One of which this rank has all or a slice."""

    leaf: torch.Tensor

    @property
    def grad(self) -> torch.Tensor | None:
        """Only that of an unsliced weight stays sparse. Autograd may leave a lazy conjugate, which is resolved."""
        grad = self.leaf.grad
        if grad is None:
            return None
        if grad.layout is torch.strided:
            return grad.resolve_conj().resolve_neg() if internals.is_lazy_view(grad) else grad
        return grad.to_dense() if self.sharding.sliced else grad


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
        world, self.accumulation = register.world, register.accumulation
        self.trained: list[Trained] = []
        self.weights: list[Held] = []
        shared: list[tuple[Held | None, Sharding, Position | None]] = []
        kinds, sizes = [], []
        for number, (tensor, position, workers) in enumerate(_last_uses(regions, streamed, lowered, register)):
            sharding = register.sharding(tensor)
            if not tensor.requires_grad or not tensor.is_leaf:
                continue
            self.trained.append(Trained(number, tensor, sharding))
            trained = Held(number, tensor, sharding, leaves.lend(tensor)) if world.rank in sharding.ranks else None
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
    """The gradients of one backward on this rank. In a streamed run, forward passes add to the `terms` of the loss.

    `gathered` are the ids of the weights that any rank gathers.
    """

    def __init__(
        self,
        reducer: Reducer,
        channel: Channel,
        terms: dict[int, torch.Tensor],
        unsharder: Unsharder,
        sums: Sums,
        gathered: Collection[int],
    ) -> None:
        self.reducer, self._channel, self._terms, self._unsharder = reducer, channel, terms, unsharder
        self._sums, self._lanes = sums, gathered if sums.skip is Skip.ALL else ()
        self._started: dict[GradientBucket, tuple[torch.Tensor, Any]] = {}
        self._missing: set[int] = set()
        self.sparse: dict[int, torch.Tensor] = {}
        self._waiting: list[GradientBucket] = []
        self._due: list[GradientBucket] = []  # The first waits for a reduce-scatter.
        self._awaited: dict[int, GradientBucket] = {}
        self._counts: dict[GradientBucket, int] = {}
        unsharder.keeps, unsharder.on_settled = sums.skip is Skip.ALL, self._start_due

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
        if bucket.weights and not self._sums.skip and bucket not in self._started and bucket not in self._due:
            self._due.append(bucket)
            self._start_due()

    def _start_due(self) -> None:
        while self._due and not self._unsharder.is_summing(each.leaf for each in self._due[0].weights):
            self._all_reduce(self._due.pop(0))

    def _all_reduce(self, bucket: GradientBucket) -> None:
        group, grads = self._channel.data_group(bucket.ranks), []
        has_others = bool(self._unsharder.unasked or self._sums.carried)
        for weight in bucket.weights:
            grad = weight.leaf.grad
            if grad is None or grad.layout is not torch.strided:
                grad = self._dense(weight)
            weight.leaf.grad = None
            grads.append(self._with_others(weight, grad) if has_others else grad)
        if bucket is self.reducer.carrier:
            grads.append(self._padded_term(grads[0]))
        if len(grads) == 1 and grads[0].is_contiguous() and bucket.weights[0].leaf.is_contiguous():
            flat = grads[0].resolve_conj().resolve_neg().view(-1)  # Nothing else has a leaf's gradient.
        else:
            flat = bucket.layout.pack(grads)
        self._started[bucket] = flat, dist.all_reduce(flat, group=group, async_op=True)

    def loss(self, dtype: torch.dtype) -> torch.Tensor | None:
        """The sum of all ranks' terms, if a bucket has carried them in at least this precision."""
        if self.reducer.carrier is None or self._sums.skip:
            return None
        flat, work = self._started[self.reducer.carrier]
        if torch.promote_types(dtype, flat.dtype) != flat.dtype:
            return None
        work.wait()
        return flat[-losses.LONGEST_TERM :]

    def missing(self) -> list[int]:
        """The weights that have no dense gradient on this rank, of those that concern other ranks."""
        waiting = [each for bucket in self.reducer.buckets if bucket not in self._started for each in bucket.weights]
        for weight in [*waiting, *(each for each in self.reducer.unshared if isinstance(each.tensor, ShardedTensor))]:
            grad = weight.grad
            if id(weight.tensor) not in self._unsharder.kept and (grad is None or grad.layout is not torch.strided):
                self._note_odd(weight, grad)
        return sorted(self._missing)

    def results(
        self, missing: Sequence[Collection[int]], sparse: Sequence[dict[int, torch.Tensor]], scale: torch.Tensor | None
    ) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each weight with its gradient, given what is `missing` and what is `sparse` on each rank.

        That of a weight whose sum is skipped or carried goes straight to its `grad`.
        """
        reducer, carried = self.reducer, self._sums.carried
        assert not self._unsharder.is_summing(each.leaf for each in reducer.weights)
        absent = {
            each.number
            for each in reducer.trained
            if each.number in missing[each.sharding.ranks[0]]
            and id(each.tensor) not in carried
            and all(each.number in missing[rank] for rank in each.sharding.ranks)
        }
        skipped = self._put_off(absent, scale) if self._sums.skip else set()
        found: dict[int, torch.Tensor | None] = {}
        for weight in reducer.unshared:
            found[weight.number] = self._take(weight)
        scaled = [grad for grad in found.values() if grad is not None]
        for bucket in reducer.buckets:
            numbers = [each.number for each in bucket.weights]
            if bucket in self._started:
                flat, work = self._started.pop(bucket)
                work.wait()
                scaled.append(flat)
                found.update(zip(numbers, bucket.layout.unpack(flat), strict=False))
            found.update(dict.fromkeys((absent | skipped).intersection(numbers)))
            for rank in bucket.ranks if sparse else ():
                for number in sparse[rank].keys() & numbers:
                    part, total = sparse[rank][number].to(self._channel.world.device), found[number]
                    if total is None:
                        scaled.append(total := part.clone())
                        found[number] = total
                    else:
                        total.add_(part)
        _scale(scaled, scale)
        for weight in reducer.elsewhere:
            if (total := found[weight.number]) is not None:
                found[weight.number] = move(total, weight.tensor.device)
        for each in reducer.sharded:
            is_dense = each.number not in absent and each.number not in skipped
            found[each.number] = _sharded_gradient(each, found.get(each.number), is_dense, sparse, scale)
        for each in reducer.trained if carried else ():
            if (terms := carried.get(id(each.tensor))) and (total := found[each.number]) is not None:
                reducer.accumulation.conclude(terms, total)
                found[each.number] = None
        self._unsharder.reset()
        if self._sums.ends:
            reducer.accumulation.sum()
        return [(each.tensor, found[each.number]) for each in reducer.trained]

    def discard(self, *, wait: bool) -> None:
        for _, work in self._started.values() if wait else ():
            work.wait()
        self._started.clear()
        self._unsharder.reset()
        for weight in self.reducer.weights:
            weight.leaf.grad = None

    def _put_off(self, absent: Collection[int], scale: torch.Tensor | None) -> set[int]:
        """Leave the dense gradients that other ranks have terms of in their weights. Returns their numbers."""
        trained = [each for each in self.reducer.trained if each.sharding.copies[1:] or id(each.tensor) in self._lanes]
        numbers, lanes = {each.number for each in trained}, self._unsharder.kept
        taken = {each.number: self._take(each) for each in self.reducer.weights if each.number in numbers}
        pieces = {number: grad for number, grad in taken.items() if grad is not None and number not in self.sparse}
        _scale([*pieces.values(), *lanes.values()], scale)
        for each in trained:
            if each.number not in absent:
                key, piece = id(each.tensor), pieces.get(each.number)
                self.reducer.accumulation.add(
                    each.tensor, each.sharding, piece, lanes.pop(key, None), has_lanes=key in self._lanes
                )
        return numbers

    def _take(self, weight: Held) -> torch.Tensor | None:
        grad, weight.leaf.grad = weight.grad, None
        if id(weight.leaf) not in self._unsharder.unasked:
            return grad
        return self._with_others(weight, torch.zeros_like(weight.leaf) if grad is None else grad)

    def _with_others(self, weight: Held, grad: torch.Tensor) -> torch.Tensor:
        """Add the terms that are not from this rank's present backward."""
        terms = self._sums.carried.get(id(weight.tensor))
        for other in (self._unsharder.unasked.pop(id(weight.leaf), None), terms.piece if terms else None):
            if other is not None:
                grad.add_(other)
        return grad

    def _padded_term(self, like: torch.Tensor) -> torch.Tensor:
        if not self._terms:
            return like.new_zeros(losses.LONGEST_TERM)
        term = losses.add([self._terms[shard] for shard in sorted(self._terms)]).to(like.dtype)
        return term if len(term) == losses.LONGEST_TERM else term.expand(losses.LONGEST_TERM)

    def _dense(self, weight: Held) -> torch.Tensor:
        """What to sum for a weight whose gradient is missing or sparse."""
        grad = weight.grad
        if grad is not None and grad.layout is torch.strided:
            return grad
        self._note_odd(weight, grad)
        return torch.zeros_like(weight.leaf, layout=torch.strided)

    def _note_odd(self, weight: Held, grad: torch.Tensor | None) -> None:
        self._missing.add(weight.number)
        if grad is not None:
            self.sparse[weight.number] = grad.to(CPU)


def _scale(grads: Sequence[torch.Tensor], scale: torch.Tensor | None) -> None:
    if scale is not None:
        internals.scale_tensors([grad for grad in grads if grad.layout is torch.strided], scale)
        for grad in grads:
            if grad.layout is not torch.strided:
                grad.mul_(scale)


def _sharded_gradient(
    weight: Trained,
    own: torch.Tensor | None,
    is_dense: bool,
    sparse: Sequence[dict[int, torch.Tensor]],
    scale: torch.Tensor | None,
) -> torch.Tensor | None:
    """Every rank has one if any has. A sparse one is a plain tensor, whole on every rank."""
    tensor, number = weight.tensor, weight.number
    assert isinstance(tensor, ShardedTensor)
    if not is_dense:
        parts = [each[number].to(tensor.device) for each in sparse if number in each]
        if not parts:
            return None
        total = sum(parts[1:], parts[0])
        return total if scale is None else total * scale
    return wrap(
        torch.zeros_like(tensor.piece) if own is None else own.to_dense(), tensor, tensor.sharding, tensor.world
    )
