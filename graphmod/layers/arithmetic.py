"""Layers that combine the tensors of a table, element by element.

Operands may broadcast, as long as one of them already has the shape of the result.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from graphmod.graph.layer import Layer
from graphmod.layers import checks
from graphmod.tables import entries


class CAddTable(Layer):
    """The sum of the tensors of a table."""

    def forward(self, input: Any) -> Tensor:
        return functools.reduce(torch.add, checks.alike(input))


class CSubTable(Layer):
    """`a - b`, from `[a, b]`."""

    def forward(self, input: Any) -> Tensor:
        a, b = checks.alike(input, 2)
        return a - b


class CMulTable(Layer):
    """The element-wise product of the tensors of a table."""

    def forward(self, input: Any) -> Tensor:
        return functools.reduce(torch.mul, checks.alike(input))


class CDivTable(Layer):
    """`a / b`, from `[a, b]`."""

    def forward(self, input: Any) -> Tensor:
        a, b = checks.alike(input, 2)
        return a / b


class CMaxTable(Layer):
    """The element-wise maximum of the tensors of a table. A tie shares its gradient, as in `torch.maximum`."""

    def forward(self, input: Any) -> Tensor:
        return functools.reduce(torch.maximum, checks.alike(input))


class CMinTable(Layer):
    """The element-wise minimum of the tensors of a table. A tie shares its gradient, as in `torch.minimum`."""

    def forward(self, input: Any) -> Tensor:
        return functools.reduce(torch.minimum, checks.alike(input))


class MixtureTable(Layer):
    """The sum of experts weighted by a gate, from `[gate, experts]`.

    The gate is `[batch, experts]`, or `[experts]` with no batch. The experts are a table of tensors of one shape, or
    one tensor in which they are stacked along `dim`.
    """

    def __init__(self, dim: int = 1) -> None:
        super().__init__()
        self.dim = checks.integer(self, "dim", dim)

    def forward(self, input: Any) -> Tensor:
        gate, experts = entries(input, 2)
        axis = checks.tensor(gate).dim() - 1
        if axis < 0:
            raise ValueError("expected a gate with one weight for each expert, received a scalar")
        stacked = self._from_tensor(gate, experts) if isinstance(experts, Tensor) else self._from_table(gate, experts)
        for _ in range(stacked.dim() - gate.dim()):
            gate = gate.unsqueeze(-1)
        return (gate * stacked).sum(axis)

    def extra_repr(self) -> str:
        return f"dim={self.dim}"

    def _from_tensor(self, gate: Tensor, experts: Tensor) -> Tensor:
        """The experts, with the gate's dimensions leading."""
        axis = gate.dim() - 1
        if experts.size(self.dim) != gate.size(axis) or self.dim % experts.dim() < axis:
            raise ValueError(
                f"expected a gate with one weight for each expert along dimension {self.dim}, after the batch, "
                f"received {checks.listed([gate, experts])}"
            )
        if experts.shape[:axis] != gate.shape[:axis]:
            raise ValueError(f"expected a gate and experts of one batch, received {checks.listed([gate, experts])}")
        return experts.movedim(self.dim, axis)

    def _from_table(self, gate: Tensor, table: Any) -> Tensor:
        """As `_from_tensor`."""
        axis, experts = gate.dim() - 1, checks.tensors(table)
        if len(experts) != gate.size(axis):
            raise ValueError(f"expected {gate.size(axis)} experts, as the gate has weights, received {len(experts)}")
        if any(expert.shape != experts[0].shape or expert.shape[:axis] != gate.shape[:axis] for expert in experts):
            raise ValueError(
                f"expected experts of one shape, with the batch of the gate {list(gate.shape)}, "
                f"received {checks.listed(experts)}"
            )
        return torch.stack(experts, axis)
