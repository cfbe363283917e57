"""The function modes of a shard: the guard, which holds it to its proof, and a light one for settled nodes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.calls import losses
from graphmod.calls.batch_norm import batch_norm
from graphmod.calls.colocation import colocate
from graphmod.calls.randomness import MAY_DRAW
from graphmod.calls.shard import ShardContext
from graphmod.ir.steps import Step
from graphmod.sharding.decision import Line
from graphmod.sharding.proof import key_at_any_size
from graphmod.tables import leaves, map_type
from graphmod.tracing import calls
from graphmod.tracing.declarations import following
from graphmod.tracing.losses import bind
from graphmod.tracing.trace import UNIT, Lessons, dtypes_key


class GuardFailure(BaseException):
    """A step did not do what was proved of it. Its region has changed nothing yet, and can be placed anew."""

    def __init__(self, step: Step, lessons: Lessons) -> None:
        super().__init__(f"{step.title} did not repeat what it did before")
        self.step, self.lessons = step, lessons


def _over_all_shards(shard: ShardContext, step: Step, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """BatchNorm or a loss, with the result of the whole batch."""
    given = bind(func, args, kwargs)
    if func is functional.batch_norm:
        return batch_norm(given, shard.group)
    return loss_of_rows(shard, step, func, given)


def loss_of_rows(shard: ShardContext, step: Step, func: Any, given: dict[str, Any]) -> torch.Tensor:
    """This shard's term if the step is the region's loss, and otherwise all of it."""
    if shard.loss is step:
        part, shard.counted = losses.partial(func, given, shard.rows, shard.partition.rows)
        return part
    return losses.replicated(func, given, shard.rows, shard.partition.rows, shard.group)


class Cues:
    """What `Intercept` needs of a script."""

    def __init__(self, script: Sequence[Line]) -> None:
        self.random = {line.name for line in script if line.random}
        meeting = {line.name for line in script if line.meets}
        self.meets = [line.meets for line in script if line.name in meeting]
        # See `internals.all_keywords`.
        self.hides_weight = any(line.name == "l1_loss" and "'weight'" in repr(line.key) for line in script)
        self.meeting, self.names = meeting, meeting | self.random | {"l1_loss"}


class Intercept(TorchFunctionMode):
    """Gives a settled node its collectives and random numbers, and checks nothing."""

    def __init__(self, shard: ShardContext, step: Step, cues: Cues) -> None:
        super().__init__()
        self._shard, self._step, self._cues, self._meets = shard, step, cues, iter(cues.meets)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := calls.name_of(func)) not in self._cues.names:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = internals.all_keywords(func, kwargs)
        if name in self._cues.meeting and next(self._meets):
            return _over_all_shards(self._shard, self._step, func, args, kwargs)
        if name in self._cues.random:
            with self._shard.random:
                return func(*args, **kwargs)
        return func(*args, **kwargs)


class Guard(TorchFunctionMode):
    """Checks that each PyTorch call of a shard is the one in the script, and does what `Intercept` does."""

    def __init__(self, shard: ShardContext, step: Step, script: list[Line]) -> None:
        super().__init__()
        self._shard, self._step, self._weights = shard, step, shard.weights
        self._script: Iterator[Line] = iter(script)
        self.lessons = Lessons()
        self.helped = False  # It has swapped or moved a tensor, and so the step would not run rightly without it.
        self.drew_on_host = False
        self._units: list[bool] = []  # For each declared call that is under way, whether it keeps to its shard.
        self._key = calls.call_key
        self._experts: Sequence[Sequence[Line]] = ()  # The scripts for the outermost of those, if it routes tokens.

    def failure(self) -> GuardFailure:
        return GuardFailure(self._step, self.lessons)

    def finish(self) -> None:
        if next(self._script, None):
            raise self.failure()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), internals.all_keywords(func, kwargs)
        if calls.is_metadata(name):
            return func(self._own(args[0]), *args[1:], **kwargs) if args else func(**kwargs)
        if name == internals.ASSERT_ALL:
            return bool(func(*args))
        if name == internals.FLATTEN_RNN:
            self.helped = True
            return None
        result = self._call(func, name, *map_type(torch.Tensor, self._own, (tuple(args), kwargs)))
        if self._shard.autocast:
            self.lessons.dtypes[dtypes_key(name, args, kwargs)] = [each.dtype for each in leaves(result, torch.Tensor)]
        # `original.count += 1` must not put this shard's copy into the original module.
        written = kwargs.get("out", args[0] if args else None)
        return written if result is self._own(written) else result

    def _call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._units:
            shared = len(self._shard.partition.sizes) > 1 and not any(self._units)
            meets = shared and func is functional.batch_norm and bind(func, args, kwargs)["training"]
            random = bool(MAY_DRAW.search(name))
        else:
            line = self._follow(name, args, kwargs)
            meets, random = line.meets, line.random
        given, (args, kwargs) = args, colocate(func, name, args, kwargs, self._shard.device)
        self.helped |= args is not given
        if meets:
            return _over_all_shards(self._shard, self._step, func, args, kwargs)
        if random:
            with self._shard.random:
                result = func(*args, **kwargs)
            self.drew_on_host |= any(each.is_cpu for each in leaves(result, torch.Tensor))
            return result
        result = func(*args, **kwargs)
        if name in calls.READS and not self._units:
            self.lessons.answers.append(result)
        return result

    def unit(self, function: Callable[..., Any], local: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._units:
            with internals.no_function_modes():
                self._experts = self._follow(UNIT, args, kwargs).experts
        self._units.append(local)
        try:
            return function(*args, **kwargs)
        finally:
            self._units.pop()

    def run_experts(self, unit: Line, function: Callable[[], Any]) -> Any:
        """Follow only what the experts of a `unit` do, where tokens have been routed to them in another way."""
        outer, following.mode, self._units, self._experts = following.mode, self, [True], unit.experts
        try:
            with self:
                return function()
        finally:
            following.mode = outer

    def as_rehearsed(self, number: int, expert: Callable[[torch.Tensor], Any], rows: torch.Tensor) -> Any:
        """Hold an expert to its own script, whatever the number of its rows."""
        if len(self._units) > 1 or not self._experts:  # It is inside what the user has vouched for.
            return expert(rows)
        outer = self._script, self._units, self._key, self._experts
        self._script, self._units, self._key = iter(self._experts[number]), [], key_at_any_size
        try:
            result = expert(rows)
            self.finish()
        finally:
            self._script, self._units, self._key, self._experts = outer
        return result

    def _own(self, value: Any) -> Any:
        """Code that reaches the original module, through a closure or a bound method, still gets this shard's copy."""
        own = self._weights.get(id(value), value)
        self.helped |= own is not value
        return own

    def _follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Line:
        line = next(self._script, None)
        if line is None or line.key != self._key(name, args, kwargs):
            raise self.failure()
        return line
