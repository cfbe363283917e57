"""Running ATen operators on meta tensors only, whatever they are given."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from graphmod import internals
from graphmod.tables import LITERALS, leaves, map_type, outline

META = torch.device("meta")
_MEMO_LIMIT = 50_000
# Many meta kernels are written in Python and take a quarter of a millisecond, so their results are remembered.
_memo: dict[Hashable, Any] = {}


class ReadsData(BaseException):
    """The call cannot go on without a tensor's numbers. A user's `except Exception` must not catch this."""


def empty(shape: tuple[int, ...], dtype: torch.dtype, order: tuple[int, ...] | None = None) -> torch.Tensor:
    if order:
        tensor = torch.empty_permuted(shape, order, dtype=dtype, device=META)
    else:  # Its kernel is several times as fast.
        tensor = torch.empty(shape, dtype=dtype, device=META)
    internals.forbid_data_access(tensor)
    return tensor


def _key(leaf: Any) -> Hashable:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype
    return (type(leaf), leaf) if isinstance(leaf, (*LITERALS, torch.memory_format, torch.layout)) else object()


class MetaKernels(internals.TorchDispatchMode):
    """Keeps every operator away from real memory, and notes which ones write or draw random numbers."""

    def __init__(self, twin: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._twin = twin
        self.random = False
        self.written: set[int] = set()  # Storages.
        self._kept: list[torch.UntypedStorage] = []  # A later storage could otherwise get a temporary's id.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise ReadsData
        args, kwargs = map_type(torch.Tensor, self._twin, (tuple(args), kwargs or {}))
        if internals.takes_device(func):
            kwargs = {**kwargs, "device": META}
            kwargs.pop("pin_memory", None)
        self.random |= torch.Tag.nondeterministic_seeded in func.tags
        if not internals.returns_fresh_tensors(func):
            written = leaves(internals.written_arguments(func, args, kwargs), torch.Tensor)
            self.written.update(map(internals.storage_id, written))
            self._kept += [each.untyped_storage() for each in written]
            return self._run(func, args, kwargs)
        key = (func, torch.get_default_dtype(), outline((args, kwargs), _key))
        if key not in _memo:
            if len(_memo) > _MEMO_LIMIT:
                _memo.clear()
            _memo[key] = map_type(torch.Tensor, self._renew, self._run(func, args, kwargs))
        return map_type(torch.Tensor, self._renew, _memo[key])

    @staticmethod
    def _run(func: Any, args: Any, kwargs: Any) -> Any:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if torch.Tag.dynamic_output_shape in func.tags and (
                isinstance(error, NotImplementedError) or func.overloadpacket is not torch.ops.aten.index
            ):
                raise ReadsData from None
            raise

    @staticmethod
    def _renew(tensor: torch.Tensor) -> torch.Tensor:
        result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)
        internals.forbid_data_access(result)
        return result
