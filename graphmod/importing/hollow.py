"""Running a model at a cost that does not grow with its size.

A large tensor that depends on the weights or inputs is *hollow*: it has a shape, a dtype and a device, but no memory.
So is a huge mask over all pairs of positions. All else is really computed, such as positions, other masks and the whole
of a small model. A small result of hollow operands has made-up values, so that code which looks at its data still goes
one way or another.
"""

import contextlib
import enum
import functools
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from graphmod import internals
from graphmod.tables import leaves, map_type
from graphmod.tracing.kernels import META

SMALL = 1 << 15  # Elements.
_HUGE = 32  # Times the limit.
_CHEAP = 1 << 8  # No result of operands this small is large, unless an argument gives its size.


class Values(enum.IntEnum):
    """What a storage holds. A result has at least the level of its operands."""

    CONSTANT = 0
    TRUE = 1
    MADE_UP = 2
    NONE = 3


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether shape, strides and dtype say all about it."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return plain and not tensor.is_nested and not tensor.is_quantized


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """Among the arguments or results of an ATen operator."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from tensors_in(value)


def frozen(value: Any, key: Any) -> Any:
    """An ATen operator's arguments, with `key(tensor)` for each tensor."""
    if isinstance(value, torch.Tensor):
        return key(value)
    if isinstance(value, list | tuple):
        return tuple([frozen(item, key) for item in value])
    return type(value), value if value == value else "nan"


