"""The steps that can be fused, and how each is computed: for one lane, and for all lanes at once.

A *stacked* value has one lane on each index of a new leading dimension, and may have any strides.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graphmod import internals, tables
from graphmod.ir import standard
from graphmod.ir.labels import kind_of
from graphmod.ir.steps import Step
from graphmod.ir.structure import Composite, Ref
from graphmod.tables import LITERALS, leaves, map_type, outline, refill
from graphmod.tracing.calls import words
from graphmod.tracing.mirror import settings_of

# All of these only compute, pass a gradient to every operand, and have a rule for `vmap`.
_ACTIVATIONS = words("""
    ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Tanh Sigmoid Hardtanh Hardsigmoid Hardswish Softplus Softsign
    Tanhshrink LogSigmoid Threshold Softshrink Hardshrink
""")
_ELEMENTWISE = words("""
    relu relu6 leaky_relu elu selu gelu silu mish tanh sigmoid hardtanh softplus exp log log1p sqrt rsqrt abs neg square
    sin cos erf add sub rsub mul div truediv pow clamp maximum minimum CAddTable CSubTable CMulTable CDivTable CMaxTable
    CMinTable
""")
_OTHERS = words("""
    softmax log_softmax sum mean amax amin var std normalize matmul linear layer_norm view reshape flatten unflatten
    transpose permute squeeze unsqueeze contiguous chunk split cat stack getitem entry Softmax LogSoftmax Flatten
    Unflatten MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool1d AdaptiveAvgPool2d JoinTable Narrow Select
    LayerNorm RMSNorm GroupNorm PReLU
