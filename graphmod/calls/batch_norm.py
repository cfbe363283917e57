"""BatchNorm in training, with the statistics of all shards. Only the input is saved, in its own precision."""

from typing import Any

import torch

from graphmod.calls.losses import wide
from graphmod.sharding.collectives import Group, all_reduce

Tensor = torch.Tensor
Running = tuple[Tensor | None, Tensor | None]  # The running mean and variance.


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))


def _count(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def _moments(x: Tensor) -> Tensor:
    """One shard's means, variances and count, as one vector."""
    if not x.numel():
        return x.new_zeros(2 * x.shape[1] + 1, dtype=wide(x.dtype))
    mean, variance = torch.batch_norm_update_stats(x if x.is_cuda else x.to(wide(x.dtype)), None, None, 0.0)
    return torch.cat([mean, variance, mean.new_full((1,), _count(x))])


def _combine(gathered: Tensor, running: Running, momentum: float) -> tuple[Tensor, Tensor]:
    """The whole batch's mean and variance, from the `_moments` of every shard. Updates the `running` ones."""
    channels = gathered.shape[1] // 2
    means, variances, counts = gathered.split([channels, channels, 1], 1)
    counts = counts.detach()
    total = counts.sum()
    shares = counts / total
    mean = (means * shares).sum(0)
    gaps = means - mean
    variance = (variances.addcmul(gaps, gaps) * shares).sum(0)
    running_mean, running_variance = running
    if running_mean is not None:
        running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
    if running_variance is not None:
        unbiased = variance.detach() * (total / (total - 1))
        running_variance.data.lerp_(unbiased.to(running_variance.dtype), momentum)
    return mean, variance


def _normalize(x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float) -> Tensor:
    weight = None if weight is None else weight.to(mean.dtype)
    bias = None if bias is None else bias.to(mean.dtype)
    return torch.native_batch_norm(x, weight, bias, mean, var, False, 0.0, eps)[0]


def _dense(x: Tensor) -> Tensor:
    """The fused kernels take these two layouts."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    return x if last and x.is_contiguous(memory_format=last) else x.contiguous()


def forward_on_ranks(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running, momentum: float, eps: float, group: Group
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One all-gather. Returns the result, and for backward the mean, the inverse deviation and each shard's count.

    On CUDA it uses the kernels of `SyncBatchNorm`.
    """
    if not x.is_cuda:
        gathered = group.all_gather(_moments(x))
        mean, variance = _combine(gathered, running, momentum)
        return _normalize(x, weight, bias, mean, variance, eps), mean, (variance + eps).rsqrt_(), gathered[:, -1]
    x = _dense(x)
    if x.numel():
        mean, invstd = torch.batch_norm_stats(x, eps)
        own = torch.cat([mean, invstd, mean.new_full((1,), _count(x))])
    else:
        own = _moments(x)
    gathered = group.all_gather(own)
    means, invstds = (part.contiguous() for part in gathered[:, :-1].chunk(2, 1))
    counts = gathered[:, -1].contiguous()
    # The kernel takes its dtype from the running statistics, and would count rows in half precision.
    kept = [own.new_zeros(x.shape[1]) if each is None else each.data.to(own.dtype) for each in running]
    mean, invstd = torch.batch_norm_gather_stats_with_counts(x, means, invstds, kept[0], kept[1], momentum, eps, counts)
    for each, updated in zip(running, kept, strict=True):
        if each is not None and each.dtype != updated.dtype:
            each.data.copy_(updated)
    result = torch.batch_norm_elemt(x, weight, bias, mean, invstd, eps) if x.numel() else torch.empty_like(x)
    return result, mean, invstd, counts


def backward_on_ranks(
    grad: Tensor, x: Tensor, weight: Tensor | None, mean: Tensor, invstd: Tensor, counts: Tensor, group: Group | None
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias. The first takes one all-reduce, and so a `group`."""
    weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
    if x.is_cuda and x.numel():
        grad, x = _dense(grad), _dense(x)
        *sums, grad_weight, grad_bias = torch.batch_norm_backward_reduce(
            grad, x, mean, invstd, weight, True, True, True
        )
        if group is None:
            return None, grad_weight, grad_bias
        plain, centred = group.all_reduce(torch.stack(sums))
        grad_x = torch.batch_norm_backward_elemt(grad, x, mean, invstd, weight, plain, centred, counts.int())
        return grad_x, grad_weight, grad_bias
    grad, centred = grad.to(mean.dtype), x - _by_channel(mean, x)
    grad_bias, by_centred = grad.sum(_other_dims(x)), (grad * centred).sum(_other_dims(x))
    if group is None:
        return None, by_centred * invstd, grad_bias
    offset, slope = group.all_reduce(torch.stack([grad_bias, by_centred])).div_(counts.sum())
    grad_x = (grad - _by_channel(offset, x)).addcmul_(centred, _by_channel(slope * invstd.square(), x), value=-1)
    return grad_x.mul_(_by_channel(invstd * weight, x)).to(x.dtype), by_centred * invstd, grad_bias


def _differentiable_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, count: Tensor, eps: float, group: Group
) -> tuple[Tensor | None, Tensor, Tensor]:
    """As `backward_on_ranks`, with the statistics computed anew so that they depend on the input."""

    def mean(values: Tensor) -> Tensor:
        return _by_channel(all_reduce(values.sum(_other_dims(x)), group) / count, x)

    grad, centred = grad.to(count.dtype), x - mean(x.to(count.dtype))
    invstd = (mean(centred.square()) + eps).rsqrt()
    by_weight = grad * (normalized := centred * invstd)
    scale = invstd if weight is None else invstd * _by_channel(weight, x)
    grad_x = (grad - mean(grad) - normalized * mean(by_weight)) * scale
    return grad_x.to(x.dtype), by_weight.sum(_other_dims(x)), grad.sum(_other_dims(x))


class _OnRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: Any) -> Tensor:
        result, *statistics = forward_on_ranks(x, weight, bias, *settings)
        ctx.save_for_backward(x, weight, *statistics)
        ctx.set_materialize_grads(False)
        ctx.eps, ctx.group = settings[-2:]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 7
        wanted = ctx.needs_input_grad
        x, weight, mean, invstd, counts = ctx.saved_tensors
        if torch.is_grad_enabled():
            grads = _differentiable_backward(grad, x, weight, counts.sum(), ctx.eps, ctx.group)
        else:
            grads = backward_on_ranks(grad, x, weight, mean, invstd, counts, ctx.group if wanted[0] else None)
        return grads[0], grads[1] if wanted[1] else None, grads[2] if wanted[2] else None, None, None, None, None


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        moments = _moments(x)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        x, moments = ctx.saved_tensors
        by_mean, by_variance, _ = (grad / max(1, _count(x))).split(x.shape[1])
        centred = x - _by_channel(moments[: x.shape[1]], x)
        return torch.addcmul(_by_channel(by_mean, x), centred, _by_channel(by_variance, x), value=2)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        return _normalize(x, weight, bias, mean, variance, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        x, weight, mean, variance = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        invstd = (variance + ctx.eps).rsqrt()
        scale = invstd if weight is None else invstd * weight
        grad_bias = grad.sum(_other_dims(x), dtype=mean.dtype)
        grad_weight = (grad * (x - _by_channel(mean, x))).sum(_other_dims(x)) * invstd
        by_mean, by_variance = -grad_bias * scale, -0.5 * grad_weight * scale * invstd
        grad_x = grad * _by_channel(scale, x) if wanted[0] else None
        return grad_x, grad_weight if wanted[1] else None, grad_bias if wanted[2] else None, by_mean, by_variance, None


def batch_norm(given: dict[str, Any], group: Group) -> Tensor:
    """`functional.batch_norm` in training, on one shard of a group.

    Threads share an autograd graph, in which no node may wait for another. So there the layer is two nodes, with a
    differentiable all-gather between them.
    """
    x, weight, bias, eps = given["input"], given["weight"], given["bias"], given["eps"]
    running, momentum = (given["running_mean"], given["running_var"]), given["momentum"]
    if group.shares_autograd:
        mean, variance = _combine(group.all_gather(_Moments.apply(x)), running, momentum)
        return _Normalize.apply(x, weight, bias, mean, variance, eps)
    return _OnRanks.apply(x, weight, bias, running, momentum, eps, group)
