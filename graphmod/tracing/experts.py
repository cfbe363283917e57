"""Layers of experts: sending tokens to them and mixing their results, and what stands in where there is no data.

Routing is the same wherever the experts are. Each choice of an expert for a token is a row, and rows are sorted by
expert, so that those of one expert, and of one rank, lie together.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphmod import internals
from graphmod.ir.standard import is_intercepted
from graphmod.ir.steps import Step
from graphmod.planner.schedule import even_sizes
from graphmod.tracing.declarations import call_declared, following, is_experts, is_known_experts


class Routing:
    """The order of the rows for `indices` of shape `[tokens, k]`, among a `number` of experts."""

    def __init__(self, indices: Tensor, number: int) -> None:
        self._choices, self.total = indices.shape[1], indices.numel()
        ascending, self._order = indices.flatten().long().sort(stable=True)
        # Unlike `bincount`, this does not wait for the device. An index out of range is counted nowhere.
        self.counts = torch.searchsorted(ascending, torch.arange(number + 1, device=indices.device)).diff()

    def rows(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self._order // self._choices)

    def mix(self, results: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum, in the dtype of the `results`, which are in the order of the rows."""
        own = torch.empty_like(results).index_copy_(0, self._order, results).unflatten(0, weights.shape)
        return (own * weights[(..., *[None] * (results.dim() - 1))]).sum(1).to(results.dtype)


def check_counts(counts: Sequence[int], total: int, number: int) -> None:
    if sum(counts) != total:
        raise IndexError(f"expected indices of experts from 0 to {number - 1}, received {total - sum(counts)} others")


def result_dtype(tokens: Tensor, weights: Tensor) -> torch.dtype:
    """It must not depend on which experts were chosen, as it would under autocast."""
    return tokens.dtype if tokens.is_floating_point() or tokens.is_complex() else weights.dtype


