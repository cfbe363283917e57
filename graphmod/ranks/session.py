"""One call's traffic between ranks, and how it ends on all of them when it fails on one.

A rank that fails tells every other, so that none waits for it, and then joins their next roll call. All read what is
still under way and raise the same error, which leaves them in step for the next call.
"""

import contextlib
import pickle
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from graphmod.analysis.trace import Lessons
from graphmod.errors import PlanError
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.ranks import packing
from graphmod.ranks.sums import Sums
from graphmod.ranks.wire import Wire
from graphmod.runtime.flows.post import Likeness, Parcel, Post
from graphmod.runtime.guard import Surprise


class _Answer(NamedTuple):
    occasion: str | None  # None from a rank that has failed.
    value: Any
    summing: bool


def _portable(error: BaseException, rank: int) -> bytes | tuple[Ref, Lessons]:
    if isinstance(error, Surprise):
        return error.step.ref, error.lessons
    lines = "".join(traceback.format_tb(error.__traceback__)[-3:]).rstrip()
    note = f"This happened on rank {rank}:\n{lines}"
    try:
        copy = pickle.loads(packing.dumps(error))
    except Exception:  # An error may hold anything, and may not take its own arguments back.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
        copy.__notes__ = list(getattr(error, "__notes__", ()))
    copy.add_note(note)
    return packing.dumps(copy)


class Session(Post):
    """It outlives the call, until backward, so it holds nothing that leads to the autograd graph."""

    def __init__(self, wire: Wire, steps: Callable[[Ref], Step] | None = None) -> None:
        super().__init__()
        self._wire, self._steps = wire, steps
        self.sums: Sums | None = None
        self._ended: set[int] = set()

    def is_local(self, worker: int) -> bool:
        return worker < 0 or worker == self._wire.rank

    def put(self, key: Hashable, receiver: int, value: Any) -> None:
        if self.is_local(receiver):
            self._held[key] = value
        else:
            self._wire.send(receiver, repr(key), value)

    def take(self, key: Hashable, sender: int, like: Likeness) -> Any:
        if self.is_local(sender):
            return self._held.pop(key)
        if self._wire.rehearsal:
            return like()
        name = (sender, repr(key))
        while name not in self._held:
            other, parcel = self._wire.receive(sender)
            if other is None:
                self._ended.add(sender)
                raise self.give_up(None)
            self._held[sender, other] = parcel
        return self._held.pop(name)

    def pack(self, value: Any) -> Parcel:
        return packing.pack(value)

    def unpack(self, parcel: Parcel) -> Any:
        return packing.unpack(parcel)

    def roll_call(self, occasion: str, value: Any = None) -> list[Any]:
        """Every rank's value. Raises if any rank has failed, or has come here on another occasion."""
        answers = self._wire.exchange(_Answer(occasion, value, self._summing()))
        if any(answer.occasion != occasion for answer in answers):
            self._tell_all()
            raise self._conclude(answers, None)
        return [answer.value for answer in answers]

    def give_up(self, error: BaseException | None) -> BaseException:
        """End the call on all ranks, for this rank's `error` or for another's. Returns the error to raise."""
        self._tell_all()
        cause = None if error is None else _portable(error, self._wire.rank)
        return self._conclude(self._wire.exchange(_Answer(None, cause, self._summing())), error)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """An error within is raised on every rank. A roll call must follow on those that get through."""
        try:
            yield
        except (Exception, Surprise) as error:
            if is_shared(error) or isinstance(error, torch.distributed.DistError):
                raise
            if (chosen := self.give_up(error)) is error:
                raise
            raise chosen from None

    def _summing(self) -> bool:
        return bool(self.sums and self.sums.launched)

    def _others(self) -> list[int]:
        return [rank for rank in range(self._wire.size) if rank != self._wire.rank and not self._wire.rehearsal]

    def _tell_all(self) -> None:
        for rank in self._others():
            self._wire.send(rank, None, Parcel(None, ()))

    def _conclude(self, answers: list[_Answer], own: BaseException | None) -> BaseException:
        for rank in self._others():
            while rank not in self._ended and self._wire.receive(rank)[0] is not None:
                pass
        self._wire.settle()
        if self.sums:
            self.sums.abandon(any(answer.summing for answer in answers))
        self._wire.unfinished = None
        self._ended.clear()
        self.reset()
        causes = [answer.value for answer in answers if answer.occasion is None and answer.value is not None]
        errors = [cause for cause in causes if isinstance(cause, bytes)]
        error: BaseException
        if errors:
            error = own if isinstance(own, Exception) else pickle.loads(errors[0])
        elif causes and self._steps:
            error = Surprise(self._steps(causes[0][0]), causes[0][1])
        else:
            other = next(rank for rank, answer in enumerate(answers) if answer.occasion != answers[0].occasion)
            error = PlanError(
                f"the ranks are out of step: rank 0 is {answers[0].occasion}, and rank {other} is"
                f" {answers[other].occasion}.\n  Every rank must make the same calls of the model, and of backward."
            )
        vars(error)[_SHARED] = True
        return error


_SHARED = "_graphmod_shared"


def is_shared(error: BaseException) -> bool:
    """Whether every rank is raising it."""
    return _SHARED in vars(error)
