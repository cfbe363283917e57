"""What a file may name without the user's leave. Each list is made of objects, so no name is ever imported.

Every function here must be harmless whatever its arguments: it reaches no file, sets no global state, looks up no
attribute by a given name and calls no argument.
`rules.py` covers the two that do call one: a triplet loss, and a list's `sort`.
"""

import functools
import math
import operator
import types
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize, rnn

from graphmod import layers, tables
from graphmod.graph.data_parallel import DataParallelTable
from graphmod.graph.graph import Graph
from graphmod.storage import torch_private


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_BINARY = _words("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")
_OPERATORS = _BINARY | _words("neg pos abs invert lt le gt ge eq ne getitem not")
_MATH = _words("sqrt exp log log2 log10 pow floor ceil prod sin cos tanh")
_BUILTINS = (abs, bool, float, int, len, list, round, sum, tuple)

# These take no tensor, or PyTorch leaves them out of its list of the functions that do.
_UNLISTED = _words(
    """arange as_strided as_tensor bartlett_window blackman_window broadcast_shapes eye fftfreq fill full grouped_mm
    hamming_window hann_window hardsigmoid hardswish is_tensor kaiser_window linspace logspace normal ones
    promote_types rand rand_like randint randint_like randn randn_like randperm result_type rfftfreq scalar_tensor
    segment_reduce sigmoid tanh tensor tril_indices triu_indices upsample upsample_bilinear upsample_nearest vander
    zeros"""
)
_PACKING = _words("pack_padded_sequence pack_sequence pad_packed_sequence pad_sequence unpack_sequence unpad_sequence")
# Kernels of one backend trust their arguments. The rest call an argument, or reach autograd's state or raw memory.
_BARRED_PREFIXES = _words("_ batch_norm_ cudnn_ fbgemm_ miopen_ mkldnn_ native_ quantized_ resize sparse_resize sym_")
_BARRED = _words("backward from_file lobpcg record_stream set_ to_mkldnn")

# Tensor methods that are not ATen operators, and the methods that read a table.
_OTHER_METHODS = _words(
    """bfloat16 bool byte cdouble cfloat char cpu cuda double float half int long lu ndimension nelement new_tensor
    short tolist type unique count get items keys"""
)
_PROPERTIES = _words(
    """H T data device dtype imag is_cpu is_cuda is_leaf is_nested is_sparse itemsize layout mH mT name names nbytes
    ndim real requires_grad shape"""
)


def _is_barred(name: str) -> bool:
    return name in _BARRED or name.startswith(tuple(_BARRED_PREFIXES))


class Index:
    """Objects by name, and back. An object with several names is saved under the first."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        self.objects = dict(pairs)
        self._names = {id(value): name for name, value in reversed(self.objects.items())}

    def name_of(self, value: Any) -> str | None:
        return self._names.get(id(value))


@functools.cache
def methods() -> frozenset[str]:
    """The methods that a node may call on any value."""
    public = {
        name
        for name in dir(torch.Tensor)
        if not _is_barred(name) and callable(getattr(torch.Tensor, name)) and hasattr(torch.ops.aten, name)
    }
    special = {*_OPERATORS, *[f"r{name}" for name in _BINARY], "div", "rdiv"}
    return frozenset(public | _OTHER_METHODS | {f"__{name}__" for name in special})


@functools.cache
def barred_attributes() -> frozenset[str]:
    """The public names that lead from a value to something other than data."""
    code = (types.GeneratorType, types.CoroutineType, types.FrameType, types.TracebackType)
    names = {name for kind in (torch.Tensor, nn.Module, numpy.ndarray, *code) for name in dir(kind)}
    return frozenset((names | {"format", "format_map", "mro"}) - methods() - _PROPERTIES)


@functools.cache
def functions() -> Index:
    listed = {id(each) for group in torch.overrides.get_overridable_functions().values() for each in group}
    pairs: list[tuple[str, Any]] = []
    for home in (torch, functional, torch.fft, torch.linalg, torch.special):
        members = vars(home)
        for name in sorted(members):
            plain = name.removesuffix("_")  # The list has no in-place forms.
            known = id(members[name]) in listed or id(members.get(plain)) in listed or plain in _UNLISTED
            if known and not _is_barred(name) and isinstance(members[name], types.FunctionType | type(len)):
                pairs.append((f"{home.__name__}.{name}", members[name]))
    pairs += [(f"torch.nn.utils.rnn.{name}", getattr(rnn, name)) for name in sorted(_PACKING)]
    own = sorted(methods().intersection(dir(torch.Tensor)))
    pairs += [(f"torch.Tensor.{name}", getattr(torch.Tensor, name)) for name in own]
    pairs += [(f"operator.{name}", getattr(operator, f"__{name}__")) for name in sorted(_OPERATORS)]
    pairs += [(f"math.{name}", getattr(math, name)) for name in sorted(_MATH)]
    pairs += [(f"builtins.{each.__name__}", each) for each in _BUILTINS]
    return Index([*pairs, ("graphmod.entry", tables.entry)])


@functools.cache
def classes() -> Index:
    """Modules, and the few other classes that standard modules hold or take."""
    found = [(name, getattr(nn, name)) for name in sorted(nn.modules.__all__) if not name.startswith("Lazy")]
    pairs: list[tuple[str, Any]] = [(f"torch.nn.{name}", kind) for name, kind in found if isinstance(kind, type)]
    if options := getattr(nn, "LinearCrossEntropyOptions", None):
        pairs.append(("torch.nn.LinearCrossEntropyOptions", options))
    own = [Graph, DataParallelTable, *[getattr(layers, name) for name in layers.__all__]]
    return Index(
        [
            *pairs,
            *[(f"graphmod.{kind.__name__}", kind) for kind in own],
            *torch_private.CLASSES.items(),
            ("torch.nn.utils.parametrize.ParametrizationList", parametrize.ParametrizationList),
            ("torch.nn.utils.rnn.PackedSequence", rnn.PackedSequence),
        ]
    )


@functools.cache
def constants() -> Index:
    """Dtypes, layouts and memory formats, each under the name that it prints."""
    kinds = (torch.dtype, torch.layout, torch.memory_format)
    return Index((str(value), value) for value in list(vars(torch).values()) if type(value) in kinds)


MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict}
NUMPY_SCALARS: dict[str, type] = {
    name: numpy.dtype(name).type
    for name in _words("bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64")
}
