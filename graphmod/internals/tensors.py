"""Tensors' storage and identity, their subclasses, and kernels for many at once."""

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils import _foreach_utils

from graphmod.internals.modes import no_dispatch_modes


def forbid_data_access(tensor: torch.Tensor) -> None:
    """Make a C++ extension raise when it asks a meta tensor for its memory, where it would otherwise crash."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


version: Callable[[torch.Tensor], int] = attrgetter("_version")
keeping_version = torch.autograd._unsafe_preserve_version_counter


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def wrapper_tensor(kind: Any, like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of a subclass, with no memory of its own."""
    make = torch.Tensor._make_wrapper_subclass
    return make(kind, like.shape, like.stride(), like.storage_offset(), dtype=dtype, device=device)


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Let optimizers and clipping use their foreach operators on a subclass."""
    _foreach_utils._foreach_supported_types.append(kind)
    sys.modules[Optimizer.__module__]._foreach_supported_types.append(kind)


def as_parameter(tensor: torch.Tensor, is_parameter: bool) -> None:
    """Set whether `isinstance` takes a tensor of a subclass for an `nn.Parameter`."""
    vars(tensor).pop(IS_PARAMETER, None)
    if is_parameter and not isinstance(tensor, nn.Parameter):
        vars(tensor)[IS_PARAMETER] = True


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """As `swap_tensors`, but also while earlier results or weak references hold `tensor`, and keeping its hooks."""
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    torch.clear_autocast_cache()  # Its weak references would forbid the swap.
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]


IS_PARAMETER = "_is_param"  # With this attribute, `isinstance` takes a tensor of a subclass for an `nn.Parameter`.
UNPICKLE_STORAGE = torch.storage._load_from_bytes


class _Dispatched(torch.Tensor):
    """Its tensors always go to Python's dispatcher, and still do once their class is `Tensor` again."""

    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


def hollow_like(like: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the CPU that has no memory. Outside a dispatch mode, any operator on it raises."""
    make: Any = torch.Tensor._make_wrapper_subclass
    tensor = make(_Dispatched, like.shape, like.stride(), dtype=like.dtype, device="cpu")
    forbid_data_access(tensor)
    tensor.__class__ = torch.Tensor
    return tensor


def view_of_hollow(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator that only makes views."""

    def guarded(view: Any) -> torch.Tensor:
        if view is not args[0]:
            view = torch.Tensor._make_subclass(_Dispatched, view)
            view.__class__ = torch.Tensor
        return view

    with no_dispatch_modes():
        result = operator(*args, **kwargs)
        return guarded(result) if isinstance(result, torch.Tensor) else list(map(guarded, result))


def flatten_tensors(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The elements of all, in one call. For a single tensor this may be a view."""
    return torch._C._nn.flatten_dense_tensors(list(tensors))


def unflatten_tensors(flat: torch.Tensor, likes: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return torch._C._nn.unflatten_dense_tensors(flat, list(likes))


def copy_tensors(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def is_lazy_view(tensor: torch.Tensor) -> bool:
    """A conjugate or negative view. The kernels for many tensors refuse to write to one."""
    return tensor.is_conj() or tensor.is_neg()


def add_to_tensors(targets: Sequence[torch.Tensor], terms: Sequence[torch.Tensor]) -> None:
    if any(map(is_lazy_view, targets)) or any(map(is_lazy_view, terms)):
        for target, term in zip(targets, terms, strict=True):
            target.add_(term)
    else:
        torch._foreach_add_(list(targets), list(terms))


def scale_tensors(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    if tensors:
        torch._foreach_mul_(list(tensors), factor)
