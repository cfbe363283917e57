"""The names and schemas of operators."""

import functools
import itertools
from typing import Any

import torch

# Operators that run in place of a public function, by name.
PACK, PAD = "_pack_padded_sequence", "_pad_packed_sequence"
# CUDA's kernels for these read a status on the host, and no tag says so.
READ_ON_HOST = ("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq", "histc")
FLATTEN_RNN = "_cudnn_rnn_flatten_weight"
RESHAPE_FRESH = torch.ops.aten._unsafe_view.default  # Its result does not count as a view.
CAST = torch.ops.aten._to_copy.default
ADOPT = "aten::lift_fresh.default"
DETACH_SAVED = "aten::detach.default"  # What autograd does to a result that an `autograd.Function` saves.
INDEX_PUT = "_index_put_impl_"
ASSERT_ALL = "_is_all_true"  # How `torch.distributions` validates. If it fails on a shard, it would on the batch.
MASK_IS_LEFT_ALIGNED = "_nested_tensor_from_mask_left_aligned"


@functools.cache
def is_composite(operator: Any) -> bool:
    """Whether an ATen operator is defined by others. Only under `inference_mode` does a subclass meet one."""
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def returns_one_tensor(operator: Any) -> bool:
    return [str(each.type) for each in operator._schema.returns] == ["Tensor"]


def writes_arguments(operator: Any) -> bool:
    return operator._schema.is_mutable


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen operator's schema says it writes."""
    given = itertools.chain(args, (kwargs.get(formal.name) for formal in operator._schema.arguments[len(args) :]))
    pairs = zip(operator._schema.arguments, given, strict=True)
    return [value for formal, value in pairs if formal.alias_info and formal.alias_info.is_write]


def statistics_of(operator: Any, args: tuple[Any, ...]) -> list[Any]:
    """The running statistics that a kernel of BatchNorm's updates, though its schema may not say so."""
    given = {formal.name: value for formal, value in zip(operator._schema.arguments, args, strict=False)}
    updates = (
        given.get("training", True) and "backward" not in operator._schema.name and "no_" not in operator._schema.name
    )
    return [given.get("running_mean"), given.get("running_var")] if updates else []


def is_cudnn_dropout(name: str, args: tuple[Any, ...]) -> bool:
    """Whether the call is that of a cuDNN RNN with dropout, in training."""
    return name == "_cudnn_rnn" and bool(args[11]) and args[12]


def kernel_flags() -> list[Any]:
    """The settings by which CUDA's kernels are chosen."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    precisions = [torch._C._get_fp32_precision_getter("cuda", each) for each in ("matmul", "conv", "rnn")]
    attention = [cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()]
    return [*precisions, *attention, cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()]


@functools.cache
def returns_fresh_tensors(operator: Any) -> bool:
    schema = operator._schema
    return all(formal.alias_info is None for formal in (*schema.arguments, *schema.returns)) and (
        operator is not torch.ops.aten._unsafe_view.default
    )


@functools.cache
def takes_device(operator: Any) -> bool:
    return any(formal.name == "device" and formal.kwarg_only for formal in operator._schema.arguments)


def operator_namespace(function: Any) -> str | None:
    """`"aten"` for `torch.ops.aten.add`, and None for a function that is not from `torch.ops`."""
    if isinstance(function, torch._ops.OpOverload):
        return function.namespace
    if isinstance(function, torch._ops.OpOverloadPacket):
        return function._qualified_op_name.partition("::")[0]
    return None


SET_GRAD_MODE = "_set_grad_enabled"
CHECKS = (torch._check, torch._check_index, torch._check_value)  # Each takes a condition, and raises if it is false.
TYPE_INFO = (torch.finfo, torch.iinfo)


def takes_sizes(operator: Any) -> bool:
    """Whether an argument of an ATen operator may be the size of its result."""
    return any("SymInt" in str(formal.real_type) for formal in operator._schema.arguments)


def returns_what_it_writes(operator: Any) -> bool:
    return all(formal.alias_info and formal.alias_info.is_write for formal in operator._schema.returns)


def returns_views(operator: Any) -> bool:
    aliases = [formal.alias_info for formal in operator._schema.returns]
    return any(each and not each.is_write for each in aliases) or operator is torch.ops.aten._unsafe_view.default


def fused_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *, on_cpu: bool) -> torch.Tensor:
    """The kernel that `scaled_dot_product_attention` picks on a real device, which keeps no table of scores."""
    if on_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]
