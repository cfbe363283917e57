"""Tracing the backward of a custom `autograd.Function`, so that the proof covers it as it does forward."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphmod import internals
from graphmod.tables import leaves


class CustomNodes:
    """The autograd nodes of the functions that a trace has met, each with the results of it that were used."""

    def __init__(self) -> None:
        self._results: dict[Any, dict[int, torch.Tensor]] = {}

    def note(self, tensor: torch.Tensor) -> None:
        self._results.setdefault(tensor.grad_fn, {})[tensor.output_nr] = tensor

    def clear(self) -> None:
        self._results.clear()

    def backward(self, gradient_of: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[torch.Tensor]:
        """Call each node's `backward`, and give the gradients that are asked of it."""
        for node, results in list(self._results.items()):
            if len(results) != internals.result_count(node):
                raise NotImplementedError("it has a result that is not used")
            returned = node.apply(*[gradient_of(results[place]) for place in sorted(results)])
            pairs = zip(returned if isinstance(returned, tuple) else [returned], node.needs_input_grad, strict=False)
            yield from leaves([grad for grad, needed in pairs if needed], torch.Tensor)
