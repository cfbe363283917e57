"""Layers that take a table of two tensors, and multiply or compare them as vectors or matrices."""

import numbers
from typing import Any

import torch
from torch import Tensor

from graphmod.graph.layer import Layer
from graphmod.layers import checks

_EPSILON = 1e-12


def _vectors(table: Any) -> tuple[Tensor, Tensor, bool]:
    """Two tensors whose last dimension holds vectors, and whether to keep it: two lone vectors give shape `[1]`."""
    a, b = checks.alike(table, 2)
    if not a.dim() or a.shape[-1:] != b.shape[-1:]:
        raise ValueError(f"expected vectors of one length, received {checks.listed([a, b])}")
    return a, b, a.dim() == b.dim() == 1


class DotProduct(Layer):
    """The dot product of each pair of rows in `[a, b]`. As in `torch.dot`, neither is conjugated."""

    def forward(self, input: Any) -> Tensor:
        a, b, keepdim = _vectors(input)
        return (a * b).sum(-1, keepdim)


class CosineDistance(Layer):
    """The cosine *similarity* of each pair of rows in `[a, b]`, with 1e-12 added to each squared norm.

    As in `torch.vdot`, a complex `a` is conjugated.
    """

    def forward(self, input: Any) -> Tensor:
        a, b, keepdim = _vectors(input)
        dtype = a.dtype
        is_half = dtype == b.dtype and dtype in (torch.float16, torch.bfloat16)
        if is_half:  # In float16 the epsilon is zero, and a norm above 256 overflows when squared.
            a, b = a.float(), b.float()
        cosine = (a.conj() * b).sum(-1, keepdim) / (_norm(a, keepdim) * _norm(b, keepdim))
        return cosine.to(dtype) if is_half else cosine


def _norm(rows: Tensor, keepdim: bool) -> Tensor:
    squares = (rows.conj() * rows).real if rows.is_complex() else rows * rows
    return (squares.sum(-1, keepdim) + _EPSILON).sqrt()


class PairwiseDistance(Layer):
    """The `p`-norm of the difference of each pair of rows in `[a, b]`. Unlike PyTorch's, it adds no epsilon."""

    def __init__(self, p: float = 2) -> None:
        super().__init__()
        if isinstance(p, bool) or not isinstance(p, numbers.Real):
            raise TypeError(f"PairwiseDistance's p is a number, not {p!r}.")
        if not p > 0:
            raise ValueError(f"PairwiseDistance's p is above 0, not {p!r}.")
        self.p: float = p if type(p) is int else float(p)

    def forward(self, input: Any) -> Tensor:
        a, b, keepdim = _vectors(input)
        return torch.linalg.vector_norm(a - b, self.p, -1, keepdim)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class MM(Layer):
    """The matrix product of `[a, b]`, each transposed first if asked. Leading dimensions are a batch."""

    def __init__(self, trans_a: bool = False, trans_b: bool = False) -> None:
        super().__init__()
        self.trans_a = checks.flag(self, "trans_a", trans_a)
        self.trans_b = checks.flag(self, "trans_b", trans_b)

    def forward(self, input: Any) -> Tensor:
        a, b = checks.tensors(input, 2)
        if a.dim() < 2 or b.dim() < 2:
            raise ValueError(f"expected two matrices, or batches of them, received {checks.listed([a, b])}")
        return torch.matmul(a.mT if self.trans_a else a, b.mT if self.trans_b else b)

    def extra_repr(self) -> str:
        return f"trans_a={self.trans_a}, trans_b={self.trans_b}"


class MV(Layer):
    """The product of `[matrix, vector]`, with the matrix transposed first if asked. Leading dimensions are a batch."""

    def __init__(self, trans: bool = False) -> None:
        super().__init__()
        self.trans = checks.flag(self, "trans", trans)

    def forward(self, input: Any) -> Tensor:
        matrix, vector = checks.tensors(input, 2)
        if vector.dim() < 1 or matrix.dim() != vector.dim() + 1:
            raise ValueError(
                f"expected a matrix and a vector, or a batch of each, received {checks.listed([matrix, vector])}"
            )
        return torch.matmul(matrix.mT if self.trans else matrix, vector.unsqueeze(-1)).squeeze(-1)

    def extra_repr(self) -> str:
        return f"trans={self.trans}"
