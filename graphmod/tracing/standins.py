"""Running a user's code on stand-ins: meta tensors that claim to be on a real device."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.tables import leaves, map_type
from graphmod.tracing import calls, experts, losses
from graphmod.tracing.kernels import META, MetaKernels, ReadsData, empty
from graphmod.tracing.specs import has_values, is_dense, memory_order

_MAX_GUESSES = 1000  # Ends a loop that runs until its data converges.
_MOVES = calls.words("cpu cuda xpu pin_memory")


def _result(operands: Any, *shape: int) -> torch.Tensor:
    """A real tensor in the precision of the first operand, that descends from them all as far as autograd knows."""
    first, *others = leaves(operands, torch.Tensor)
    total = sum([each.sum().real for each in others if each.requires_grad], first.sum().real)
    return total.to(first.dtype.to_real()).expand(shape).clone()


def _recurrent(args: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    """The meta device would run an RNN one time step after another."""
    sequence, state, weights, *_, bidirectional, _ = args
    states = [state] if isinstance(state, torch.Tensor) else state
    if sequence.dtype != weights[0].dtype:
        raise ValueError(f"the input is {sequence.dtype}, and the weights are {weights[0].dtype}")
    width = states[0].shape[2] * (2 if bidirectional else 1)
    return _result(args, *sequence.shape[:2], width), *[_result(args, *each.shape) for each in states]


def _istft(spectrum: torch.Tensor, n_fft: int, hop_length: int | None = None, *rest: Any, **options: Any) -> Any:
    """The real one reads its window, to see that the frames overlap."""
    options |= zip(("win_length", "window", "center", "normalized", "onesided", "length"), rest, strict=False)
    length = (hop_length or n_fft // 4) * (spectrum.shape[-1] - 1) + (
        n_fft % 2 if options.get("center", True) else n_fft
    )
    result = _result((spectrum, options), *spectrum.shape[:-2], options.get("length") or length)
    return result.to(spectrum.dtype) if options.get("return_complex") else result


def guess_read(name: str, tensor: torch.Tensor) -> Any:
    """A plausible answer to a question about numbers that are not there."""
    if name in ("__repr__", "__format__"):
        return "tensor(...)"
    one = 1.0 if tensor.is_floating_point() else 1
    if name in calls.BULK_READS:
        kind = numpy.float32 if tensor.dtype is torch.bfloat16 else str(tensor.dtype).removeprefix("torch.")
        ones = numpy.ones(tensor.shape, dtype=kind)
        return ones.tolist() if name == "tolist" else ones
    return {"item": one, "__int__": 1, "__index__": 1, "__float__": 1.0, "__complex__": 1j}.get(name, True)


class StandIns(TorchFunctionMode):
    """While active, with its `kernels`, no call touches, allocates or draws anything real.

    A real tensor, such as a weight, is swapped for a meta twin as it is used. With `guess`, a read of a stand-in's
    numbers gets a made-up answer in place of `ReadsData`, which also ends a run of more than `budget` calls.
    """

    def __init__(self, device: torch.device, *, guess: bool = False, budget: float = math.inf) -> None:
        super().__init__()
        self.device = device
        self.guess = guess
        self.kernels = MetaKernels(self.twin)
        self.originals: dict[int, torch.Tensor] = {}  # By the id of the twin.
        self.buffers: set[int] = set()  # The ids of those that the call's modules hold.
        self._twins: dict[int, torch.Tensor] = {}
        self.guesses = 0
        self._budget = budget
        self.made: list[weakref.ref[torch.Tensor]] = []  # Every stand-in that the user's code has seen.

    def twin(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._twins:
            return self._twins[id(tensor)]
        with internals.no_function_modes(), internals.no_dispatch_modes():
            if self.is_stand_in(tensor):
                return tensor
            weight = isinstance(tensor, torch.nn.Parameter)
            if not is_dense(tensor):
                raise NotImplementedError(f"no stand-in for a {type(tensor).__name__} of layout {tensor.layout}")
            twin = empty(tuple(tensor.shape), tensor.dtype, memory_order(tensor))
            # A frozen weight may be thawed without anything noticing, if only a closure holds it.
            twin.requires_grad_(
                tensor.requires_grad or (weight and (tensor.is_floating_point() or tensor.is_complex()))
            )
        self._twins[id(tensor)], self.originals[id(twin)] = twin, tensor
        return twin

    def is_stand_in(self, tensor: torch.Tensor) -> bool:
        """As opposed to a weight or buffer that is itself on the meta device."""
        return tensor.is_meta and not isinstance(tensor, torch.nn.Parameter) and id(tensor) not in self.buffers

    def release(self) -> None:
        """Let go of every stand-in now. This object is in a cycle with its kernels."""
        self._twins.clear()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), internals.all_keywords(func, kwargs)
        if name in (internals.FLATTEN_RNN, internals.MASK_IS_LEFT_ALIGNED):
            return False
        if name == internals.ADOPT:  # A constant, as from NumPy. Real runs show no call here.
            return self.originals.get(id(args[0]), args[0])
        if name == internals.DETACH_SAVED:  # Real runs show no call here either.
            return func(*args)
        if name == internals.ASSERT_ALL:
            return True
        if calls.is_metadata(name):
            if name == "device" and args[0].is_meta:
                return self.device
            if name in ("is_cpu", "is_cuda", "is_xpu", "is_mps") and args[0].is_meta:
                return name == f"is_{self.device.type}"
            return func(*args, **kwargs)
        self._budget -= 1
        if name in calls.POINTER_READS or self._budget < 0:
            raise ReadsData
        result = self.call(func, name, *map_type(torch.Tensor, self.twin, (tuple(args), kwargs)))
        given = set(map(id, leaves((args, kwargs), torch.Tensor)))
        self.made += [
            weakref.ref(each) for each in leaves(result, torch.Tensor) if id(each) not in given and each.is_meta
        ]
        return self.originals.get(id(result), result)  # So that `self.count += 1` assigns the tensor that it had.

    def call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make one call, all of whose tensors are stand-ins."""
        if name in calls.READS:
            return self.read(func, name, args)
        if name in _MOVES:
            return args[0]
        if name in calls.RECURRENT and isinstance(args[-1], bool) and isinstance(args[3], bool):
            self.kernels.random |= bool(args[5] and args[6])
            return _recurrent(args)
        if func is functional.batch_norm:  # Without its check for a single value, which a shard may well have.
            given = losses.bind(func, args, kwargs)
            if given["training"] and given["input"].shape[1:2] == (given["input"].numel(),):
                given |= {"running_mean": None, "running_var": None}
            names = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")
            return torch.batch_norm(**{each: given[each] for each in names}, cudnn_enabled=False)
        if name == "istft":
            return _istft(*args, **kwargs)
        if name in losses.CHECK_THEIR_DATA:
            return _result((args, kwargs), *losses.result_shape(name, losses.bind(func, args, kwargs)))
        if name == "to":
            args = (args[0], *[META if isinstance(arg, str | torch.device) else arg for arg in args[1:]])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": META}
        return func(*args, **kwargs)

    def read(self, func: Any, name: str, args: tuple[Any, ...]) -> Any:
        """Answer a question about a tensor's numbers."""
        real = self.originals.get(id(args[0]))
        intact = real is not None and has_values(real) and not internals.version(args[0])
        if real is not None and intact and len(args) == 1 and name not in ("numpy", "__array__"):
            with internals.no_dispatch_modes():
                return func(real.detach())
        if not self.guess:
            raise ReadsData
        return self.make_up(name, args[0])

    def make_up(self, name: str, tensor: torch.Tensor) -> Any:
        self.guesses += 1
        if self.guesses > _MAX_GUESSES:
            raise ReadsData
        return guess_read(name, tensor)

    def unit(self, function: Callable[..., Any], local: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call what the user has declared row-wise."""
        if layer := experts.known_layer(function, local):
            return experts.balanced(layer, *experts.operands_of(layer, args, kwargs))
        return function(*args, **kwargs)
