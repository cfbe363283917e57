"""Taking any value apart into tensors and a wrapping, to send it to another rank."""

import contextlib
import io
import pickle
from typing import Any

import cloudpickle
import torch

from graphmod.errors import GraphError, describe
from graphmod.runtime.flows.post import Parcel


class _Pickler(pickle.Pickler):
    """Unlike its base, it takes attributes in every version of Python."""


class _Unpickler(pickle.Unpickler):
    pass


def dumps(value: Any, tensors: dict[int, torch.Tensor] | None = None) -> bytes:
    """Pickle, by reference where possible. With `tensors`, each tensor is put there and only its place is written."""

    def reference(item: Any) -> int | None:
        if tensors is None or not isinstance(item, torch.Tensor):
            return None
        tensors.setdefault(id(item), item)
        return list(tensors).index(id(item))

    def dump(kind: Any) -> bytes:
        pickler = kind(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.persistent_id = reference
        pickler.dump(value)
        return stream.getvalue()

    with contextlib.suppress(pickle.PicklingError, AttributeError):
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if tensors is None else dump(_Pickler)
    return dump(cloudpickle.Pickler)


def pack(value: Any) -> Parcel:
    if isinstance(value, torch.Tensor):
        return Parcel(None, [value], [value.requires_grad])
    tensors: dict[int, torch.Tensor] = {}
    try:
        wrapping = dumps(value, tensors)
    except (pickle.PicklingError, TypeError) as error:
        raise GraphError(
            f"{describe(value)} cannot be sent to another rank: {error}.\n"
            "  Put the node that makes it and those that read it into one module."
        ) from None
    return Parcel(wrapping, list(tensors.values()), [tensor.requires_grad for tensor in tensors.values()])


def unpack(parcel: Parcel) -> Any:
    if parcel.wrapping is None:
        return parcel.tensors[0]
    reader = _Unpickler(io.BytesIO(parcel.wrapping))
    reader.persistent_load = parcel.tensors.__getitem__  # type: ignore[method-assign]
    return reader.load()