class ExpertList(nn.Module):
    """The computation of `Experts`, for the packages that come before the layers. Its children are the experts."""

    def forward(self, input: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        flat = flat_operands(input, indices, weights)
        if not torch.compiler.is_dynamo_compiling() and (rehearse := getattr(following.mode, "rehearse", None)):
            rehearse([functools.partial(self._checked, number) for number in range(len(self))], flat[0])
        result = call_declared(self._route, True, *flat)
        return result if indices.dim() == 2 else result.reshape(*indices.shape[:-1], *result.shape[1:])

    def __len__(self) -> int:
        return len(internals.children_of(self))

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(internals.children_of(self).values())

    def __getitem__(self, index: int) -> nn.Module:
        return list(self)[index]

    def _results(self, rows: dict[int, Tensor], dtype: torch.dtype) -> Tensor:
        """Those of some experts for rows of their own, which they may overwrite, one after another."""
        rehearsed = None if torch.compiler.is_dynamo_compiling() else getattr(following.mode, "as_rehearsed", None)
        found = {}
        for number, own in rows.items():
            expert = functools.partial(self._checked, number)
            found[number] = rehearsed(number, expert, own) if rehearsed else expert(own)
            if found[number].is_complex() and not dtype.is_complex:
                raise TypeError(f"expected real results for real tokens, received complex ones from expert {number}")
        for (one, first), (other, second) in itertools.pairwise(found.items()):
            if first.shape[1:] != second.shape[1:]:
                raise ValueError(
                    f"expected results of one shape for a token, received {list(first.shape[1:])} from expert {one}"
                    f" and {list(second.shape[1:])} from expert {other}"
                )
        return torch.cat([each.to(dtype) for each in found.values()])

    def _route(self, tokens: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        routing = Routing(indices, len(self))
        counts = even_sizes(routing.total, len(self)) if indices.is_meta else routing.counts.tolist()
        check_counts(counts, routing.total, len(self))
        rows = {number: own.clone() for number, own in enumerate(routing.rows(tokens).split(counts)) if len(own)}
        return routing.mix(self._results(rows or {0: tokens.clone()}, result_dtype(tokens, weights)), weights)

    def _checked(self, number: int, rows: Tensor) -> Tensor:
        result = self[number](rows)
        if not isinstance(result, Tensor):
            raise TypeError(f"expected a tensor from expert {number}, received {type(result).__name__}")
        if result.shape[:1] != rows.shape[:1]:
            raise ValueError(
                f"expected a row for each of {len(rows)} tokens from expert {number}, received {list(result.shape)}"
            )
        return result


def flat_operands(input: Any, indices: Any, weights: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The three with their tokens along one dimension."""
    for name, value in (("input", input), ("indices", indices), ("weights", weights)):
        if not isinstance(value, Tensor):
            raise TypeError(f"expected a tensor as {name}, received {type(value).__name__}")
    if indices.is_floating_point() or indices.is_complex() or indices.dtype is torch.bool:
        raise TypeError(f"expected integer indices, and then weights, received {indices.dtype} and {weights.dtype}")
    last = indices.dim() - 2
    if last < -1 or indices.shape != weights.shape or input.shape[: last + 1] != indices.shape[:-1]:
        raise ValueError(
            "expected an input [*tokens, *features], with indices and weights [*tokens, k], received shapes "
            + ", ".join(str(list(each.shape)) for each in (input, indices, weights))
        )
    if last == -1:
        return input[None], indices[None], weights[None]
    return (
        (input.flatten(0, last), indices.flatten(0, last), weights.flatten(0, last))
        if last
        else (input, indices, weights)
    )


def expert_lists(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """In these, the data decides which weights get a gradient."""
    return [inner for module in modules for inner in module.modules() if isinstance(inner, ExpertList)]


def has_stacked_experts(modules: Sequence[nn.Module]) -> bool:
    return any(is_experts(inner) for module in modules for inner in module.modules())


def number_of_experts(step: Step) -> int:
    """How many a step has that can be put on different ranks, which takes a plain call of a layer."""
    layer: Any = step.target
    if isinstance(layer, ExpertList) and type(layer).forward is ExpertList.forward and not is_intercepted(layer):
        return len(layer)
    return layer.num_experts if is_known_experts(layer) else 0


def operands_of(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The input, the indices and the weights, which each model has its own names for."""
    return inspect.signature(type(layer).forward).bind(layer, *args, **kwargs).args[1:] if kwargs else args


def known_layer(function: Callable[..., Any], local: bool) -> Any:
    """Hugging Face's own layer, if this is the call that `adapt` has declared for it."""
    layer = getattr(function, "__self__", None)
    return layer if local and is_experts(layer) else None


def without_data(function: Callable[..., Any], local: bool) -> Callable[..., Any]:
    """For a declared call of which only the shape matters."""
    layer = known_layer(function, local)
    return (lambda *args, **kwargs: operands_of(layer, args, kwargs)[0].clone()) if layer else function


def stacked_weights(layer: Any) -> list[nn.Parameter]:
    """Those of Hugging Face's layer that have an entry for each expert."""
    return [each for each in layer.parameters() if each.dim() > 1 and len(each) == layer.num_experts]


def balanced(layer: Any, tokens: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """The work of Hugging Face's layer if all experts got equally many tokens. The numbers mean nothing."""
    number, total = layer.num_experts, indices.numel()
    each = -(-total // number)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(layer, name)
        rows = rows.unflatten(0, (number, each)).to(weight.dtype) @ (weight if layer.is_transposed else weight.mT)
        return (rows + getattr(layer, f"{name}_bias")[:, None] if layer.has_bias else rows).flatten(0, 1)

    rows = tokens.index_select(0, indices.new_zeros(number * each))
    if layer.has_gate:
        rows = layer._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = layer.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")[:total]
    return (rows.unflatten(0, indices.shape) * weights[..., None]).sum(1).to(tokens.dtype)
