"""Compiling the runs of steps that a worker makes one after another, with `torch.compile`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from graphmod import internals
from graphmod.calls import traceable
from graphmod.calls.losses import Counted
from graphmod.calls.replicas import Replica
from graphmod.calls.shard import ShardContext
from graphmod.calls.split import ShardCall
from graphmod.calls.whole import Compiled
from graphmod.ir.codegen import Builder
from graphmod.ir.labels import Origin
from graphmod.ir.steps import Step
from graphmod.ir.structure import Composite, Ref
from graphmod.sharding.collectives import within
from graphmod.tables import leaves, map_type

_numbers = itertools.count(1)


def copied(value: Any) -> Any:
    return map_type(torch.Tensor, torch.clone, value)


def compiled(function: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """The compiler gives up on a code object after eight variants, so each subgraph has one of its own."""

    def call(*operands: Any) -> Any:
        return function(*operands)

    call.__code__ = call.__code__.replace(co_name=f"stretch_{next(_numbers)}")
    fast = torch.compile(call, **options)

    def run(*operands: Any) -> Any:
        results = fast(*operands)
        internals.allow_backward_side_by_side(leaves(results, torch.Tensor), leaves(operands, torch.Tensor))
        return results

    return run


@dataclass
class Subgraph:
    """Steps that are called as one function from `operands` to `results`."""

    steps: list[Step]
    operands: list[Ref]
    results: list[Ref]

    @property
    def name(self) -> str:
        return " to ".join(dict.fromkeys([self.steps[0].origin.name, self.steps[-1].origin.name]))

    def function(
        self,
        names: dict[Ref, str],
        overwritten: Callable[[Step], Collection[Ref]],
        swap: Callable[[nn.Module], Any],
        meeting: Mapping[Step, traceable.Meeting] | None = None,
    ) -> Callable[..., Any]:
        """Plain calls, which a compiler can follow. A step gets a copy of what it may have `overwritten`.

        With `meeting`, the function first takes the `Progress` that those steps share.
        """
        builder = Builder(names)
        progress = None if meeting is None else builder.placeholder("progress")
        for ref in self.operands:
            builder.input(ref)
        for step in self.steps:
            copies = {ref: builder.function(copied, builder.values[ref]) for ref in overwritten(step)}
            target, args, kwargs = map_type(nn.Module, swap, (step.target, step.args, step.kwargs))
            if isinstance(target, Composite):
                target = target.function
            keywords = {word: builder.argument(value, copies) for word, value in kwargs.items()}
            given, name = builder.argument(args, copies), step.origin.name
            if meeting and step in meeting:
                node = builder.call(
                    meeting[step], name, progress, builder.attribute(target, name), list(given), keywords
                )
            else:
                node = builder.call(target, name, *given, kwargs=keywords)
            builder.values[step.ref] = node
        return builder.finish(self.results).plain


def subgraphs(
    steps: Sequence[Step], fits: Callable[[Step], Hashable], exported: Collection[Ref]
) -> Iterator[Step | Subgraph]:
    """`steps`, with each run of those for which `fits` gives the same true value as one."""
    last_reads = {ref: place for place, step in enumerate(steps) for ref in step.reads}
    for fit, group in itertools.groupby(enumerate(steps), lambda pair: fits(pair[1])):
        places, run = zip(*group, strict=True)
        if not fit:
            yield from run
            continue
        made = dict.fromkeys(step.ref for step in run)
        operands = list(dict.fromkeys(ref for step in run for ref in step.operands if ref not in made))
        yield Subgraph(
            list(run), operands, [ref for ref in made if ref in exported or last_reads.get(ref, -1) > places[-1]]
        )


class CompiledWhole(Compiled):
    """A subgraph of whole steps, as one module. While something follows its calls one by one, it makes them."""

    def __init__(self, subgraph: Subgraph, plain: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(dict.fromkeys(module for step in subgraph.steps for module in step.modules))
        self._plain, self._compiled = plain, compiled(plain, options)

    def forward(self, *operands: Any) -> Any:
        return (self._plain if internals.function_modes() else self._compiled)(*operands)

    def as_step(self, subgraph: Subgraph) -> Step:
        first = subgraph.steps[0]
        origin = Origin(subgraph.name, first.origin.site)
        return dataclasses.replace(first, target=self, args=tuple(subgraph.operands), kwargs={}, origin=origin)


class CompiledShards:
    """A subgraph of known and settled steps, on one shard. No guard can follow compiled code."""

    def __init__(
        self, subgraph: Subgraph, calls: Sequence[ShardCall], names: dict[Ref, str], options: dict[str, Any]
    ) -> None:
        self._subgraph, self._names, self._options = subgraph, names, options
        self._copied = {call.step: [call.step.operands[place] for place in call.copied] for call in calls}
        self._meeting = {call.step: call.meeting for call in calls if call.meeting}
        self._draws = any(call.draws for call in calls)
        self._functions: dict[Replica, Callable[..., Any]] = {}

    def __call__(self, shard: ShardContext, *operands: Any) -> Any:
        if (function := self._functions.get(shard.replica)) is None:
            function = self._functions[shard.replica] = compiled(
                self._plain(shard.replica, shard.group.size), self._options
            )
        rows = (shard.rows, shard.partition.rows) if shard.loss in self._meeting else ()
        try:
            with shard.random if self._draws else contextlib.nullcontext(), within(shard.group):
                results, counted = function(rows, *operands)
        except Exception as error:
            error.add_note(f"in the compiled nodes {self._subgraph.name!r}")
            raise
        if counted:
            shard.counted = Counted(*counted)
        if shard.trail is not None:
            shard.trail.append((self._subgraph.steps[-1], [each.grad_fn for each in leaves(results, torch.Tensor)]))
        return results

    def _plain(self, replica: Replica, ranks: int) -> Callable[..., Any]:
        meeting = {step: traceable.Meeting(names, ranks) for step, names in self._meeting.items()}
        plain = self._subgraph.function(self._names, self._copied.__getitem__, replica.of, meeting)

        def function(rows: tuple[int, ...], *operands: Any) -> Any:
            progress = traceable.Progress(rows)
            return plain(progress, *operands), progress.counted

        return function