""")
KNOWN = _ACTIVATIONS | _ELEMENTWISE | _OTHERS
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_CONVOLUTIONS: dict[type, Callable[..., Tensor]] = {
    nn.Conv1d: functional.conv1d,
    nn.Conv2d: functional.conv2d,
    nn.Conv3d: functional.conv3d,
}
_WEIGHTS = {"weight": 0, "bias": 1, "running_mean": 2, "running_var": 3}
WIDTHS = ("out_features", "out_channels")


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, LITERALS)


def weight_places(module: nn.Module) -> list[tuple[str, str]]:
    """The table and name of each of its tensors, in an order that pruning does not change."""
    state = vars(module)
    held = (internals.PARAMETERS, internals.BUFFERS)
    places = [(table, name) for table in held for name, each in state[table].items() if each is not None]
    return sorted(places, key=lambda place: _WEIGHTS.get(place[1], len(_WEIGHTS)))


def setting_names(module: nn.Module) -> list[str]:
    """The attributes on which its result depends."""
    if type(module) is nn.Linear:
        return []
    ignored = ["inplace"] if type(module) in (nn.Dropout, *_BATCH_NORMS) else ["inplace", "training"]
    ignored += [name for _, name in weight_places(module)]  # A replica has them among its attributes.
    return [name for name in settings_of(module) if name not in ignored and not name.startswith("_")]


def operations_of(target: Any) -> Sequence[str]:
    return target.operations if isinstance(target, Composite) else [kind_of(target)]


def slots_of(step: Step) -> list[Ref]:
    """Its operands, as often as they occur."""
    return leaves((step.args, step.kwargs), Ref)


class Form:
    """One step's call, with its module's settings as they are now. It takes the operands and then the weights."""

    keeps_layout = False  # It is as fast with the features on the leading axis.
    has_fresh_gradients = False  # Those of its stacked weights have memory of their own.

    def __init__(self, step: Step, target: Any) -> None:
        self._arguments, self._count = (step.args, step.kwargs), len(slots_of(step))
        self._as_given = not step.kwargs and all(isinstance(each, Ref) for each in step.args)
        self._target = target.function if isinstance(target, Composite) else target
        self._kind: Any = type(target)
        self._state = dict(vars(target)) if isinstance(target, nn.Module) else {}
        self._places = weight_places(target) if self._state else []
        for _, name in self._places:
            self._state.pop(name, None)  # A replica has its weights here too.
        if "inplace" in self._state:
            self._state["inplace"] = False
        names = set(operations_of(target))
        self.keeps_layout |= names <= _ACTIVATIONS | _ELEMENTWISE
        self._per_row = names <= _ACTIVATIONS or target is tables.entry
        self._per_row |= type(target) in (nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm)

    def one(self, *values: Any) -> Any:
        """For one lane. It changes nothing."""
        function = self._module(values[self._count :]).forward if self._state else self._target
        if self._as_given:
            return function(*values[: self._count])
        args, kwargs = refill(self._arguments, values, Ref)
        return function(*args, **kwargs)

    def many(self, lanes: int, values: Sequence[Any], stacked: Sequence[bool], features_first: bool) -> Any:
        """For all lanes. The values that are not `stacked` are the same in each."""
        if self._per_row and stacked[0] and not any(stacked[1:]):
            return self.one(*values)
        with internals.Batching(lanes) as batching:
            pairs = zip(values, stacked, strict=True)
            given = [map_type(Tensor, batching.enter, value) if flag else value for value, flag in pairs]
            return map_type(Tensor, batching.leave, self.one(*given))

    def _module(self, weights: Sequence[Tensor]) -> nn.Module:
        module: nn.Module = object.__new__(self._kind)
        state = vars(module)
        state.update(self._state)
        for table in (internals.PARAMETERS, internals.BUFFERS) if weights else ():
            state[table] = dict.fromkeys(state[table])
        for (table, name), weight in zip(self._places, weights, strict=True):
            state[table][name] = weight
        return module


class Linear(Form):
    keeps_layout = has_fresh_gradients = True

    def many(self, lanes: int, values: Sequence[Any], stacked: Sequence[bool], features_first: bool) -> Any:
        """With the `features_first` in memory, the weights' gradients come out in the weights' own layout."""
        if not stacked[1]:
            return super().many(lanes, values, stacked, features_first)
        x, weight, bias = values[0], values[1], values[2] if len(values) > 2 else None
        leading = x.shape[stacked[0] : -1]
        if len(leading) != 1:
            x = x.reshape(*x.shape[: stacked[0]], math.prod(leading), x.shape[-1])
        if bias is not None and x.shape[-2] == 1:
            bias = bias * 1  # With no rows to sum, its gradient would be a view of the result's.
        if not stacked[0]:
            weight, bias = weight.flatten(0, 1), None if bias is None else bias.flatten()
        if features_first:
            product, with_bias = (torch.bmm, torch.baddbmm) if stacked[0] else (torch.mm, torch.addmm)
            y = product(weight, x.mT) if bias is None else with_bias(bias.unsqueeze(-1), weight, x.mT)
            y = (y if stacked[0] else y.unflatten(0, (lanes, -1))).mT
        elif stacked[0]:
            y = torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)
        else:
            y = functional.linear(x, weight, bias).unflatten(1, (lanes, -1)).transpose(0, 1)
        return y if len(leading) == 1 else y.view(lanes, *leading, y.shape[-1])


def _as_channels(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1, 2)


def _as_lanes(x: Tensor, lanes: int) -> Tensor:
    return x.unflatten(1, (lanes, -1)).transpose(0, 1)


class Convolution(Form):
    has_fresh_gradients = True

    def many(self, lanes: int, values: Sequence[Any], stacked: Sequence[bool], features_first: bool) -> Any:
        x, state = values[0], self._state
        has_batch = x.dim() - stacked[0] == values[1].dim() - stacked[1]
        if not stacked[1] and stacked[0] and has_batch:
            return self.one(x.flatten(0, 1), *values[1:]).unflatten(0, (lanes, -1))
        if not stacked[1] or not has_batch or state["padding_mode"] != "zeros":
            return super().many(lanes, [*values[:2], *[bias * 1 for bias in values[2:]]], stacked, features_first)
        groups = state["groups"]
        if stacked[0] or groups > 1:
            x, groups = _as_channels(x if stacked[0] else x.expand(lanes, *x.shape)), groups * lanes
        weight, bias = (*[each.flatten(0, 1) for each in values[1:]], None)[:2]
        convolve = _CONVOLUTIONS[self._kind]
        return _as_lanes(convolve(x, weight, bias, state["stride"], state["padding"], state["dilation"], groups), lanes)


class BatchNorm(Form):
    """`many` updates the stacked statistics, which the caller then hands back to the lanes."""

    has_fresh_gradients = True

    @property
    def updates(self) -> bool:
        return self._state["training"] and self._state["track_running_stats"]

    def one(self, *values: Any) -> Any:
        return super().one(*values[:-3], *[each.clone() if self.updates else each for each in values[-3:]])

    def many(self, lanes: int, values: Sequence[Any], stacked: Sequence[bool], features_first: bool) -> Any:
        x, state = values[0] if stacked[0] else values[0].expand(lanes, *values[0].shape), self._state
        if state["momentum"] is None and self.updates:
            raise NotImplementedError("each lane has a momentum of its own")
        weights = [each.flatten() for each in values[1:]]
        return _as_lanes(self._module(weights).forward(_as_channels(x)), lanes)


class Dropout(Form):
    """If it `draws`, it takes its mask as a second value. The caller draws each lane's, as that lane would have."""

    keeps_layout = True

    @property
    def draws(self) -> bool:
        return self._state["training"] and self._state["p"] != 0

    def masks(self, ones: Tensor) -> Tensor:
        return torch.dropout(ones, self._state["p"], True)

    def one(self, *values: Any) -> Any:
        return values[0] * values[1] if self.draws else values[0]

    def many(self, lanes: int, values: Sequence[Any], stacked: Sequence[bool], features_first: bool) -> Any:
        x = values[0] if stacked[0] else values[0].expand(lanes, *values[0].shape)
        return self.one(x, *values[1:])


_FORMS: dict[type, type[Form]] = {nn.Linear: Linear, nn.Dropout: Dropout, nn.Embedding: Form}
_FORMS |= dict.fromkeys(_CONVOLUTIONS, Convolution) | dict.fromkeys(_BATCH_NORMS, BatchNorm)


