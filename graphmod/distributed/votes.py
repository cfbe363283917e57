"""Votes: one all-gather of a few numbers on the host, which tells whether all ranks are at the same point, and well.

If they are not, they exchange their reasons, and all raise the same error. That leaves them in step for the next call.
"""

import contextlib
import datetime
import pickle
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from graphmod.calls.guard import GuardFailure
from graphmod.devices import CPU
from graphmod.distributed import packing
from graphmod.distributed.world import World, start_all_gather
from graphmod.errors import PlanError
from graphmod.ir.steps import Step
from graphmod.ir.structure import Ref
from graphmod.tracing.trace import Lessons

NUMBERS = 19  # That a vote can carry. Each is exact up to 2 ** 53.
_SHARED = "_graphmod_shared"
_PATIENCE = datetime.timedelta(seconds=60)  # For ranks that may still be in a step which this one has left.


def digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def shared(error: BaseException) -> BaseException:
    """Mark an error as one that every rank is raising."""
    vars(error)[_SHARED] = True
    return error


def is_shared(error: BaseException) -> bool:
    return _SHARED in vars(error)


def _portable(error: BaseException, rank: int) -> bytes | tuple[Ref, Lessons]:
    if isinstance(error, GuardFailure):
        return error.step.ref, error.lessons
    lines = "".join(traceback.format_tb(error.__traceback__)[-3:]).rstrip()
    try:
        copy = pickle.loads(packing.dumps(error))
    except Exception:  # An error may hold anything, and may not take its own arguments back.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
        copy.__notes__ = list(getattr(error, "__notes__", ()))
    copy.add_note(f"This happened on rank {rank}:\n{lines}")
    return packing.dumps(copy)


class Vote:
    """It is posted at once, and nothing waits for it until `result`. A rank that has failed votes with its `error`."""

    def __init__(
        self, world: World, occasion: str, numbers: Sequence[float] = (), error: BaseException | None = None
    ) -> None:
        self._world, self._occasion, self._error = world, occasion, error
        head = [zlib.crc32(occasion.encode()), error is not None, world.interrupted[0] if world.interrupted else 0]
        writes, world.writes, world.factors = (world.writes, world.factors), 0, 0.0
        own = torch.tensor([*head, *writes, *numbers, *[0] * (NUMBERS - len(numbers))], dtype=torch.float64, device=CPU)
        self._frames, self._work = start_all_gather(own, world.control, world.size)

    def result(
        self, find_step: Callable[[Ref], Step] | None = None, patience: datetime.timedelta | None = None
    ) -> list[list[float]]:
        """Every rank's numbers. Raises if any rank has failed, or has come here on another occasion."""
        world = self._world
        if world.interrupted:
            try:
                self._work.wait(_PATIENCE)
            except RuntimeError:
                raise self._left_behind() from None
        elif patience:
            try:
                self._work.wait(patience)
            except RuntimeError as cause:
                raise shared(
                    PlanError(
                        f"rank {world.rank} is {self._occasion}, which takes all ranks, and the others have ended or"
                        f" did not come within {patience.seconds} seconds.\n"
                        "  Compute it on every rank, and print or save the result on one."
                    )
                ) from cause
        else:
            self._work.wait()
        frames = self._frames.tolist()
        head = frames[0][:3]
        if all(frame[2] == head[2] for frame in frames):
            world.interrupted = None
        else:
            raise self._left_behind()
        if head[1] or any(frame[:3] != head for frame in frames):
            error, self._error = self._conclude(find_step), None
            try:
                raise shared(error)
            finally:
                del error  # Its traceback holds this frame.
        if len(writes := {frame[3]: rank for rank, frame in enumerate(frames)}) > 1:
            raise shared(
                PlanError(
                    f"rank {writes[max(writes)]} has changed its part of a sharded weight, gradient or optimizer state,"
                    f" and rank {writes[min(writes)]} has not.\n  Load, edit and optimize weights on every rank."
                )
            )
        if odd := [rank for rank, frame in enumerate(frames) if abs(frame[4] - frames[0][4]) > 1e-12 * frame[4]]:
            raise shared(
                PlanError(
                    f"ranks 0 and {odd[0]} changed sharded weights by different numbers, such as learning rates.\n"
                    "  Step schedulers and optimize weights on every rank, with the same settings."
                )
            )
        return [frame[5:] for frame in frames]

    def _left_behind(self) -> BaseException:
        cause = f": {self._world.interrupted[1]}" if self._world.interrupted else " on another rank."
        return shared(
            PlanError(
                f"the ranks cannot go on, because an error ended an earlier step on only some of them{cause}\n"
                "  Let that error end the job, and resume from a checkpoint."
            )
        )

    def _conclude(self, find_step: Callable[[Ref], Step] | None) -> BaseException:
        own = None if self._error is None else _portable(self._error, self._world.rank)
        occasions, causes = zip(*self._world.all_gather_object((self._occasion, own)), strict=True)
        if errors := [cause for cause in causes if isinstance(cause, bytes)]:
            return self._error if isinstance(self._error, Exception) else pickle.loads(errors[0])
        if find_step and (failure := next(filter(None, causes), None)):
            return GuardFailure(find_step(failure[0]), failure[1])
        other = next(rank for rank, occasion in enumerate(occasions) if occasion != occasions[0])
        return PlanError(
            f"the ranks are out of step: rank 0 is {occasions[0]}, and rank {other} is {occasions[other]}.\n"
            "  Every rank must make the same calls of the model and of backward, and compute the same from its weights."
        )


def barrier(world: World, occasion: str) -> None:
    Vote(world, occasion).result()


def all_gather_values(world: World, occasion: str, value: Any) -> list[Any]:
    """Every rank's value, after a vote."""
    barrier(world, occasion)
    return world.all_gather_object(value)


def share(world: World, error: BaseException) -> None:
    """Make the next vote of the other ranks raise this rank's error. It raises here too."""
    if not is_shared(error) and not isinstance(error, torch.distributed.DistError):
        Vote(world, "failing", error=error).result()


@contextlib.contextmanager
def together(world: World) -> Iterator[None]:
    """An error within is raised on every rank. A vote must follow on those that get through."""
    try:
        yield
    except Exception as error:
        share(world, error)
        raise
