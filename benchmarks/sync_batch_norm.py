"""BatchNorm over all ranks, written by hand for the CPU, where `nn.SyncBatchNorm` does not run.

It shows what exact statistics must cost the host: one all-reduce forward and one backward, and little else.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

_ALL_BUT_CHANNELS = (0, 2, 3)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, layer: nn.Module) -> torch.Tensor:
        count = x.numel() // x.shape[1] * dist.get_world_size()
        moments = torch.stack([x.sum(_ALL_BUT_CHANNELS), x.square().sum(_ALL_BUT_CHANNELS)])
        dist.all_reduce(moments)
        mean, mean_square = moments.div_(count)
        variance = mean_square.addcmul(mean, mean, value=-1).clamp_(min=0)
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * (count / (count - 1)), layer.momentum)
        layer.num_batches_tracked.add_(1)
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.count, ctx.eps = count, layer.eps
        return nn.functional.batch_norm(x, mean, variance, weight, bias, eps=layer.eps)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, mean, variance = ctx.saved_tensors
        normalized = nn.functional.batch_norm(x, mean, variance, eps=ctx.eps)
        grad_weight, grad_bias = (grad * normalized).sum(_ALL_BUT_CHANNELS), grad.sum(_ALL_BUT_CHANNELS)
        sums = torch.stack([grad_weight, grad_bias])
        dist.all_reduce(sums)
        slope, offset = sums.div_(ctx.count)[..., None, None]
        scale = (weight * (variance + ctx.eps).rsqrt_())[:, None, None]
        return (grad - offset).addcmul_(normalized, slope, value=-1).mul_(scale), grad_weight, grad_bias, None


class SyncBatchNorm2d(nn.BatchNorm2d):
    """For training under DDP, with as many rows on each rank as on every other."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Normalize.apply(x, self.weight, self.bias, self)


def synchronize_batch_norms(module: nn.Module) -> nn.Module:
    """Make every `nn.BatchNorm2d` in `module` use the statistics of all ranks, in place."""
    for layer in module.modules():
        if type(layer) is nn.BatchNorm2d:
            layer.__class__ = SyncBatchNorm2d
    return module
