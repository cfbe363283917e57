"""Comparing a rank's share of a model with a plain one."""

import torch.distributed as dist

from tests.support import assert_close


def share(holding, whole):
    if whole is None or holding.dim is None:
        return whole
    return whole.split(holding.sizes, holding.dim)[holding.ranks.index(dist.get_rank())]


def assert_same_share(model, reference, tolerance=1e-9, within=None):
    """Every weight, gradient and buffer that this rank holds, of the whole model or of a module `within` it."""
    module = model.module if within is None else within
    holdings = {id(holding.seen): holding for holding in model._holdings}
    ours = dict(module.named_parameters()) | dict(module.named_buffers())
    for name, theirs in (dict(reference.named_parameters()) | dict(reference.named_buffers())).items():
        holding = holdings[id(ours[name])]
        if dist.get_rank() in holding.ranks:
            assert_close({name: holding.own}, {name: share(holding, theirs)}, tolerance)
            assert_close({f"{name}.grad": holding.own.grad}, {f"{name}.grad": share(holding, theirs.grad)}, tolerance)
