"""Following a run operator by operator, to see whether a graph could repeat it.

A graph holds addresses and scalars. So it must not wait for the host, and all memory that it reads has to last.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphmod import internals
from graphmod.tables import leaves

_COPIES = ("_to_copy", "copy_")


class Obstacle(Exception):
    """Its message completes "It is not replayed, because it ..."."""


def written_by(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    return leaves(
        [internals.written_arguments(operator, args, kwargs), internals.statistics_of(operator, args)], Tensor
    )


def _waits_for_host(operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name in ("index", "index_put", "index_put_", internals.INDEX_PUT):
        return any(each.dtype in (torch.bool, torch.uint8) for each in leaves(args[1], Tensor))
    if name in internals.READ_ON_HOST or (name == "normal" and isinstance(args[1], Tensor)):
        return True
    if kwargs.get("output_size") is not None:
        return False
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


class Survey(internals.TorchDispatchMode):
    """Raises an `Obstacle` before the operator that is one. The run may write to the `weights`, and only read `given`.

    With `undoing`, `undo` takes those writes back.
    """

    def __init__(
        self, device: torch.device, weights: Sequence[Tensor], given: Sequence[Tensor], *, undoing: bool, backward: bool
    ) -> None:
        super().__init__()
        self._device, self._undoing, self._backward = device, undoing, backward
        self._weights, self._given = (set(map(internals.storage_id, each)) for each in (weights, given))
        self._made = weakref.WeakSet[torch.UntypedStorage]()
        self._earlier: list[tuple[Tensor, Tensor]] = []
        self.outside: dict[int, Tensor] = {}  # What else it reads, by storage.
        self.written: set[int] = set()
        self.precisions: set[torch.dtype] = set()
        self.draws, self.kernels = False, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler, which takes seconds.

    def undo(self) -> None:
        while self._earlier:
            tensor, values = self._earlier.pop()
            tensor.data.copy_(values)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = leaves((args, kwargs), Tensor)
        self._check_layouts(tensors)
        if name == "lift_fresh":
            if args[0].device == self._device:
                raise Obstacle("makes a tensor from numbers on the host")
            self._made.add(args[0].untyped_storage())
        self._check_operator(func, name, args, kwargs, tensors)
        for tensor in tensors:
            self._read(tensor)
        for tensor in written_by(func, args, kwargs):
            self._write(tensor)
        result = func(*args, **kwargs)
        self._check_layouts(made := leaves(result, Tensor))
        read = set(map(internals.storage_id, tensors))
        for tensor in made:
            self._check_device(tensor)
            if internals.storage_id(tensor) not in read:
                self._made.add(tensor.untyped_storage())
            self.precisions.add(tensor.dtype)
        self.kernels += not internals.returns_views(func) and any(each.device == self._device for each in made)
        return result

    @staticmethod
    def _check_layouts(tensors: Sequence[Tensor]) -> None:
        if any(each.layout is not torch.strided or each.is_nested for each in tensors):
            raise Obstacle("has a sparse or nested tensor")

    def _check_device(self, tensor: Tensor) -> None:
        if tensor.device != self._device and not (tensor.is_cpu and tensor.numel() <= 1):
            raise Obstacle(f"has a tensor on {tensor.device}, and runs on {self._device}")

    def _check_operator(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> None:
        devices = {*[each.device for each in tensors], *leaves(kwargs, torch.device)}
        if self._device in devices and _waits_for_host(func, name, args, kwargs):
            raise Obstacle(f"makes the host wait for the values of a tensor, in {name.strip('_')}")
        if name in _COPIES and len({each.type for each in devices}) > 1:
            raise Obstacle("copies a tensor to or from the host")
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.draws = True
            if leaves((args, kwargs), torch.Generator) or self._device.type not in {each.type for each in devices}:
                raise Obstacle("draws random numbers from another generator than its device's")
        if internals.is_cudnn_dropout(name, args):
            raise Obstacle("has cuDNN's dropout, which keeps a state of its own")

    def _read(self, tensor: Tensor) -> None:
        self._check_device(tensor)
        if tensor.untyped_storage() in self._made or self._backward:
            return
        if tensor.device != self._device:
            raise Obstacle("reads a number from a tensor on the CPU")
        if (key := internals.storage_id(tensor)) not in self._weights and key not in self._given:
            if tensor.requires_grad and torch.is_grad_enabled():
                raise Obstacle("trains a tensor that it does not reach through its own modules")
            self.outside.setdefault(key, tensor)

    def _write(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() in self._made:
            return
        if (key := internals.storage_id(tensor)) not in self._weights:
            raise Obstacle("changes a tensor that is not its own in place")
        self.written.add(key)
        if self._undoing:
            self._earlier.append((tensor, tensor.clone()))
