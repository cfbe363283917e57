"""Replacing random draws by constants, so that runs which would draw different masks can be compared."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.tables import leaves
from graphmod.tracing import calls, losses

_FILLED = calls.words("rand randn rand_like randn_like uniform exponential log_normal cauchy")
_DISCRETE = calls.words("bernoulli poisson geometric")


class Steady(TorchFunctionMode):
    """Dropout keeps everything, and noise is the same everywhere."""

    def __init__(self) -> None:
        super().__init__()
        self.precisions: set[torch.dtype] = set()  # Of every result that a gradient passes through.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._call(func, calls.name_of(func), args, internals.all_keywords(func, kwargs))
        self.precisions.update(each.dtype.to_real() for each in leaves(result, torch.Tensor) if each.requires_grad)
        return result

    @staticmethod
    def _call(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if "dropout" in name and name != "native_dropout":
            return args[0]
        if func in (functional.multi_head_attention_forward, functional.rrelu):
            return func(**losses.bind(func, args, kwargs) | {"training": False})
        if func is functional.gumbel_softmax:
            given = losses.bind(func, args, kwargs)
            return (given["logits"] / given["tau"]).softmax(given["dim"])
        if name == "scaled_dot_product_attention":
            args, kwargs = (
                ((*args[:4], 0.0, *args[5:]), kwargs) if len(args) > 4 else (args, kwargs | {"dropout_p": 0.0})
            )
        elif name in calls.RECURRENT:
            args = [0.0 if isinstance(arg, float) else arg for arg in args]
        result = func(*args, **kwargs)
        if name in _FILLED or name in _DISCRETE:
            result.data.fill_(0.5 if name in _FILLED else 1)
        elif name == "normal":
            result.data.fill_(0.5)
        elif name in ("randint", "randint_like", "random", "multinomial"):
            result.data.zero_()
        elif name == "randperm":
            result.copy_(torch.arange(len(result)).flip(0))
        return result