def _geometry(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype


def _meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


@functools.cache
def _noise() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(SMALL, generator=generator, dtype=torch.float32, device="cpu") / 2 + 0.25


def _invented(like: torch.Tensor, whole: int = 0) -> torch.Tensor:
    """Fractions, which suit a probability or a variance too, or else one whole number."""
    result = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    flat = result.as_strided([size := result.untyped_storage().nbytes() // result.element_size()], [1])
    if like.is_floating_point() or like.is_complex():
        flat.copy_(_noise().repeat(size // len(_noise()) + 1)[:size])
    else:
        flat.fill_(whole)
    return result


def _meta_results(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any] | None:
    with contextlib.suppress(RuntimeError, TypeError):
        return [func(*args, **kwargs)]
    floats = {each.dtype for each in leaves((args, kwargs), torch.Tensor) if each.is_floating_point()}
    if len(floats) != 1:
        return None
    with contextlib.suppress(RuntimeError, TypeError):  # That of `grouped_mm` takes one dtype, where the CPU takes any.
        args, kwargs = _cast((args, kwargs), torch.bfloat16)
        return [_cast(func(*args, **kwargs), floats.pop())]
    return None


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return map_type(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, value)


class Operator:
    """What matters here of an ATen operator."""

    def __init__(self, function: Any) -> None:
        tags = function.tags
        self.writes = internals.writes_arguments(function)
        self.reshapes = torch.Tag.inplace_view in tags
        self.views = internals.returns_views(function)
        self.reads = torch.Tag.data_dependent_output in tags
        self.draws = torch.Tag.nondeterministic_seeded in tags
        self.takes_device = internals.takes_device(function)
        self.takes_sizes = internals.takes_sizes(function)
        self.name, self._function = function.__name__.partition(".")[0], function

    def written(self, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        if self.name == "native_batch_norm" and args[5]:  # Its schema does not say so.
            return list(tensors_in(args[3:5]))
        return list(tensors_in(internals.written_arguments(self._function, args, kwargs))) if self.writes else []


operator_of = functools.cache(Operator)


class Hollowing(internals.TorchDispatchMode):
    """The mode in which hollow tensors can be used. Tensors of at most `limit` elements have values."""

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.unreal: list[weakref.ref[torch.Tensor]] = []  # The model must not be left with any of these.
        self._limit = limit
        self._shapes: dict[Hashable, list[Any] | None] = {}
        self._levels = weakref.WeakKeyDictionary[torch.UntypedStorage, Values]()  # Of all that were made here.
        self._written = weakref.WeakSet[torch.UntypedStorage]()
        self._overwritten: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # Others, each with a copy.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler, which takes seconds.

    def level(self, tensor: torch.Tensor) -> Values:
        return self._levels.get(tensor.untyped_storage(), Values.CONSTANT) if is_plain(tensor) else Values.TRUE

    def _mark(self, tensor: torch.Tensor, level: Values) -> torch.Tensor:
        if is_plain(tensor) and (storage := tensor.untyped_storage()) not in self._overwritten:
            self._levels[storage] = level
            if level >= Values.MADE_UP:
                self.unreal.append(weakref.ref(tensor))
        return tensor

    def _like(self, tensor: torch.Tensor, whole: int = 0) -> torch.Tensor:
        """A tensor on the CPU with the same geometry, and no true values."""
        if tensor.numel() > self._limit:
            return self._mark(internals.hollow_like(tensor), Values.NONE)
        return self._mark(_invented(tensor, whole), Values.MADE_UP)

    def stand_in(self, tensor: torch.Tensor, device: torch.device | None, *, weight: bool) -> torch.Tensor:
        """For one of the model's tensors or inputs."""
        if tensor.is_meta or self._is_costly(tensor):
            return self._like(tensor, 0 if weight else 1)
        return self._mark(tensor.detach().to(device, copy=True), Values.TRUE)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Within the mode. A large one is hollow, even if it depends on no weight or input."""
        if is_plain(tensor) and self._is_costly(tensor):
            with internals.no_dispatch_modes():
                return self._like(torch.empty_like(_meta(tensor)))
        return tensor.detach().clone()

    def undo_writes(self, own: list[torch.Tensor]) -> bool:
        """Put back tensors from elsewhere, such as globals. Returns whether any of those or of `own` was written."""
        written = self._written and any(is_plain(each) and each.untyped_storage() in self._written for each in own)
        found = bool(written or self._overwritten)
        with internals.no_dispatch_modes():
            for storage, copy in self._overwritten.items():
                if storage.nbytes() != copy.nbytes():
                    storage.resize_(copy.nbytes())
                storage.copy_(copy)
        self._overwritten.clear()
        self._written.clear()
        self.unreal = [each for each in self.unreal if each() is not None]
        return found

    def _note_write(self, tensor: torch.Tensor) -> None:
        self._written.add(storage := tensor.untyped_storage())
        if storage not in self._levels and storage not in self._overwritten:
            self._overwritten[storage] = storage.clone()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        if operator.views or operator.reshapes:
            if self.level(args[0]) is not Values.NONE:
                return func(*args, **kwargs)
            if operator.name not in ("resize_", "resize_as_", "set_"):
                result = internals.view_of_hollow(func, args, kwargs)
                self.unreal += map(weakref.ref, tensors_in([result]))
                return result
        for tensor in filter(is_plain, operator.written(args, kwargs)):
            self._note_write(tensor)
        tensors = list(tensors_in((*args, *kwargs.values())))
        level = max(map(self.level, tensors), default=Values.CONSTANT)
        pairwise = any(each.dim() > 3 for each in tensors)
        if level is Values.NONE or ((level or pairwise) and not self._is_cheap(operator, tensors)):
            shapes = None if operator.reads or not all(map(is_plain, tensors)) else self._on_meta(func, args, kwargs)
            large = self._is_costly if level else self._is_huge
            if shapes is not None and (level is Values.NONE or any(map(large, tensors_in(shapes)))):
                return self._without_values(func, args, kwargs, shapes)
        if level is Values.NONE:  # The result's shape depends on the data, or the operator has no meta kernel.
            given = map_type(torch.Tensor, self._with_values, (args, kwargs))
            result = func(*given[0], **given[1])
            originals = dict(zip(map(id, leaves(given, torch.Tensor)), tensors, strict=True))
            return map_type(torch.Tensor, lambda t: originals[id(t)] if id(t) in originals else self._kept(t), result)
        result = func(*args, **kwargs)
        for tensor in tensors_in([result]):
            self._mark(tensor, level)
        return result

    def _is_cheap(self, operator: Operator, tensors: list[torch.Tensor]) -> bool:
        small = not operator.takes_sizes and all(is_plain(each) and each.numel() <= _CHEAP for each in tensors)
        return operator.writes or self._limit == float("inf") or (small and self._limit >= SMALL)

    def _is_costly(self, result: torch.Tensor) -> bool:
        """Indices and masks keep their values, short of a mask over all pairs of positions."""
        if result.is_floating_point() or result.is_complex():
            return result.numel() > self._limit
        return result.dim() > 3 and result.numel() > self._limit

    def _is_huge(self, result: torch.Tensor) -> bool:
        return result.dim() > 3 and result.numel() > _HUGE * self._limit

    def _with_values(self, tensor: torch.Tensor) -> torch.Tensor:
        return _invented(tensor, 1) if self.level(tensor) is Values.NONE else tensor

    def _kept(self, result: torch.Tensor) -> torch.Tensor:
        costly = is_plain(result) and self._is_costly(result)
        return self._like(result) if costly else self._mark(result, Values.MADE_UP)

    def _on_meta(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The results on the meta device, or None if they cannot be had."""
        key = (func, frozen((args, *kwargs.items()), _geometry), torch.get_default_dtype())
        if key not in self._shapes:
            args, kwargs = map_type(torch.Tensor, _meta, (args, kwargs))
            if operator_of(func).takes_device:
                kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"} | {"device": META}
            self._shapes[key] = _meta_results(func, args, kwargs)
        return self._shapes[key]

    def _without_values(self, func: Any, args: Any, kwargs: dict[str, Any], shapes: list[Any]) -> Any:
        operator = operator_of(func)
        if operator.writes:
            written = operator.written(args, kwargs)
            for tensor in written:
                self._mark(tensor, max(self.level(tensor), Values.MADE_UP))
            if not (results := list(tensors_in(shapes))):
                return None
            if len(results) == len(written) and internals.returns_what_it_writes(func):
                if any(ours.shape != theirs.shape for ours, theirs in zip(written, results, strict=True)):
                    raise NotImplementedError(f"{func} would resize a tensor that has no values")
                return written[0] if len(written) == 1 else tuple(written)
        return map_type(torch.Tensor, lambda each: self._like(each, operator.name == "all"), shapes[0])
