"""Proving, from a step's traces on the whole batch and on each size of shard, that splitting it changes nothing.

Each trace ran at a size that will really be used, so a size that equals the batch by chance cannot mislead, and a
branch on the batch size shows as a difference between traces.
"""

from collections.abc import Hashable
from typing import Any

import torch

from graphmod.sharding.rules import NotRowWise, keeps_row_numbers, mixes, needs_all_shards, rule_for
from graphmod.tables import leaves, outline
from graphmod.tracing import calls
from graphmod.tracing.specs import Axis, has_values
from graphmod.tracing.trace import UNIT, Op, Slot, Trace

# These may take the batch size, as a size. The first group takes sizes as a sequence or one by one.
_LOOSE_SIZES = calls.words("view reshape expand repeat tile zeros ones empty rand randn new_zeros new_ones new_empty")
SIZED = _LOOSE_SIZES | calls.words("unflatten broadcast_to full new_full randint normal")
# These make a batch out of nothing, in which every row is alike or drawn alike.
_MAKERS = SIZED - {"view", "reshape", "unflatten"} | calls.LIKE_FIRST | {"expand_as"}
_OWN_LAYOUTS = calls.words("multi_head_attention_forward") | {UNIT}
_BATCH_SIZE = NotRowWise("computes with the batch size")


def _leaf_key(leaf: Any) -> Hashable:
    return (leaf.index,) if isinstance(leaf, Slot) else calls.literal_key(leaf)


def _without_sizes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name in SIZED:
        sizes = (list, tuple, int) if name in _LOOSE_SIZES else (list, tuple)
        args = tuple(arg for arg in args if not isinstance(arg, sizes))
        kwargs = {word: value for word, value in kwargs.items() if word not in ("size", "shape", "sizes")}
    return args, kwargs


def wiring(op: Op) -> Hashable:
    """What a call does and to which tensors, leaving out the sizes that it may be given."""
    return op.name, len(op.results), outline(_without_sizes(op.name, op.args, op.kwargs), _leaf_key)


