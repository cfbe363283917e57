"""Recording the PyTorch calls that a step makes on stand-ins."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod import internals
from graphmod.devices import CPU
from graphmod.tables import LITERALS, Leaf, leaves, map_leaves, map_type, refill
from graphmod.tracing import calls
from graphmod.tracing.declarations import is_experts
from graphmod.tracing.experts import without_data
from graphmod.tracing.functions import CustomNodes
from graphmod.tracing.kernels import ReadsData
from graphmod.tracing.specs import Axis, has_values, memory_order
from graphmod.tracing.standins import StandIns

UNIT = "<declared row-wise>"


@dataclass(eq=False, slots=True)
class Slot(Leaf):
    """One tensor of a trace. Two traces that make the same calls number their slots alike."""

    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None
    requires_grad: bool
    storage: int
    real: torch.Tensor | None = None  # The weight or constant that it stands for.
    from_rows: bool = False  # Its numbers depend on those of the batch.
    axis: Axis | None = None  # Filled in by the proof.
    numbers_rows: bool = False  # It is `arange(batch)`.

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Op:
    """One call, with slots in place of tensors."""

    function: Any  # For a `UNIT`, whether its BatchNorms keep to their shard.
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: Hashable
    results: list[Slot]
    random: bool
    written: set[int]  # Storages.
    checkpointed: bool  # It runs inside `torch.utils.checkpoint`, and so again in backward, unguarded.
    declared: Any = None  # For a `UNIT`, what was called.
    returns_table: bool = False
    experts: list[list["Op"]] = field(default_factory=list)  # For a `UNIT` that routes tokens, the calls of each.
    rehearsed: bool = False  # It is one of those, which a real run makes inside the `UNIT`, on other rows.

    def get(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    @property
    def measured_place(self) -> int | None:
        """The argument of which it takes only the shape, dtype or device, if there is one."""
        place = 0 if self.name in calls.LIKE_FIRST else 1 if self.name in calls.LIKE_SECOND else len(self.args)
        return place if place < len(self.args) else None

    @property
    def operands(self) -> list[Slot]:
        """The tensors whose numbers it reads."""
        skipped = self.measured_place
        return leaves(([arg for place, arg in enumerate(self.args) if place != skipped], self.kwargs), Slot)


@dataclass
class Trace:
    slots: list[Slot] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    inner_ops: list[Op] = field(default_factory=list)  # Inside what was declared row-wise.
    inputs: list[Slot] = field(default_factory=list)
    outputs: Any = None
    custom_backward: str | None = None
    backward_ops: list[Op] | None = None  # Of its custom `autograd.Function`s, if those could be followed.
    gradients: list[Slot] = field(default_factory=list)  # What they return.
    untraced: bool = False  # A stand-in came from somewhere that the recorder cannot see.


@dataclass
class Lessons:
    """What a real run of a step showed, that stand-ins cannot."""

    answers: list[Any] = field(default_factory=list)  # To its reads of tensors that all shards share, in order.
    # Autocast does not act on the meta device. These are the dtypes of the operands and of each call's results.
    operands: list[torch.dtype] = field(default_factory=list)
    dtypes: dict[Hashable, list[torch.dtype]] = field(default_factory=dict)
    # Where no real run is to come, as in planning: the n-th tensor among the operands, if its numbers are known.
    example: Callable[[int], torch.Tensor | None] | None = None
    consulted: bool = False  # A read was answered from `example` or from the weights.


def dtypes_key(name: str, args: Any, kwargs: Any) -> Hashable:
    return name, *[getattr(each, "dtype", each) for each in leaves((args, kwargs), (torch.Tensor, torch.dtype))]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _leading_to(slots: list[Slot], trace: Trace) -> list[Op]:
    """The calls that make these tensors, or write to their memory, in order."""
    needed, storages, found = set(slots), {slot.storage for slot in slots}, []
    for op in reversed(trace.ops):
        if not needed.isdisjoint(op.results) or not storages.isdisjoint(op.written):
            found.append(op)
            needed.update(op.operands)
            storages.update(slot.storage for slot in op.operands)
    return found[::-1]


def _replay(slots: list[Slot], trace: Trace, example: Callable[[int], torch.Tensor | None]) -> list[torch.Tensor]:
    """The real values of some tensors of a trace, computed on copies on the CPU. Raises `ReadsData` if none can be."""
    values: dict[Slot, torch.Tensor] = {}

    def value(slot: Slot) -> torch.Tensor:
        if slot not in values:
            real = example(trace.inputs.index(slot)) if slot in trace.inputs else slot.real
            if real is None or not has_values(real) or real.shape != slot.shape:
                raise ReadsData
            values[slot] = real.detach().to(CPU, copy=True)
        return values[slot]

    def argument(read: list[Slot], leaf: Any) -> Any:
        if isinstance(leaf, Slot):
            return value(leaf) if leaf in read else torch.empty((), dtype=leaf.dtype).expand(leaf.shape)
        return CPU if isinstance(leaf, torch.device) else leaf

    for op in _leading_to(slots, trace):
        if op.random or op.name == UNIT:
            raise ReadsData
        args, kwargs = map_leaves(functools.partial(argument, op.operands), (op.args, op.kwargs))
        result = op.function(*args, **kwargs)
        values.update(zip(op.results, [args[0]] if op.name == "setitem" else leaves(result, torch.Tensor), strict=True))
    return list(map(value, slots))


class Recorder(StandIns):
    """Fills a `Trace`. A read of a value that every shard would agree on gets what `lessons` say, or a guess."""

    def __init__(self, device: torch.device, lessons: Lessons, *, autocast: bool) -> None:
        super().__init__(device)
        self.trace = Trace()
        self.tensors: list[torch.Tensor] = []  # Kept alive, so that ids stay unique.
        self._slots: dict[int, Slot] = {}
        self._answers, self._dtypes, self._autocast = list(lessons.answers), lessons.dtypes, autocast
        self._inside, self._lessons = 0, lessons
        self._custom, self._saved = CustomNodes(), dict[Hashable, Slot]()
        self._rehearsals: list[list[Op]] = []  # For the next `UNIT`.

    def input(self, tensor: torch.Tensor, *, from_rows: bool) -> torch.Tensor:
        self.trace.inputs.append(slot := self._new_slot(tensor, self.trace.slots))
        slot.from_rows = from_rows
        return tensor

    def finish(self, result: Any) -> Trace:
        """An object in the result, which may hold stand-ins, is recorded as its type."""

        def recorded(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return self._slot(self.twin(leaf))
            return leaf if isinstance(leaf, LITERALS) else type(leaf)

        self.trace.outputs = map_leaves(recorded, result)
        if self.trace.custom_backward and not self.trace.untraced:
            self._trace_backward()
        return self.trace

    def _trace_backward(self) -> None:
        trace, count = self.trace, len(self.trace.ops)

        def gradient_of(result: torch.Tensor) -> torch.Tensor:
            grad = torch.empty_like(result)
            self._slots[id(grad)].from_rows = True
            return grad

        # A result that was saved comes back as another tensor.
        self._saved = {(slot.storage, slot.shape, slot.order): slot for slot in trace.slots}
        with contextlib.suppress(Exception, ReadsData):
            with torch.no_grad(), self.kernels, self:
                gradients = list(self._custom.backward(gradient_of))
            trace.gradients = list(map(self._slot, gradients))
            trace.backward_ops = None if trace.untraced else trace.ops[count:]
        trace.untraced, trace.ops = False, trace.ops[:count]

    def release(self) -> None:
        self._custom.clear()
        self.tensors.clear()
        super().release()

    def call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._recording(func, name, args, kwargs) as results:
            in_place, result = calls.is_in_place(func) or kwargs.get("inplace"), self.compute(func, name, args, kwargs)
            if not in_place and args and result is args[0] and isinstance(result, torch.Tensor):
                # Whether `contiguous()` and the like copy depends on sizes, and must not change the numbering.
                result = result.view_as(result)
            results += [args[0]] if name == "setitem" else leaves(result, torch.Tensor)
        (self.trace.inner_ops if self._inside else self.trace.ops)[-1].returns_table = isinstance(result, list | tuple)
        return result

    def with_mixed_precisions(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call whose operands may have dtypes that only autocast can mix."""
        try:
            return super().call(func, name, args, kwargs)
        except (RuntimeError, ValueError):
            return super().call(func, name, *map_type(torch.Tensor, _widened, (args, kwargs)))

    def compute(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._autocast or calls.is_in_place(func) or kwargs.get("inplace") or name in calls.READS:
            return super().call(func, name, args, kwargs)
        result = self.with_mixed_precisions(func, name, args, kwargs)
        tensors, learnt = leaves(result, torch.Tensor), self._dtypes.get(dtypes_key(name, args, kwargs), [])
        if len(tensors) != len(learnt):
            return result
        pairs = zip(tensors, learnt, strict=True)
        cast = [
            each.to(dtype) if each.is_floating_point() and dtype.is_floating_point else each for each, dtype in pairs
        ]
        return refill(result, cast, torch.Tensor)

    def read(self, func: Any, name: str, args: tuple[Any, ...]) -> Any:
        if self._inside:
            return self.make_up(name, args[0])
        if name not in calls.SCALAR_READS | {"tolist"} or any(
            self._slot(t).from_rows for t in leaves(args, torch.Tensor)
        ):
            raise ReadsData
        if self._answers:
            return self._answers.pop(0)
        self._lessons.consulted |= self._lessons.example is not None
        try:
            return super().read(func, name, args)
        except ReadsData:
            if example := self._lessons.example:
                slots = list(map(self._slot, leaves(args, torch.Tensor)))
                # If the real numbers raise an error, it is the real call's to report.
                with (
                    contextlib.suppress(Exception, ReadsData),
                    internals.no_function_modes(),
                    internals.no_dispatch_modes(),
                    torch.no_grad(),
                ):
                    return func(*refill(args, _replay(slots, self.trace, example), torch.Tensor))
            return self.make_up(name, args[0])

    def unit(self, function: Callable[..., Any], local: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        declared, function = function, without_data(function, local)
        if self._inside:
            return function(*args, **kwargs)
        with internals.no_function_modes():
            operands = map_type(torch.Tensor, self.twin, (args, kwargs))
        rehearsals, self._rehearsals = self._rehearsals, []
        with self._recording(local, UNIT, *operands) as results:
            self._inside += 1
            try:
                result = function(*args, **kwargs)
            except (Exception, ReadsData):
                if local:
                    raise
                result = self._run_on_zeros(function, *operands)
            finally:
                self._inside -= 1
            with internals.no_function_modes():
                result = map_type(torch.Tensor, self._vouched_for, result)
            results += leaves(result, torch.Tensor)
        self.trace.ops[-1].declared, self.trace.ops[-1].experts = declared, rehearsals
        return result

    def rehearse(self, experts: list[Callable[[torch.Tensor], Any]], tokens: torch.Tensor) -> None:
        """Give every expert all the tokens, so that the proof shows whether it keeps them apart."""
        rehearsals, ops = [], self.trace.ops
        for expert in () if self._inside else experts:
            rows, start = tokens.clone(), len(ops)
            expert(rows)
            rehearsals.append([op for op in ops[start:] if not op.rehearsed])
            for op in ops[start - 1 :]:
                op.rehearsed = True
        self._rehearsals = rehearsals

    def _vouched_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """A declared call's result, with a backward that is PyTorch's own. It may have lost its gradient on the way."""
        twin = self.twin(tensor)
        if torch.is_grad_enabled() and not twin.requires_grad and (twin.is_floating_point() or twin.is_complex()):
            return twin.detach().requires_grad_().clone()
        return twin.view(twin.shape)

    def _run_on_zeros(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Find the shapes that a kernel gives when it accepts no stand-in. It must have no buffer to spoil."""
        owner = getattr(function, "__self__", None)
        if is_experts(owner):
            with internals.no_function_modes():
                return torch.empty_like(leaves((args, kwargs), torch.Tensor)[0])
        if isinstance(owner, torch.nn.Module) and any(True for _ in owner.buffers()):
            raise NotImplementedError("it has buffers, and needs real tensors")
        others = [] if self.device.type == "cpu" else [self.device]
        with internals.no_function_modes(), internals.no_dispatch_modes(), torch.no_grad():
            args, kwargs = map_type(torch.Tensor, lambda t: torch.zeros_like(t, device=self.device), (args, kwargs))
            with torch.random.fork_rng(others, device_type=self.device.type):
                result = function(*args, **kwargs)
            return map_type(torch.Tensor, lambda tensor: torch.empty_like(tensor, device="meta"), result)

    @contextlib.contextmanager
    def _recording(self, func: Any, name: str, args: Any, kwargs: Any) -> Iterator[list[torch.Tensor]]:
        """The body adds the call's results to the list that it is given."""
        inner = bool(self._inside)
        with internals.no_function_modes():
            key = calls.call_key(name, args, kwargs)
            slot_args, slot_kwargs = map_type(torch.Tensor, self._slot, (args, kwargs))
        outer_random, outer_written = self.kernels.random, self.kernels.written
        self.kernels.random, self.kernels.written = False, set()
        results: list[torch.Tensor] = []
        yield results
        checkpointed = internals.saved_tensor_hooks() is not None
        op = Op(func, name, slot_args, slot_kwargs, key, [], self.kernels.random, self.kernels.written, checkpointed)
        self.kernels.random, self.kernels.written = outer_random or op.random, outer_written | op.written
        from_rows = any(slot.from_rows for slot in op.operands)
        with internals.no_function_modes():
            for tensor in results:
                op.results.append(slot := self._new_slot(tensor, [] if inner else self.trace.slots))
                slot.from_rows = from_rows
        (self.trace.inner_ops if inner else self.trace.ops).append(op)

    def _slot(self, tensor: torch.Tensor) -> Slot:
        if not self._inside and internals.is_custom_backward(node := tensor.grad_fn):
            self.trace.custom_backward = type(node).__name__.removesuffix("Backward")
            self._custom.note(tensor)
        slot = self._slots.get(id(tensor))
        if slot is None and self._saved:
            slot = self._saved.get((internals.storage_id(tensor), tuple(tensor.shape), memory_order(tensor)))
        if slot is None or (slot.index < 0 and not self._inside):
            slot = self._new_slot(tensor, [] if self._inside else self.trace.slots)
            slot.real = self.originals.get(id(tensor))
            self.trace.untraced |= slot.real is None and not self._inside
        return slot

    def _new_slot(self, tensor: torch.Tensor, numbered: list[Slot]) -> Slot:
        index = len(numbered) if numbered is self.trace.slots else -1
        order, storage = memory_order(tensor), internals.storage_id(tensor)
        slot = Slot(index, tuple(tensor.shape), tensor.dtype, order, tensor.requires_grad, storage)
        numbered.append(slot)
        self.tensors.append(tensor)
        if index >= 0 or id(tensor) not in self._slots:
            self._slots[id(tensor)] = slot
        return slot
