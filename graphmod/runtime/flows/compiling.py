"""Compiling the runs of steps that a worker makes one after another, with `torch.compile`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.ir.codegen import Builder
from graphmod.ir.labels import Origin
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.runtime.call import mark_trail
from graphmod.runtime.guard import Worker
from graphmod.runtime.region import ShardCall
from graphmod.runtime.whole import Compiled
from graphmod.tables import map_type

_numbers = itertools.count(1)


def _copied(value: Any) -> Any:
    return map_type(torch.Tensor, torch.clone, value)


def _compiled(function: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """The compiler gives up on a code object after eight variants, so each stretch has one of its own."""

    def call(*operands: Any) -> Any:
        return function(*operands)

    call.__code__ = call.__code__.replace(co_name=f"stretch_{next(_numbers)}")
    return torch.compile(call, **options)


@dataclass
class Stretch:
    """Steps that are compiled as one function from `operands` to `results`."""

    steps: list[Step]
    operands: list[Ref]
    results: list[Ref]

    @property
    def name(self) -> str:
        return " to ".join(dict.fromkeys([self.steps[0].origin.name, self.steps[-1].origin.name]))

    def function(
        self, names: dict[Ref, str], overwritten: Callable[[Step], Collection[Ref]], swap: Callable[[nn.Module], Any]
    ) -> Callable[..., Any]:
        """Plain calls, which a compiler can follow. A step gets a copy of what it may have `overwritten`."""
        builder = Builder(names)
        for ref in self.operands:
            builder.input(ref)
        for step in self.steps:
            copies = {ref: builder.function(_copied, builder.values[ref]) for ref in overwritten(step)}
            target, args, kwargs = map_type(nn.Module, swap, (step.target, step.args, step.kwargs))
            keywords = {word: builder.argument(value, copies) for word, value in kwargs.items()}
            builder.values[step.ref] = builder.call(
                target, step.origin.name, *builder.argument(args, copies), kwargs=keywords
            )
        return builder.finish(self.results).function


def stretches(
    steps: Sequence[Step], fits: Callable[[Step], bool], exported: Collection[Ref]
) -> Iterator[Step | Stretch]:
    """`steps`, with each run of those that fit as one."""
    last_reads = {ref: place for place, step in enumerate(steps) for ref in step.operands}
    for fit, group in itertools.groupby(enumerate(steps), lambda pair: fits(pair[1])):
        places, run = zip(*group, strict=True)
        if not fit:
            yield from run
            continue
        made = dict.fromkeys(step.ref for step in run)
        operands = list(dict.fromkeys(ref for step in run for ref in step.operands if ref not in made))
        yield Stretch(
            list(run), operands, [ref for ref in made if ref in exported or last_reads.get(ref, -1) > places[-1]]
        )


class Share(Compiled):
    """A stretch of whole steps, as one module. While something follows its calls one by one, it makes them."""

    def __init__(self, stretch: Stretch, plain: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(dict.fromkeys(module for step in stretch.steps for module in step.modules))
        self._plain, self._compiled = plain, _compiled(plain, options)

    def forward(self, *operands: Any) -> Any:
        return (self._plain if internals.function_modes() else self._compiled)(*operands)

    def as_step(self, stretch: Stretch) -> Step:
        first = stretch.steps[0]
        origin = Origin(stretch.name, first.origin.site)
        return dataclasses.replace(first, target=self, args=tuple(stretch.operands), kwargs={}, origin=origin)


class CompiledShards:
    """A stretch of split steps. No guard can follow compiled code, so the user's own code first runs under one."""

    def __init__(
        self, stretch: Stretch, calls: Sequence[ShardCall], names: dict[Ref, str], options: dict[str, Any]
    ) -> None:
        self._stretch, self._calls = stretch, calls
        copied = {call.verdict.step: [call.verdict.step.operands[place] for place in call.copied] for call in calls}
        self._functions = {
            worker: _compiled(stretch.function(names, copied.__getitem__, own.of), options)
            for worker, own in calls[0].replicas.items()
        }
        self._draws = any(line.random for call in calls for script in call.verdict.scripts.values() for line in script)

    def __call__(self, worker: Worker, *operands: Any) -> Any:
        key, replay = self._stretch.steps[0], worker.replay
        if replay is not None and self in replay:
            return replay[self](*operands)
        if not all(call.needs_no_guard for call in self._calls) or (replay is not None and key in replay):
            return self._guarded(worker, operands)
        originals = [call.state.tensors() for call in self._calls]
        worker.borrow([tensor for tensors in originals for tensor in tensors])
        copies = {id(tensor): worker.copies[id(tensor)] for tensors in originals for tensor in tensors}
        run = functools.partial(self._run, worker.alone(), originals, copies)
        if replay is not None:
            replay[self] = run
        mark_trail(worker.trail, self._stretch.steps[-1], results := run(*operands))
        return results

    def _guarded(self, worker: Worker, operands: Sequence[Any]) -> list[Any]:
        values = dict(zip(self._stretch.operands, operands, strict=True))
        for step, call in zip(self._stretch.steps, self._calls, strict=True):
            try:
                values[step.ref] = call(worker, *[values[ref] for ref in step.operands])
            except Exception as error:
                error.add_note(f"in {step.title}")
                raise
        return [values[ref] for ref in self._stretch.results]

    def _run(self, worker: Worker, originals: list[list[torch.Tensor]], copies: dict[int, Any], *operands: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for call, tensors in zip(self._calls, originals, strict=True):
                stack.enter_context(call.state.bound(call.replicas[worker.number], tensors, copies))
            if self._draws:
                stack.enter_context(worker.seed.at(worker.device, worker.index, self._stretch.steps[0].ref.index))
            try:
                return self._functions[worker.number](*operands)
            except Exception as error:
                error.add_note(f"in the compiled nodes {self._stretch.name!r}")
                raise
