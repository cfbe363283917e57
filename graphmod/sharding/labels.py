"""For each PyTorch operator, the labels of its dimensions. One that has no rule is replicated."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch.nn import functional

from graphmod.sharding import pieces, views
from graphmod.sharding.placements import REPLICATE, Placement, Shard
from graphmod.sharding.rules import ALONG, dim_argument, is_elementwise
from graphmod.sharding.strategies import Call, Labelled, Labels, Rule, Strategy, TheGroup, from_end
from graphmod.tables import leaves
from graphmod.tracing import losses
from graphmod.tracing.calls import LIKE_FIRST, words
from graphmod.tracing.trace import Op, Slot

RESHAPES = words("view reshape flatten unflatten squeeze unsqueeze ravel view_as reshape_as")
PRODUCTS = words("linear addmm matmul linalg_matmul mm bmm baddbmm einsum conv1d conv2d conv3d")
ATTENTION = "scaled_dot_product_attention"
Maker = Callable[[Op], Rule]
_RULES: dict[str, Maker] = {
    **dict.fromkeys(RESHAPES, views.Reshape),
    **dict.fromkeys(words("t T mT transpose swapaxes swapdims permute movedim moveaxis"), views.permute),
    **dict.fromkeys(words("expand expand_as broadcast_to"), views.expand),
    **dict.fromkeys(words("repeat tile repeat_interleave"), views.repeat),
    **dict.fromkeys(words("split split_with_sizes chunk tensor_split narrow"), views.split),
    **dict.fromkeys(words("select unbind"), views.select),
    **dict.fromkeys(words("cat concat concatenate stack"), views.join),
    "getitem": views.index,
}


def _rule(names: str | Iterable[str]) -> Callable[[Maker], Maker]:
    def register(maker: Maker) -> Maker:
        _RULES.update(dict.fromkeys(words(names) if isinstance(names, str) else names, maker))
        return maker

    return register


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError("this form of the operator has no rule")


def _elementwise(op: Op) -> Rule:
    slots = [*op.operands, *op.results]
    _require(op.name != "prelu" and op.results)
    _require(all(_broadcasts(slot, result) for slot in slots for result in op.results))
    return Labelled(op, list(map(from_end, slots)))


def _broadcasts(slot: Slot, result: Slot) -> bool:
    pairs = zip(reversed(slot.shape), reversed(result.shape), strict=False)
    return slot.ndim <= result.ndim and all(size in (1, other) for size, other in pairs)


def _dims(given: Any, slot: Slot) -> list[int]:
    """None and an empty list mean all."""
    listed = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    _require(all(type(dim) is int for dim in listed))
    return [dim % slot.ndim for dim in listed] or list(range(slot.ndim))


def _without(slot: Slot, dims: Iterable[int]) -> list[Hashable]:
    whole = set(dims)
    return [None if dim in whole else dim for dim in range(slot.ndim)]


@_rule("sum mean amax amin max min argmax argmin logsumexp any all prod var std var_mean std_mean")
@_rule("norm linalg_vector_norm")
def _reduction(op: Op) -> Rule:
    if is_elementwise(op):
        return _elementwise(op)
    (source,), result = op.operands, op.results[0]
    dims = _dims(dim_argument(op, 2 if "norm" in op.name else 1), source)
    keeps = result.ndim == source.ndim
    kept = _without(source, dims) if keeps else [dim for dim in range(source.ndim) if dim not in dims]

    def local(label: Hashable, placements: tuple[Placement, ...]) -> Callable[[int], Call] | None:
        if op.name != "mean" or label not in dims:
            return None
        count = math.prod(source.shape[dim] for dim in dims)
        return lambda place: (pieces.mean, (source, tuple(dims), keeps, count, result.dtype), {})

    summed = dims if op.name in ("sum", "mean") else ()
    return Labelled(op, [list(range(source.ndim)), *[kept] * len(op.results)], summed, local=local)


@_rule(ALONG.keys() - {"log_softmax"})
@_rule("topk")
def _along(op: Op) -> Rule:
    (source,) = op.operands
    labels = _without(source, _dims(dim_argument(op, *ALONG.get(op.name, (2, -1))), source))
    return Labelled(op, [labels] * (1 + len(op.results)))


@_rule("log_softmax")
class _LogSoftmax(Rule):
    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self._others, self._dim = _along(op), dim_argument(op, 1) % op.results[0].ndim

    def follow(self, position: int, shard: Shard) -> Strategy | None:
        source, result = self.slots
        if shard.dim != self._dim:
            return self._others.follow(position, shard)
        call: Call = (pieces.log_softmax, (source, self._dim, result.dtype, TheGroup()), {})
        return Strategy((shard, shard), lambda place: call, communicates=True)


@_rule("gather take_along_dim scatter scatter_add")
def _gather(op: Op) -> Rule:
    slots = [*op.operands, *op.results]
    (dim,) = _dims(dim_argument(op, 2 if op.name == "take_along_dim" else 1), slots[0])
    unequal = [each for each in range(slots[0].ndim) if len({slot.shape[each] for slot in slots}) > 1]
    return Labelled(op, [_without(slots[0], [dim, *unequal])] * len(slots))


@_rule("layer_norm rms_norm tril triu pad one_hot view_as_real view_as_complex")
def _trailing(op: Op) -> Rule:
    """It works on the last dimensions of its first operand."""
    (source, *others), (result,) = op.operands, op.results
    _require(source is op.args[0])
    if op.name == "pad":
        count = len(op.get(1, "pad")) // 2
    elif op.name.endswith("norm"):
        count = len(leaves(list(op.get(1, "normalized_shape"))))
    else:
        count = {"tril": 2, "triu": 2, "view_as_complex": 1}.get(op.name, 0)
    leading = source.ndim - count
    labels = [_without(slot, range(leading, slot.ndim)) for slot in (source, result)]
    return Labelled(op, [labels[0], *[[None] * slot.ndim for slot in others], labels[1]])


def _in_order(op: Op, *named: tuple[Any, Labels]) -> list[Labels]:
    """The labels of the arguments that are tensors, which must be the operands in their order."""
    present = [(slot, labels) for slot, labels in named if slot is not None]
    _require([slot for slot, _ in present] == op.operands)
    return [labels for _, labels in present]


@_rule("linear")
def _linear(op: Op) -> Rule:
    source, weight, bias = op.get(0, "input"), op.get(1, "weight"), op.get(2, "bias")
    rows = from_end(source, 1)
    labels = _in_order(op, (source, [*rows, "k"]), (weight, "nk"), (bias, "n"))
    return Labelled(op, [*labels, [*rows, "n"]], {"k"}, {2})


@_rule("matmul linalg_matmul mm bmm addmm baddbmm")
def _product(op: Op) -> Rule:
    *added, left, right = op.operands
    _require(list(op.args[: len(op.operands)]) == op.operands and min(left.ndim, right.ndim) >= 2)
    made = [*from_end(op.results[0], 2), "m", "n"]
    labels = [made[len(made) - slot.ndim :] for slot in added]
    labels += [[*from_end(left, 2), "m", "k"], [*from_end(right, 2), "k", "n"], made]
    return Labelled(op, labels, {"k"}, range(len(added)))


@_rule("einsum")
def _einsum(op: Op) -> Rule:
    given, made = op.args[0].replace(" ", "").split("->")
    labels: list[list[Hashable]] = []
    for term, slot in zip([*given.split(","), made], [*op.operands, *op.results], strict=True):
        head, _, tail = term.partition("...")
        labels.append([*head, *range(len(head) + len(tail) - slot.ndim, 0), *tail])
    return Labelled(op, labels, {label for own in labels for label in own} - set(labels[-1]))


@_rule("conv1d conv2d conv3d")
def _convolution(op: Op) -> Rule:
    source, weight, bias = op.get(0, "input"), op.get(1, "weight"), op.get(2, "bias")
    _require(op.get(6, "groups", 1) == 1)
    space = [None] * (weight.ndim - 2)
    labels = _in_order(op, (source, ["b", "k", *space]), (weight, ["n", "k", *space]), (bias, "n"))
    return Labelled(op, [*labels, ["b", "n", *space]], {"k"}, {2})


@_rule("embedding")
def _embedding(op: Op) -> Rule:
    given = losses.bind(op.function, op.args, op.kwargs)
    _require(given["max_norm"] is None and not given["scale_grad_by_freq"])
    indices, weight = given["input"], given["weight"]
    words, features = (None, None) if given["sparse"] else ("k", "n")

    def local(label: Hashable, placements: tuple[Placement, ...]) -> Callable[[int], Call] | None:
        if label != "k":
            return None
        return lambda place: (pieces.embedding, (indices, weight, given["padding_idx"], placements[1], place), {})

    labels = _in_order(op, (indices, from_end(indices)), (weight, [words, features]))
    return Labelled(op, [*labels, [*from_end(indices), features]], {"k"}, local=local)


@_rule(ATTENTION)
class _Attention(Labelled):
    def __init__(self, op: Op) -> None:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        self._given = given = dict(zip(names, op.args, strict=False)) | op.kwargs
        query, key, value, mask = map(given.get, names[:4])
        assert query and key and value
        named = [(query, [*from_end(query, 2), "q", None])]
        named += [(slot, [*from_end(slot, 2), None, None]) for slot in (key, value)]
        named += [(mask, [*from_end(mask, 2), "q", None][-mask.ndim :])] if mask else []
        super().__init__(op, [*_in_order(op, *named), [*from_end(op.results[0], 2), "q", None]])

    def follow(self, position: int, shard: Shard) -> Strategy | None:
        label, strategy = self.labels[position][shard.dim], super().follow(position, shard)
        if label == "q" and strategy and self._given.get("is_causal"):
            if self._given.get("attn_mask"):
                return None
            return self._calling(pieces.causal_attention, strategy.placements, "is_causal", "attn_mask")
        if strategy is None and label == -1 and position in (0, len(self.operands)) and self._given.get("enable_gqa"):
            heads = [Shard(own.index(-1), shard.runs) if -1 in own else REPLICATE for own in self.labels]
            return self._calling(pieces.grouped_attention, (heads[0], REPLICATE, REPLICATE, *heads[3:]), "enable_gqa")
        return strategy

    def _calling(self, function: Callable[..., Any], placements: tuple[Placement, ...], *dropped: str) -> Strategy:
        options = {word: value for word, value in self._given.items() if word not in dropped}
        return Strategy(placements, lambda place: (function, (), options | {"shard": placements[0], "place": place}))


@_rule(losses.PER_CLASS | losses.PER_ELEMENT - {"gaussian_nll_loss", "margin_ranking_loss"})
class _Loss(Rule):
    """Its result is replicated, unless it has a loss for each of the elements that are sharded."""

    def __init__(self, op: Op) -> None:
        super().__init__(op)
        self._given = given = losses.bind(op.function, op.args, op.kwargs)
        source, target = given["input"], given["target"]
        _require(source is self.operands[0] and given.get("size_average") is given.get("reduce") is None)
        self._by_index = op.name in losses.PER_CLASS and not target.dtype.is_floating_point
        if op.name in losses.PER_CLASS:
            _require(source.ndim >= 2)
        else:
            _require(all(_broadcasts(slot, source) for slot in self.operands))
            _require(given.get("weight") is None or op.name.startswith("binary"))

    def follow(self, position: int, shard: Shard) -> Strategy | None:
        source, given, per_class = self.operands[0], self._given, self.op.name in losses.PER_CLASS
        if position or (per_class and shard.dim == 1 and not self._by_index):
            return None
        each: Shard | None = shard
        if per_class:
            each = None if shard.dim == 1 else Shard(max(0, shard.dim - 1), shard.runs)
        placements: list[Placement] = [shard]
        for slot in self.operands[1:]:
            dim = shard.dim - source.ndim + slot.ndim
            whole = self._by_index or (per_class and slot is given["weight"]) or dim < 0 or slot.shape[dim] == 1
            placements.append(REPLICATE if whole else Shard(dim, shard.runs))
        if given["reduction"] == "none" and each:
            target = [each if self._by_index and slot is given["target"] else None for slot in self.operands]
            return Strategy((*[a or b for a, b in zip(target, placements, strict=True)], each))
        count = math.prod(source.shape) // (source.shape[1] if per_class else 1)
        count = source.shape[0] if given["reduction"] == "batchmean" else count
        loss = pieces.ShardedLoss(self.op.function, each, None if each else shard, count, self.op.results[0].dtype)
        return Strategy((*placements, REPLICATE), lambda place: (loss, (TheGroup(),), given), communicates=True)


def rule_of(op: Op) -> Rule | None:
    maker = _RULES.get(op.name, _elementwise if is_elementwise(op) and op.name not in LIKE_FIRST else None)
    # Some names mean two functions, such as `embedding`, and the rule is for that of `torch.nn.functional`.
    other = op.name in losses.ALL | {"embedding"} and op.function is not getattr(functional, op.name)
    if maker is None or other or not op.operands:
        return None
    try:
        return maker(op)
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError):
        return None
