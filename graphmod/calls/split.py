"""One node of a split stage: known, settled or watched."""

import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphmod.calls.guard import Cues, Guard, GuardFailure, Intercept
from graphmod.calls.inline import stays_with_operands
from graphmod.calls.protection import copy_operands
from graphmod.calls.recompute import checkpointed
from graphmod.calls.replicas import State
from graphmod.calls.shard import ShardContext
from graphmod.devices import CPU
from graphmod.ir.steps import Step
from graphmod.sharding.collectives import Diverged, Recording
from graphmod.sharding.propagation import NodePlacement
from graphmod.sharding.shards import cut_up
from graphmod.sharding.transfers import move
from graphmod.tables import LITERALS, leaves, map_leaves, map_type, refill
from graphmod.tracing import calls
from graphmod.tracing.audit import audit
from graphmod.tracing.declarations import following, is_rowwise
from graphmod.tracing.entry_check import EntryCheck
from graphmod.tracing.specs import Axis, Count, TensorSpec
from graphmod.tracing.trace import UNIT


def own_rows(shard: ShardContext, value: Any, axes: Sequence[Axis | None]) -> Any:
    """Cut a shard's rows from tensors of which every worker has a copy. Nothing is sent."""
    pairs = zip(leaves(value, torch.Tensor), axes, strict=True)
    rows = [cut_up(tensor, axis, shard.partition.sizes)[shard.index] if axis else tensor for tensor, axis in pairs]
    return refill(value, rows, torch.Tensor)


