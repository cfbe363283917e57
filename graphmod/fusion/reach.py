"""Which values get their gradients together, and which may reach other code under another name."""

from collections.abc import Collection, Hashable, Sequence

import torch
from torch import nn

from graphmod.fusion import forms
from graphmod.ir.labels import kind_of
from graphmod.ir.steps import Kind, Lowered, Step
from graphmod.ir.structure import Composite, Ref
from graphmod.tables import leaves
from graphmod.tracing.calls import words

_UNFUSED = words("hstack vstack dstack mm bmm einsum scaled_dot_product_attention")
_PASSING = forms.KNOWN | _UNFUSED | {"floordiv"}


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
    target = step.target
    if not step.is_standard() or leaves((step.args, step.kwargs), torch.dtype):
        return False
    if isinstance(target, Composite):
        return forms.key_of(step) is not None and _PASSING.issuperset(target.calls())
    if isinstance(target, nn.Module) and len(step.operands) == 1:
        return not vars(target).get("return_indices")
    return kind_of(target) in _UNFUSED or bool(forms.join_of(step)) or forms.key_of(step) is not None


class Reach:
    """For each value, the *sinks* that it leads to, as bits: outputs, and operands that may get no gradient."""

    def __init__(self, lowered: Lowered) -> None:
        self._sinks: dict[Ref, int] = {}
        bits: dict[Hashable, int] = {}
        for ref in leaves([lowered.outputs, lowered.taps], Ref):
            self._sinks[ref] = bits.setdefault(ref, 1 << len(bits))
        for step in reversed(lowered.steps):
            passes = _always_passes(step)
            for ref in differentiated(step):
                own = self._sinks.get(step.ref, 0) if passes else bits.setdefault((step, ref), 1 << len(bits))
                self._sinks[ref] = self._sinks.get(ref, 0) | own

    def are_together(self, refs: Sequence[Ref]) -> bool:
        """Whether any backward pass gives all of them a gradient, or none."""
        return len({self._sinks.get(ref, 0) for ref in refs}) == 1


def escaping(steps: Sequence[Step], kept: Collection[Ref]) -> set[Ref]:
    """What is `kept`, and the operands that those may be, or be views of."""
    found = set(kept)
    for step in reversed(steps):
        if step.ref in found and not forms.makes_new_tensor(step):
            found.update(differentiated(step))
    return found
