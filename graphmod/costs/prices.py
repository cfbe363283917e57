"""Turning traces into seconds, from the speeds of the hardware."""

from collections.abc import Collection

import torch

from graphmod.costs.meter import Operation
from graphmod.costs.optimizers import Appetite
from graphmod.costs.tracing import Trace, Usage
from graphmod.planner.hardware import Cluster, Hardware, fastest
from graphmod.planner.job import Cost, Curve

CALL_SECONDS = 4e-6  # The interpreter's and the dispatcher's, for each operator.


class Estimates:
    """An operator takes the time for its arithmetic, plus that for the bytes that it reads and writes."""

    name = "estimated"
    drift = 0.0

    def __init__(self, cluster: Cluster) -> None:
        self.slowness = cluster.slowness
        self._use(cluster.hardware)

    def _use(self, hardware: Hardware) -> None:
        self.hardware, self.flops, self.bandwidth = (
            hardware,
            fastest(hardware.flops),
            fastest(hardware.memory_bandwidth),
        )

    @staticmethod
    def sizes(rows: int) -> list[int]:
        """The numbers of rows at which to trace a step, besides the whole batch."""
        return [1]

    def prepare(self, operations: Collection[Operation], weights: Collection[torch.Tensor]) -> None:
        """Hear of all that will be asked about."""

    def seconds(self, operation: Operation) -> float:
        return operation.flops / self.flops + operation.touched / self.bandwidth

    def update(self, weight: torch.Tensor, appetite: Appetite) -> float:
        """The seconds of an optimizer's step on one weight."""
        return appetite.touched * weight.nbytes / self.bandwidth + appetite.calls * CALL_SECONDS

    def curve(self, traces: dict[int, Trace], *, recomputed: bool, copies: bool) -> Curve:
        """With `copies`, the step works in place, and is given a copy to do that on."""
        costs = [
            self._cost(each, recomputed, copies)._replace(arithmetic=self._arithmetic(each)) for each in traces.values()
        ]
        return Curve(tuple(traces), tuple(costs))

    def _arithmetic(self, trace: Trace) -> float:
        counts = (trace.forward.operations + trace.backward.operations).items()
        computing = sum(each.flops * number for each, number in counts) / self.flops
        return computing / ((computing + sum(each.touched * number for each, number in counts) / self.bandwidth) or 1)

    def _cost(self, trace: Trace, recomputed: bool, copies: bool) -> Cost:
        forward, backward, copy = self._pass(trace.forward), self._pass(trace.backward), trace.output * copies
        saved, fresh, rise, lean = trace.saved, trace.fresh + copy, trace.backward.peak, trace.backward.lean_peak
        if recomputed and trace.needs_grad:
            saved, backward, rise = 0, backward + forward, max(trace.forward.peak, saved + fresh + rise)
            lean = rise
        host = trace.forward.calls * CALL_SECONDS
        half = () if recomputed else (self._deferred(trace.backward), trace.backward.waiting)
        return Cost(forward, backward, host, trace.output, fresh, saved, trace.forward.peak + copy, rise, lean, *half)

    def _deferred(self, backward: Usage) -> float:
        """As a share of its time. A weight half has that of the products, in proportion to its arithmetic."""
        products = [(each, number) for each, number in backward.operations.items() if each.flops]
        if not backward.deferred or not products:
            return 0.0
        share = min(1, backward.deferred / sum(each.flops * number for each, number in products))
        return share * sum(self.seconds(each) * number for each, number in products) / self._pass(backward)

    def _pass(self, usage: Usage) -> float:
        work = sum(self.seconds(operation) * number for operation, number in usage.operations.items())
        calling = usage.calls * CALL_SECONDS
        # An accelerator computes while the next operator is being called.
        return work + calling if self.hardware.kind == "cpu" else max(work, calling)

    def guess(self, rows: int, weights: int, operands: float, *, grad: bool) -> Curve:
        """For a step of unknown shapes: it uses each weight once a row, and returns as much as it takes."""

        def cost(share: float) -> Cost:
            size = operands * share
            seconds = weights * rows * share / 2 / self.flops + CALL_SECONDS
            seconds += (weights + 2 * size) / self.bandwidth
            rise = (size + weights) * grad
            return Cost(seconds, 2 * seconds * grad, CALL_SECONDS, size, size, 0, size, rise, rise)

        return Curve((0, rows), (cost(0), cost(1)))
