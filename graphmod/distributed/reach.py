"""The model's tensors that a whole step reads though its modules do not hold them, as a penalty in a loss does."""

import torch

from graphmod.distributed.effects import snapshot_of
from graphmod.distributed.register import Register
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.passes.layout import Layout
from graphmod.sharding.decision import Conditions, Reads, foresee, held_tensors


class Reached:
    """They must be known before the step runs, since other ranks may have to send them."""

    def __init__(self, register: Register) -> None:
        self._register = register
        self._numbers: dict[Ref, set[int]] = {}

    def of(self, step: Step) -> list[torch.Tensor]:
        return [self._register.holdings[number].tensor for number in sorted(self._numbers.get(step.ref, ()))]

    def note(self, layout: Layout, conditions: Conditions) -> None:
        """A trial tells which. Where it cannot, the step is taken to read all that its code could."""
        possible = {step.ref: self._possible(step) for step in layout.whole if not step.is_standard()}
        if not any(possible.values()):
            return
        reads: Reads = {}
        foresee(layout.whole, dict(layout.specs), conditions, reads)
        for ref, numbers in possible.items():
            read = numbers.intersection(map(self._register.number, reads[ref])) if ref in reads else numbers
            self._numbers.setdefault(ref, set()).update(read)

    def _possible(self, step: Step) -> set[int]:
        own = set(map(id, held_tensors(step.modules)))
        numbers = [self._register.number(each) for _, each in snapshot_of([step]).tensors if id(each) not in own]
        return {number for number in numbers if number is not None}
