"""Writing the parts of a stage that are to be replayed."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from graphmod import internals
from graphmod.calls.call import gather
from graphmod.calls.inline import inline
from graphmod.calls.randomness import RandomStream
from graphmod.calls.replicas import Replica, State
from graphmod.calls.shard import ShardContext
from graphmod.calls.whole import Turn
from graphmod.fusion.blocks import Block
from graphmod.fusion.calls import UNTRAILED, write_block
from graphmod.ir.codegen import Builder, Code
from graphmod.ir.steps import Kind, Step
from graphmod.ir.structure import Ref
from graphmod.passes.compiling import Subgraph, compiled, copied
from graphmod.passes.context import Context
from graphmod.replay.capture import Function
from graphmod.replay.graphs import graph_class
from graphmod.replay.part import Part, Site, reason_against
from graphmod.tables import Leaf, leaves
from graphmod.tracing.entry_check import EntryCheck


class Mirrored:
    """A subgraph as a function of its weights and operands, on mirrors of its own, with no transfers or guards."""

    def __init__(self, subgraph: Subgraph, context: Context) -> None:
        self._subgraph, self._context, self.steps = subgraph, context, subgraph.steps
        self.stored = [place for place, ref in enumerate(subgraph.operands) if ref in context.stored]
        self.makers = list(map({step.ref: step for step in self.steps}.__getitem__, subgraph.results))
        self.returns = not set(leaves(context.lowered.outputs, Ref)).isdisjoint(subgraph.results)
        self.state = State([module for step in self.steps for module in step.modules])

    def read(self) -> None:
        self.state = State(self.state.modules)

    def step_of(self, error: BaseException) -> Step | None:
        """Ending a failed capture raises errors of its own."""
        if found := self._code.culprit(error):
            return found[0]
        return self.step_of(error.__context__) if error.__context__ else None

    def functions(self, arguments: Callable[[Sequence[Tensor]], Any]) -> tuple[Function, Function | None]:
        def bound(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
            weights, operands = arguments(inputs)
            self._replica.sync(())
            earlier = self._replica.bind(self.state, weights)
            try:
                return function(*operands)
            finally:
                self._replica.bind(self.state, earlier)

        plain = functools.partial(bound, functools.partial(self._code, UNTRAILED))
        return plain, None if self._context.compile is None else functools.partial(bound, self._compiled)

    @functools.cached_property
    def _replica(self) -> Replica:
        return Replica(self.state.modules)

    def _overwritten(self, step: Step) -> list[Ref]:
        protection = self._context.protection
        if step.is_standard():
            return list(step.operands[:1]) if protection.needs_copy(step, self._subgraph.operands) else []
        return protection.endangered(step)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        function = self._subgraph.function(self._context.names, self._overwritten, self._replica.of)
        return internals.keeping_saved_tensors(compiled=True)(compiled(function, self._context.compile or {}))

    @functools.cached_property
    def _code(self) -> Code:
        builder, results = Builder(self._context.names), self._subgraph.results
        context = builder.parameters("context", self._subgraph.operands)
        steps = [step for step in self.steps if step.kind is Kind.CALL]  # The usual call has checked the shapes.
        for step in self._context.fuser.arrange(
            steps, lambda each: each.is_standard() and not self._overwritten(each), results
        ):
            if isinstance(step, Block):
                write_block(builder, step, context, [builder.values[ref] for ref in step.operands])
                continue
            copies = {ref: builder.function(copied, builder.values[ref]) for ref in self._overwritten(step)}
            if step.is_standard():
                node = inline(builder, step, copies)
            else:
                args, kwargs = builder.argument(step.args, copies), builder.argument(step.kwargs, copies)
                node = builder.call(step.target, step.origin.name, *args, kwargs=kwargs)
            builder.values[step.ref] = builder.attribute_to(step, node)
        return builder.finish(results).swapping(self._mirror)

    def _mirror(self, value: Any) -> Any:
        return self._replica.of(value) if isinstance(value, torch.nn.Module) else value


class Replay(Leaf):
    """A part in a stage's code. A whole stage's runs on `device`. Only one that `draws` has a shard's random stream."""

    def __init__(self, subgraph: Subgraph, context: Context, device: torch.device | None, *, draws: bool) -> None:
        assert context.replays
        self._body, self._device, self._draws = Mirrored(subgraph, context), device, draws
        self._part, self._first = Part(self._body, context.replays, context.obstacles), subgraph.steps[0].ref.index

    def on_shard(self, code: Code, shard: ShardContext, operands: Sequence[Any]) -> Any:
        site = Site(
            shard.partition.workers[shard.index],
            shard.device,
            lambda: self._body.state.copies(shard.weights),
            functools.partial(code, shard),
            lambda *given: code(shard.with_changes(trail=None), *given),
            lambda: shard.random if self._draws else contextlib.nullcontext(),
        )
        return self._part(site, operands)

    def whole(self, code: Code, turn: Turn, operands: Sequence[Any]) -> Any:
        call, device = turn.call, self._device
        assert call and device
        if call.guarded:
            return code(turn, *operands)
        here = [each if at in self._body.stored else gather(call, each, device) for at, each in enumerate(operands)]
        site = Site(
            0,
            device,
            lambda: self._body.state.tensors,
            lambda *_: code(turn, *operands),
            functools.partial(code, Turn(call)),
            lambda: RandomStream(call.seed, device, self._first) if turn.surroundings else contextlib.nullcontext(),
        )
        return self._part(site, here)