def form_of(step: Step, target: Any) -> Form:
    """`target` is the step's, or its replica."""
    if type(target) is nn.Embedding and (target.max_norm is not None or target.sparse or target.scale_grad_by_freq):
        raise NotImplementedError("its calls depend on each other")
    return _FORMS.get(type(target), Form)(step, target)


def can_widen(step: Step) -> bool:
    """Whether layers like it that read one value can be one layer, with their weights one above the other."""
    target = step.target
    return type(target) is nn.Linear or (type(target) in _CONVOLUTIONS and vars(target)["groups"] == 1)


def _literal(leaf: Any) -> Any:
    return Ref if isinstance(leaf, Ref) else (type(leaf), repr(leaf))


def key_of(step: Step, *, any_width: bool = False) -> Any:
    """Equal for standard steps that are alike. None for one that cannot be fused."""
    target = step.target
    if not step.operands or (type(target) not in _FORMS and not KNOWN.issuperset(operations_of(target))):
        return None
    arguments = outline((step.args, step.kwargs), _literal)
    if isinstance(target, Composite):
        return (target.outline(), arguments) if target.static and target.operations else None
    if not isinstance(target, nn.Module):
        by_tensor = kind_of(target) == "getitem" and leaves(step.args[1:], Ref)
        writes = standard.writes_first_operand(target, step.args, step.kwargs) or "out" in step.kwargs
        return None if by_tensor or writes else (target, arguments)
    state = vars(target)
    settings = [(name, state[name]) for name in setting_names(target) if not (any_width and name in WIDTHS)]
    if not all(_is_constant(value) for _, value in settings) or internals.children_of(target):
        return None
    weights = [(name, state[table][name]) for table, name in weight_places(target)]
    if type(target) in _FORMS and (step.kwargs or step.args != step.operands[:1]):
        return None
    if type(target) in (nn.Linear, *_CONVOLUTIONS) and [name for name, _ in weights] not in (
        ["weight"],
        ["weight", "bias"],
    ):
        return None
    shapes = tuple((name, each.shape[any_width:], each.dtype) for name, each in weights)
    # An index past the end of one table would find a row in the next.
    owner = target if type(target) is nn.Embedding else type(target)
    return owner, arguments, shapes, tuple(pair for pair in settings if pair[0] != "training")


def makes_new_tensor(step: Step) -> bool:
    """Whether its value is sure to be neither an operand nor a view of one."""
    target = step.target
    if isinstance(target, nn.Module):
        return standard.makes_fresh_value(target) or bool(weight_places(target))
    if isinstance(target, Composite):
        return bool(target.operations) and _ELEMENTWISE.issuperset(target.calls())
    writes = standard.writes_first_operand(target, step.args, step.kwargs)
    return bool(join_of(step)) or (kind_of(target) in _ELEMENTWISE and not writes)


def is_entry(step: Step) -> bool:
    """Whether it only takes an entry from a table."""
    picks = step.target is operator.getitem and type(step.args[1]) is int
    return picks or step.target is tables.entry


def join_of(step: Step) -> tuple[str, int] | None:
    """For a step that joins the list which is its first argument: `"cat"`, `"stack"` or `"sum"`, and the dimension."""
    target, kind = step.target, kind_of(step.target)
    if not step.args or type(step.args[0]) not in (list, tuple) or isinstance(target, Composite):
        return None
    if isinstance(target, nn.Module):
        return ("sum", 0) if kind == "CAddTable" else ("cat", vars(target)["dim"]) if kind == "JoinTable" else None
    if target not in (torch.cat, torch.concat, torch.stack) or not step.kwargs.keys() <= {"dim"}:
        return None
    dim = step.args[1] if len(step.args) > 1 else step.kwargs.get("dim", 0)
    return ("stack" if target is torch.stack else "cat", dim) if type(dim) is int else None


def joined(stacked: Tensor, kind: str, dim: int) -> Tensor:
    """It shares no memory with `stacked`."""
    if kind == "sum":
        return stacked.sum(0)
    dim %= stacked.dim() - (kind == "cat")
    moved = stacked.movedim(0, dim).clone(memory_format=torch.contiguous_format)
    return (
        moved if kind == "stack" else internals.RESHAPE_FRESH(moved, (*moved.shape[:dim], -1, *moved.shape[dim + 2 :]))
    )


def slice_of(step: Step) -> tuple[int, int] | None:
    """The dimension and index, for a step that takes one slice of a tensor."""
    if step.kwargs or len(step.operands) != 1 or not step.args or not isinstance(step.args[0], Ref):
        return None
    kind, rest = kind_of(step.target), step.args[1:]
    if step.target is operator.getitem:
        *before, index = rest[0] if type(rest[0]) is tuple and rest[0] else rest
        while before and index == slice(None):
            index = before.pop()
        whole = all(each == slice(None) for each in before)
        rest = (-1 if before == [...] and rest[0][-1] is index else len(before) if whole else None, index)
    elif kind != "select" or isinstance(step.target, Composite):
        return None
    return (rest[0], rest[1]) if list(map(type, rest)) == [int, int] and rest[1] >= 0 else None
