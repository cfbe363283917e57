"""What can be told of a block without running it: whether it is `standard`, and whether it is `static`.

An operand is taken to be a tensor, or a table of them. Whatever is not understood counts against the block.
"""

import enum
import functools
from typing import Any

import numpy
import torch

from graphmod import tables
from graphmod.importing import glue
from graphmod.importing.blocks import Block, Branch, Operation
from graphmod.importing.symbols import as_python
from graphmod.ir import standard
from graphmod.ir.structure import Method, Ref
from graphmod.sharding.rules import is_tagged_pointwise
from graphmod.tables import leaves
from graphmod.tracing import calls

_RAISING = (glue.reject, glue.unforeseen)
_ON_NUMBERS = (round, torch.finfo, torch.iinfo)
_ON_TABLES = (getattr, tables.entry, glue.expect, glue.rows, *_RAISING)
_SIZES = calls.words("shape size dim ndim ndimension numel nelement __len__")
_MOVES = calls.words("cpu cuda xpu ipu mtia pin_memory")
_HIDDEN_WRITES = ("batch_norm", "instance_norm", "fused_moving_avg")  # They update their statistics.
# For each static operation, how many of its first arguments may be tensors. PyTorch would read one in a later place,
# as a size or a number. None means any. For other element-wise operations it is one.
_STATIC: dict[str, int | None] = {
    **dict.fromkeys(calls.words("arange linspace zeros ones empty full eye rand randn randint tensor"), 0),
    **dict.fromkeys(calls.METADATA | calls.LIKE_FIRST, 1),
    **dict.fromkeys(
        calls.words("""
            view reshape flatten unflatten squeeze unsqueeze t transpose swapaxes permute movedim expand repeat
            tile narrow select split chunk unbind cat concat stack flip roll tril triu pad unfold contiguous clone
            detach float double half bfloat16 long int bool fill zero sum mean prod amax amin argmax argmin std var
            logsumexp any all norm normalize cumsum softmax log_softmax topk sort argsort dropout relu6 gelu silu mish
            elu glu leaky_relu softplus hardtanh hardswish interpolate avg_pool1d avg_pool2d max_pool1d max_pool2d
            adaptive_avg_pool1d adaptive_avg_pool2d view_as_real view_as_complex invert
        """),
        1,
    ),
    **dict.fromkeys(calls.LIKE_SECOND | calls.words("matmul rmatmul mm bmm outer masked_fill embedding copy"), 2),
    **dict.fromkeys(
        calls.words("""
            add radd sub rsub mul rmul div rdiv truediv rtruediv floordiv rfloordiv floor_divide mod remainder pow rpow
            and or xor logical_and logical_or bitwise_and bitwise_or eq ne lt le gt ge max min maximum minimum
        """),
        2,
    ),
    **dict.fromkeys(calls.words("where linear addmm baddbmm conv1d conv2d conv3d rms_norm clamp clip"), 3),
    **dict.fromkeys(calls.words("scaled_dot_product_attention layer_norm"), 4),
    "einsum": None,
}
_TENSOR_KEYWORDS = calls.words("input other weight bias query key attn_mask")


class _Kind(enum.Enum):
    TENSOR = "may be or hold a tensor"
    NUMBER = "is a Python value that holds no tensor"
    DTYPE = "is a tensor's dtype"
    DEVICE = "is a tensor's device"


def _name(target: Any) -> str:
    return calls.name_of(getattr(torch.Tensor, target.name) if isinstance(target, Method) else target)


def _is_among(target: Any, functions: tuple[Any, ...]) -> bool:
    return any(target is function for function in functions)


def _is_plain(value: Any) -> bool:
    """A table of the user's own type would run the user's code as it is built."""
    if (items := tables.children(value)) is not None:
        return type(value) in (tuple, list, dict, slice) and all(map(_is_plain, items))
    return standard.is_plain(value) and not isinstance(value, torch.device)


def _raises(block: Block) -> bool:
    return any(isinstance(line, Operation) and _is_among(line.target, _RAISING) for line in block.lines)


@functools.cache
def _factories() -> frozenset[Any]:
    """The functions that do not dispatch on a tensor, and so cannot be trusted to take its device."""
    ignored = [each for each in torch.overrides.get_ignored_functions() if standard.is_standard_function(each)]
    return frozenset([*(each for each in ignored if each.__module__ != "torch.nn.functional"), torch.asarray])


