"""Running one step forward and backward on stand-ins, to see what it computes, allocates and keeps."""

import contextlib
import dataclasses
import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.costs.bounds import batch_sizes, largest_result, packed_rows
from graphmod.costs.casts import call_with_casts
from graphmod.costs.halves import weight_half
from graphmod.costs.meter import Meter, Operation, describe_call
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.tables import LITERALS, Leaf, leaves, map_leaves, map_type, rebuild
from graphmod.tracing import calls, losses
from graphmod.tracing.autocast import cast_to, casting
from graphmod.tracing.kernels import META, ReadsData, empty
from graphmod.tracing.sandbox import try_call
from graphmod.tracing.specs import Count, TensorSpec, spec_of
from graphmod.tracing.standins import StandIns

# For each kind of recurrent cell: its operators besides the two products, and the states' worth that it saves.
_CELLS = {"lstm": (10, 8), "gru": (9, 9), "rnn_tanh": (2, 2), "rnn_relu": (2, 2)}
_TUNED = ("cpu", "cuda", "xpu")  # Other devices compose attention and SiLU's backward of simpler operators.


@dataclass
class Usage:
    """Of one pass."""

    operations: Counter[Operation] = field(default_factory=Counter)
    calls: int = 0
    peak: int = 0
    lean_peak: int = 0  # If each weight's gradient took the place of something of its size.
    deferred: float = 0.0  # The arithmetic that backward can leave to a weight half.
    waiting: int = 0  # What it then keeps for that.


@dataclass
class Trace:
    """Sizes are in bytes. Operands go by their places, and the result by -1."""

    specs: Any  # Of the result, or `NotImplemented` if it holds an object.
    forward: Usage
    backward: Usage
    output: int
    fresh: int
    saved: int
    saves: frozenset[int]
    alias: int | None
    needs_grad: bool
    cached: int  # Of the casts of trained weights, which autocast keeps until it ends. No other size counts them.


