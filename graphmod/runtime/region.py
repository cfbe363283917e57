"""A data-parallel region: consecutive steps that every worker runs on its own rows, on a thread of its own.

A region is a transaction. Workers touch only replicas and copies, and buffers are updated once all have finished,
so an error or a surprise leaves the model as it was.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphmod.analysis.calls import shapes_key
from graphmod.analysis.declarations import following
from graphmod.analysis.forms import Axis, Count, Cut, Form
from graphmod.analysis.verdict import Verdict
from graphmod.ir.codegen import Code
from graphmod.ir.steps import Invocation
from graphmod.runtime.call import Call, mark_trail
from graphmod.runtime.guard import Guard, Minutes, Surprise, Worker
from graphmod.runtime.protection import copy_operands
from graphmod.runtime.randomness import Seed
from graphmod.runtime.recompute import checkpointed
from graphmod.runtime.replicas import Replicas, State, commit_buffers
from graphmod.runtime.shards import collect, cut_up
from graphmod.runtime.threads import Abandoned, Meeting, on_device
from graphmod.runtime.transfers import move
from graphmod.tables import leaves, map_leaves, map_type, refill


def own_rows(worker: Worker, value: Any, axes: Sequence[Axis | None]) -> Any:
    """Cut this worker's rows from tensors of which every worker has a copy. Nothing is sent."""
    pairs = zip(leaves(value, torch.Tensor), axes, strict=True)
    rows = [cut_up(tensor, axis, worker.cut.sizes)[worker.index] if axis else tensor for tensor, axis in pairs]
    return refill(value, rows, torch.Tensor)


def _expected(outputs: Any, rows: int) -> Any:
    def shown(leaf: Any) -> Any:
        if isinstance(leaf, Form):
            return torch.empty(leaf.shape_at(rows), device="meta")
        return leaf.at(rows) if isinstance(leaf, Count) else leaf

    return shapes_key(map_leaves(shown, outputs))


class ShardCall:
    """One step of a region."""

    def __init__(self, verdict: Verdict, cut: Cut, replicas: dict[int, Replicas], copied: list[int]) -> None:
        self.verdict, self.state = verdict, State(verdict)
        self._step, self.replicas, self.copied = verdict.step, replicas, copied
        self.needs_no_guard: bool | None = verdict.step.is_standard() or None  # Until it has been seen to run.
        self._expected = {rows: _expected(verdict.outputs, rows) for rows in set(cut.sizes)}
        self.sync()
        self._functions = {worker: Invocation(self._step, own.of) for worker, own in replicas.items()}

    def sync(self) -> None:
        for own in self.replicas.values():
            own.sync(self.verdict, self.state.modules)

    def __call__(self, worker: Worker, *operands: Any) -> Any:
        if worker.meeting.failed:
            raise Abandoned
        if worker.replay is not None and self._step in worker.replay:
            return worker.replay[self._step](*operands)
        originals, minutes = self.state.tensors(), Minutes()
        worker.borrow(originals)
        if worker.replay is not None:
            worker.replay[self._step] = self._again(worker, originals, minutes)
            result = self._run(worker, originals, worker.copies, minutes, operands)
        elif self._step.recompute and torch.is_grad_enabled():
            first, again = [worker], self._again(worker, originals, minutes)

            def now(*values: Any) -> Any:
                return self._run(first[0], originals, first.pop().copies, minutes, values)

            result = checkpointed(self._step, now, again, operands)
        else:
            result = self._run(worker, originals, worker.copies, minutes, operands)
        mark_trail(worker.trail, self._step, result)
        return result

    def _again(self, worker: Worker, originals: list[torch.Tensor], minutes: Minutes) -> Callable[..., Any]:
        """The call that is about to be made, to repeat in backward."""
        copies = {id(tensor): worker.copies[id(tensor)] for tensor in originals}
        before = {id(tensor): copies[id(tensor)].clone() for tensor in self.state.updated()}
        alone, replicas = worker.alone(), self.replicas[worker.number]
        attributes = replicas.attributes(self.state.modules)

        def again(*values: Any) -> Any:
            try:
                with replicas.rewound(self.state.modules, attributes):
                    tensors = copies | {key: old.clone() for key, old in before.items()}
                    return self._run(alone, originals, tensors, minutes, values)
            except Surprise as surprise:
                raise RuntimeError(f"{surprise}, so it cannot be recomputed") from None

        return again

    def _run(
        self, worker: Worker, originals: list[torch.Tensor], copies: dict[int, Any], minutes: Minutes, operands: Any
    ) -> Any:
        function, script = self._functions[worker.number], self.verdict.scripts.get(worker.rows)
        operands = copy_operands(operands, self.copied) if self.copied else operands
        guard = Guard(worker, self._step, script or [], copies, minutes)
        if worker.autocast:
            guard.lessons.operands = [each.dtype for each in leaves(operands, torch.Tensor) if each.is_floating_point()]
        with self.state.bound(self.replicas[worker.number], originals, copies):
            outer, following.mode = following.mode, guard
            try:
                with contextlib.nullcontext() if script is None else guard:
                    result = function(*operands)
            finally:
                following.mode = outer
        guard.finish(self.verdict.meets and not self._step.is_standard())
        self.needs_no_guard = self.needs_no_guard is not False and not guard.helped
        if shapes_key(result) != self._expected[worker.rows]:
            raise guard.surprise()
        return map_type(torch.Tensor, lambda tensor: move(tensor, worker.device), result)  # As from `torch.ones(n)`.


def with_reduce(step: ShardCall, worker: Worker, *operands: Any) -> Any:
    """How generated code spells a step in which the shards meet, to reduce statistics or a loss."""
    return step(worker, *operands)


class Region:
    def __init__(self, code: Code, cut: Cut, steps: list[ShardCall], outputs: list[Any]) -> None:
        self.code, self.cut, self.states = code, cut, [step.state for step in steps]
        self._steps, self._outputs = steps, outputs

    def __call__(self, call: Call, copies: list[dict[int, torch.Tensor]], *operands: list[Any]) -> list[Any]:
        """Each operand holds a value for each worker. Each result is a table of `Shards`."""
        cut, meeting, seed = self.cut, Meeting(len(self.cut.sizes)), Seed()

        def work(index: int) -> Any:
            worker = Worker(index, cut, copies[index], meeting, seed, call.trail, bool(call.conditions.autocast))
            try:
                return self.code(worker, *[operand[index] for operand in operands])
            except Exception as error:
                error.add_note(f"  on {worker.device}, shard {index + 1} of {len(cut.sizes)}")
                raise

        with call.team.lock:
            for step in self._steps:
                step.sync()
            if call.conditions.serial:
                results = []
                for index, device in enumerate(cut.devices):
                    with on_device(device):
                        results.append(work(index))
            else:
                results = call.team.crew.run(work, cut.devices, meeting)
            commit_buffers(self.states, copies[0])
        return [collect([result[place] for result in results], forms) for place, forms in enumerate(self._outputs)]
