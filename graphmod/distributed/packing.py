"""Taking any value apart into tensors and a header, for an edge whose shapes depend on the data."""

import contextlib
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import torch

from graphmod.devices import CPU
from graphmod.errors import GraphError, describe
from graphmod.runtime.communicator import Payload
from graphmod.tracing.specs import is_dense, memory_order


class _Pickler(pickle.Pickler):
    """Unlike its base, it takes attributes in every version of Python."""


class _Unpickler(pickle.Unpickler):
    pass


def dumps_with(value: Any, reference: Callable[[Any], Any], kind: Any = _Pickler) -> bytes:
    """Pickle, with `reference(item)` in the place of each item for which that is not None."""
    pickler = kind(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.persistent_id = reference
    pickler.dump(value)
    return stream.getvalue()


def loads_with(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    reader = _Unpickler(io.BytesIO(data))
    reader.persistent_load = resolve  # type: ignore[method-assign]
    return reader.load()


def dumps(value: Any, tensors: dict[int, torch.Tensor] | None = None) -> bytes:
    """Pickle, by reference where possible. With `tensors`, each tensor is put there and only its place is written."""

    def reference(item: Any) -> int | None:
        if tensors is None or not isinstance(item, torch.Tensor):
            return None
        tensors.setdefault(id(item), item)
        return list(tensors).index(id(item))

    with contextlib.suppress(pickle.PicklingError, AttributeError):
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if tensors is None else dumps_with(value, reference)
    return dumps_with(value, reference, cloudpickle.Pickler)


def pack(value: Any) -> Payload:
    if isinstance(value, torch.Tensor):
        return Payload(None, [value], [value.requires_grad])
    tensors: dict[int, torch.Tensor] = {}
    try:
        wrapping = dumps(value, tensors)
    except (pickle.PicklingError, TypeError) as error:
        raise GraphError(
            f"{describe(value)} cannot be sent to another rank: {error}.\n"
            "  Put the node that makes it and those that read it into one module."
        ) from None
    return Payload(wrapping, list(tensors.values()), [tensor.requires_grad for tensor in tensors.values()])


def unpack(payload: Payload) -> Any:
    if payload.wrapping is None:
        return payload.tensors[0]
    return loads_with(payload.wrapping, payload.tensors.__getitem__)


class Dense(NamedTuple):
    """All that is needed to receive a tensor. `order` is that of its dimensions in memory, unless it is contiguous."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None
    on_host: bool = False

    def empty(self, device: torch.device) -> torch.Tensor:
        device = CPU if self.on_host else device
        if self.order is None:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.empty_permuted(self.shape, self.order, dtype=self.dtype, device=device)

    def bytes_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every backend can send bytes. For a tensor from `empty`, this is a view."""
        tensor = tensor.detach().resolve_conj().resolve_neg()
        flat = (tensor.permute(self.order) if self.order else tensor).contiguous()
        return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


class Odd(NamedTuple):
    """A tensor that is not dense, which travels inside the header."""

    tensor: torch.Tensor
    on_host: bool


class Header(NamedTuple):
    """Describes a payload whose shapes depend on the data."""

    wrapping: bytes | None
    tensors: Sequence[Dense | Odd | None]
    differentiable: Sequence[bool]


def header_of(payload: Payload) -> Header:
    described: list[Dense | Odd | None] = []
    for tensor in payload.tensors:
        if tensor is None:
            described.append(None)
        elif is_dense(tensor):
            described.append(Dense(tuple(tensor.shape), tensor.dtype, memory_order(tensor), tensor.is_cpu))
        else:
            described.append(Odd(tensor.detach().to(CPU), tensor.is_cpu))
    return Header(payload.wrapping, described, list(payload.differentiable))


def room_for(header: Header, device: torch.device) -> Payload:
    """A payload whose dense tensors have yet to be filled."""
    tensors: list[torch.Tensor | None] = []
    for each in header.tensors:
        if isinstance(each, Odd):
            tensors.append(each.tensor if each.on_host else each.tensor.to(device))
        else:
            tensors.append(each and each.empty(device))
    return Payload(header.wrapping, tensors, header.differentiable)
