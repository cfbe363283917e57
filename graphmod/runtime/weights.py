"""Getting weights to the workers of one process, and their gradients and updated buffers back, in buckets.

Copying at every call is what makes a replica never stale: no version counter sees an edit through `.data`, or one by a
fused optimizer.
"""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from graphmod import internals
from graphmod.calls.replicas import Weights
from graphmod.passes.split_stage import SplitStage
from graphmod.passes.stages import SplitStages
from graphmod.planner.buckets import coalesce
from graphmod.sharding.buckets import Bucket, Packed, broadcast
from graphmod.tables import leaves
from graphmod.tracing.specs import is_dense


def tensors_of(stage: SplitStage, body: SplitStages) -> list[torch.Tensor]:
    """The weights and buffers of a stage's modules, and those that are its operands."""
    return stage.state.tensors + leaves([body.stored[ref] for ref in stage.stored], torch.Tensor)


@dataclass
class WeightBucket:
    """Tensors of one device and dtype that travel together, to the same `workers`."""

    tensors: list[torch.Tensor]
    workers: tuple[int, ...]

    def __post_init__(self) -> None:
        self.bucket, self.keys = Bucket(self.tensors), list(map(id, self.tensors))

    def write(self, copies: Sequence[torch.Tensor]) -> None:
        """Give the tensors these values, with no count of writes: an earlier call may have saved them for backward."""
        device = self.tensors[0].device
        with torch.no_grad():
            if copies[0].device != device:
                copies = self.bucket.copy(copies, device)
            internals.copy_tensors([tensor.data for tensor in self.tensors], copies)


def grouped(users: Iterable[tuple[torch.Tensor, tuple[int, ...]]], alone: Iterable[int] = ()) -> list[WeightBucket]:
    """Tensors with their workers, as buckets. Those whose ids are in `alone` share none."""
    pairs, apart = list(users), set(alone)

    def kind(tensor: torch.Tensor, workers: tuple[int, ...]) -> Hashable:
        hooked = any(getattr(tensor, name) for name in internals.GRADIENT_HOOKS)  # A hook would be called with None.
        if id(tensor) in apart or hooked or not is_dense(tensor) or not tensor.is_leaf:
            return id(tensor)
        return tensor.device, tensor.dtype, tensor.requires_grad, workers

    sizes = [tensor.nbytes if is_dense(tensor) else 0 for tensor, _ in pairs]
    buckets = coalesce([kind(*pair) for pair in pairs], sizes)
    return [WeightBucket([pairs[place][0] for place in bucket], pairs[bucket[0]][1]) for bucket in buckets]


def updated_buffers(body: SplitStages) -> dict[int, tuple[torch.Tensor, tuple[int, ...]]]:
    """Each by its id, with the workers that update it."""
    return {
        key: (each, stage.outline.mesh.workers) for stage in body.stages for key, each in stage.state.updated.items()
    }


class Buffers:
    """One run's copies of the buffers that get updated, so that a run which fails leaves the model as it was."""

    def __init__(self, groups: Sequence[WeightBucket]) -> None:
        self._groups = groups
        self._weights: dict[tuple[int, int], Weights] = {}

    def beside(self, weights: Weights, worker: int, microbatch: int, device: torch.device) -> Weights:
        if not self._groups:
            return weights
        if (worker, microbatch) not in self._weights:
            own = self._weights[worker, microbatch] = dict(weights)
            for group in self._groups:
                if worker in group.workers:
                    own.update(zip(group.keys, group.bucket.copy(group.tensors, device), strict=True))
        return self._weights[worker, microbatch]

    def updated(self, group: WeightBucket, worker: int) -> list[torch.Tensor]:
        """Every shard makes the same updates, so those of the first micro-batch are the whole batch's."""
        return list(map(self._weights[worker, 0].__getitem__, group.keys))


class Broadcasts:
    """How the weights of one region reach its workers."""

    def __init__(self, body: SplitStages) -> None:
        self.serial, updated = body.serial, updated_buffers(body)
        users: dict[int, tuple[torch.Tensor, set[int]]] = {}
        self._titles: dict[int, str] = {}
        for stage in body.stages:
            for tensor in tensors_of(stage, body):
                if id(tensor) not in updated:
                    users.setdefault(id(tensor), (tensor, set()))[1].update(stage.outline.mesh.workers)
        for call in reversed(body.calls):
            self._titles.update(dict.fromkeys(call.state.keys, f" of {call.step.title}"))
        rnns = [rnn for stage in body.stages for rnn in stage.state.rnns]  # cuDNN lays their weights out anew.
        alone = [id(weight) for rnn in rnns for weight in rnn.parameters()]
        self.groups = grouped([(tensor, tuple(sorted(workers))) for tensor, workers in users.values()], alone)
        self.buffers = grouped(updated.values())

    def run(self, devices: Mapping[int, torch.device], *, as_leaves: bool) -> dict[int, dict[int, torch.Tensor]]:
        """Each worker's copies. Unless they are leaves, backward sums their gradients at each weight's owner."""
        copies: dict[int, dict[int, torch.Tensor]] = {worker: {} for worker in devices}
        # Every owner's copies are got ready before any device is made to wait for one, so that all go at once.
        packs = [self._prepare(group, devices) for group in reversed(self.groups)]
        for group in self.groups:
            targets, tensors = [devices[worker] for worker in group.workers], group.tensors
            with self._noting(group, devices), torch.set_grad_enabled(torch.is_grad_enabled() and not as_leaves):
                made = broadcast(group.bucket, tensors, packs.pop(), targets)
            for worker, own in zip(group.workers, made, strict=True):
                if as_leaves and tensors[0].requires_grad:
                    own = [copy.detach().requires_grad_() for copy in own]
                copies[worker].update(zip(group.keys, own, strict=True))
        return copies

    def reduce(self, copies: dict[int, dict[int, torch.Tensor]]) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
        """Each trained weight with the sum of its leaves' gradients. The leaves are dropped on the way."""
        sums: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        with torch.no_grad():
            for group in self.groups:
                if group.tensors[0].requires_grad:
                    terms = [[_take_grad(copies[worker].pop(key)) for key in group.keys] for worker in group.workers]
                    sums += zip(group.tensors, group.bucket.sum(terms, group.tensors[0].device), strict=True)
        return sums

    def _prepare(self, group: WeightBucket, devices: Mapping[int, torch.device]) -> Packed | None:
        if all(devices[worker] == group.tensors[0].device for worker in group.workers):
            return None
        with self._noting(group, devices):
            return group.bucket.prepare(group.tensors)

    @contextlib.contextmanager
    def _noting(self, group: WeightBucket, devices: Mapping[int, torch.device]) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            targets = ", ".join(str(devices[worker]) for worker in group.workers)
            error.add_note(f"in copying the weights{self._titles.get(group.keys[0], '')} to {targets}")
            raise


def _take_grad(leaf: torch.Tensor) -> torch.Tensor | None:
    grad, leaf.grad = leaf.grad, None
    return grad
