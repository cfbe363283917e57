"""Tensors in a file. A *block* is an entry of the safetensors file, and a tensor is a block or a view of one."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.devices import CPU
from graphmod.storage import catalogue, torch_private
from graphmod.storage.limits import Refusal, expect
from graphmod.storage.names import Finder

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Every release of safetensors has these. Other dtypes travel as pairs of reals, or as integers of their size.
_NATIVE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.bool, *_INTEGERS.values()}


def _carrier(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _NATIVE else dtype.to_real() if dtype.is_complex else _INTEGERS[dtype.itemsize]


def _flat(block: torch.Tensor) -> torch.Tensor:
    """Unlike `reshape`, this gives stride 1 to a single element too, which a view as bytes needs."""
    return block.as_strided([block.numel()], [1])


def _checksum(block: torch.Tensor) -> int:
    data = _flat(block).view(torch.uint8).numpy().data if block.numel() else b""
    return zlib.crc32(data, zlib.crc32(str(list(block.shape)).encode()))


def _order(tensor: torch.Tensor) -> list[int] | None:
    """Its dimensions from the outermost in memory, where that is not their own order, as with channels last."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return None
    order = sorted(range(tensor.ndim), key=tensor.stride().__getitem__, reverse=True)
    long = [dim for dim in order if tensor.shape[dim] > 1]
    return None if long == sorted(long) else order


def _span(offset: int, shape: Any, strides: Any) -> tuple[int, int]:
    """The first element of its storage that a tensor uses, and one past the last."""
    return offset, offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _bytes_used(tensor: torch.Tensor) -> tuple[int, int]:
    start, stop = _span(int(tensor.storage_offset()), tensor.shape, tensor.stride())
    return start * tensor.itemsize, stop * tensor.itemsize