def _expected(outputs: Any, rows: int) -> Any:
    def shown(leaf: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            return torch.empty(leaf.shape_at(rows), device="meta")
        return leaf.at(rows) if isinstance(leaf, Count) else leaf

    return calls.shapes_key(map_leaves(shown, outputs))


def recomputed_shard(
    step: Step, state: State, function: Callable[..., Any], shard: ShardContext, *operands: Any
) -> Any:
    """`function(shard, *operands)` now, and again in backward on its own, with the same state and random numbers."""
    recording, random, seeded = Recording(shard.group), shard.random.fork(), shard.random.is_active
    keys, weights = state.keys, {key: shard.weights[key] for key in state.keys}
    buffers = {key: weights[key].clone() for key in state.updated}
    later = shard.with_changes(weights=weights, group=recording, random=random, trail=None, checkpointed=True)
    first = [shard]  # What backward holds must not lead back to the shard, whose trail holds the autograd graph.

    def now(*values: Any) -> Any:
        outer = first.pop()
        inner = outer.with_changes(group=recording, checkpointed=True)
        result = function(inner, *values)
        outer.counted = inner.counted
        return result

    def again(*values: Any) -> Any:
        own = weights | {key: buffer.clone() for key, buffer in buffers.items()}
        alone = later.with_changes(weights=own, group=recording.replay(), random=random.fork())
        try:
            with alone.random if seeded else contextlib.nullcontext():
                return alone.call(state, [own[key] for key in keys], function, *values)
        except GuardFailure as failure:
            raise RuntimeError(f"{failure}, so it cannot be recomputed") from None

    return checkpointed(step, now, again, operands)


class Trust(enum.Enum):
    KNOWN = "a standard layer or operator, which is called directly"
    AUDITED = "the user's code, which has passed the audit and has yet to run under the guard"
    SETTLED = "the user's code, which depends only on its inputs and on what the entry check watches"
    WATCHED = "anything else, which runs under the guard at every call"


class ShardCall:
    """A step's call on one shard. It gets copies of the operands at the places `copied`."""

    def __init__(self, placement: NodePlacement, copied: list[int]) -> None:
        self.decision = decision = placement.decision
        self.step, self.copied, self.state = decision.step, copied, State.of([decision])
        self._operands, self.partition = placement.operands, placement.partition
        self._script = script = next(iter(decision.scripts.values()), [])
        self._cues, self.names = Cues(script), [line.name for line in script]
        self.draws = bool(self._cues.random)
        # The names of the functions in which shards meet, if they do so in every call of those.
        self.meeting = self._cues.meeting if all(self._cues.meets) and not self._cues.hides_weight else set()
        self._expected: dict[int, Any] = {}
        self.review()

    def review(self) -> None:
        """Decide anew how far the step is trusted. Its decision holds."""
        self.state.read()
        self._check, self._helped = EntryCheck(), False
        self._draws_on_host = self.step.is_standard() and not stays_with_operands(self.step)
        self.reason = self._reason_to_watch()
        if self.reason:
            self.trust = Trust.WATCHED
        elif self.step.is_standard():
            self.trust = Trust.KNOWN
        else:
            self.trust = Trust.AUDITED
            self._check.seal()
        self._unguarded = self.trust is Trust.KNOWN

    def settle(self) -> None:
        """Conclude from a run under the guard, on all the shards of this process."""
        if self._helped:
            self.reason = "uses a tensor that is on another device, or that it does not reach through its own modules"
        elif not self._check.holds():
            self.reason = "changes what it refers to"
        self.trust = Trust.WATCHED if self.reason else Trust.SETTLED
        self._unguarded, self._check = self.reason is None, EntryCheck()

    def __call__(self, shard: ShardContext, *operands: Any) -> Any:
        if self.step.recompute and not shard.checkpointed and torch.is_grad_enabled():
            return recomputed_shard(self.step, self.state, self, shard, *operands)
        function = shard.replica.function(self.step)
        if self.copied:
            operands = tuple(copy_operands(operands, self.copied))
        if not self._unguarded or shard.guarded:
            result = self._guarded(shard, function, operands)
        elif not self.decision.meets and (not self.draws or shard.random.is_active):
            result = function(*operands)
        elif self.decision.meets or self._draws_on_host or shard.device == CPU:  # Other workers need the generator too.
            with Intercept(shard, self.step, self._cues):
                result = function(*operands)
        else:
            with shard.random.on_device:
                result = function(*operands)
        device = shard.device
        if type(result) is torch.Tensor and result.device == device:
            return result
        return map_type(torch.Tensor, lambda tensor: move(tensor, device), result)  # As from `torch.ones(n)`.

    def _guarded(self, shard: ShardContext, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        script = self.decision.scripts.get(shard.rows)
        guard = Guard(shard, self.step, script or [])
        if shard.autocast:
            guard.lessons.operands = [each.dtype for each in leaves(operands, torch.Tensor) if each.is_floating_point()]
        outer = following.mode
        try:
            following.mode = shard if script is None else guard
            with contextlib.nullcontext() if script is None else guard:
                result = function(*operands)
            guard.finish()
            if self.decision.meets and self.decision.asks and shard.loss is not self.step:
                shard.group.barrier()  # No script keeps the collectives in declared code in step.
        except Diverged:
            raise guard.failure() from None
        finally:
            following.mode = outer
        if shard.rows not in self._expected:
            self._expected[shard.rows] = _expected(self.decision.outputs, shard.rows)
        if calls.shapes_key(result) != self._expected[shard.rows]:
            raise guard.failure()
        self._helped |= guard.helped
        self._draws_on_host |= guard.drew_on_host
        return result

    def _reason_to_watch(self) -> str | None:
        units = [line for line in self._script if line.name == UNIT]
        if any(is_rowwise(inner) for module in self.step.modules for inner in module.modules()):
            return "is declared row-wise"
        if any(line.experts for line in units):
            return "has experts that get a gradient only if they are chosen"
        if any(line.name in calls.READS for line in self._script):
            return "reads the values of a tensor"
        if units and (self.decision.meets or any(line.random for line in units)):
            return "has collectives or random numbers beside per-shard statistics"
        if not all(isinstance(leaf, (TensorSpec, Count, *LITERALS)) for leaf in leaves(self._operands)):
            return "takes an object"
        return None if self.step.is_standard() else audit(self.step, self._check)


def with_random(call: Callable[..., Any], shard: ShardContext, *operands: Any) -> Any:
    """How generated code spells fused nodes that draw random numbers."""
    with shard.random:
        return call(shard, *operands)


def with_reduce(call: Callable[..., Any], shard: ShardContext, *operands: Any) -> Any:
    """How generated code spells a node with collectives in it."""
    return call(shard, *operands)
