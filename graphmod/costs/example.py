"""The numbers of the example, and of what can be computed from it without running a module or the user's code."""

from typing import Any

import torch

from graphmod.devices import CPU
from graphmod.ir.steps import Invocation, Kind, Lowered, Step
from graphmod.ir.structure import Ref
from graphmod.tables import leaves, map_type
from graphmod.tracing.specs import TensorSpec, has_values


class Example:
    """Computes a value only when asked, on copies on the CPU. `given` are the inputs and the graph's own tensors."""

    def __init__(self, lowered: Lowered, given: dict[Ref, Any]) -> None:
        self._steps, self._values = lowered.steps, dict(given)

    def operand(self, step: Step, specs: dict[Ref, Any], number: int) -> torch.Tensor | None:
        """The n-th tensor among a step's operands, or None if it cannot be known."""
        ref, place = [(ref, place) for ref in step.operands for place in range(len(leaves(specs[ref], TensorSpec)))][
            number
        ]
        return leaves(self._values[ref], torch.Tensor)[place] if self._compute(ref) else None

    def _compute(self, ref: Ref) -> bool:
        needed, steps = {ref}, []
        for step in reversed(self._steps):
            if step.ref in needed and step.ref not in self._values:
                if step.modules or not step.is_standard() or step.kind in (Kind.CHECK, Kind.ENTER):
                    return False
                needed.update(step.operands)
                steps.append(step)
        with torch.random.fork_rng(devices=[]):
            for step in reversed(steps):
                operands = [self._values[each] for each in step.operands]
                if not all(map(has_values, leaves(operands, torch.Tensor))):
                    return False
                copies = map_type(torch.Tensor, lambda tensor: tensor.detach().to(CPU, copy=True), operands)
                self._values[step.ref] = Invocation(step)(*copies) if step.kind is Kind.CALL else copies[0]
        return True
