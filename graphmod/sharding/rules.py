"""For each PyTorch operation, when it keeps the rows of a batch apart.

A rule sees one call, with the batch axis of each operand and of each result. The latter comes from the shapes alone:
it is the one dimension that shrinks with the shard. That already refuses whatever sums over the batch, picks from it
or pairs it with itself, so a rule need only refuse what mixes rows and keeps their number. An operation that has no
rule is not split.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import functional

from graphmod.tables import leaves
from graphmod.tracing import losses
from graphmod.tracing.calls import RECURRENT, words
from graphmod.tracing.declarations import are_in_order, signature_of
from graphmod.tracing.specs import Axis
from graphmod.tracing.trace import UNIT, Op, Slot

Rule = Callable[[Op], None]
_RULES: dict[str, Rule] = {}


class NotRowWise(Exception):
    """Its message completes the sentence "The node runs whole, because it ..."."""


def mixes(op: Op) -> NotRowWise:
    return NotRowWise(f"mixes rows in {op.name}")


def _require(op: Op, condition: Any) -> None:
    if not condition:
        raise mixes(op)


def _rule(names: str | Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(words(names) if isinstance(names, str) else names, rule))
        return rule

    return register


def _dim(value: Any) -> int | None:
    """The dimension of the batch in an argument, if it has one."""
    return value.axis.dim if isinstance(value, Slot) and value.axis else None


def _batched(slots: Iterable[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot.axis]


def _from_end(slot: Slot) -> int:
    assert slot.axis
    return slot.axis.dim - slot.ndim


def _aligned(slots: Iterable[Slot]) -> bool:
    """Whether broadcasting lines the batch axes up."""
    return len({_from_end(slot) for slot in _batched(slots)}) == 1


def _only_first(op: Op) -> tuple[Slot, int]:
    """The first operand and its batch dimension. No other operand may have one."""
    first, *others = op.operands
    _require(op, first.axis and not _batched(others))
    assert first.axis
    return first, first.axis.dim


def _avoids(op: Op, slot: Slot, dims: Any) -> None:
    """The operation works along `dims`, where None means all of them."""
    listed = list(dims) if isinstance(dims, list | tuple) else [dims]
    _require(op, listed and all(isinstance(dim, int) and dim % slot.ndim != _dim(slot) for dim in listed))


def dim_argument(op: Op, position: int, default: Any = None) -> Any:
    keyword = next((word for word in ("dim", "dims", "axis", "dimension") if word in op.kwargs), "dim")
    return op.get(position, keyword, default)


@_rule("""
    radd iadd isub imul rmul truediv rtruediv itruediv rdiv idiv floordiv rfloordiv ifloordiv mod rmod imod rpow ipow
    and iand or ror ior xor rxor ixor invert pos lshift rshift divide multiply subtract floor_divide negative
    absolute clip greater less greater_equal less_equal not_equal isclose isreal complex polar where masked_fill
    relu6 elu selu celu gelu silu mish hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink softplus softsign
    leaky_relu rrelu log_sigmoid threshold _threshold prelu dropout alpha_dropout bernoulli normal uniform exponential
    poisson random log_normal cauchy geometric _standard_gamma arctan2 arcsin arccos arctan special_expit special_erf
    special_logit special_ndtr special_gammaln to type type_as float double half bfloat16 int long short char byte bool
    cfloat cdouble cpu cuda xpu contiguous clone detach data real imag conj resolve_conj resolve_neg copy
    fill zero as_tensor asarray broadcast_tensors expand expand_as broadcast_to
""")
def _elementwise(op: Op) -> None:
    _require(op, _aligned(op.operands + op.results))


@functools.cache
def is_tagged_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)


@_rule("""
    sum nansum mean nanmean prod amax amin aminmax argmax argmin std var std_mean var_mean logsumexp any all median mode
    kthvalue topk quantile count_nonzero norm linalg_norm linalg_vector_norm linalg_matrix_norm
    t T mT H mH adjoint transpose swapaxes swapdims permute movedim moveaxis squeeze unsqueeze
    select narrow split split_with_sizes chunk tensor_split unbind view_as_real view_as_complex one_hot
    layer_norm rms_norm