class Effects:
    """The findings for an outermost block. `Composite` says what they mean."""

    def __init__(self, block: Block) -> None:
        self.standard = self.static = self.pure = True
        self._kinds: dict[int, _Kind] = {}
        # Python values that follow a dtype, device or layout. A stand-in's may differ from the real tensor's, as under
        # autocast, so only a guard can tell that a branch on one goes the way that was analysed.
        self._unforeseeable: set[Ref] = set()
        self._block(block)

    def _kind(self, value: Any) -> _Kind:
        if isinstance(value, Ref):
            return self._kinds.get(value.index, _Kind.TENSOR)
        tensors = any(self._kind(ref) is _Kind.TENSOR for ref in leaves(value, Ref)) or leaves(value, torch.Tensor)
        return _Kind.TENSOR if tensors else _Kind.NUMBER

    def _block(self, block: Block) -> None:
        self.standard &= _is_plain(block.value)
        self.pure &= _is_plain(block.value)
        for line in block.lines:
            self._kinds[line.result] = self._branch(line) if isinstance(line, Branch) else self._operation(line)

    def _inherit(self, result: int, sources: Any) -> None:
        if leaves(sources, torch.dtype) or not self._unforeseeable.isdisjoint(leaves(sources, Ref)):
            self._unforeseeable.add(Ref(result))

    def _branch(self, branch: Branch) -> _Kind:
        self._block(branch.if_true)
        self._block(branch.if_false)
        values = [side.value for side in (branch.if_true, branch.if_false) if not _raises(side)]
        self.standard &= len(values) < 2 or branch.condition not in self._unforeseeable
        self._inherit(branch.result, values)
        kinds = set(map(self._kind, values))
        return kinds.pop() if len(kinds) == 1 else _Kind.TENSOR

    def _operation(self, operation: Operation) -> _Kind:
        target, args, kwargs, place = operation.target, operation.args, operation.kwargs, operation.result
        on_copy = target is glue.on_copy
        if on_copy:
            target, args = args[0], args[1:]
        numpys = target is as_python and getattr(numpy, args[0].__name__, None) is args[0]
        if numpys:
            args = args[1:]
        self.standard &= _is_plain((args, kwargs))
        self.pure &= _is_plain((args, kwargs))
        home = getattr(target, "__module__", None)
        if target is getattr and args[1] in calls.METADATA and self._kind(args[0]) is _Kind.TENSOR:
            return self._metadata(place, args[1])
        if numpys or home == "math" or _is_among(target, _ON_NUMBERS):
            self.static &= self._kind(args) is not _Kind.TENSOR
            self._inherit(place, args)
            return _Kind.NUMBER
        if home == "_operator" or _is_among(target, _ON_TABLES):
            self.standard &= on_copy or not standard.has_in_place_name(target)
            if target.__name__ in ("getitem", "setitem"):  # A tensor as an index may be a mask.
                self.static &= self._kind(args[1]) is not _Kind.TENSOR
            self._inherit(place, args)
            return self._kind(args)
        if not standard.is_standard_function(target):
            self.standard = self.static = self.pure = False
            return _Kind.TENSOR
        name = _name(target)
        self.standard &= not self._writes(target, name, args, kwargs, on_copy)
        self.standard &= self._keeps_device(target, name, args, kwargs)
        self.static &= self._is_static(name, args, kwargs)
        if name in calls.METADATA:
            return self._metadata(place, name)
        return _Kind.NUMBER if name in calls.READS else _Kind.TENSOR

    def _metadata(self, place: int, name: str) -> _Kind:
        if name not in _SIZES:
            self._unforeseeable.add(Ref(place))
        return {"device": _Kind.DEVICE, "dtype": _Kind.DTYPE}.get(name, _Kind.NUMBER)

    @staticmethod
    def _writes(target: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], on_copy: bool) -> bool:
        if any(word in name for word in _HIDDEN_WRITES):
            return True
        if kwargs.get("out") is not None or kwargs.get("max_norm") is not None:
            return True
        function = getattr(torch.Tensor, target.name) if isinstance(target, Method) else target
        return not on_copy and (calls.is_in_place(function) or standard.writes_first_operand(target, args, kwargs))

    def _keeps_device(self, target: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the result is where some operand is."""
        if kwargs.get("device") is not None:
            return self._kind(kwargs["device"]) is _Kind.DEVICE
        if name in ("to", "type"):  # A text or a number would name a device.
            wishes = [*args[1:], kwargs.get("dtype")]
            named = [each for each in wishes if not isinstance(each, torch.dtype | torch.memory_format | bool | None)]
            return all(self._kind(each) is not _Kind.NUMBER for each in named)
        if name in _MOVES or name in calls.POINTER_READS or target in _factories():
            return False
        return name in calls.METADATA or self._kind((args, kwargs)) is _Kind.TENSOR

    def _is_static(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if name not in _STATIC and not is_tagged_pointwise(name):
            return False
        if name in calls.READS or (name == "where" and len(args) + len(kwargs) == 1):  # That one is `nonzero`.
            return False
        if (count := _STATIC.get(name, 1)) is None:
            return True
        others = [args[count:], [value for word, value in kwargs.items() if word not in _TENSOR_KEYWORDS]]
        return self._kind(others) is not _Kind.TENSOR
