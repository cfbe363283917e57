"""One segment of a whole flow: a worker's turn at some steps, on the user's own modules."""

import functools
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.ir.codegen import Code
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.runtime.call import Call, gather, mark_trail
from graphmod.runtime.flows.context import Context
from graphmod.runtime.flows.venue import Venue
from graphmod.runtime.recompute import recomputed
from graphmod.runtime.whole import WholeCall, lending


@dataclass
class Turn:
    """One run of a segment. In a span, `replay` gathers how to repeat each step, and later it is all that there is."""

    venue: Venue | None
    replay: dict[Step, Callable[..., Any]] | None = None


class SeatedCall:
    """A whole step on its worker. A weight that lives elsewhere is copied to it."""

    def __init__(
        self, step: Step, worker: int, device: torch.device, context: Context, function: Callable[..., Any]
    ) -> None:
        self._step, self._worker, self._device = step, worker, device
        self._stored = [place for place, ref in enumerate(step.operands) if ref in context.stored]
        self._lent = [place for place, ref in enumerate(step.operands) if ref in context.protection.lent]
        self._whole = WholeCall(step, function, device, (), [], borrowed=True)

    def __call__(self, turn: Turn, *operands: Any) -> Any:
        if turn.venue is None:
            assert turn.replay is not None
            return turn.replay[self._step](*operands)
        call = turn.venue.call
        stored = [operands[place] for place in self._stored]
        aid, stored = turn.venue.surroundings(self._step, self._worker, stored, not self._whole.shuns_modes())
        own = dict(zip(self._stored, stored, strict=True))

        def run(*values: Any) -> Any:
            with aid():
                return self._whole.run(self._device, *values)

        def again(*values: Any) -> Any:
            return run(*[self._fetch(None, own.get(place, value)) for place, value in enumerate(values)])

        if turn.replay is not None:
            turn.replay[self._step] = again
        function = (
            recomputed([self._step], run, [self._device]) if self._step.recompute and turn.replay is None else run
        )
        fetch = functools.partial(self._fetch, call)
        given = [value if at in self._lent else fetch(own.get(at, value)) for at, value in enumerate(operands)]
        result = lending(call, fetch, self._lent, function, given) if self._lent else function(*given)
        mark_trail(call.trail, self._step, result)
        return result

    def _fetch(self, call: Call | None, value: Any) -> Any:
        return gather(call, value, self._device, self._whole.keeps_lengths)


@dataclass
class WholeSegment:
    worker: int
    device: torch.device
    steps: list[Step]
    span: bool
    code: Code
    operands: list[Ref]
    results: list[Ref]
    unmoved: Collection[Ref]  # Operands that a step fetches for itself, even in a span.
    receives: list[tuple[Hashable, int]] = field(default_factory=list)  # A value, or a sign that a segment has run.
    sends: list[tuple[Hashable, int]] = field(default_factory=list)

    def compute(self, venue: Venue, values: list[Any]) -> Any:
        if not self.span or not torch.is_grad_enabled():
            return self.code(Turn(venue), *values)
        replay: dict[Step, Callable[..., Any]] = {}
        first, code = [Turn(venue, replay)], self.code  # Backward must not hold the venue, which leads back to it.
        here = zip(self.operands, values, strict=True)
        values = [each if ref in self.unmoved else gather(venue.call, each, self.device, True) for ref, each in here]

        def run(*given: Any) -> Any:
            return code(first.pop() if first else Turn(None, replay), *given)

        return recomputed(self.steps, run, [self.device])(*values)