def key_at_any_size(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What must be the same when an expert's call is made for real, on as many rows as the data has sent it."""

    def key(leaf: Any) -> Hashable:
        return (leaf.ndim,) if isinstance(leaf, Slot | torch.Tensor) else calls.literal_key(leaf)

    return name, None if name == "arange" else outline(_without_sizes(name, args, kwargs), key)


def _same_constant(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    """One that is made anew in each call, as from NumPy, must not depend on the batch size."""
    if one is other or one is None or other is None:
        return one is other
    readable = has_values(one) and has_values(other)
    return not one.requires_grad and one.device == other.device and readable and torch.equal(one, other)


def _shrinking_dim(versions: list[Slot], op: Op) -> int | None:
    """The dimension that differs between the whole batch and its shards."""
    if len({slot.ndim for slot in versions}) > 1:
        raise NotRowWise(f"gets another number of dimensions from {op.name} on a shard")
    dims = [dim for dim in range(versions[0].ndim) if len({slot.shape[dim] for slot in versions}) > 1]
    if len(dims) > 1:
        raise NotRowWise(f"pairs rows with each other in {op.name}")
    return dims[0] if dims else None


def _overwritten(trace: Trace) -> Hashable:
    """Which slots share memory, among those whose memory is written."""
    groups: dict[int, list[int]] = {storage: [] for op in trace.ops for storage in op.written}
    for slot in trace.slots:
        groups.get(slot.storage, []).append(slot.index)
    return frozenset(tuple(group) for group in groups.values() if len(group) > 1)


class Proof:
    """Follows the batch axis through the whole batch's trace, filling in each slot's `axis`."""

    def __init__(self, traces: dict[int, Trace], *, alone: bool) -> None:
        self._traces = traces
        self._rows = next(iter(traces))
        self._whole = traces[self._rows]
        self._alone = alone  # There is one worker.
        self.meetings: set[int] = set()  # The positions of the calls in which shards meet.

    def check(self) -> None:
        """Raises `NotRowWise`."""
        for position, versions in enumerate(zip(*[trace.ops for trace in self._traces.values()], strict=False)):
            self._check_call(position, list(versions))
        if len({(len(trace.ops), len(trace.slots)) for trace in self._traces.values()}) > 1:
            raise _BATCH_SIZE
        for versions in zip(*[trace.slots for trace in self._traces.values()], strict=True):
            if not all(_same_constant(slot.real, versions[0].real) for slot in versions):
                raise NotRowWise("makes a tensor outside PyTorch's operations")
        if len(set(map(_overwritten, self._traces.values()))) > 1:
            raise NotRowWise("writes in place to what is a copy at one batch size, and a view at another")
        if any(slot.numbers_rows for slot in leaves(self._whole.outputs, Slot)):
            raise NotRowWise("numbers the rows")
        if self._whole.custom_backward and not self._alone:
            try:
                self._check_backward()
            except NotRowWise as reason:
                raise NotRowWise(
                    f"has a backward of its own in {self._whole.custom_backward}, which {reason}"
                ) from None

    def _check_backward(self) -> None:
        """It runs unguarded on each shard, so it must keep rows apart with no help."""
        traces = [trace.backward_ops for trace in self._traces.values() if trace.backward_ops is not None]
        if len(traces) < len(self._traces) or len(set(map(len, traces))) > 1:
            raise _BATCH_SIZE
        for versions in zip(*traces, strict=True):
            if versions[0].random or needs_all_shards(versions[0]):
                raise NotRowWise(f"calls {versions[0].name}")
            if any(slot.storage in versions[0].written for slot in self._whole.slots if slot.real is not None):
                raise NotRowWise("changes a tensor that is not its own")
            self._check_call(-1, list(versions))
        if not all(slot.axis for slot in self._whole.gradients):
            raise NotRowWise("gives a gradient for what all rows share")

    def _check_call(self, position: int, versions: list[Op]) -> None:
        op = versions[0]
        if len(versions) > 1 and [other.args for other in versions if other.name == "arange"] == [
            (rows,) for rows in self._traces
        ]:
            op.results[0].axis, op.results[0].numbers_rows = Axis(0), True
            return
        if len(set(map(wiring, versions))) > 1:
            raise _BATCH_SIZE
        results = [list(slots) for slots in zip(*[other.results for other in versions], strict=True)]
        dims = [_shrinking_dim(slots, op) for slots in results]
        batched = [slot for slot in op.operands if slot.axis]
        if batched:
            self._follow_rows(position, op, batched, dims)
        else:
            self._make_rows(op, dims)
        if op.random and not self._alone and None in dims:
            raise NotRowWise(f"draws random numbers in {op.name} that all rows share")
        for slots in results:
            axis = slots[0].axis
            if axis and [slot.shape[axis.dim] for slot in slots] != [axis.size(rows) for rows in self._traces]:
                raise mixes(op) if batched else _BATCH_SIZE

    def _follow_rows(self, position: int, op: Op, batched: list[Slot], dims: list[int | None]) -> None:
        if any(slot.numbers_rows for slot in batched):
            if keeps_row_numbers(op):
                op.results[0].numbers_rows = True
            elif op.name not in ("getitem", "setitem") or op.args[0].numbers_rows:
                raise NotRowWise("numbers the rows")
        rule = rule_for(op)
        meets = needs_all_shards(op)
        layouts = [(slot.axis.outer, slot.axis.inner) for slot in batched if slot.axis]
        reduces = meets and op.name != "batch_norm"
        if (len(set(layouts)) > 1 and op.name not in _OWN_LAYOUTS) or (None in dims and not reduces) or not dims:
            raise mixes(op)
        for slot, dim in zip(op.results, dims, strict=True):
            if dim is not None:
                outer, inner = layouts[0]
                if op.name == UNIT:
                    inner = slot.shape[dim] // (outer * self._rows)
                slot.axis = Axis(dim, outer, inner)
        try:
            rule(op)
        except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError):
            raise NotRowWise(f"calls {op.name} in a form that has no rule") from None
        if meets:
            self.meetings.add(position)

    def _make_rows(self, op: Op, dims: list[int | None]) -> None:
        """A call that reads no row of the batch gives every shard the same, unless it fills a batch."""
        if "::" in op.name and not self._alone:
            raise NotRowWise(f"calls {op.name}, which is not known to keep rows apart")
        for slot, dim in zip(op.results, dims, strict=True):
            if dim is None:
                continue
            if op.name not in _MAKERS:
                raise _BATCH_SIZE
            size = slot.shape[dim]
            models = [
                other.axis for other in leaves(op.args, Slot) if other.axis and other.axis.size(self._rows) == size
            ]
            outer, inner = (models[0].outer, models[0].inner) if models else (1, size // self._rows)
            slot.axis = Axis(dim, outer, inner)


def first_hazard(trace: Trace, *, alone: bool) -> str | None:
    """Why a step cannot run on replicas at all, however its operands are cut."""
    if trace.untraced and not trace.custom_backward:
        return "makes a tensor outside PyTorch's operations"
    hook = trace.custom_backward == "BackwardHookFunction"
    if trace.custom_backward and not alone and (hook or trace.backward_ops is None):
        return "has a backward hook" if hook else f"has a backward of its own in {trace.custom_backward}"
    for op in trace.ops + trace.inner_ops:
        if op.checkpointed:
            return "uses torch.utils.checkpoint, where a node's recompute() would stay split"
        if leaves((op.args, op.kwargs), torch.Generator):
            return "draws from a generator of its own"
    for op in trace.ops:
        if op.name == "__set__":
            return "assigns to a tensor's attribute"
        if op.name in ("register_hook", "retain_grad", "requires_grad_", "backward", "grad"):
            return f"reaches into autograd with {op.name}"
    return None