""")
def _shown_by_shapes(op: Op) -> None:
    """Along the batch, these would change its size, or take that size as an argument."""
    _only_first(op)


@_rule("max min")
def _extreme(op: Op) -> None:
    (_elementwise if len(op.operands) == 2 else _shown_by_shapes)(op)


@_rule("cat concat concatenate stack hstack dstack column_stack")
def _join(op: Op) -> None:
    _require(op, len({_dim(slot) for slot in op.operands}) == 1)


@_rule("cosine_similarity pairwise_distance linalg_vecdot")
def _compare(op: Op) -> None:
    _require(op, _aligned(op.operands))


# The position of the `dim` argument, and its default.
ALONG: dict[str, tuple[int, Any]] = {
    **dict.fromkeys(words("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp"), (1, None)),
    **dict.fromkeys(words("sort argsort glu"), (1, -1)),
    **dict.fromkeys(words("fft_fft fft_ifft fft_rfft fft_irfft fft_hfft fft_ihfft"), (2, -1)),
    **dict.fromkeys(words("fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2"), (2, (-2, -1))),
    **dict.fromkeys(words("fft_fftn fft_ifftn fft_rfftn fft_irfftn roll"), (2, None)),
    **dict.fromkeys(words("fft_fftshift fft_ifftshift"), (1, None)),
    "normalize": (2, 1),
    "gumbel_softmax": (4, -1),
}


@_rule(ALONG)
def _along(op: Op) -> None:
    _avoids(op, _only_first(op)[0], dim_argument(op, *ALONG[op.name]))


@_rule("diff")
def _diff(op: Op) -> None:
    """What is put before or after the operand must have its rows."""
    _join(op)
    _avoids(op, op.operands[0], dim_argument(op, 2, -1))


@_rule("flip")
def _flip(op: Op) -> None:
    _avoids(op, _only_first(op)[0], leaves((op.args[1:], op.kwargs), int))


# How many trailing dimensions the operation works on.
_TRAILING = {
    **dict.fromkeys(words("linear stft multinomial diag_embed"), 1),
    **dict.fromkeys(words("tril triu istft inverse det linalg_inv linalg_det linalg_cholesky linalg_matrix_exp"), 2),
}


@_rule(_TRAILING)
def _trailing(op: Op) -> None:
    _require(op, _from_end(_only_first(op)[0]) < -_TRAILING[op.name])


@_rule("pad")
def _pad(op: Op) -> None:
    start = 2 * (-_from_end(_only_first(op)[0]) - 1)
    _require(op, not any(op.get(1, "pad")[start : start + 2]))


@_rule(
    [f"{kind}{rank}d" for rank in (1, 2, 3) for kind in ("conv", "conv_transpose", "avg_pool", "lp_pool", "dropout")]
    + [f"{a}max_pool{rank}d{b}" for rank in (1, 2, 3) for a in ("", "adaptive_") for b in ("", "_with_indices")]
    + [f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)]
    + [*words("interpolate group_norm local_response_norm fold pixel_shuffle pixel_unshuffle channel_shuffle")]
    + ["feature_alpha_dropout"]
)
def _leading(op: Op) -> None:
    _require(op, _only_first(op)[1] == 0)


@_rule("unfold")
def _unfold(op: Op) -> None:
    _leading(op) if op.function is functional.unfold else _avoids(op, _only_first(op)[0], dim_argument(op, 1))


@_rule("grid_sample max_unpool1d max_unpool2d max_unpool3d bmm")
def _all_leading(op: Op) -> None:
    _require(op, all(_dim(slot) == 0 for slot in op.operands))


@_rule("instance_norm")
def _instance_norm(op: Op) -> None:
    _require(op, op.function is functional.instance_norm and _only_first(op)[1] == 0)
    given = losses.bind(op.function, op.args, op.kwargs)
    if given["use_input_stats"] and given["running_mean"] is not None:
        raise NotRowWise("updates running statistics in instance_norm")


@_rule("batch_norm")
def _batch_norm(op: Op) -> None:
    """In training the shards meet here; see `needs_all_shards`."""
    _require(op, op.function is functional.batch_norm and _only_first(op)[1] != 1)


@_rule("embedding")
def _embedding(op: Op) -> None:
    _require(op, op.function is functional.embedding and _only_first(op))
    if op.get(5, "scale_grad_by_freq"):
        raise NotRowWise("scales gradients by how often a word occurs in the batch")


@_rule("embedding_bag")
def _embedding_bag(op: Op) -> None:
    _require(op, op.function is functional.embedding_bag)
    given = losses.bind(op.function, op.args, op.kwargs)
    bags = given["input"]
    _require(op, bags.ndim == 2 and _dim(bags) == 0 and not given["weight"].axis and not given["scale_grad_by_freq"])


@_rule("view reshape flatten unflatten ravel view_as reshape_as")
def _reshape(op: Op) -> None:
    """Count the blocks of rows in the order of the elements, which a reshape keeps."""
    source, dim = _only_first(op)
    (result,) = op.results
    assert source.axis and result.axis
    rows = source.shape[dim] // (source.axis.outer * source.axis.inner)
    blocks, before = math.prod(source.shape[:dim]) * source.axis.outer, math.prod(result.shape[: result.axis.dim])
    _require(op, before and blocks and blocks % before == 0)
    outer = blocks // before
    result.axis = Axis(result.axis.dim, outer, result.shape[result.axis.dim] // (outer * rows))


@_rule("repeat tile repeat_interleave")
def _repeat(op: Op) -> None:
    source, dim = _only_first(op)
    (result,) = op.results
    assert source.axis and result.axis
    _require(op, len(op.operands) == 1 and _aligned([source, result]) and result.ndim >= source.ndim)
    times = result.shape[result.axis.dim] // source.shape[dim]
    outer, inner = (1, times) if op.name == "repeat_interleave" else (times, 1)
    result.axis = Axis(result.axis.dim, source.axis.outer * outer, source.axis.inner * inner)


@_rule("matmul rmatmul linalg_matmul mm mv outer inner cdist")
def _product(op: Op) -> None:
    """A batch that is contracted leaves no axis, and two that are not lined up leave two."""
    if op.name == "cdist":
        _require(op, all(_from_end(slot) < -1 for slot in _batched(op.operands)))


@_rule("addmm baddbmm")
def _product_and_sum(op: Op) -> None:
    _require(op, len(op.args) >= 3 and _dim(op.args[1]) == 0 and _aligned(op.operands + op.results))


@_rule("bilinear")
def _bilinear(op: Op) -> None:
    _require(op, _aligned(op.operands[:2]) and not _batched(op.operands[2:]))


@_rule("einsum")
def _einsum(op: Op) -> None:
    _require(op, isinstance(op.args[0], str))
    labels: set[str | int] = set()
    for term, slot in zip(op.args[0].replace(" ", "").partition("->")[0].split(","), op.operands, strict=True):
        head, _, tail = term.partition("...")
        spelled: list[str | int] = [*head, *range(len(head) + len(tail) - slot.ndim, 0), *tail]
        if slot.axis:
            labels.add(spelled[slot.axis.dim])
    _require(op, len(labels) == 1)


@_rule("scaled_dot_product_attention")
def _attention(op: Op) -> None:
    _require(op, _aligned(op.operands + op.results) and _from_end(op.results[0]) < -2)


@_rule("multi_head_attention_forward")
def _multi_head_attention(op: Op) -> None:
    given = losses.bind(op.function, op.args, op.kwargs)
    query, key, value, padding, mask = map(given.pop, ("query", "key", "value", "key_padding_mask", "attn_mask"))
    _require(op, query.ndim == 3 and _dim(query) == 1 and query.axis == key.axis == value.axis)
    outer, inner = query.axis.outer, query.axis.inner
    _require(op, padding is None or padding.axis == Axis(0, outer, inner))
    _require(op, mask is None or mask.axis == (Axis(0, outer, inner * given["num_heads"]) if mask.ndim == 3 else None))
    _require(op, not _batched(leaves(given, Slot)))


@_rule(RECURRENT)
def _recurrent(op: Op) -> None:
    sequence, state, weights, *_, batch_first = op.args
    _require(op, _dim(sequence) == (0 if batch_first else 1) and not _batched(weights))
    _require(op, all(_dim(slot) == 1 for slot in leaves(state, Slot)))


@_rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(op: Op) -> None:
    _require(op, all(_dim(slot) == 0 for slot in leaves(op.args[:2], Slot)) and not _batched(leaves(op.args[2:], Slot)))


@_rule("gather take_along_dim scatter scatter_add scatter_reduce")
def _gather(op: Op) -> None:
    _require(op, len({_dim(slot) for slot in op.operands}) == 1)
    _avoids(op, op.operands[0], dim_argument(op, 2 if op.name == "take_along_dim" else 1))


@_rule("index_select index_add index_copy index_fill")
def _index_along(op: Op) -> None:
    source = op.get(0, "input")
    if op.name != "index_select" or source.axis:  # Otherwise each row looks something up in a shared table.
        _require(op, source.axis and _dim(op.get(2, "index")) is None)
        _require(op, all(_dim(added) == _dim(source) for added in op.operands[2:] if added.ndim))
        _avoids(op, source, dim_argument(op, 1))


def _spans(item: Any) -> int:
    """How many dimensions an index takes up."""
    if isinstance(item, Slot):
        return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1
    return 0 if item is None or item is ... or isinstance(item, bool) else 1


def keeps_row_numbers(op: Op) -> bool:
    """Whether a call on `arange(batch)` only changes its dtype or device, or gives it dimensions of size 1."""
    if op.name == "getitem":
        items = op.args[1] if isinstance(op.args[1], tuple) else (op.args[1],)
        return all(item is None or item is ... or (isinstance(item, slice) and item == slice(None)) for item in items)
    return op.name in ("to", "long", "type_as", "unsqueeze", "view", "reshape")


@_rule("getitem setitem")
def _index(op: Op) -> None:
    base, index = op.args[:2]
    if not base.axis:  # Each row looks something up in a shared table.
        _require(op, op.name == "getitem" and not any(slot.numbers_rows for slot in op.operands))
        return
    items = list(index) if isinstance(index, tuple) else [index]
    # A list may stand for a tuple of indices, or for a mask.
    _require(op, all(type(part) is int for item in items if isinstance(item, list) for part in item))
    start, on_batch = 0, slice(None)
    for item in items:
        span = base.ndim - sum(map(_spans, items)) if item is ... else _spans(item)
        if start <= base.axis.dim < start + span and item is not ...:
            on_batch = item
            break
        start += span
    others = [slot for slot in leaves(index, Slot) if slot is not on_batch]
    _require(op, not any(slot.numbers_rows for slot in others + leaves(op.args[2:], Slot)))
    if isinstance(on_batch, slice):
        _require(op, on_batch.start in (None, 0) and on_batch.stop is None and on_batch.step in (None, 1))
        _require(op, not _batched(others))
    elif isinstance(on_batch, Slot) and on_batch.numbers_rows:
        _require(op, _aligned([on_batch, *others]))
    else:  # `x[mask] = 0`
        _require(op, op.name == "setitem" and isinstance(on_batch, Slot) and on_batch.dtype is torch.bool)
        _require(op, not others and _dim(on_batch) == base.axis.dim - start and not getattr(op.args[2], "ndim", 0))


@_rule(losses.ALL)
def _loss(op: Op) -> None:
    """With a reduction the shards meet here; see `needs_all_shards`."""
    _require(op, op.function is getattr(functional, op.name))
    given = losses.bind(op.function, op.args, op.kwargs)
    unusual = ("size_average", "reduce", "distance_function")
    if any(given.get(word) is not None for word in unusual) or (
        given.get("weight") is not None and op.name in ("mse_loss", "l1_loss", "huber_loss")
    ):
        raise NotRowWise(f"calls {op.name} with an option that has no exact rule")
    first, *others = [value for word, value in given.items() if isinstance(value, Slot) and word != "weight"]
    shared_weight = _dim(given.get("weight")) is None
    if first.axis and op.name not in losses.PER_CLASS:
        # A shard of one row would broadcast against an operand that kept them all, and the reduction would hide it.
        whole = [slot for slot in op.operands if not slot.axis and slot.ndim >= -_from_end(first)]
        _require(op, all(slot.shape[_from_end(first)] == 1 for slot in whole))
    if op.name in losses.PER_CLASS:
        _require(op, first.ndim >= 2 and _dim(first) not in (None, 1) and others[0].axis and shared_weight)
    elif op.name in losses.PER_ROW:
        _require(op, first.ndim >= 2 and all(_dim(slot) == 0 for slot in (first, *others)) and shared_weight)
    elif op.name == "ctc_loss":
        _require(op, _dim(first) == 1 and others[0].ndim == 2 and [_dim(slot) for slot in others] == [0, 0, 0])
    else:
        variance = given.get("var")  # It may lack the last dimension.
        lacking = isinstance(variance, Slot) and variance.ndim < first.ndim
        _require(op, not lacking or _dim(variance) == _dim(first))
        _require(op, first.axis and _aligned(slot for slot in op.operands if not (lacking and slot is variance)))
        _require(op, given["reduction"] != "batchmean" or _dim(first) == 0)


@_rule([UNIT])
def _declared(op: Op) -> None:
    """The user's word is the rule. With labels, the rows must lie along one that may be split."""
    # Experts have been proved, for tokens that lie along the first dimension.
    axes = {slot.axis for slot in op.operands}
    if op.experts and (len(axes) > 1 or any(axis and axis.dim for axis in axes)):
        raise NotRowWise("has a batch whose rows are not its tokens")
    if (signature := signature_of(op.declared)) is None:
        return
    if not are_in_order(op.declared, [word for word, value in op.kwargs.items() if leaves(value, Slot)]):
        raise NotRowWise("has dimension labels, and is given its tensors in another order")
    slots = [*op.operands, *op.results]
    try:
        spelled = signature.spell(signature.operands, [slot.shape for slot in op.operands])
        spelled += signature.spell(signature.results, [slot.shape for slot in op.results])
    except ValueError as error:
        raise NotRowWise(f"has dimension labels that do not fit: {error}") from None
    label, *others = {labels[slot.axis.dim] for slot, labels in zip(slots, spelled, strict=True) if slot.axis}
    sizes = [
        slot.shape[own.index(label)] for slot, own in zip(slots, spelled, strict=True) if label in own and not slot.axis
    ]
    if label is None or others or set(sizes) - {1} or any(label in term for _, term in signature.weights):
        raise NotRowWise("has dimension labels that keep the rows together")


def needs_all_shards(op: Op) -> bool:
    """Whether a call on rows of the batch is exact only if the shards meet in it."""
    if op.function is functional.batch_norm:
        return bool(op.get(5, "training"))
    if op.name in losses.ALL and op.function is getattr(functional, op.name):
        return losses.bind(op.function, op.args, op.kwargs)["reduction"] != "none"
    return False


def is_elementwise(op: Op) -> bool:
    if op.name in ("max", "min"):
        return len(op.operands) == 2
    return _RULES[op.name] is _elementwise if op.name in _RULES else is_tagged_pointwise(op.name)


def rule_for(op: Op) -> Rule:
    if op.name in _RULES:
        return _RULES[op.name]
    if is_tagged_pointwise(op.name):
        return _elementwise
    raise NotRowWise(f"calls {op.name}, which is not known to keep rows apart")
