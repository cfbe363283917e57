"""Following every way through a `forward`, and joining them into one body that chooses as it runs."""

import builtins
import dataclasses
import functools
import linecache
import operator
from dataclasses import dataclass
from typing import Any

from torch import nn

from graphmod.importing import glue
from graphmod.importing.expressions import CannotOpen, Expression, Pool, choose, identity_of, walk
from graphmod.importing.frames import summary
from graphmod.importing.methods import call_method
from graphmod.importing.reading import Reader
from graphmod.importing.resizing import Arguments, other_sizes
from graphmod.importing.source import Source
from graphmod.importing.tracing import Call, Decision, Path, Tracer
from graphmod.ir.structure import Method
from graphmod.tables import children, leaves, outline, rebuild
from graphmod.tracing.snapshot import Snapshot

_MAX_PATHS = 64


@dataclass
class Body:
    """All that a `forward` does."""

    calls: list[Call]
    effects: list[Expression]
    output: Any

    def expressions(self) -> list[Expression]:
        return walk(leaves([self.output, self.effects, *[call.given for call in self.calls]], Expression))


class Explorer:
    """Makes the body of one call. `paths` are the ways that it found, the example's first."""

    def __init__(self, source: Source, call: Call, methods: tuple[str, ...], *, outermost: bool) -> None:
        module, sample, self._constants = call.module, call.sample, call.constants()
        self.paths: list[Path] = []
        self.reader = Reader(module)
        self._methods = {name: functools.partial(call_method, module, name) for name in methods}
        self._source, self._module, self._sample, self._outermost = source, module, sample, outermost
        self._pool, self._snapshot = Pool(), Snapshot([module])
        source.watch_generators(self._snapshot)
        self._joined: dict[tuple[Expression, ...], Expression] = {}

    def body(self) -> Body:
        first = self._trace([], self._sample)
        if first.error:
            raise CannotOpen(f"cannot be followed ({summary(first.error)})") from first.error
        try:
            body = self._explore(first, 0)
        except RecursionError:
            raise CannotOpen("has a branch before too long a chain of operations") from None
        assert isinstance(body, Body)
        _check_draws(body)
        return body

    def _trace(self, script: list[bool], start: Arguments) -> Path:
        if len(self.paths) == _MAX_PATHS:
            raise CannotOpen(f"has more than {_MAX_PATHS} ways through it")
        attempts: list[Path] = []

        def runs(sample: Arguments) -> bool:
            tracer = Tracer(self._source, self._module, self._pool, script, self.reader, self._snapshot, self._methods)
            attempts.append(tracer.run(*sample, self._constants, outermost=self._outermost))
            return not attempts[-1].error

        # What a branch does for a batch of one, say, may well need a batch of one.
        if not runs(start) and not attempts[0].raised_at and _forces_size(attempts[0]):
            next(other_sizes(start, runs), None)
        self.paths.append(path := next((each for each in attempts if not each.error), attempts[0]))
        if len(self.paths) > 1:
            path.calls = [dataclasses.replace(call, sample=((), {})) for call in path.calls]
        return path

    def _explore(self, path: Path, start: int) -> Body | Expression:
        """What follows the first `start` decisions of a path: a body, or an expression that raises."""
        joined = self._ending(path)
        for number in reversed(range(start, len(path.decisions))):
            decision = path.decisions[number]
            script = [each.outcome for each in path.decisions[:number]] + [not decision.outcome]
            other = self._trace(script, path.sample)
            conditions = [[each.condition for each in way.decisions[: number + 1]] for way in (path, other)]
            if conditions[0] != conditions[1]:
                raise CannotOpen("does not do the same from call to call")
            joined = self._join(decision, joined, self._explore(other, number + 1))
        return joined

    def _ending(self, path: Path) -> Body | Expression:
        if not path.error:
            return Body(path.calls, path.effects, path.output)
        if site := path.raised_at:
            kind = next(each for each in type(path.error).__mro__ if getattr(builtins, each.__name__, None) is each)
            line = linecache.getline(site.file, site.line).strip()
            message = f"{type(self._module).__name__} refuses such an input at {site}" + (f": {line}" if line else "")
            return Expression(glue.reject, (kind.__name__, message))
        forced = [decision for decision in path.decisions if decision.forced] or path.decisions[-1:]
        turn = min(forced, key=lambda decision: decision.from_sizes)
        reason = f"has a branch ({turn.condition.site}) that the example cannot follow ({summary(path.error)})"
        if not turn.from_sizes:
            raise CannotOpen(reason) from path.error
        return Expression(glue.unforeseen, (reason,))

    def _join(self, decision: Decision, taken: Body | Expression, other: Body | Expression) -> Body | Expression:
        """`taken` follows the decision's outcome, and keeps its samples."""
        test = decision.condition

        def either(ours: Any, theirs: Any) -> Any:
            return self._either(test, *((ours, theirs) if decision.outcome else (theirs, ours)))

        if isinstance(taken, Expression):
            if isinstance(other, Expression):
                return either(taken, other)
            return dataclasses.replace(other, effects=[either(taken, None), *other.effects])
        if isinstance(other, Expression):
            return dataclasses.replace(taken, effects=[either(None, other), *taken.effects])
        subject = "its mode" if isinstance(test.target, nn.Module) else "a size" if decision.from_sizes else "its data"
        if [call.module for call in taken.calls] != [call.module for call in other.calls]:
            raise CannotOpen(f"chooses by {subject} which sub-modules to call ({test.site})")
        if any(
            (len(a.given[0]), list(a.given[1])) != (len(b.given[0]), list(b.given[1]))
            for a, b in zip(taken.calls, other.calls, strict=True)
        ):
            raise CannotOpen(f"chooses by {subject} which arguments to give a sub-module ({test.site})")
        if self._nesting(taken.output) != self._nesting(other.output):
            raise CannotOpen(f"chooses by {subject} what kind of result to return ({test.site})")
        calls = zip(taken.calls, other.calls, strict=True)
        effects = [each if each in other.effects else either(each, None) for each in taken.effects]
        effects += [either(None, each) for each in other.effects if each not in taken.effects]
        return Body(
            [
                dataclasses.replace(ours, given=either(ours.given, theirs.given), span=ours.span or theirs.span)
                for ours, theirs in calls
            ],
            effects,
            either(taken.output, other.output),
        )

    def _nesting(self, output: Any) -> Any:
        """A calling `forward` can tell None from a value without the tracer seeing."""
        return outline(output, lambda leaf: leaf is None and not self._outermost)

    def _either(self, test: Expression, if_true: Any, if_false: Any) -> Any:
        """The choice, made as far inside the two values as they are alike, so that the rest is computed once."""
        if identity_of(if_true) == identity_of(if_false):
            return if_true
        if if_true is True and if_false is False and isinstance(test.target, nn.Module):
            return test
        if _expands_only_if_needed(test, if_true, if_false):
            return if_true
        if _alike_tables(if_true, if_false):
            pairs = zip(children(if_true) or (), children(if_false) or (), strict=True)
            return rebuild(if_true, [self._either(test, *pair) for pair in pairs])
        if not _alike_calls(if_true, if_false):
            parts = leaves((test, if_true, if_false), Expression)
            tensor, time = any(part.tensor for part in parts[1:]), max(part.time for part in parts)
            span = max(parts, key=lambda part: part.time).span
            choice = Expression(choose, (test, if_true, if_false), {}, tensor, False, time, test.site, span=span)
            return self._pool.get(choice)
        if (key := (test, if_true, if_false)) not in self._joined:
            both = functools.partial(self._either, test)
            args, kwargs = both(if_true.args, if_false.args), both(if_true.kwargs, if_false.kwargs)
            time, span = max(if_true.time, if_false.time, test.time), if_true.span or if_false.span
            self._joined[key] = dataclasses.replace(if_true, args=args, kwargs=kwargs, time=time, span=span)
        return self._joined[key]


