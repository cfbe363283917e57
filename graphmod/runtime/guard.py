"""Holding a shard to its proof: each PyTorch call that it makes must be the one that was analysed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Protocol

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphmod import internals
from graphmod.analysis import calls, losses
from graphmod.analysis.forms import Cut
from graphmod.analysis.trace import UNIT, Lessons, dtypes_key
from graphmod.analysis.verdict import Line
from graphmod.ir.steps import Step
from graphmod.runtime import exact
from graphmod.runtime.colocation import colocate
from graphmod.runtime.randomness import MAY_DRAW, Seed
from graphmod.runtime.threads import Meeting
from graphmod.tables import leaves, map_type


class Surprise(BaseException):
    """A step did not do what was proved of it. Its region has changed nothing yet, and can be placed anew."""

    def __init__(self, step: Step, lessons: Lessons) -> None:
        super().__init__(f"{step.title} did not repeat what it did before")
        self.step, self.lessons = step, lessons


class Company(Protocol):
    """The other shards of a step."""

    @property
    def failed(self) -> bool: ...

    def exchange(self, worker: int, value: Any) -> list[Any] | None: ...

    def share(self, worker: int, tensor: torch.Tensor, number: int, cut: Cut) -> list[tuple[torch.Tensor, int]] | None:
        """Every shard's tensor and number, on this one's device. None if some shard has gone another way."""


@dataclass
class Worker:
    """One worker's pass over one shard, number `index` of the `cut`."""

    index: int
    cut: Cut
    copies: dict[int, torch.Tensor]  # Of weights and buffers, by the id of the original.
    meeting: Company
    seed: Seed
    trail: list[Any] | None = None
    autocast: bool = False
    lender: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None  # Of copies that it does not have yet.
    replay: dict[Any, Callable[..., Any]] | None = None  # In a span, how to repeat each step that has run.
    loss: Step | None = None  # The step whose shards do not meet, and are added up afterwards.
    counted: exact.Counted | None = None  # What that step's mean is over.

    def borrow(self, originals: list[torch.Tensor]) -> None:
        if self.lender and (missing := {id(each): each for each in originals if id(each) not in self.copies}):
            self.copies.update(zip(missing, self.lender(list(missing.values())), strict=True))

    def alone(self) -> "Worker":
        """For backward to hold. It must not lead back to the autograd graph, or neither would ever be freed."""
        return Worker(self.index, self.cut, {}, Meeting(0), self.seed, loss=self.loss)

    @property
    def number(self) -> int:
        return self.cut.workers[self.index]

    @property
    def device(self) -> torch.device:
        return self.cut.devices[self.index]

    @property
    def rows(self) -> int:
        return self.cut.sizes[self.index]


@dataclass
class Minutes:
    """What a shard was told at its meetings, so that it can be recomputed on its own."""

    rounds: list[list[tuple[torch.Tensor, int]]] = field(default_factory=list)
    closed: bool = False


class Guard(TorchFunctionMode):
    """Checks each call against the script, and makes those that meet or draw in the exact way."""

    def __init__(
        self, worker: Worker, step: Step, script: list[Line], copies: dict[int, torch.Tensor], minutes: Minutes
    ) -> None:
        super().__init__()
        self._worker, self._step, self._copies, self._minutes = worker, step, copies, minutes
        self._script: Iterator[Line] = iter(script)
        self.lessons = Lessons()
        self.helped = False  # It has swapped or moved a tensor, and so the step would not run rightly without it.
        self._draws = self._meetings = 0
        self._units: list[bool] = []  # For each declared call that is under way, whether it keeps to its shard.

    def surprise(self) -> Surprise:
        return Surprise(self._step, self.lessons)

    def finish(self, may_part: bool) -> None:
        """Shards `may_part` where they meet in code that was declared row-wise, as no script keeps them in step."""
        worker, minutes = self._worker, self._minutes
        if next(self._script, None):
            raise self.surprise()
        if may_part and not minutes.closed and worker.loss is not self._step:
            minutes.closed = True
            if (posts := worker.meeting.exchange(worker.index, None)) is None or any(posts):
                raise self.surprise()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = calls.name_of(func), internals.all_keywords(func, kwargs)
        if calls.is_metadata(name):
            return func(self._own(args[0]), *args[1:], **kwargs) if args else func(**kwargs)
        if name == internals.ASSERT_ALL:
            return bool(func(*args))
        if name == internals.FLATTEN_RNN:
            return None
        result = self._call(func, name, *map_type(torch.Tensor, self._own, (tuple(args), kwargs)))
        if self._worker.autocast:
            self.lessons.dtypes[dtypes_key(name, args, kwargs)] = [each.dtype for each in leaves(result, torch.Tensor)]
        # `original.count += 1` must not put this shard's copy into the original module.
        written = kwargs.get("out", args[0] if args else None)
        return written if result is self._own(written) else result

    def _call(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._units:
            shared = len(self._worker.cut.sizes) > 1 and not any(self._units)
            meets = shared and func is functional.batch_norm and losses.bind(func, args, kwargs)["training"]
            random = bool(MAY_DRAW.search(name))
        else:
            line = self._follow(calls.call_key(name, args, kwargs))
            meets, random = line.meets, line.random
        given, (args, kwargs) = args, colocate(func, name, args, kwargs, self._worker.device)
        self.helped |= args is not given
        if meets and func is functional.batch_norm:
            return exact.batch_norm(self._share, losses.bind(func, args, kwargs))
        if meets and self._worker.loss is self._step:
            fraction = Fraction(self._worker.rows, self._worker.cut.rows)
            part, self._worker.counted = exact.loss_part(func, losses.bind(func, args, kwargs), fraction)
            return part
        if meets:
            return exact.loss(self._share, func, losses.bind(func, args, kwargs), self._worker.rows)
        if random:
            self._draws += 1
            with self._worker.seed.at(self._worker.device, self._worker.index, self._step.ref.index, self._draws):
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if name in calls.READS and not self._units:
            self.lessons.answers.append(result)
        return result

    def unit(self, function: Callable[..., Any], local: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._units:
            with internals.no_function_modes():
                self._follow(calls.call_key(UNIT, args, kwargs))
        self._units.append(local)
        try:
            return function(*args, **kwargs)
        finally:
            self._units.pop()

    def _own(self, value: Any) -> Any:
        """Code that reaches the original module, through a closure or a bound method, still gets this shard's copy."""
        own = self._copies.get(id(value), value)
        self.helped |= own is not value
        return own

    def _follow(self, key: Any) -> Line:
        line = next(self._script, None)
        if line is None or line.key != key:
            raise self.surprise()
        return line

    def _share(self, tensor: torch.Tensor, number: int) -> list[tuple[torch.Tensor, int]]:
        worker, rounds = self._worker, self._minutes.rounds
        self._meetings += 1
        if self._meetings <= len(rounds):
            return rounds[self._meetings - 1]
        if (parts := worker.meeting.share(worker.index, tensor, number, worker.cut)) is None:
            raise self.surprise()
        rounds.append([(part.detach().requires_grad_(part.requires_grad), count) for part, count in parts])
        return parts
