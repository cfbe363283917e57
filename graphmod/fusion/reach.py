"""Which of a block's operands a backward pass could disturb.

To autograd a block is one node. So backward from one lane's result also visits what made the other lanes' operands,
with no gradient. Standard operations only free what they have saved. A custom one would be given zeros.
"""

from collections.abc import Hashable, Iterable

from torch import nn

from graphmod.fusion import forms
from graphmod.fusion.blocks import Block
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Composite, Ref
from graphmod.tables import leaves


def differentiated(step: Step) -> list[Ref]:
    """The operands to which it may pass a gradient."""
    if type(step.target) is nn.Embedding or step.kind in (Kind.CHECK, Kind.ENTER):
        return []
    measured = step.target.measured if isinstance(step.target, Composite) else ()
    return [ref for place, ref in enumerate(forms.slots_of(step)) if place not in measured]


def _always_passes(step: Step) -> bool:
    """Whether all its operands get a gradient if its result does."""
    if step.kind is not Kind.CALL:
        return True
    return step.is_standard() and (isinstance(step.target, nn.Module) or forms.key_of(step) is not None)


class Reach:
    """For each value, the *sinks* that it leads to, as bits: outputs, and operands that may get no gradient."""

    def __init__(self, lowered: Lowered) -> None:
        self._steps = {step.ref: step for step in lowered.steps}
        self._stored = {each.ref for each in lowered.stored}
        self._sinks: dict[Ref, int] = {}
        bits: dict[Hashable, int] = {}
        for ref in leaves([lowered.outputs, lowered.taps], Ref):
            self._sinks[ref] = bits.setdefault(ref, 1 << len(bits))
        for step in reversed(lowered.steps):
            passes = _always_passes(step)
            for ref in differentiated(step):
                own = self._sinks.get(step.ref, 0) if passes else bits.setdefault((step, ref), 1 << len(bits))
                self._sinks[ref] = self._sinks.get(ref, 0) | own
        weighted = [step for step in lowered.steps if any(True for each in step.modules for _ in each.parameters())]
        self._weighted = {self._sinks.get(step.ref, 0) for step in weighted}

    def exposed(self, block: Block) -> list[Ref]:
        """The operands that must have no history, if the block is to be fused."""
        if block.is_joined:
            return []
        whole, through = self._union(block.results), dict[Ref, int]()
        for step in block.steps:
            for ref in differentiated(step):
                through[ref] = through.get(ref, 0) | self._sinks.get(step.ref, 0)
        partial = [ref for ref in block.operands if through.get(ref, whole) != whole]
        # If one layer leads to all the sinks, a second backward would need `retain_graph` without fusion too.
        tied = any(sinks & whole == whole for sinks in self._weighted)
        return [] if tied and self._has_standard_history(partial, whole) else partial

    def _union(self, refs: Iterable[Ref]) -> int:
        sinks = 0
        for ref in refs:
            sinks |= self._sinks.get(ref, 0)
        return sinks

    def _has_standard_history(self, refs: list[Ref], whole: int) -> bool:
        """As far back as backward from some sink would not have come anyway."""
        pending, seen = list(refs), set(self._stored)
        while pending:
            if (ref := pending.pop()) in seen or self._sinks.get(ref, 0) & whole == whole:
                continue
            seen.add(ref)
            step = self._steps.get(ref)
            if step is None or step.recompute or not step.is_standard():
                return False
            pending += differentiated(step)
        return True