def replayed(replay: Replay, code: Code, context: ShardContext | Turn, *operands: Any) -> Any:
    """How generated code spells a part. `code` is what it runs as usual."""
    return (
        replay.whole(code, context, operands) if isinstance(context, Turn) else replay.on_shard(code, context, operands)
    )


class Parts:
    """Which steps of one stage are replayed. `obstacle` says why one cannot be, beyond what its own code tells."""

    def __init__(
        self, context: Context, devices: Collection[torch.device], obstacle: Callable[[Step], str | None]
    ) -> None:
        self._context, self._obstacle = context, weakref.WeakMethod(obstacle)
        self._replays = context.replays if devices and all(map(graph_class, devices)) else None
        self.steps: tuple[Step, ...] = ()
        self.refused: dict[Step, str] = {}
        self._made: dict[tuple[Step, ...], Replay] = {}
        self._known = 0

    def are_stale(self) -> bool:
        """Whether some part has found an obstacle since the last review."""
        return self._replays is not None and self._known != len(self._context.obstacles)

    def review(self, steps: Sequence[Step]) -> bool:
        """Choose among `steps`. Returns whether the choice has changed."""
        if self._replays is None:
            return False
        self._known, obstacle = len(self._context.obstacles), self._obstacle()
        assert obstacle
        reasons = {
            step: self._context.obstacles.get(step) or reason_against(step, EntryCheck()) or obstacle(step)
            for step in steps
        }
        self.refused = {step: reason for step, reason in reasons.items() if reason}
        for step, reason in self.refused.items():
            self._replays.refuse(step, reason)
        earlier, self.steps = self.steps, tuple(step for step, reason in reasons.items() if reason is None)
        if changed := earlier != self.steps:
            chosen = set(self.steps)
            self._made = {key: each for key, each in self._made.items() if chosen.issuperset(key)}
        return changed

    def write(
        self,
        builder: Builder,
        subgraph: Subgraph,
        code: Code,
        context: fx.Node,
        operands: Sequence[fx.Node],
        *,
        device: torch.device | None = None,
        draws: bool = False,
    ) -> None:
        """`code` is what the subgraph runs as usual."""
        key = tuple(subgraph.steps)
        replay = self._made.get(key) or self._made.setdefault(key, Replay(subgraph, self._context, device, draws=draws))
        part, usual = builder.attribute(replay, "part"), builder.attribute(code, subgraph.name)
        builder.unpack(
            builder.function(replayed, part, usual, context, *operands, name=subgraph.name), subgraph.results
        )
        builder.append(subgraph.name, code)
