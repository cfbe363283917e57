"""How much of a traced step's backward a weight half can take over."""

from collections.abc import Collection, Sequence

import torch

from graphmod import internals
from graphmod.runtime.halves import survey


def weight_half(ends: Sequence[torch.Tensor], weights: Collection[torch.Tensor]) -> tuple[float, int]:
    """Its arithmetic, and the bytes that are kept for it. Backward from `ends` must not have run yet."""
    known, flops, grads, inputs = set(map(id, weights)), 0.0, 0, dict[int, int]()
    for node, product in survey(filter(None, [each.grad_fn for each in ends]), lambda *_: True).products.items():
        if 0 in product.operands and id(product.operands[0].leaf.variable) in known:
            product.keep(node, internals.result_like(node))
            assert product.input is not None and product.grad is not None
            flops, grads = flops + product.flops(), grads + product.grad.nbytes
            inputs[internals.storage_id(product.input)] = product.input.nbytes
    return flops, grads + sum(inputs.values())
