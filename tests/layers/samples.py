"""One or more uses of every layer, each with the same computation in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional

import graphmod as gm

ROWS = 7


@dataclass(frozen=True)
class Sample:
    make: Callable[[], nn.Module]
    shapes: Any  # A tensor's shape without the batch, or a list of such.
    plain: Callable[[Any, Any], Any]  # From the layer, for its children, and the input.
    takes_complex: bool = True

    def build(self, dtype=torch.float64):
        """The layer and an input for it."""

        def value(shapes):
            if isinstance(shapes, list):
                return [value(each) for each in shapes]
            return torch.randn(ROWS, *shapes, dtype=dtype)

        layer = self.make()
        for parameter in layer.parameters():
            parameter.data = torch.randn(parameter.shape, dtype=dtype)
        return layer, value(self.shapes)


def _cosine(a, b):
    return torch.linalg.vecdot(a, b) / (a.norm(dim=1) * b.norm(dim=1))


def _depth_concat(layer, x):
    return torch.cat([functional.pad(layer[0](x), (1, 2)), x, functional.pad(layer[2](x), (1, 1))], 1)


PAIR, TRIPLE = [(3,), (3,)], [(3,), (3,), (3,)]
SAMPLES = {
    "narrow_table": Sample(lambda: gm.NarrowTable(1, 2), [(1,), (2,), [(3,)], (4,)], lambda _, x: x[1:3]),
    "select_table": Sample(lambda: gm.SelectTable(-2), [(1,), [(2,), (3,)], (4,)], lambda _, x: x[1]),
    "flatten_table": Sample(gm.FlattenTable, [(1,), [[(2,)], (3,)]], lambda _, x: [x[0], x[1][0][0], x[1][1]]),
    "join_table": Sample(lambda: gm.JoinTable(1), [(2,), (3,)], lambda _, x: torch.cat(x, 1)),
    "split_table": Sample(lambda: gm.SplitTable(-1), (3, 2), lambda _, x: [x[..., 0], x[..., 1]]),
    "narrow": Sample(lambda: gm.Narrow(1, 1, -2), (5,), lambda _, x: x[:, 1:-1]),
    "select": Sample(lambda: gm.Select(1, -1), (3, 2), lambda _, x: x[:, -1]),
    "cadd_table": Sample(gm.CAddTable, TRIPLE, lambda _, x: x[0] + x[1] + x[2]),
    "csub_table": Sample(gm.CSubTable, PAIR, lambda _, x: x[0] - x[1]),
    "cmul_table": Sample(gm.CMulTable, TRIPLE, lambda _, x: x[0] * x[1] * x[2]),
    "cmul_table_gate": Sample(gm.CMulTable, [(1,), (3,)], lambda _, x: x[0] * x[1]),
    "cdiv_table": Sample(gm.CDivTable, PAIR, lambda _, x: x[0] / x[1]),
    "cmax_table": Sample(gm.CMaxTable, TRIPLE, lambda _, x: torch.stack(x).amax(0), takes_complex=False),
    "cmin_table": Sample(gm.CMinTable, TRIPLE, lambda _, x: torch.stack(x).amin(0), takes_complex=False),
    "mixture_table": Sample(
        gm.MixtureTable, [(2,), [(3, 4), (3, 4)]], lambda _, x: torch.einsum("be,ebij->bij", x[0], torch.stack(x[1]))
    ),
    "mixture_tensor": Sample(
        lambda: gm.MixtureTable(-1), [(2,), (3, 4, 2)], lambda _, x: torch.einsum("be,bije->bij", *x)
    ),
    "dot_product": Sample(gm.DotProduct, PAIR, lambda _, x: torch.einsum("bi,bi->b", *x)),
    "cosine_distance": Sample(gm.CosineDistance, PAIR, lambda _, x: _cosine(*x)),
    "pairwise_distance": Sample(gm.PairwiseDistance, PAIR, lambda _, x: (x[0] - x[1]).abs().square().sum(1).sqrt()),
    "pairwise_distance_p3": Sample(
        lambda: gm.PairwiseDistance(3), PAIR, lambda _, x: (x[0] - x[1]).abs().pow(3).sum(1).pow(1 / 3)
    ),
    "mm": Sample(gm.MM, [(2, 3), (3, 4)], lambda _, x: torch.bmm(*x)),
    "mm_transposed": Sample(lambda: gm.MM(True, True), [(3, 2), (4, 3)], lambda _, x: torch.einsum("bji,bkj->bik", *x)),
    "mv": Sample(gm.MV, [(2, 3), (3,)], lambda _, x: torch.einsum("bij,bj->bi", *x)),
    "mv_transposed": Sample(lambda: gm.MV(True), [(2, 3), (2,)], lambda _, x: torch.einsum("bij,bi->bj", *x)),
    "parallel_table": Sample(
        lambda: gm.ParallelTable(nn.Linear(3, 2), nn.Identity()), [(3,), [(2,)]], lambda m, x: [m[0](x[0]), x[1]]
    ),
    "concat_table": Sample(lambda: gm.ConcatTable(nn.Linear(3, 2), nn.Identity()), (3,), lambda m, x: [m[0](x), x]),
    "map_table": Sample(lambda: gm.MapTable(nn.Linear(3, 2)), TRIPLE, lambda m, x: [m.module(each) for each in x]),
    "concat": Sample(
        lambda: gm.Concat(1, nn.Linear(3, 2), nn.Identity()), (3,), lambda m, x: torch.cat([m[0](x), x], 1)
    ),
    "depth_concat": Sample(
        lambda: gm.DepthConcat(1, nn.Linear(5, 2), nn.Identity(), nn.Linear(5, 3)), (2, 5), _depth_concat
    ),
    "parallel": Sample(
        lambda: gm.Parallel(2, 1, nn.Linear(3, 4), nn.Tanh()),
        (3, 2),
        lambda m, x: torch.cat([m[0](x[:, :, 0]), x[:, :, 1].tanh()], 1),
    ),
}
