"""Turning traces into seconds, from the speeds of the hardware."""

from collections.abc import Collection

import torch

from graphmod.costs.meter import Operation
from graphmod.costs.optimizers import Appetite
from graphmod.costs.tracing import Trace, Usage
from graphmod.planner.hardware import Hardware
from graphmod.planner.job import Cost, Curve

CALL_SECONDS = 4e-6  # The interpreter's and the dispatcher's, for each operator.


class Estimates:
    """An operator takes the time for its arithmetic, plus that for the bytes that it reads and writes."""

    name = "estimated"
    drift = 0.0

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    @staticmethod
    def sizes(rows: int) -> list[int]:
        """The numbers of rows at which to trace a step, besides the whole batch."""
        return [1]

    def prepare(self, operations: Collection[Operation], weights: Collection[torch.Tensor]) -> None:
        """Hear of all that will be asked about."""

    def seconds(self, operation: Operation) -> float:
        return operation.flops / self.hardware.flops + operation.touched / self.hardware.memory_bandwidth

    def update(self, weight: torch.Tensor, appetite: Appetite) -> float:
        """The seconds of an optimizer's step on one weight."""
        return appetite.touched * weight.nbytes / self.hardware.memory_bandwidth + appetite.calls * CALL_SECONDS

    def curve(self, traces: dict[int, Trace], *, recomputed: bool, copies: bool) -> Curve:
        """With `copies`, the step works in place, and is given a copy to do that on."""
        return Curve(tuple(traces), tuple(self._cost(trace, recomputed, copies) for trace in traces.values()))

    def _cost(self, trace: Trace, recomputed: bool, copies: bool) -> Cost:
        forward, backward, copy = self._pass(trace.forward), self._pass(trace.backward), trace.output * copies
        saved, fresh, rise, lean = trace.saved, trace.fresh + copy, trace.backward.peak, trace.backward.lean_peak
        if recomputed and trace.needs_grad:
            saved, backward, rise = 0, backward + forward, max(trace.forward.peak, saved + fresh + rise)
            lean = rise
        host = trace.forward.calls * CALL_SECONDS
        return Cost(forward, backward, host, trace.output, fresh, saved, trace.forward.peak + copy, rise, lean)

    def _pass(self, usage: Usage) -> float:
        work = sum(self.seconds(operation) * number for operation, number in usage.operations.items())
        calling = usage.calls * CALL_SECONDS
        # An accelerator computes while the next operator is being called.
        return work + calling if self.hardware.kind == "cpu" else max(work, calling)

    def guess(self, rows: int, weights: int, operands: float, *, grad: bool) -> Curve:
        """For a step of unknown shapes: it uses each weight once a row, and returns as much as it takes."""

        def cost(share: float) -> Cost:
            size = operands * share
            seconds = weights * rows * share / 2 / self.hardware.flops + CALL_SECONDS
            seconds += (weights + 2 * size) / self.hardware.memory_bandwidth
            rise = (size + weights) * grad
            return Cost(seconds, 2 * seconds * grad, CALL_SECONDS, size, size, 0, size, rise, rise)

        return Curve((0, rows), (cost(0), cost(1)))