def _check(tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise Refusal("a lazy tensor has no values yet.\n  Call the graph once before saving it.")
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        raise Refusal(f"a file cannot hold a tensor of the subclass {type(tensor).__name__}.")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Refusal("a file cannot hold a sparse, nested or quantized tensor.\n  Keep its parts as plain tensors.")
    if tensor.is_meta:
        raise Refusal("a tensor on the meta device has no values.")
    if not tensor.is_leaf:
        raise Refusal(
            "a tensor was computed from others that require gradients, and a file cannot keep that link.\n"
            "  Detach it, or compute it in a node: gm.apply(function, parameter)."
        )
    if torch_private.tensor_has_hook(tensor):
        raise Refusal("a tensor has a hook, which is code.\n  Remove it, and register it again after loading.")


class TensorWriter:
    """Numbers tensors as they are met, and writes them once all are known."""

    def __init__(self, attributes: Callable[[torch.Tensor], dict[str, Any]]) -> None:
        self._attributes = attributes
        self._numbers: dict[int, int] = {}
        self._tensors: list[torch.Tensor] = []
        self._keys: set[str] = {"__metadata__"}
        self.records: list[dict[str, Any]] = []

    def add(self, tensor: torch.Tensor, path: str) -> int:
        if id(tensor) not in self._numbers:
            _check(tensor)
            key = path.encode(errors="backslashreplace").decode()
            while key in self._keys:
                key = f"{key}#{len(self.records)}"
            record = {"block": key, "parameter": type(tensor) is nn.Parameter, "requires_grad": tensor.requires_grad}
            if vars(tensor):
                record["attributes"] = self._attributes(tensor)
            self._keys.add(key)
            self._numbers[id(tensor)] = len(self.records)
            self._tensors.append(tensor)
            self.records.append(record)
        return self._numbers[id(tensor)]

    def finish(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        """The record and the data of each block."""
        blocks: dict[str, dict[str, Any]] = {}
        data, addresses = {}, set()
        for group in self._groups():
            key = self.records[group[0]]["block"]
            whole = self._tensors[group[0]].detach() if len(group) == 1 else self._share(group, key)
            blocks[key] = {"dtype": str(whole.dtype)}
            if order := _order(whole):
                blocks[key]["order"] = order
            whole = whole.resolve_conj().resolve_neg()
            block = torch.view_as_real(whole) if whole.is_complex() else whole.view(_carrier(whole.dtype))
            block = block.to(CPU)
            storage = block.untyped_storage()
            if not block.is_contiguous() or storage.nbytes() != block.nbytes or storage.data_ptr() in addresses:
                block = block.clone(memory_format=torch.contiguous_format)  # safetensors takes no shared memory.
            addresses.add(block.data_ptr())
            data[key] = _flat(block).view(block.shape)
            blocks[key]["crc32"] = _checksum(data[key])
        return blocks, data

    def _groups(self) -> list[list[int]]:
        """Tensors whose memory overlaps. Those that only lie side by side, as an RNN's weights do, are apart."""
        storages = defaultdict(list)
        for number, tensor in enumerate(self._tensors):
            storages[internals.storage_id(tensor) if tensor.numel() else -1 - number].append(number)
        groups: list[list[int]] = []
        for numbers in storages.values():
            end = None
            for (start, stop), number in sorted((_bytes_used(self._tensors[each]), each) for each in numbers):
                if end is None or start >= end:
                    groups.append([])
                groups[-1].append(number)
                end = max(stop, end or 0)
        return sorted(map(sorted, groups))

    def _share(self, group: list[int], key: str) -> torch.Tensor:
        """Make the tensors views of one flat block, and return that."""
        tensors = [self._tensors[number] for number in group]
        if any(each.dtype != tensors[0].dtype or internals.is_lazy_view(each) for each in tensors):
            names = " and ".join(repr(self.records[number]["block"]) for number in group[:3])
            raise Refusal(f"{names} read the same memory as different kinds of number.\n  Clone one of them.")
        spans = [_span(int(each.storage_offset()), each.shape, each.stride()) for each in tensors]
        first, last = min(start for start, _ in spans), max(stop for _, stop in spans)
        for number, tensor, (start, _) in zip(group, tensors, spans, strict=True):
            view = {"offset": start - first, "shape": list(tensor.shape), "strides": list(tensor.stride())}
            self.records[number] |= {"block": key, "view": view}
        return tensors[0].detach().as_strided([last - first], [1], first)


def read_block(key: str, record: Any, stored: torch.Tensor, finder: Finder, device: torch.device) -> torch.Tensor:
    """A copy on `device` of a tensor that is mapped to the file."""
    dtype = expect(finder.find(expect(record["dtype"], str, "a dtype"), catalogue.constants()), torch.dtype, "a dtype")
    if str(dtype).startswith("torch.q"):
        raise Refusal(f"it is damaged: the tensor {key!r} has a quantized dtype.")
    if stored.dtype != _carrier(dtype) or _checksum(stored) != record["crc32"]:
        raise Refusal(f"it is damaged: the tensor {key!r} does not match its checksum.")
    order = expect(record.get("order", []), list, "an order of dimensions")
    order = [*order, *range(len(order), stored.ndim)]
    block = torch.empty_permuted(stored.shape, order, dtype=stored.dtype, device=CPU).copy_(stored).to(device)
    if dtype.is_complex:
        if stored.shape[-1:] != (2,):
            raise Refusal(f"it is damaged: the complex tensor {key!r} is not made of pairs.")
        return block.view(dtype).squeeze(-1)  # `view_as_complex` does not take bfloat16.
    return block if block.dtype == dtype else block.view(dtype)


def read_tensor(record: Any, blocks: dict[str, torch.Tensor]) -> torch.Tensor:
    tensor = blocks[expect(record["block"], str, "a block's name")]
    if (view := record.get("view")) is not None:
        offset, shape, strides = view["offset"], view["shape"], view["strides"]
        if min(expect(number, int, "a view's size") for number in [offset, *shape, *strides]) < 0 or (
            _span(offset, shape, strides)[1] > tensor.numel()
        ):
            raise Refusal(f"it is damaged: a view reaches outside the tensor {record['block']!r}.")
        tensor = tensor.as_strided(shape, strides, offset)
    learns = expect(record["requires_grad"], bool, "requires_grad")
    return nn.Parameter(tensor, learns) if record["parameter"] else tensor.detach().requires_grad_(learns)
