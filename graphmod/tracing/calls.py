"""Naming and sorting the PyTorch calls that a `TorchFunctionMode` sees."""

import functools
from collections.abc import Hashable
from typing import Any

import torch

from graphmod import internals
from graphmod.tables import LITERALS, outline


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These say something about a tensor, but nothing about its numbers.
METADATA = words("""
    shape size dim ndim ndimension numel nelement __len__ __hash__ dtype device layout names element_size itemsize
    nbytes stride storage_offset dim_order get_device requires_grad grad_fn output_nr _version result_type is_complex
    is_floating_point is_signed is_contiguous is_conj is_neg is_leaf is_nested is_sparse is_sparse_csr is_quantized
    is_mkldnn is_cpu is_cuda is_xpu is_mps is_meta is_inference is_same_size cudnn_is_acceptable _is_view
    promote_types can_cast
""") | {internals.MASK_IS_LEFT_ALIGNED}
# These hand a tensor's numbers to Python.
SCALAR_READS = words("item __bool__ __int__ __float__ __complex__ __index__ is_nonzero equal allclose __contains__")
BULK_READS = words("tolist numpy __array__ __repr__ __format__")
POINTER_READS = words("data_ptr untyped_storage storage __dlpack__ __cuda_array_interface__") | {internals.PACK}
READS = SCALAR_READS | BULK_READS
# These take only the shape, dtype or device from their first operand, or from their second.
LIKE_FIRST = words("""
    new new_zeros new_ones new_empty new_full new_tensor zeros_like ones_like empty_like full_like rand_like randn_like
    randint_like
""")
LIKE_SECOND = words("to type_as view_as reshape_as expand_as")
RECURRENT = words("lstm gru rnn_tanh rnn_relu")

_KEEP_SPELLING = METADATA | READS | POINTER_READS | {"__set__", "requires_grad_"}


@functools.lru_cache(maxsize=4096)
def name_of(function: Any) -> str:
    """One name for all spellings of an operation: `add` for `torch.add`, `Tensor.add_` and `Tensor.__add__`.

    A function that is not PyTorch's keeps its namespace, so no rule can mistake it for one that is.
    """
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        owner = function.__self__
        return getattr(owner, "__name__", None) or owner.fget.__name__
    if namespace := internals.operator_namespace(function):  # Their signatures differ from the public functions'.
        return f"{namespace}::{name}"
    home = getattr(function, "__module__", None) or "torch"
    if home.partition(".")[0] != "torch":
        return f"{home}::{name}"
    if name in _KEEP_SPELLING:
        return name
    return name[2:-2] if name.startswith("__") else name.removesuffix("_")


def is_metadata(name: str) -> bool:
    return name in METADATA or name.startswith("profiler::")


def is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and hasattr(torch.Tensor, f"__{name[3:]}"))
    return name.endswith("_")


def literal_key(leaf: Any) -> Any:
    """Equal for leaves that make a call compute the same thing, wherever and in whichever precision it runs."""
    if isinstance(leaf, float):
        return leaf.hex()  # NaN equals itself.
    if isinstance(leaf, torch.dtype | torch.device):
        return None
    if isinstance(leaf, LITERALS):
        return leaf
    if type(leaf).__module__ == "numpy":
        return leaf.tobytes() if hasattr(leaf, "tobytes") else type(leaf)
    return leaf if isinstance(leaf, range) else type(leaf)


def _shape_key(leaf: Any) -> Hashable:
    return (leaf.shape,) if isinstance(leaf, torch.Tensor) and not leaf.is_nested else literal_key(leaf)


def shapes_key(value: Any) -> Hashable:
    """A table's nesting, its tensors' shapes and its other leaves."""
    return outline(value, _shape_key)


def call_key(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """What must be the same when a call that was analysed is made for real."""
    if name == "batch_norm":  # With momentum=None it changes at every step, and never bears on the rows.
        kwargs = {key: value for key, value in kwargs.items() if key != "momentum"}
    return name, shapes_key(args), shapes_key(kwargs) if kwargs else None