def _check_draws(body: Body) -> None:
    """What only one side of a branch computes is computed by each choice that needs it, which a draw cannot be."""
    roots = leaves([body.output, body.effects, *[call.given for call in body.calls]], Expression)
    sure, seen = set(walk(roots, lambda each: each.needs)), set[Expression]()
    for choice in [each for each in sure if each.target is choose]:
        inside = walk(choice.operands, lambda each: [] if each in sure else each.operands)
        for draw in [each for each in inside if each.draws and each not in sure]:
            if draw in seen:
                raise CannotOpen(f"draws random numbers in a branch, and uses them in several places ({draw.site})")
            seen.add(draw)


def _forces_size(path: Path) -> bool:
    return any(decision.forced and decision.from_sizes for decision in path.decisions)


def _expands_only_if_needed(test: Expression, if_true: Any, if_false: Any) -> bool:
    """`x.expand(n, -1) if n != len(x) else x`. Left as a branch, it would keep a shard of one row from splitting."""
    if test.target is not operator.ne or getattr(if_true, "target", None) != Method("expand") or if_true.kwargs:
        return False
    tensor, rows, *others = if_true.args
    sizes = [each for each in test.args if each is not rows]
    own = len(sizes) == 1 and identity_of(getattr(sizes[0], "args", None)) == identity_of((tensor, 0))
    return tensor is if_false and own and sizes[0].target == Method("size") and all(size == -1 for size in others)


def _alike_tables(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or (items := children(one)) is None:
        return False
    return list(one) == list(other) if isinstance(one, dict) else len(items) == len(children(other) or ())


def _alike_calls(one: Any, other: Any) -> bool:
    if not isinstance(one, Expression) or not isinstance(other, Expression) or not one.args:
        return False
    if one.target is choose:
        return other.target is choose and (one.args[0] is other.args[0] or _alike_calls(one.args[0], other.args[0]))
    # Where the operands differ, one side often has an operation more, and the two do not correspond.
    return (
        one.target == other.target
        and (one.tensor, len(one.args), list(one.kwargs)) == (other.tensor, len(other.args), list(other.kwargs))
        and one.site == other.site
    )
