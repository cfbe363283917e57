"""What a module holds in place of a weight that this rank does not have whole."""

import inspect
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.errors import GraphError
from graphmod.tables import leaves
from graphmod.tracing.specs import Ordinary

_READ_GRAD = inspect.getattr_static(torch.Tensor, "grad").__get__


def refuse_stock_clipping() -> None:
    """For where some rank lacks some weight, so that each would clip by a norm of its own."""
    if internals.is_called_by(nn.utils.clip_grad_norm_):
        raise GraphError(
            "torch.nn.utils.clip_grad_norm_ would see only this rank's share of the gradients.\n"
            "  Call model.clip_grad_norm_(max_norm), on the model that parallelize returned."
        )


class Absent(nn.Parameter, Ordinary):
    """A meta parameter that refuses to meet real data, with which PyTorch's `linear` would return unset memory."""

    title = "a weight"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function == _READ_GRAD:
            refuse_stock_clipping()
        if (len(args) > 1 or kwargs) and function is not torch.Tensor.copy_:
            tensors = leaves((args, kwargs), torch.Tensor)
            if any(not each.is_meta and each.dim() for each in tensors):
                title = next((each.title for each in tensors if isinstance(each, cls)), cls.title)
                raise GraphError(
                    f"this rank does not hold all of {title}, so it cannot compute with it by itself.\n"
                    "  Call the model that parallelize returned, or load gather_state_dict(model) into another graph."
                )
        return super().__torch_function__(function, types, args, kwargs or {})
