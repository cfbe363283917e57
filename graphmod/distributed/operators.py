"""What an ATen operator needs of a sharded tensor."""

import enum
import functools
from typing import Any

import torch

from graphmod import internals
from graphmod.tracing.calls import words


class Need(enum.Enum):
    ALIAS = "the same elements under another name"
    VIEW = "nothing, until the view is read or written"
    SHAPE = "no values"
    ELEMENTS = "each element by itself"
    LISTS = "each element by itself, of lists of tensors"
    UNSCALE = "each element by itself, and an all-reduce of whether any is infinite"
    NORM = "a number from each rank"
    WHOLE = "all of it"
    REFUSED = "its memory"


_ALIASES = words("detach alias")
_SHAPES = words("new_empty new_empty_strided new_zeros new_ones new_full")
_ELEMENTS = words("copy zero fill masked_fill clone _to_copy empty_like zeros_like ones_like full_like")
_FUSED = words("_fused_adam _fused_adamw _fused_sgd _fused_adagrad")
_NORMS = words("linalg_vector_norm _foreach_norm")


def _is_pointwise(name: str) -> bool:
    """In some overload, since not all of them carry the tag."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet is not None else []
    return name in _ELEMENTS or any(torch.Tag.pointwise in each.tags for each in overloads)


@functools.cache
def need_of(operator: Any) -> Need:
    name = operator.overloadpacket.__name__.removesuffix("_")
    if operator.namespace == "c10d" or torch.Tag.inplace_view in operator.tags:
        return Need.REFUSED
    if operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags:
        return Need.WHOLE
    if operator.is_view:
        return Need.ALIAS if name in _ALIASES else Need.VIEW
    if name in _SHAPES:
        return Need.SHAPE
    if name in _NORMS:
        return Need.WHOLE if internals.writes_arguments(operator) else Need.NORM
    if name == "_amp_foreach_non_finite_check_and_unscale":
        return Need.UNSCALE
    if name.startswith("_foreach_"):
        inner = name.removeprefix("_foreach_")
        return Need.LISTS if inner != "max" and _is_pointwise(inner) else Need.WHOLE
    if name in _FUSED:
        return Need.LISTS
    pointwise = name in _ELEMENTS or torch.Tag.pointwise in operator.tags
    return Need.ELEMENTS if pointwise and internals.returns_one_tensor(operator) else Need.WHOLE
