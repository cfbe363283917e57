"""A loss's partial sum and BatchNorm across ranks, in forms that `torch.compile` takes into its graph."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphmod.calls import losses
from graphmod.calls.batch_norm import backward_on_ranks, forward_on_ranks
from graphmod.sharding.collectives import Group, current
from graphmod.tracing.losses import parameters_of


def _group() -> Group:
    assert current.group
    return current.group


def _like(x: Tensor, result: Tensor) -> Tensor:
    """With the strides that the compiler expects."""
    return (
        result if result.stride() == torch.empty_like(x, device="meta").stride() else torch.empty_like(x).copy_(result)
    )


def _forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    after: Tensor | None,
    running: Tensor,
    momentum: float,
    eps: float,
    ranks: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    running = running.clone()
    result, mean, invstd, counts = forward_on_ranks(x, weight, bias, (running[0], running[1]), momentum, eps, _group())
    return _like(x, result), mean, invstd, counts.clone(memory_format=torch.contiguous_format), running


def _forward_shapes(x: Tensor, *others: Any) -> Any:
    running, ranks = others[3], others[-1]
    vectors = [x.new_empty(size, dtype=losses.wide(x.dtype)) for size in (x.shape[1], x.shape[1], ranks)]
    return torch.empty_like(x), *vectors, torch.empty_like(running)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    counts: Tensor,
    after: Tensor | None,
    for_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_x, *others = backward_on_ranks(grad, x, weight, mean, invstd, counts, _group() if for_input else None)
    return x.new_empty(0) if grad_x is None else _like(x, grad_x), others[0], others[1]


def _backward_shapes(grad: Tensor, x: Tensor, weight: Any, mean: Tensor, *others: Any) -> Any:
    return torch.empty_like(x) if others[-1] else x.new_empty(0), torch.empty_like(mean), torch.empty_like(mean)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:4])
    ctx.mark_non_differentiable(*output[1:])
    # All the layers of one graph share this list, which holds a result of the latest whose backward has run.
    ctx.latest = output[1].latest = getattr(inputs[3], "latest", [None])


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    grads = torch.ops.graphmod.batch_norm_backward(grad, *ctx.saved_tensors, ctx.latest[0], wanted[0])
    ctx.latest[0] = grads[2]
    return *[each if flag else None for each, flag in zip(grads, wanted, strict=False)], *[None] * 5


@functools.cache
def _register() -> None:
    """These make the very collectives that uncompiled code does, so ranks need not all be compiled.

    A compiler may order independent calls differently on each rank. So each takes a result of the one that it comes
    `after`, in both passes.
    """
    tags = (torch.Tag.cudagraph_unsafe,)
    forward = torch.library.custom_op("graphmod::batch_norm", _forward, mutates_args=(), tags=tags)
    backward = torch.library.custom_op("graphmod::batch_norm_backward", _backward, mutates_args=(), tags=tags)
    forward.register_fake(_forward_shapes)
    backward.register_fake(_backward_shapes)
    forward.register_autograd(_differentiate, setup_context=_save)


class Progress:
    """What the steps of one compiled call share. `rows` are the shard's and the whole batch's, if there is a loss."""

    def __init__(self, rows: tuple[int, ...]) -> None:
        self.rows = rows
        self.counted: tuple[Tensor, int] | None = None
        self.latest: Tensor | None = None


def _batch_norm(given: dict[str, Any], ranks: int, progress: Progress) -> Tensor:
    x, kept = given["input"], (given["running_mean"], given["running_var"])
    running = x.new_zeros((2, x.shape[1])) if kept[0] is None else torch.stack(kept)
    result, progress.latest, _, _, running = torch.ops.graphmod.batch_norm(
        x, given["weight"], given["bias"], progress.latest, running, given["momentum"], given["eps"], ranks
    )
    if kept[0] is not None:
        kept[0].copy_(running[0])
        kept[1].copy_(running[1])
    return result


class _Mode(TorchFunctionMode):
    def __init__(self, meeting: "Meeting", progress: Progress) -> None:
        super().__init__()
        self.meeting, self.progress = meeting, progress

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not self.meeting.function:
            return func(*args, **(kwargs or {}))
        defaults = self.meeting.defaults
        given = {**defaults, **dict(zip(defaults, args, strict=False)), **(kwargs or {})}
        if func is functional.batch_norm:
            return _batch_norm(given, self.meeting.ranks, self.progress)
        part, counted = losses.partial(func, given, *self.progress.rows)
        if counted is not None:
            self.progress.counted = counted.found, counted.assumed
        return part


class Meeting:
    """Calls a step whose shards meet in the one function of `names`, which is BatchNorm or a loss."""

    def __init__(self, names: Collection[str], ranks: int) -> None:
        (name,) = names
        self.function, self.ranks = getattr(functional, name), ranks
        self.defaults = parameters_of(self.function)
        if self.function is functional.batch_norm:
            _register()

    def __call__(self, progress: Progress, target: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        with _Mode(self, progress):
            return target(*args, **kwargs)