def _drops(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of `scaled_dot_product_attention` has dropout."""
    return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))


class _Metered(StandIns):
    """Stand-ins that take the kernels which the real device would, where that changes the memory needed."""

    def __init__(self, device: torch.device, autocast: torch.dtype | None) -> None:
        super().__init__(device, guess=True)
        self._autocast = autocast
        self.cached: dict[int, torch.Tensor] = {}  # Autocast's copies, by the id of their weight.
        self.meter = Meter(composed=() if device.type in _TUNED else (torch.ops.aten.silu_backward.default,))
        self.weights: dict[int, torch.Tensor] = {}
        self.packed: set[int] = set()  # The storages that autograd saves.
        self.recurrent: Counter[Operation] = Counter()
        self._workspaces: list[torch.Tensor] = []
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> Any:
        self._entered.enter_context(casting(self.device.type, self._autocast))
        self._entered.enter_context(self.meter)
        self._entered.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, lambda tensor: tensor))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._entered.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if calls.name_of(func) == internals.PACK:  # Other stand-ins give up here.
            return self.call(func, internals.PACK, args, {})
        if calls.name_of(func) == "getitem" and isinstance(args[1], int) and (rows := packed_rows(args[0])):
            return rows
        return super().__torch_function__(func, types, args, kwargs)

    def _pack(self, tensor: torch.Tensor) -> torch.Tensor:
        with internals.no_function_modes(), internals.no_dispatch_modes():
            self.packed.add(internals.storage_id(tensor))
            return tensor.detach()

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        twin = super().twin(tensor)
        if twin is not tensor and id(twin) not in self.weights:
            with internals.no_function_modes():
                self.weights[id(twin)] = twin.requires_grad_(tensor.requires_grad)
        return twin

    def release(self) -> None:
        self.weights.clear()
        self.cached.clear()
        self._workspaces.clear()
        super().release()

    def call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (bounded := largest_result(name, args, kwargs)) is not None:
            return bounded
        if (
            name in calls.RECURRENT
            and isinstance(args[1], torch.Tensor)
            and not args[1].is_floating_point()
            and args[1].dim() == 1
        ):
            data, steps, state, *rest = args  # A packed sequence.
            padded = data.unflatten(0, (len(steps), -1))
            output, *states = self.call(func, name, (padded, state, *rest, False), kwargs)
            return output.flatten(0, 1), *states
        if func is functional.multi_head_attention_forward:
            TorchFunctionMode.__enter__(self)
            try:
                return internals.body_of(func)(*args, **kwargs)
            finally:
                TorchFunctionMode.__exit__(self, None, None, None)
        if name == "scaled_dot_product_attention" or name in calls.RECURRENT:
            # Fake tensors would not take the device's kernels for these, which work in the lower precision.
            args, kwargs = map_type(torch.Tensor, self._lowered, (args, kwargs))
            with casting(self.device.type, None):
                return self._as_on_device(func, name, args, kwargs)
        call = functools.partial(self._as_on_device, func, name)
        if calls.is_in_place(func) or kwargs.get("inplace") or name in calls.READS:
            return call(args, kwargs)
        return call_with_casts(func, (args, kwargs), self.device, self._cast, call)

    def _lowered(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype, eligible = cast_to(self.device.type), tensor.is_floating_point() and tensor.dtype != torch.float64
        return self._cast(tensor, dtype) if dtype and eligible else tensor

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        trained = id(tensor) in self.weights and tensor.requires_grad and tensor.dtype == torch.float32
        if not trained or dtype != self._autocast:
            return tensor.to(dtype)
        if id(tensor) not in self.cached:
            with internals.no_dispatch_modes():
                self.cached[id(tensor)] = copy = tensor.to(dtype)
            self.meter.operations[describe_call(internals.CAST, (tensor,), {"dtype": dtype}, copy)] += 1
            self.meter.calls += 1
        return self.cached[id(tensor)]

    def _as_on_device(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name == "scaled_dot_product_attention" and self._fuses_attention(args, kwargs):
            return internals.fused_attention(*args[:3], on_cpu=self.device.type == "cpu")
        if name == "scaled_dot_product_attention" and self.device.type != "cpu" and _drops(args, kwargs):
            query, key, value = args[:3]
            if query.shape[:-2] == key.shape[:-2]:  # An accelerator's dropout keeps a byte for each score.
                wide = torch.promote_types(query.dtype, torch.float32)
                scores = ((query.to(wide) * 1) @ (key.to(wide).mT * 1)).softmax(-1)
                return (torch.native_dropout(scores, 0.5, True)[0] @ value.to(wide)).to(query.dtype)
        if func is functional.dropout and self.device.type != "cpu":
            given = losses.bind(func, args, kwargs)
            if given["training"] and 0 < given["p"] < 1 and not given["inplace"]:
                return torch.native_dropout(given["input"], given["p"], True)[0]
        if name in calls.RECURRENT and isinstance(args[-1], bool) and isinstance(args[3], bool):
            self._count_recurrent(name, args)
        return super().call(func, name, args, kwargs)

    def _fuses_attention(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if self.device.type not in _TUNED or len(args) < 3 or args[0].dim() != 4:
            return False
        alike = args[1].shape == args[2].shape and args[0].shape[:2] == args[1].shape[:2]
        return alike and (not _drops(args, kwargs) if self.device.type == "cpu" else args[0].dtype != torch.float64)

    def _count_recurrent(self, name: str, args: tuple[Any, ...]) -> None:
        """A stand-in for an RNN does none of its work, so that is added here."""
        sequence, state, weights, *_, batch_first = args
        cells, rows, width = leaves(state, torch.Tensor)[-1].shape
        steps, (operators, kept) = sequence.shape[1 if batch_first else 0], _CELLS[name]
        with internals.no_dispatch_modes(), torch.no_grad():
            hidden = empty((rows, width), sequence.dtype)
            self.recurrent[describe_call(torch.ops.aten.mul.Tensor, (hidden, hidden), {}, hidden)] += (
                steps * cells * operators
            )
            for weight in [each for each in weights if each.dim() == 2]:
                left = empty((rows, weight.shape[1]), sequence.dtype)
                self.recurrent[describe_call(torch.ops.aten.mm.default, (left, weight.T), {}, left @ weight.T)] += steps
        workspace = torch.empty((steps * cells * kept, rows, width), dtype=sequence.dtype, device=META)
        if torch.is_grad_enabled():
            self._workspaces.append(workspace)
            self.packed.add(internals.storage_id(sequence))


def _storages(value: Any) -> set[int]:
    return {internals.storage_id(tensor) for tensor in leaves(value, torch.Tensor)}


class _Tracer:
    def __init__(self, step: Step, operands: dict[Ref, Any], rows: int | None, mode: _Metered, grad: bool) -> None:
        self.step, self.specs, self.rows, self.grad, self.mode = step, operands, rows, grad, mode
        self.operands: list[Any] = []
        self.sources: list[torch.Tensor] = []

    def arguments(self) -> Any:
        values = {ref: map_leaves(self._stand_in, value, keep=PackedSequence) for ref, value in self.specs.items()}
        self.operands = [_storages(value) for value in values.values()]
        return map_type(Ref, values.__getitem__, (self.step.args, self.step.kwargs))

    def _stand_in(self, leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            data, (steps,) = self._stand_in(leaf.data), leaf.batch_sizes.shape
            return rebuild(leaf, [data, batch_sizes(steps, len(data) // steps), *map(self._stand_in, leaf[2:])])
        if isinstance(leaf, Count):
            return count_at(leaf, self.rows or leaf.partition.rows)
        if not isinstance(leaf, TensorSpec):
            return leaf
        tensor = empty(leaf.shape if self.rows is None else leaf.shape_at(self.rows), leaf.dtype, leaf.order)
        if self.grad and leaf.requires_grad:
            self.sources.append(tensor.requires_grad_())
            tensor = tensor.clone()  # Not a leaf, which could not be changed in place.
            internals.forbid_data_access(tensor)
        return tensor

    def digest(self, result: Any) -> Trace:
        mode, meter = self.mode, self.mode.meter
        result = map_type(torch.Tensor, mode.twin, result)
        tensors, made = leaves(result, torch.Tensor), _storages(result)
        forward = Usage(*meter.restart())
        fresh = sum(meter.live.get(storage, 0) for storage in made)
        saves = {place for place, each in enumerate(self.operands) if each & mode.packed}
        saves |= {-1} if made & mode.packed else set()
        alias = next((place for place, each in enumerate(self.operands) if each & made), None)
        plain = all(isinstance(leaf, (torch.Tensor, *LITERALS)) for leaf in leaves(result))
        specs = map_type(torch.Tensor, lambda each: dataclasses.replace(spec_of(each), device=mode.device), result)
        ends, saved = [each for each in tensors if each.requires_grad], meter.held - fresh
        backward = self._backward(ends, forward) if ends and self.grad else Usage()
        forward.operations += mode.recurrent
        forward.calls += mode.recurrent.total()
        if backward.calls:
            backward.operations += mode.recurrent + mode.recurrent
            backward.calls += 2 * mode.recurrent.total()
        output = sum(each.nbytes for each in tensors)
        sizes = (output, fresh, saved * self.grad)
        specs, cached = specs if plain else NotImplemented, sum(each.nbytes for each in mode.cached.values())
        return Trace(specs, forward, backward, *sizes, frozenset(saves), alias, bool(ends), cached)

    def _backward(self, ends: list[torch.Tensor], forward: Usage) -> Usage:
        meter, before = self.mode.meter, self.mode.meter.held
        sources = [each for each in (*self.sources, *self.mode.weights.values()) if each.requires_grad]
        for weight in self.mode.weights.values():
            if weight.requires_grad:
                weight.register_hook(meter.excuse)
        half = weight_half(ends, self.mode.weights.values())
        seeds = [torch.empty_like(each) for each in ends]
        try:
            with self.mode.kernels, meter:
                torch.autograd.grad(ends, sources, seeds, allow_unused=True)
        except (Exception, ReadsData):  # A kernel of the user's own. Backward is usually twice the work of forward.
            peak = forward.peak + sum(each.nbytes for each in sources)
            return Usage(forward.operations + forward.operations, 2 * forward.calls, peak, peak)
        lean, (operations, number, peak) = meter.lean_peak, meter.restart()
        return Usage(operations, number, peak - before, lean - before, *half)


def count_at(count: Count, rows: int) -> Any:
    """A value that follows the number of rows, for a number that it may not have been seen at."""
    known = dict(count.values)
    if rows in known:
        return known[rows]
    (first, a), (second, b) = count.values[:2]

    def between(x: Any, y: Any) -> Any:
        return type(x)(x + (y - x) * (rows - first) / (second - first)) if isinstance(x, int | float) else x

    return type(a)(map(between, a, b)) if isinstance(a, tuple) else between(a, b)


def trace_step(
    step: Step,
    operands: dict[Ref, Any],
    rows: int | None,
    device: torch.device,
    *,
    grad: bool,
    autocast: torch.dtype | None = None,
) -> Trace | None:
    """For `rows` of the batch, or with None, for all of it. Gives None if the step cannot run without data."""
    tracer = _Tracer(step, operands, rows, _Metered(device, autocast), grad)
    standard = step.is_standard() and all(isinstance(leaf, (Leaf, *LITERALS)) for leaf in leaves(operands))
    if leaves(operands, torch.Tensor):
        return None

    def digest(result: Any) -> Trace:
        try:
            return tracer.digest(result)
        finally:
            tracer.sources.clear()

    outcome = try_call(step.target, tracer.arguments, tracer.mode, digest, grad=grad, standard=standard)
    return None if outcome.error else outcome.result
