"""Workers as threads of one process."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.runtime.call import Call
from graphmod.runtime.flows import gates
from graphmod.runtime.flows.draws import Seeded, needs_generators
from graphmod.runtime.flows.post import Post
from graphmod.runtime.flows.venue import Aid, Job, Venue
from graphmod.runtime.flows.whole import WholeFlow
from graphmod.runtime.transfers import broadcast, move


@dataclass
class _Handover:
    """The gradients that the workers of a streamed flow have summed over their micro-batches."""

    homes: list[torch.device]  # Of the weights.
    parts: list[list[torch.Tensor]] = field(default_factory=list)
    scale: float = 1.0

    def __call__(self, grads: gates.Grads) -> gates.Grads:
        results = [grad if grad is None or self.scale == 1 else grad * self.scale for grad in grads]
        for home, parts in zip(self.homes, self.parts, strict=True):
            parts.sort(key=lambda part: (part.is_sparse, part.device != home))
            total = move(parts.pop(0), home) if parts else None
            while total is not None and parts:
                total.add_(move(parts.pop(0), home))
            results.append(total if total is None or self.scale == 1 else total.mul_(self.scale))
        return results


class LocalVenue(Venue):
    def __init__(self, call: Call, devices: tuple[torch.device, ...]) -> None:
        super().__init__(call, devices, Post(), devices[0])
        self._copies: dict[int, dict[int, torch.Tensor]] = {}
        self._trained: list[int] = []
        self._handover: _Handover | None = None
        self._side_by_side: WholeFlow | None = None

    def begin(
        self, operands: dict[Ref, Any], weights: dict[int, list[torch.Tensor]], *, streamed: bool
    ) -> dict[Ref, Any]:
        """Copying at every call is what makes a replica never stale."""
        originals = {id(tensor): tensor for tensors in weights.values() for tensor in tensors}
        users: dict[int, dict[int, None]] = {key: {} for key in originals}
        for worker, tensors in weights.items():
            for tensor in tensors:
                users[id(tensor)][worker] = None
        self._copies = {worker: {} for worker in weights}
        for key, tensor in originals.items():
            try:
                copies = broadcast(tensor.detach() if streamed else tensor, [self.devices[each] for each in users[key]])
            except torch.OutOfMemoryError as error:
                error.add_note(f"in copying weights to {', '.join(str(self.devices[each]) for each in users[key])}")
                raise
            for worker, copy in zip(users[key], copies, strict=True):
                self._copies[worker][key] = copy.detach().requires_grad_(tensor.requires_grad) if streamed else copy
        if not streamed:
            return operands
        inputs, trained = gates.differentiated(operands), gates.differentiated(list(originals.values()))
        self._trained, self._handover = list(map(id, trained)), _Handover([weight.device for weight in trained])
        self.port.token, passed = gates.opening(inputs, trained, self._handover)
        return gates.replaced(operands, inputs, passed)

    def lend(self, worker: int, originals: list[torch.Tensor]) -> list[torch.Tensor]:
        return [self._copies[worker][id(tensor)] for tensor in originals]

    def perform(self, job: Job) -> dict[Any, Any]:
        try:
            job.prepare()
            devices = [self.devices[worker] for worker in job.workers]
            if self.call.conditions.serial:
                job.work(None)
            else:
                self.call.team.crew.run(lambda place: job.work(job.workers[place]), devices, self.post)
            if self._handover:
                self._handover.parts = [self._take_grads(key) for key in self._trained]
        except BaseException:
            self.post.reset()
            self._handover = None
            raise
        finally:
            self._copies = {}
        return job.report()

    def _take_grads(self, key: int) -> list[torch.Tensor]:
        grads = []
        for copy in [copies[key] for copies in self._copies.values() if key in copies]:
            grads += [] if copy.grad is None else [copy.grad]
            copy.grad = None
        return grads

    def commit(self, updates: Sequence[tuple[torch.Tensor, int, torch.Tensor | None]]) -> None:
        for buffer, _, copy in updates:
            assert copy is not None
            buffer.data.copy_(move(copy.detach(), buffer.device))

    def summed(self, ref: Ref, loss: torch.Tensor, differentiable: bool, scale: float | None) -> torch.Tensor:
        if scale is None:
            return loss
        assert self._handover and self.port.token is not None
        self._handover.scale = scale
        return gates.closing(self.port.token, [loss], lambda: None)[0]

    def run_whole(self, flow: WholeFlow, values: dict[Ref, Any]) -> dict[Ref, Any]:
        held = {worker: {ref: values[ref] for ref in flow.inputs} for worker in flow.workers}

        def work(worker: int | None) -> None:
            for segment in flow.segments:
                if worker in (None, segment.worker):
                    flow.advance(self, segment, held[segment.worker], _never)

        if flow.threads is None:
            flow.threads = flow.branches and not any(map(needs_generators, flow.steps))
        self._side_by_side = flow if flow.threads and not self.call.conditions.serial else None
        if self._side_by_side:
            self.perform(Job(flow.workers, lambda: None, work))
        else:
            work(None)
        return {ref: held[flow.makers[ref]][ref] for ref in flow.outputs}

    def surroundings(self, step: Step, worker: int, stored: list[torch.Tensor], modes: bool) -> tuple[Aid, list[Any]]:
        if self._side_by_side is None or not modes:
            return contextlib.nullcontext, stored
        give_up = functools.partial(setattr, self._side_by_side, "threads", False)
        return functools.partial(Seeded, self.seed, self.devices[worker], step, give_up), stored


def _never(key: Any) -> Any:
    raise AssertionError("only a rehearsal makes values up")
