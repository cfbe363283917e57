"""Mixtures of experts, in which each token is computed by a few of many modules."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from graphmod import internals
from graphmod.graph.layer import Layer
from graphmod.ir.lowering import Lowering
from graphmod.layers import checks, containers
from graphmod.tracing.experts import ExpertList


class Experts(ExpertList, Layer):
    """Sends each token to the experts that were chosen for it, and sums their results by weight.

    It is called as `layer(input, indices, weights)`, on `[*tokens, *features]` and twice `[*tokens, k]`. Each expert
    is any module from `[n, *features]` to `n` results. One that gets no token is not called, and gets no gradient. The
    result has the input's dtype, or for an integer input that of the weights.
    """

    def __init__(self, experts: Iterable[nn.Module]) -> None:
        super().__init__()
        if not isinstance(experts, Iterable):
            raise TypeError(f"Experts takes a list of modules, not {type(experts).__name__}.")
        for number, expert in enumerate(experts):
            if not isinstance(expert, nn.Module):
                raise TypeError(f"Experts holds modules, not {expert!r}.")
            self.add_module(str(number), expert)
        if not len(self):
            raise ValueError("Experts needs at least one module.")


def top_indices(logits: Tensor, top_k: int, experts: int) -> Tensor:
    if checks.tensor(logits).shape[-1:] != (experts,):
        raise ValueError(f"expected a logit for each of {experts} experts, received {checks.listed([logits])}")
    return logits.topk(top_k, -1).indices


def top_weights(logits: Tensor, indices: Tensor) -> Tensor:
    """A single weight is not rescaled to 1, which would leave the router without a gradient."""
    if indices.shape[-1] == 1:
        return logits.softmax(-1).gather(-1, indices)
    return logits.gather(-1, indices).softmax(-1)


class MixtureOfExperts(Layer):
    """`Experts` behind a `router`, which gives `[*tokens, experts]` logits. Each token goes to the `top_k` largest.

    Their weights are the softmax of the logits, rescaled to sum to 1 if there are several. With `with_logits`, it
    returns `[output, logits]`, for a loss that balances the load.
    """

    def __init__(
        self, router: nn.Module, experts: Iterable[nn.Module], top_k: int = 2, *, with_logits: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(router, nn.Module):
            raise TypeError(f"MixtureOfExperts's router is a module, not {router!r}.")
        self.router = router
        self.experts = experts if isinstance(experts, Experts) else Experts(experts)
        self.top_k = checks.integer(self, "top_k", top_k)
        self.with_logits = checks.flag(self, "with_logits", with_logits)
        if not 1 <= self.top_k <= len(self.experts):
            raise ValueError(f"MixtureOfExperts's top_k is from 1 to its {len(self.experts)} experts, not {top_k}.")

    def forward(self, input: Tensor) -> Any:
        logits = containers.NOW.child("router", self.router, input)
        indices = top_indices(logits, self.top_k, len(self.experts))
        output = self.experts(input, indices, top_weights(logits, indices))
        return [output, logits] if self.with_logits else output

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}" + ", with_logits=True" * self.with_logits

    def _lower(self, lowering: Lowering, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:  # If the call is wrong, `forward` will say so.
            return NotImplemented
        lowering.watch.settings(self, internals.CHILDREN, "top_k", "with_logits")
        lowering.watch.settings(self.experts, internals.CHILDREN)
        logits = lowering.child("router", self.router, *args)
        indices = lowering.child("indices", top_indices, logits, self.top_k, len(self.experts))
        weights = lowering.child("weights", top_weights, logits, indices)
        output = lowering.child("experts", self.experts, *args, indices, weights)
        return [output, logits] if self.with_logits else output
